"""Many users' jobs at once, through `run`, on two cards."""

import json
import subprocess

import pytest

from support import GiB, wait_until

# Fills its request to the byte, by what it is told is free, and notes when it held it.
WORKER = r"""
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
int main(int argc, char **argv) {
    if (argc != 2) return 4;
    CUcontext context;
    CUdeviceptr block;
    size_t free_bytes, total_bytes;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (cuMemGetInfo(&free_bytes, &total_bytes) || total_bytes - free_bytes != 256 << 20) return 2;
    if (cuMemAlloc(&block, 64 << 20) || cuMemAlloc(&block, free_bytes - (64 << 20))) return 3;
    double began = now();
    usleep(1000 * atoi(argv[1]));
    printf("[%f, %f]\n", began, now());
}
"""


def most_at_once(spans):
    steps = [step for began, ended, size in spans for step in ((began, size), (ended, -size))]
    total = most = 0
    for _, change in sorted(steps):
        total += change
        most = max(most, total)
    return most


@pytest.mark.slow
@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_forty_jobs_of_four_users_all_finish_within_their_quotas(box):
    program = box.compile(WORKER)
    box.share()
    box.configure('[defaults]\nquota = "16GiB"\n[groups.students]\nquota = "20GiB"')
    box.serve(user="service")
    sizes = [16 if number == 4 else (1, 2, 3, 6, 1, 4, 9)[number % 7] for number in range(40)]
    jobs = [
        box.start("gpuquota", "run", "--limit", f"{size}GiB", "--", program, 1000, user=f"user{number % 4}")
        for number, size in enumerate(sizes)
    ]
    assert [job.wait() for job in jobs] == [0] * 40, [job.stderr_text for job in jobs if job.returncode]

    spans = [(*json.loads(job.stdout_text), size) for job, size in zip(jobs, sizes, strict=True)]
    assert all(most_at_once(spans[user::4]) <= 16 for user in range(4))
    assert most_at_once(spans[2::4] + spans[3::4]) <= 20
    assert 16 < most_at_once(spans) <= 32
    assert any("is waiting" in job.stderr_text for job in jobs)
    wait_until(lambda: box.used_bytes(0) == box.used_bytes(1) == 0, "the cards are empty")


@pytest.mark.simulated
def test_whole_card_job_is_not_starved_by_a_stream_of_small_ones(box):
    def run(size, name):
        command = ("gpuquota", "run", "--limit", size, "--name", name, "--", "sh", "-c", "echo started; cat")
        job = box.start(*command, options={"stdin": subprocess.PIPE})
        wait_until(lambda: job.stdout_text or "is waiting" in job.stderr_text)
        return job

    running, whole = run("2GiB", "small"), run("16GiB", "whole")
    # Each small job ends only when the next has come, so the card is never empty by itself.
    for may_pass in (True, True, True, False):
        following = run("2GiB", "small")
        assert bool(following.stdout_text) == may_pass
        running.stdin.close()
        running = following
    wait_until(lambda: whole.stdout_text)
    assert 'behind job "whole"' in following.stderr_text
    whole.stdin.close()
    following.stdin.close()
    assert following.wait() == 0
