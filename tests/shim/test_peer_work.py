"""A block outlasts the work that any context of the process has queued on it."""

import pytest

from support import SUCCESS, GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.machine(gpus=[16 * GiB] * 2)


def queue_copy(job, block, second):
    """Has the context `second` read the block later. Returns what waits for that and gives the bytes."""
    first = job.get("cuCtxGetCurrent")
    job.must("cuCtxSetCurrent", second)
    job.call("cuCtxEnablePeerAccess", first, 0)  # which two contexts on one card neither need nor get
    target, stream = job.get("cuMemAllocHost_v2", 6), job.get("cuStreamCreate", 1)
    job.must("cuMemcpyDtoHAsync_v2", target, block, 6, stream)
    job.must("cuCtxSetCurrent", first)

    def finish():
        assert job.call("cuStreamSynchronize", stream) == SUCCESS
        return job.evaluate("ctypes.string_at(target, 6)", target=target)

    return finish


def other_context(job, ordinal):
    job.get("cuCtxCreate_v2", 0, ordinal)
    return job.get("cuCtxPopCurrent_v2")


@pytest.mark.parametrize(
    ("variables", "ordinal"),
    [
        ({"allocator": "direct"}, 1),
        ({"allocator": "pool"}, 1),
        ({"allocator": "pool"}, 0),
        ({"allocator": "direct", "spill": "host:4GiB", "limit": 512 * MiB}, 1),
    ],
    ids=["direct", "pooled", "pooled, on the same card", "spilled"],
)
def test_free_waits_for_another_context_that_still_reads_the_block(box, start, variables, ordinal):
    box.configure('[spill]\nhost = "4GiB"')
    job = start(**{"limit": 4 * GiB} | variables)
    second, block = other_context(job, ordinal), job.alloc(512 * MiB)
    job.write(block, b"before")
    finish = queue_copy(job, block, second)
    job.free(block)
    job.write(job.alloc(512 * MiB), b"reused")
    assert finish() == b"before"


def test_block_that_was_freed_during_a_capture_waits_for_it_too(box, start):
    job = start(limit=4 * GiB, allocator="pool")
    second, block = other_context(job, 1), job.alloc(512 * MiB)
    job.write(block, b"before")
    finish = queue_copy(job, block, second)
    stream = job.get("cuStreamCreate", 1)
    job.must("cuStreamBeginCapture_v2", stream, 2)
    job.free(block)
    job.execute("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)
    wait_for_value(lambda: box.job_bytes(field="pooled_bytes"), 0)
    assert finish() == b"before"


def test_closing_a_pooled_handle_waits_for_a_copy_on_another_gpu(start):
    owner = start(limit=4 * GiB, allocator="pool")
    reader, block = start(owner), owner.alloc(32 * MiB)
    owner.write(block, b"shared")
    result, opened = reader.open_shared(owner.share(block))
    assert result == SUCCESS
    finish = queue_copy(reader, opened, other_context(reader, 1))
    reader.must("cuIpcCloseMemHandle", opened)
    assert finish() == b"shared"


def test_context_is_not_destroyed_under_a_thread_that_waits_for_it(box, start):
    job = start(limit=4 * GiB, allocator="pool")
    second, block = other_context(job, 1), job.alloc(MiB)
    with box.machine.block("cuCtxSynchronize", pid=job.pid, nth=2) as wait:
        job.execute(
            """
            from concurrent.futures import ThreadPoolExecutor
            freeing = ThreadPoolExecutor().submit(call, "cuMemFree_v2", block)
            """,
            block=block,
        )
        wait_until(lambda: wait.hits, "the free waits for the second context")
        job.send("call", "cuCtxDestroy_v2", second)
        assert not job.answered(0.3)
    assert job.receive() == job.evaluate("freeing.result()") == SUCCESS
