"""Spreading, priorities and time limits, through real processes."""

import signal

import pytest

from support import GiB, wait_for_value, wait_until
from support.box import GPUQUOTA

pytestmark = pytest.mark.simulated


def start(box, name, *flags):
    job = box.start(GPUQUOTA, "run", "--name", name, *flags, "--", "sleep", "600")
    wait_until(lambda: name in states(box), f"{name} has reached the broker")
    return job


def states(box):
    return {job["name"]: job["state"] for job in box.status()["jobs"]}


@pytest.mark.machine(gpus=[16 * GiB] * 4)
@pytest.mark.parametrize(("placement", "indexes"), [(None, [0, 1, 2, 3]), ("pack", [0, 0, 0, 0])])
def test_four_jobs_get_a_card_each_unless_told_to_pack(box, placement, indexes):
    jobs = [box.puppet(limit="4GiB", gpus=1, placement=placement, allocator="direct") for _ in range(4)]
    cards = [box.machine.process_bytes(index) for index in range(4)]
    assert [next(at for at, pids in enumerate(cards) if job.pid in pids) for job in jobs] == indexes


@pytest.mark.slow
def test_prioritized_job_starts_before_an_earlier_one(box):
    box.serve()
    running = start(box, "running", "--limit", "16GiB")
    for name in ("early", "late"):
        start(box, name, "--limit", "16GiB")
    box.gpuquota("prioritize", "late", "high")
    running.terminate()
    wait_for_value(lambda: states(box), {"early": "waiting", "late": "running"})


@pytest.mark.slow
def test_job_is_told_of_its_time_limit_and_stopped(box):
    under_run = box.start(GPUQUOTA, "run", "--limit", "1GiB", "--time-limit", "1s", "--", "sleep", "600")
    by_variable = box.puppet(limit="1GiB", time_limit="3s").process
    for process, seconds in ((under_run, 1), (by_variable, 3)):
        assert process.wait() == -signal.SIGTERM
        assert f"is being stopped by its time limit of {seconds}s" in process.stderr_text
