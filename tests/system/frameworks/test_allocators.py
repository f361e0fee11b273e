"""The limit under each of PyTorch's three allocators, and its cache given up to a job that waits."""

import signal

import pytest

from support import GiB, MiB, wait_until

pytestmark = pytest.mark.frameworks

SETTINGS = {"native": None, "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
BLOCK = 256 * MiB


@pytest.fixture(params=SETTINGS)
def settings(request):
    return {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS[request.param]}


def test_limit_holds_and_memory_comes_back(box, torch_job, settings, allocator):
    # Room for six blocks, and for the rounding of each allocator, but not for seven.
    limit = box.context_bytes + 6 * BLOCK + BLOCK // 2
    job = torch_job(limit=limit, allocator=allocator, **settings)
    free_at_first, total = job.free_and_total()
    assert total == job.evaluate("torch.cuda.get_device_properties(0).total_memory") == limit
    assert free_at_first == box.about(limit - box.context_bytes)
    soon_seconds = 10 if box.slack_bytes else 1  # a real driver's time is not ours to bound

    def job_bytes(is_pooled):
        return box.used_bytes() - (box.context_bytes if is_pooled else 0)  # the holder's is the broker's

    assert job.fill(BLOCK) == 6
    is_pooled = box.job_bytes(field="pooled_bytes") > 0
    assert is_pooled == (allocator == "pool" and not settings["PYTORCH_CUDA_ALLOC_CONF"])
    assert limit - BLOCK < job_bytes(is_pooled) <= limit + box.slack_bytes
    assert job.free_and_total()[0] < BLOCK
    assert job.intact() == 6

    # PyTorch answers the first refusal by dropping its cache, and the second try must succeed.
    job.drop()
    assert job.hold(6 * BLOCK) and job.intact() == 1
    assert job_bytes(is_pooled) <= limit + box.slack_bytes

    job.drop()
    job.empty_cache()
    wait_until(
        lambda: job_bytes(is_pooled) <= box.context_bytes + box.slack_bytes,
        "the cache is back on the card",
        soon_seconds,
    )
    wait_until(
        lambda: job.free_and_total()[0] == box.about(free_at_first), "the job is told so", soon_seconds
    )

    assert job.fill(BLOCK) == 6
    job.signal(signal.SIGKILL)
    wait_until(lambda: not job.alive(), "the kernel has ended the process")
    wait_until(
        lambda: job_bytes(is_pooled) <= box.slack_bytes,
        "a killed job's memory is back on the card",
        soon_seconds,
    )


@pytest.mark.simulated
def test_job_that_has_cached_12_gib_gives_way_to_one_that_waits(box, torch_job, settings):
    job = torch_job(request="2GiB", limit="14GiB", name="cached", **settings)
    assert job.fill(BLOCK, most=4) == 4
    job.cache(GiB, 12)
    assert box.used_bytes() >= 13 * GiB

    waiter = box.puppet(limit="8GiB", context=False)
    waiter.send("open_context")
    wait_until(waiter.answered, "the waiting job is admitted", 2)
    waiter.receive()
    waiter.alloc(8 * GiB - box.context_bytes)

    assert job.reserved_bytes() < 2 * GiB
    assert job.intact() == 4
    assert job.hold(BLOCK)


def test_capture_survives_an_allocation_and_a_request_to_give_back(box, torch_job, allocator):
    job = torch_job(request="2GiB", limit="6GiB", name="capturing", allocator=allocator)
    assert job.hold(BLOCK)
    job.cache(GiB, 3)
    job.begin_capture(BLOCK)
    reserved = job.reserved_bytes()
    assert reserved >= 3 * GiB + 2 * BLOCK

    box.gpuquota("reclaim", "capturing", check=False)  # it waits for the job, which must not answer yet
    assert job.reserved_bytes() == reserved
    assert job.end_capture_and_replay()

    wait_until(lambda: job.reserved_bytes() < GiB, "the cache is dropped after the capture")
    assert job.intact() == 1
