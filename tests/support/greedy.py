"""A program for integrations to start: it asks for more than its limit, says what happened, and waits."""

import shutil

import pytest

from support import GiB, wait_until

SOURCE = r"""
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    CUcontext context;
    CUdeviceptr block;
    size_t free_bytes, total_bytes;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (cuMemGetInfo(&free_bytes, &total_bytes)) return 1;
    int within = cuMemAlloc(&block, total_bytes / 2), past = cuMemAlloc(&block, total_bytes / 2);
    printf("total %zu, within %d, past %d\n", total_bytes, within, past);
    fflush(stdout);
    pause();
}
"""


def build(box, name="greedy"):
    return box.compile(SOURCE).rename(box.folder / name)


def assert_capped(box, process, name, user, limit_gib):
    """The program was refused past its limit, and status shows it under its own name and user."""
    wait_until(lambda: "past" in process.stdout_text or process.poll() is not None, "the program has run", 90)
    said = process.stdout_text
    assert f"total {limit_gib * GiB}, within 0, past 2\n" in said, said + process.stderr_text
    job = box.job(name)
    assert (job["user"], job["denials"], job["gpus"][0]["limit_bytes"]) == (user, 1, limit_gib * GiB)


def need(*programs):
    """Missing programs fail the test, so that it cannot drop out of CI unseen."""
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.fail(f"{', '.join(missing)} not found. Install with: scripts/test-programs")
