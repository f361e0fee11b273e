"""Giving back PyTorch's cache must not stop a job whose queued work waits for its next launch."""

import pytest

from support import GiB, MiB, wait_for_value, wait_until

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

BLOCK = 256 * MiB

# Like a collective, this work ends only after the program has done more.
POST_WORK = """
import threading
awaited, may_end = threading.Event(), threading.Event()
work = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: awaited.set() or may_end.wait(60) and None)
must("cuLaunchHostFunc", get("cuStreamCreate", 1), work, 0)
"""
COUNT_PRESSURE = "import gpuquota; asked = []; gpuquota.on_pressure(lambda: asked.append(1))"


def test_program_allocates_while_our_thread_waits_for_its_work(box, torch_job, allocator):
    job = torch_job(request="1GiB", limit="8GiB", name="cached", allocator=allocator)
    job.cache(BLOCK, 8)
    job.execute(POST_WORK)
    box.gpuquota("reclaim", "cached", check=False)
    wait_until(lambda: job.evaluate("awaited.is_set()"), "our thread waits for the work")
    job.send("hold", BLOCK)
    assert job.answered(20) and job.receive()
    job.execute("may_end.set()")
    wait_for_value(job.reserved_bytes, BLOCK)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_rank_or_process_on_two_gpus_keeps_its_cache_until_it_asks(box, torch_job):
    parent = torch_job(request="1GiB", limit="8GiB", name="cached")
    fake_group = """
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    """
    kinds = [
        ({"WORLD_SIZE": "2"}, ""),
        ({}, fake_group),
        ({}, "torch.empty(1, device='cuda:1')"),
        ({}, ""),  # it sees both GPUs, but uses one
    ]
    jobs = [parent.child("fork", context=False, **variables) for variables, _ in kinds]
    for job, (_, prelude) in zip(jobs, kinds, strict=True):
        job.execute(prelude)
        job.execute(COUNT_PRESSURE)
        job.cache(BLOCK, 2)
    box.gpuquota("reclaim", "cached", check=False)
    wait_until(lambda: all(job.evaluate("asked") for job in jobs), "every process has run its callbacks")
    assert [job.reserved_bytes() for job in jobs] == [2 * BLOCK] * 3 + [0]
    assert parent.stderr.count("keeps PyTorch's cache") == 3

    for job in jobs:
        job.execute("gpuquota.on_pressure(torch.cuda.empty_cache)")
    box.gpuquota("reclaim", "cached", check=False)
    wait_for_value(lambda: [job.reserved_bytes() for job in jobs], [0] * 4)
