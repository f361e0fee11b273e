"""Borrowing, resizing and stopping, with real processes."""

import signal

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated


def test_borrower_is_told_what_it_can_get_and_gives_way_to_a_waiting_job(box, allocator):
    owner = box.puppet(limit="4GiB", allocator="direct")
    borrower = box.puppet(limit="16GiB", request="2GiB", allocator=allocator)
    assert borrower.mem_info() == (12 * GiB - 256 * MiB, 16 * GiB)
    kept = borrower.alloc(GiB)
    borrower.write(kept, b"still here")
    cache = borrower.alloc(borrower.mem_info()[0])
    owner.alloc(3840 * MiB)
    borrower.execute(
        """
        import gpuquota
        context = get("cuCtxGetCurrent")
        def unload(*_):
            must("cuCtxSetCurrent", context)
            free(cache)
        gpuquota.on_pressure(unload)
        """,
        cache=cache,
    )

    box.puppet(limit="8GiB", allocator=allocator).alloc(7936 * MiB)
    assert borrower.read(kept, 10) == b"still here"
    assert borrower.try_alloc(14 * GiB)[0] == OUT_OF_MEMORY  # for what it has had, it would wait
    assert "cannot borrow more" in borrower.stderr


def test_lowered_limit_takes_nothing_and_a_raised_one_is_there_at_once(box, allocator):
    job = box.puppet(limit="4GiB", name="train", allocator=allocator)
    block = job.alloc(2 * GiB)
    job.write(block, b"intact")
    box.gpuquota("resize", "train", "--limit", "1GiB")
    assert job.mem_info() == (0, GiB)
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY and job.read(block, 6) == b"intact"

    job.free(block)
    wait_for_value(job.mem_info, (768 * MiB, GiB))
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    box.gpuquota("resize", "train", "--limit", "8GiB")
    assert job.try_alloc(7936 * MiB)[0] == SUCCESS


def test_orphans_stay_charged_until_the_job_is_stopped_by_name(box, allocator):
    parent = box.puppet(limit="4GiB", name="server", allocator=allocator, context=False)
    child = parent.child()
    child.alloc(3 * GiB)
    parent.signal(signal.SIGKILL)
    wait_for_value(lambda: box.job()["state"], "orphaned")
    assert box.job_bytes() == 3328 * MiB

    box.gpuquota("stop", "server")
    assert not child.alive() and box.status()["jobs"] == []
    wait_until(lambda: box.used_bytes() <= box.context_bytes, "only the holder is left")


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_second_gpu_is_refused_to_a_job_with_one_and_run_waits_for_both(box):
    job = box.puppet(limit="12GiB")
    other = box.puppet(limit="12GiB", CUDA_VISIBLE_DEVICES="1")
    assert job.try_open(1) == OUT_OF_MEMORY and "gpuquota run --gpus 2" in job.stderr

    both = box.start("gpuquota", "run", "--limit", "8GiB", "--gpus", "2", "--", "true")
    wait_until(lambda: "is waiting" in both.stderr_text)
    job.exit()
    wait_for_value(lambda: [gpu["granted_bytes"] for gpu in box.status()["gpus"]], [0, 12 * GiB])
    other.exit()
    assert both.wait() == 0


def test_interrupt_leaves_the_queue_and_wait_bounds_it(box):
    box.puppet(limit="16GiB", name="first")
    waiting = box.start("gpuquota", "run", "--limit", "1GiB", "--", "true")
    wait_until(lambda: "is waiting" in waiting.stderr_text)
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait() != 0

    bounded = box.puppet(limit="1GiB", wait="200ms", context=False)
    assert bounded.try_open() == OUT_OF_MEMORY and "within 0.2s" in bounded.stderr
    bounded.exit()
    wait_for_value(lambda: [job["name"] for job in box.status()["jobs"]], ["first"])
