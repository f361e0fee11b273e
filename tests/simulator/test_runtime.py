"""Functions of the stand-in runtimes that the frameworks import, and whose effect their tests cannot see."""

import pytest

from support import GiB, MiB

pytestmark = pytest.mark.simulated

NO_KERNEL_IMAGE, UPDATE_FAILURE = 209, 910

RUNTIME = """
    from ctypes import CDLL, byref, c_int, c_uint64

    runtime = CDLL(f"libcudart.so.{major}")

    def copy_box(to, to_device, source, source_device, pitch, rows, corner, extent):
        sides = [0, *corner, source, pitch, pitch, rows, source_device]
        sides += [0, 0, 0, 0, to, extent[0], extent[0], extent[1], to_device]
        return runtime.cudaMemcpy3DPeerAsync((c_uint64 * 21)(*sides, *extent), None)

    def update(executable, graph):
        return runtime.cudaGraphExecUpdate(c_uint64(executable), c_uint64(graph), (c_uint64 * 3)())

    def occupancy(threads, shared_bytes):
        blocks = c_int()
        query = runtime.cudaOccupancyMaxActiveBlocksPerMultiprocessor
        return query(byref(blocks), b"any kernel", threads, c_uint64(shared_bytes)), blocks.value
"""


@pytest.fixture(params=[12, 13])
def job(request, client):
    puppet = client()
    puppet.execute(RUNTIME, major=request.param)
    return puppet


@pytest.mark.machine(gpus=[GiB, GiB])
def test_box_is_copied_between_cards(job):
    source = job.cu("cuMemAlloc", MiB)
    job.put(source, b"abcd" + b"efgh" + b"ijkl" + b"mnop" + b"qrst" + b"uvwx")  # 2 layers of 3 rows
    job.open_context(1)
    target = job.cu("cuMemAlloc", MiB)
    assert job.copy_box(target, 1, source, 0, pitch=4, rows=3, corner=(1, 1, 0), extent=(2, 2, 2)) == 0
    assert job.fetch(target, 9) == b"fgjkrsvw\0"


def test_executable_is_updated_only_from_a_graph_of_its_shape(job):
    block, stream = job.cu("cuMemAlloc", MiB), job.cu("cuStreamCreate", 0)

    def fills(*values):
        job.begin_capture(stream)
        for value in values:
            job.cu("cuMemsetD8Async", block, value, 1, stream)
        return job.cu("cuStreamEndCapture", stream)

    executable = job.cu("cuGraphInstantiate", fills(1), 0)
    assert [job.update(executable, graph) for graph in (fills(2), fills(3, 4))] == [0, UPDATE_FAILURE]
    job.cu("cuGraphLaunch", executable, stream)
    assert job.fetch(block, 1) == b"\2"


def test_kernel_has_an_occupancy_only_where_kernels_are_skipped(box, job):
    assert job.occupancy(256, 0)[0] == NO_KERNEL_IMAGE
    box.machine.set("kernels", "skip")
    assert [job.occupancy(256, 0), job.occupancy(256, 40 << 10)] == [(0, 8), (0, 4)]
