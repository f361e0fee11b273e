"""Ordering, capture and graphs."""

import pytest

from support import GiB, MiB, wait_for_value

pytestmark = pytest.mark.simulated
CONTEXT = 256 * MiB
NON_BLOCKING = 1


def test_work_happens_only_when_something_waits_for_it(client):
    job = client()
    block, pinned = job.cu("cuMemAlloc", 4096), job.cu("cuMemHostAlloc", 4096, 0)
    one, other = job.cu("cuStreamCreate", NON_BLOCKING), job.cu("cuStreamCreate", NON_BLOCKING)
    job.cu("cuMemsetD8Async", block, 1, 4, one)
    assert job.fetch(block, 4) == b"\0\0\0\0"

    event = job.cu("cuEventCreate", 0)
    job.cu("cuEventRecord", event, one)
    job.cu("cuMemsetD8Async", block, 2, 4, one)
    job.cu("cuStreamWaitEvent", other, event, 0)
    job.cu("cuMemcpyDtoHAsync", pinned, block, 4, other)
    assert job.peek(pinned, 4) == b"\0\0\0\0"
    job.cu("cuStreamSynchronize", other)
    assert job.peek(pinned, 4) == b"\1\1\1\1"
    assert [job.result("cuStreamQuery", one) for _ in range(2)] == ["NOT_READY", "SUCCESS"]
    assert job.fetch(block, 4) == b"\2\2\2\2"

    job.cu("cuMemsetD16Async", block, 0x0304, 2, job.cu("cuStreamCreate", 0))
    assert job.fetch(block, 4) == b"\4\3\4\3", "the legacy stream waits for blocking streams"


def test_prompt_host_function_runs_by_itself_after_the_work_before_it(box, client):
    job = client()
    stream, pinned = job.cu("cuStreamCreate", NON_BLOCKING), job.cu("cuMemHostAlloc", 4096, 0)

    def queue_fill_and_copy(value):
        job.cu("cuMemsetD8Async", pinned, value, 1, stream)
        job.queue_copy_on_host(stream, pinned + 1, pinned)

    queue_fill_and_copy(1)
    assert (job.result("cuStreamQuery", stream), job.peek(pinned, 2)) == ("NOT_READY", b"\0\0")
    job.cu("cuStreamSynchronize", stream)
    assert job.peek(pinned, 2) == b"\1\1"

    box.machine.set("host_functions", "prompt")
    queue_fill_and_copy(2)
    job.cu("cuMemsetD8Async", pinned, 3, 1, stream)
    wait_for_value(lambda: job.peek(pinned, 2), b"\2\2")
    assert job.result("cuStreamQuery", stream) == "NOT_READY", "later work still waits"


def test_free_waits_for_work_on_a_block_but_not_on_pool_memory(client):
    job = client()
    stream, pinned = job.cu("cuStreamCreate", NON_BLOCKING), job.cu("cuMemHostAlloc", 4096, 0)
    block = job.cu("cuMemAlloc", 4096)
    job.put(block, b"kept")
    job.cu("cuMemcpyDtoHAsync", pinned, block, 4, stream)
    job.cu("cuMemFree", block)
    assert job.peek(pinned, 4) == b"kept"

    pooled = job.cu("cuMemAllocAsync", 4096, stream)
    job.cu("cuMemsetD8Async", pooled, ord("x"), 4, stream)
    job.cu("cuMemFree", pooled)
    assert job.cu("cuMemAllocAsync", 4096, 0) == pooled
    job.put(pooled, b"mine")
    job.cu("cuCtxSynchronize")
    assert job.fetch(pooled, 4) == b"xxxx"


def test_queued_work_on_unmapped_memory_ruins_the_context(client):
    job = client()
    handle = job.create(2 * MiB)
    pointer = job.map_all(handle, 2 * MiB)
    job.cu("cuMemsetD8Async", pointer, 1, 4, 0)
    job.cu("cuMemUnmap", pointer, 2 * MiB)
    job.cu("cuMemRelease", handle)
    assert job.result("cuCtxSynchronize") == job.result("cuMemAlloc", MiB) == "ILLEGAL_ADDRESS"


def test_captured_allocation_belongs_to_the_graph_and_not_to_the_pool(box, client):
    job = client()
    stream, pool = job.cu("cuStreamCreate", 0), job.make_pool(32 * MiB, shared=False)
    output = job.cu("cuMemAlloc", 2 * MiB)
    job.begin_capture(stream)
    scratch = job.cu("cuMemAllocFromPoolAsync", 100 * MiB, pool, stream)
    job.cu("cuMemsetD8Async", scratch, 7, 2, stream)
    job.cu("cuMemcpyDtoDAsync", output, scratch, 2, stream)
    job.cu("cuMemFreeAsync", scratch, stream)
    executable = job.cu("cuGraphInstantiate", job.cu("cuStreamEndCapture", stream), 0)
    assert (job.fetch(output, 2), box.used_bytes()) == (b"\0\0", CONTEXT + 2 * MiB)
    for _ in range(2):
        job.cu("cuGraphLaunch", executable, stream)
    job.cu("cuDeviceGraphMemTrim", 0)
    assert (job.fetch(output, 2), box.used_bytes()) == (b"\7\7", CONTEXT + 102 * MiB)
    assert job.pool_figure(pool, "RESERVED_MEM_CURRENT") == 0
    job.cu("cuDeviceGraphMemTrim", 0)
    assert box.used_bytes() == CONTEXT + 2 * MiB


