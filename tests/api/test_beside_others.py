"""Buffers beside the job's own ballast, and beside work on another GPU."""

import pytest

import gpuquota
from support import SUCCESS, GiB, MiB

pytestmark = pytest.mark.simulated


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
