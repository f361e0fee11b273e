"""The job that most users have: conda-forge's Python, the built wheel, and the CUDA build of PyTorch."""

import json
import subprocess
import sys

import pytest

from support import GiB, MiB, wait_for_value, wait_until
from system.install.installed import PROGRAMS, serve
from system.install.machines import COMPILERS, new_environment, path_without, pip

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(900)]

TAKES_A_GIB = r"""
#include <cuda.h>
#include <stdio.h>
int main(void) {
    CUcontext context;
    CUdeviceptr block;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    int first = cuMemAlloc(&block, 1 << 30), second = cuMemAlloc(&block, 1 << 30);
    printf("%d %d\n", first, second);
    fflush(stdout);
    return getchar() != EOF;
}
"""


@pytest.fixture(scope="session")
def programs(once, conda, wheel):
    """Of the same version as this Python, so that it can borrow PyTorch, which takes gigabytes."""
    python = conda("python={}.{}".format(*sys.version_info)) / "python"

    def install(folder):
        folder.mkdir()
        pip(new_environment(folder, python), "install", wheel, PATH=path_without(folder, *COMPILERS))
        (packages,) = folder.glob("*/lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))

    return next(once("main-job", install).glob("*/bin"))


def start(box, *command, **variables):
    job = box.start(*command, options={"stdin": subprocess.PIPE, "bufsize": 0}, **variables)
    box.on_close(job.stdin.close)
    return job


def line(job, index):
    wait_until(lambda: job.stdout_text.count("\n") > index or job.poll() is not None, "it reports", 170)
    assert job.poll() is None, job.stderr_text
    return job.stdout_text.splitlines()[index]


@pytest.mark.frameworks
def test_pytorch_with_persistent_workers_is_capped_pooled_and_gives_its_cache_back(box, programs):
    serve(box, programs)
    job = start(box, programs / "python", PROGRAMS / "train.py", limit="2GiB")

    assert json.loads(line(job, 0)) == {"blocks": 7, "total_bytes": 2 * GiB, "intact": True}
    assert box.job_bytes(field="pooled_bytes") == 7 * 256 * MiB
    assert box.used_bytes() == 2 * GiB + box.context_bytes  # and the holder's context

    job.stdin.write(b"\n")
    assert json.loads(line(job, 1)) == {"reserved_bytes": 0, "workers": 2}
    wait_until(lambda: box.used_bytes() <= 2 * box.context_bytes, "only contexts are left on the card")

    job.stdin.write(b"\n")
    assert json.loads(line(job, 2)) == {"intact": True}
    job.stdin.write(b"\n")
    assert job.wait() == 0, job.stderr_text
    wait_for_value(box.used_bytes, 0)


def test_c_program_is_capped_and_gets_the_drivers_own_memory(box, programs):
    serve(box, programs)
    job = start(box, programs / "gpuquota", "run", "--limit", "2GiB", "--", box.compile(TAKES_A_GIB))

    assert line(job, 0) == "0 2"
    assert box.job_bytes() == GiB + box.context_bytes
    assert box.job_bytes(field="pooled_bytes") == 0