def test_unsafe_calls_spoil_a_capture_unless_the_thread_is_relaxed(client):
    job = client()
    stream, pool = job.cu("cuStreamCreate", 0), job.cu("cuDeviceGetDefaultMemPool", 0)
    pooled = job.cu("cuMemAllocAsync", MiB, stream)
    assert job.attempt("add_fill", job.cu("cuGraphCreate", 0), pooled) == "INVALID_VALUE"

    def during_capture(*call):
        job.begin_capture(stream)
        return job.attempt(*call), job.result("cuStreamEndCapture", stream)

    spoiled = ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")
    assert during_capture("cu", "cuMemsetD8Async", pooled, 0, 4, stream) == ("SUCCESS", "SUCCESS")
    assert during_capture("cu", "cuMemAlloc", MiB) == spoiled
    assert during_capture("pool_figure", pool, "USED_MEM_CURRENT") == spoiled
    assert during_capture("cu", "cuMemFreeAsync", pooled, stream) == ("INVALID_VALUE", spoiled[1])
    assert during_capture("put", pooled, b"x") == ("STREAM_CAPTURE_IMPLICIT", spoiled[1])
    job.relax()
    assert during_capture("cu", "cuMemAlloc", MiB) == ("SUCCESS", "SUCCESS")
    assert during_capture("cu", "cuCtxSynchronize") == spoiled


def test_capture_follows_events_into_other_streams_which_must_join(client):
    job = client()
    first, second = job.cu("cuStreamCreate", 0), job.cu("cuStreamCreate", 0)
    block, event = job.cu("cuMemAlloc", 16), job.cu("cuEventCreate", 0)

    def fork():
        job.begin_capture(first)
        job.cu("cuEventRecord", event, first)
        job.cu("cuStreamWaitEvent", second, event, 0)
        job.cu("cuMemsetD8Async", block, 9, 1, second)

    fork()
    assert job.result("cuStreamEndCapture", first) == "STREAM_CAPTURE_UNJOINED"
    fork()
    job.cu("cuEventRecord", event, second)
    job.cu("cuStreamWaitEvent", first, event, 0)
    job.cu("cuGraphLaunch", job.cu("cuGraphInstantiate", job.cu("cuStreamEndCapture", first), 0), first)
    assert job.fetch(block, 1) == b"\x09"


def test_allocation_node_holds_memory_from_launch_until_freed_and_trimmed(box, client):
    job = client()
    graph = job.cu("cuGraphCreate", 0)
    pointer = job.add_allocation(graph, 512 * MiB)
    executable = job.cu("cuGraphInstantiate", graph, 0)
    job.cu("cuGraphLaunch", executable, 0)
    assert job.result("cuGraphLaunch", executable, 0) == "INVALID_VALUE"
    job.cu("cuGraphExecDestroy", executable)
    job.cu("cuGraphDestroy", graph)
    job.put(pointer, b"alive")
    job.cu("cuMemFree", pointer)
    assert (box.used_bytes(), job.graph_figure("USED_MEM_CURRENT")) == (CONTEXT + 512 * MiB, 512 * MiB)
    job.cu("cuDeviceGraphMemTrim", 0)
    assert (box.used_bytes(), job.graph_figure("USED_MEM_CURRENT")) == (CONTEXT, 0)

    graph = job.cu("cuGraphCreate", 0)
    job.add_allocation(graph, 16 * GiB)
    assert job.result("cuGraphUpload", job.cu("cuGraphInstantiate", graph, 0), 0) == "OUT_OF_MEMORY"


def test_unfinished_graphs_share_memory_only_within_a_stream(box, client):
    job = client()
    one, other, third = (job.cu("cuStreamCreate", NON_BLOCKING) for _ in range(3))
    for size, stream in [(GiB, one), (512 * MiB, one)]:
        job.cu("cuGraphLaunch", job.scratch_graph(size), stream)
    assert box.used_bytes() == CONTEXT + GiB
    job.cu("cuGraphLaunch", job.scratch_graph(256 * MiB), other)
    assert box.used_bytes() == CONTEXT + 1280 * MiB
    job.cu("cuStreamSynchronize", one)
    job.cu("cuGraphLaunch", job.scratch_graph(GiB), third)
    assert box.used_bytes() == CONTEXT + 1280 * MiB
