"""Buffers beside the job's own ballast, and beside work on another GPU."""

import pytest

import gpuquota
from support import SUCCESS, GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated

NOT_READY = 600


def test_ballast_gives_way_to_buffers_and_to_a_context_that_costs_more_than_expected(box, program, allocator):
    box.puppet(limit="1GiB").exit()
    owner, neighbour = program(), box.puppet()
    owner.execute("job = client.reserve('8GiB', hold=True, allocator=allocator)", allocator=allocator)
    neighbour.alloc(neighbour.mem_info()[0])
    box.machine.set("context_bytes", 416 * MiB)
    box.status()  # the broker sees that the card has no room to add the context to the job's share
    owner.execute("first = job.allocate(GiB)")
    assert box.used_bytes() == box.card_bytes

    with box.machine.fail("cuMemCreate", pid=owner.pid):
        owner.execute("second = job.allocate(GiB)")
    owner.execute("rest = job.allocate(6 * GiB - 416 * MiB)")
    with box.machine.fail("cuMemCreate", pid=owner.pid, times=None):
        owner.execute("second.free()")
        assert isinstance(owner.failure("job.allocate(GiB)"), gpuquota.DeviceFull)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_free_waits_for_a_copy_that_another_gpu_has_queued(program, allocator):
    owner = program(context=True)
    owner.execute(
        """
        job = client.reserve(GiB, device=0, allocator=allocator)
        buffer, first = job.allocate(32 * MiB), get("cuCtxGetCurrent")
        write(buffer.ptr, b"before")
        open_context(1)
        second, target, stream = get("cuCtxGetCurrent"), alloc(MiB), new_stream()
        must("cuMemcpyPeerAsync", target, second, buffer.ptr, first, 6, stream)
        open_context(0)
        buffer.free()
        open_context(1)
        """,
        allocator=allocator,
    )
    assert owner.evaluate("call('cuStreamSynchronize', stream), read(target, 6)") == (SUCCESS, b"before")


CAPTURE = """
job = client.reserve(GiB, device=0, name="buffers")
buffer, other = job.allocate(32 * MiB), new_stream()
open_context(ordinal)
captured = get("cuStreamCreate", flags)

def begin():
    must("cuStreamBeginCapture_v2", captured, 0)  # the global mode, which forbids the most
    open_context(0)

def end():
    return call("cuStreamEndCapture", captured, byref(c_void_p()))
"""


@pytest.mark.machine(gpus=[16 * GiB] * 2)
@pytest.mark.parametrize(
    ("ordinal", "limit", "flags"),
    [(1, "1GiB", 1), (0, "1GiB", 1), (1, None, 0)],
    ids=["on another GPU", "on its own", "with no shim, on a blocking stream"],
)
def test_buffer_that_is_freed_during_a_capture_goes_back_after_it(box, program, ordinal, limit, flags):
    owner = program(context=True, limit=limit)
    owner.execute(CAPTURE, ordinal=ordinal, flags=flags)
    owner.execute("begin(); buffer.free()")
    held_bytes = box.job_bytes("buffers")
    assert (owner.end(), held_bytes) == (SUCCESS, 32 * MiB)
    wait_for_value(lambda: box.job_bytes("buffers"), 0)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_free_on_a_busy_stream_leaves_a_capture_that_cannot_be_seen_alone(box, program):
    owner = program(context=True)
    owner.execute(CAPTURE, ordinal=1, flags=1)
    owner.execute("open_context(0); write_later(buffer.ptr, b'late', other); begin()")
    with (
        box.machine.block("cuEventSynchronize", pid=owner.pid) as waits,
        box.machine.fail("cuEventQuery", result=NOT_READY, pid=owner.pid, times=None),
    ):
        owner.execute("buffer.free(other)")
        wait_until(lambda: waits.hits, "a thread waits for the stream")
    wait_for_value(lambda: box.job_bytes("buffers"), 0)
    assert owner.end() == SUCCESS
