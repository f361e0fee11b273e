"""Allocation nodes take memory when their graph is uploaded or launched, and keep it until a trim."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB
from support.hooks import CONTEXT, LIMIT, held, start_job, used

pytestmark = pytest.mark.simulated

AUTO_FREE, UPLOAD = 1, 2


def test_a_nodes_memory_is_charged_from_launch_to_trim(box, allocator):
    job = start_job(box, allocator=allocator)
    graph, (pointer,) = job.graph(512 * MiB)
    executable = job.instantiate(graph)
    assert used(job) == CONTEXT
    assert job.try_launch(executable) == SUCCESS
    assert used(job) == held(box, job) == 768 * MiB
    assert job.call("cuMemFree_v2", pointer) == SUCCESS
    assert used(job) == held(box, job) == 768 * MiB
    job.must("cuDeviceGraphMemTrim", 0)
    assert box.job_bytes() == held(box, job) == CONTEXT

    assert job.try_launch(job.instantiate(job.graph(4 * GiB)[0])) == OUT_OF_MEMORY
    assert used(job) == held(box, job) == CONTEXT


def test_no_way_to_instantiate_or_run_a_graph_passes_the_limit(box):
    job = start_job(box, allocator="direct")
    for suffix in ["", "_v2", "WithFlags", "WithParams", "WithParams_ptsz"]:
        executable = job.instantiate(job.graph(2 * GiB, 2 * GiB, -1, -2)[0], f"cuGraphInstantiate{suffix}")
        for name in ["cuGraphLaunch", "cuGraphLaunch_ptsz", "cuGraphUpload", "cuGraphUpload_ptsz"]:
            assert job.try_launch(executable, name=name) == OUT_OF_MEMORY, (suffix, name)
    assert job.try_launch(job.instantiate(job.parent_of(job.graph(4 * GiB)[0]))) == OUT_OF_MEMORY
    assert box.machine.peak_bytes(0) == CONTEXT


@pytest.mark.parametrize("name", ["cuGraphInstantiateWithParams", "cuGraphInstantiateWithParams_ptsz"])
@pytest.mark.slow
def test_an_upload_during_instantiation_is_charged(box, name):
    job = start_job(box, allocator="direct")
    assert job.try_instantiate(job.graph(4 * GiB)[0], name, UPLOAD) == (OUT_OF_MEMORY, 0)
    job.instantiate(job.graph(GiB)[0], name, UPLOAD)
    assert box.job_bytes() == held(box, job) == box.machine.peak_bytes(0) == CONTEXT + GiB


def test_graphs_that_reuse_memory_run_again_and_again_at_the_limit(box):
    job = start_job(box, allocator="direct")
    in_turn = job.instantiate(job.graph(3 * GiB, -1, 3 * GiB, -2)[0])
    freed_on_launch = job.instantiate(job.graph(512 * MiB)[0], flags=AUTO_FREE)
    another = job.instantiate(job.graph(3 * GiB, -1)[0])
    for executable in [in_turn, freed_on_launch, another] * 3:
        assert job.try_launch(executable) == SUCCESS
    assert used(job) == held(box, job) == box.machine.peak_bytes(0) == CONTEXT + 3584 * MiB
    assert box.job()["denials"] == 0


def test_a_graph_waits_for_the_memory_of_one_that_is_unfinished_in_another_stream(box):
    job = start_job(box, allocator="direct")
    launches = [(job.instantiate(job.graph(3 * GiB, -1)[0]), job.stream()) for _ in range(2)]
    for executable, stream in launches * 2:
        job.must("cuGraphLaunch", executable, stream)  # and nothing waits for it
        assert box.machine.peak_bytes(0) == CONTEXT + 3 * GiB
    assert box.job()["denials"] == 0


@pytest.mark.slow
def test_a_relaunch_is_refused_once_another_graph_has_its_memory(box):
    job = start_job(box, allocator="direct")
    first = job.instantiate(job.graph(3 * GiB, -1)[0])
    assert job.try_launch(first) == SUCCESS
    graph, (pointer,) = job.graph(3 * GiB)
    assert job.try_launch(job.instantiate(graph)) == SUCCESS
    job.write(pointer, b"kept")
    assert job.try_launch(first) == OUT_OF_MEMORY
    assert used(job) == held(box, job) == CONTEXT + 3 * GiB
    assert job.read(pointer, 4) == b"kept"


@pytest.mark.slow
def test_unused_graph_memory_gives_way_to_a_block(box, allocator):
    job = start_job(box, allocator=allocator)
    executable = job.instantiate(job.graph(3 * GiB, -1)[0])
    job.must("cuGraphLaunch", executable, job.stream())  # and nothing waits for it
    block = job.alloc(3 * GiB)
    assert job.try_launch(executable) == OUT_OF_MEMORY
    job.free(block)
    assert job.try_launch(executable) == SUCCESS


@pytest.mark.parametrize("suffix", ["", "_ptsz"])
@pytest.mark.slow
def test_a_captured_allocation_is_charged_at_launch(box, allocator, suffix):
    job = start_job(box, allocator=allocator)
    stream = job.stream()

    def capture(size):
        job.begin_capture(stream)
        job.free_async(job.alloc_async(size, stream, suffix=suffix), stream, suffix)
        return job.instantiate(job.end_capture(stream))

    small, large = capture(GiB), capture(LIMIT)
    assert used(job) == CONTEXT
    assert job.try_launch(small, stream) == SUCCESS
    assert used(job) == held(box, job) == CONTEXT + GiB
    assert job.try_launch(large, stream) == OUT_OF_MEMORY


@pytest.mark.slow
def test_a_denial_and_its_trims_leave_a_capture_valid(box, allocator):
    job = start_job(box, allocator=allocator)
    job.keep_everything(job.default_pool())
    job.free_async(job.alloc_async(GiB))
    assert job.try_launch(job.instantiate(job.graph(GiB, -1)[0])) == SUCCESS
    job.free_async(job.alloc_async(MiB))
    stream = job.stream()
    job.begin_capture(stream)
    pointer = job.alloc_async(MiB, stream)
    assert job.try_create(LIMIT)[0] == OUT_OF_MEMORY
    assert job.try_create(2 * GiB)[0] == SUCCESS
    job.free_async(pointer, stream)
    assert job.try_launch(job.instantiate(job.end_capture(stream)), stream) == SUCCESS


@pytest.mark.machine(gpus=[16 * GiB, 16 * GiB])
@pytest.mark.slow
def test_each_node_is_charged_to_its_own_gpu(box):
    job = start_job(box, allocator="direct")
    job.open_context(1)
    assert job.try_launch(job.instantiate(job.graph(GiB, 4 * GiB, ordinals=[0, 1])[0])) == OUT_OF_MEMORY
    assert box.job_bytes() == 2 * CONTEXT
    assert job.try_launch(job.instantiate(job.graph(GiB, 3 * GiB, ordinals=[0, 1])[0])) == SUCCESS
    ledger = {gpu["uuid"]: gpu["used_bytes"] for gpu in box.job()["gpus"]}
    assert ledger == {box.machine.uuid(0): CONTEXT + GiB, box.machine.uuid(1): CONTEXT + 3 * GiB}
    assert [held(box, job, index=index) for index in (0, 1)] == [CONTEXT + GiB, CONTEXT + 3 * GiB]
