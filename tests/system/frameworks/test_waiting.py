"""PyTorch's calls wait for a resize or for room, but only once it has dropped its own cache."""

import pytest

from support import GiB, MiB, wait_until

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

LOOP = """
    import threading, time
    from concurrent.futures import ThreadPoolExecutor
    steps, may_end = [], threading.Event()
    def train():
        while not may_end.is_set():
            cache(1 << 30, 8)
            steps.append(1)
            time.sleep(0.5)
        return intact()
    training = ThreadPoolExecutor().submit(train)
"""


@pytest.mark.machine(gpus=[24 * GiB])
def test_training_loop_outlives_a_large_neighbour(box, torch_job):
    loop = torch_job(limit="14GiB", request="4GiB", name="loop")
    loop.hold(2 * GiB)
    loop.execute(LOOP)
    wait_until(lambda: loop.evaluate("len(steps)"), "the loop has made a step")
    large = box.puppet(limit="18GiB")
    large.alloc(17 * GiB)
    wait_until(lambda: "is waiting to borrow" in loop.stderr, "the loop waits")
    count = loop.evaluate("len(steps)")
    large.exit()
    wait_until(lambda: loop.evaluate("len(steps)") > count + 1, "the loop goes on")
    assert loop.evaluate("may_end.set() or training.result()") == 1
    assert box.job("loop")["denials"] == 0


def test_cache_is_dropped_before_each_wait_at_the_limit(box, torch_job):
    parent = torch_job(limit="4GiB", name="long", on_limit="wait")
    for setting in ("expandable_segments:False", "expandable_segments:True", "backend:cudaMallocAsync"):
        job = parent.child(context=False, PYTORCH_CUDA_ALLOC_CONF=setting)
        job.execute("sys.path[:] = path; from torch_calls import *", path=parent.evaluate("sys.path"))
        waits = parent.stderr.count("waiting for a resize")
        for size in (GiB, 2 * GiB, 3 * GiB):  # none fits in what the one before has left
            with_cache = f"with torch.cuda.stream(torch.cuda.Stream()): cache({size}, {3 * GiB // size})"
            job.execute(with_cache)
        assert job.hold(3328 * MiB) and parent.stderr.count("waiting for a resize") == waits, setting

        job.send("hold", GiB)
        wait_until(lambda: parent.stderr.count("waiting for a resize") > waits, setting)  # noqa: B023
        box.gpuquota("resize", "long", "--limit", "5GiB")
        assert job.receive() and job.intact() == 2
        job.exit()
        box.gpuquota("resize", "long", "--limit", "4GiB")
    assert box.job("long")["denials"] == 0
