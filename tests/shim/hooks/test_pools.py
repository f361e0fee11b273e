"""Stream-ordered memory: a pool is charged by what it has reserved."""

import pytest

from support import INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value
from support.hooks import CONTEXT, LIMIT, equip, held, pass_descriptor, start_job, used, wait_for_ledger

pytestmark = pytest.mark.simulated

HOST, HOST_NUMA = 2, 3


@pytest.mark.parametrize("suffix", ["", "_ptsz"])
def test_what_a_pool_keeps_stays_charged_until_it_is_trimmed(box, allocator, suffix):
    job = start_job(box, allocator=allocator)
    pool = job.keep_everything(job.default_pool())
    pointer = job.alloc_async(3 * GiB, suffix=suffix)
    assert used(job) == held(box, job) == 3328 * MiB
    assert job.try_async(GiB, suffix=suffix)[0] == OUT_OF_MEMORY
    job.free_async(pointer, suffix=suffix)
    job.must("cuCtxSynchronize")
    assert used(job) == held(box, job) == box.job_bytes() == 3328 * MiB

    job.free_async(job.alloc_async(3 * GiB, suffix=suffix), suffix=suffix)
    job.must("cuCtxSynchronize")
    assert job.pool_reserved(pool) == 3 * GiB
    job.must("cuMemPoolTrimTo", pool, 0)
    assert box.job_bytes() == held(box, job) == CONTEXT


@pytest.mark.slow
def test_small_allocations_are_charged_by_the_chunk_that_holds_them(box):
    job = start_job(box)
    for _ in range(5):
        job.alloc_async(MiB)
    assert used(job) == held(box, job) == CONTEXT + 32 * MiB


@pytest.mark.slow
def test_release_inside_a_synchronise_shows_in_the_next_query(box):
    job = start_job(box)
    job.execute("""
        def cycle(size):
            free_async(alloc_async(size))
            sync()
            return mem_info()[0]
    """)
    assert job.cycle(GiB) == LIMIT - CONTEXT


@pytest.mark.slow
def test_release_inside_a_synchronise_reaches_the_ledger_with_no_further_call(box):
    job = start_job(box)
    job.free_async(job.alloc_async(GiB))
    assert box.job_bytes() == CONTEXT + GiB
    job.sync()
    wait_for_ledger(box, CONTEXT)


@pytest.mark.parametrize("synchronised", [True, False])
@pytest.mark.slow
def test_a_pool_gives_way_before_another_kind_of_memory_is_refused(box, allocator, synchronised):
    job = start_job(box, allocator=allocator)
    job.keep_everything(job.default_pool())
    job.free_async(job.alloc_async(3 * GiB))
    if synchronised:
        job.sync()
    assert job.try_alloc(3 * GiB)[0] == SUCCESS
    assert box.job()["denials"] == 0


def test_a_pool_gives_way_to_another_process_of_the_job(box, allocator):
    job = start_job(box, allocator=allocator)
    sibling = job.child()
    job.keep_everything(job.default_pool())
    job.free_async(job.alloc_async(3 * GiB))
    job.sync()
    assert sibling.try_alloc(3 * GiB)[0] == SUCCESS
    assert held(box, job) == CONTEXT


@pytest.mark.slow
def test_memory_freed_on_one_stream_serves_another_at_the_limit(box):
    job = start_job(box, allocator="direct")
    first, second = job.stream(), job.stream()
    job.free_async(job.alloc_async(3 * GiB, first), first)
    assert job.try_async(3 * GiB, second)[0] == SUCCESS
    assert used(job) == held(box, job) == CONTEXT + 3 * GiB
    assert box.machine.peak_bytes(0) <= LIMIT


def test_a_fragmented_pool_does_not_pass_the_limit(box):
    job = start_job(box, allocator="direct")
    job.keep_everything(job.default_pool())
    pointers = [job.alloc_async(16 * MiB) for _ in range(240)]
    for pointer in pointers[::2]:  # half of every chunk
        job.free_async(pointer)
    job.sync()
    assert job.try_async(GiB)[0] == OUT_OF_MEMORY
    assert used(job) == held(box, job) == LIMIT
    assert job.try_async(16 * MiB)[0] == SUCCESS


@pytest.mark.slow
def test_the_current_pool_is_the_one_charged(box):
    job = start_job(box)
    pool = job.keep_everything(job.create_pool())
    job.must("cuDeviceSetMemPool", 0, pool)
    job.free_async(job.alloc_async(GiB))
    job.sync()
    assert used(job) == CONTEXT + GiB
    job.must("cuMemPoolDestroy", pool)
    assert used(job) == held(box, job) == CONTEXT


@pytest.mark.parametrize("shareable", [False, True])
@pytest.mark.parametrize("free", ["free", "free_async"])
@pytest.mark.slow
def test_a_destroyed_pool_stays_charged_until_its_last_allocation_is_freed(box, free, shareable):
    job = start_job(box)
    pool = job.create_pool(shareable=shareable)
    job.must("cuDeviceSetMemPool", 0, pool)
    pointer = job.alloc_async(GiB)
    job.must("cuMemPoolDestroy", pool)
    assert job.get("cuDeviceGetMemPool", 0) == job.default_pool()
    assert job.call("cuMemPoolDestroy", pool) == INVALID_VALUE
    assert job.try_async(MiB, pool=pool)[0] == INVALID_VALUE
    job.sync()
    job.write(pointer, b"still here")
    assert job.read(pointer, 10) == b"still here"
    assert used(job) == held(box, job) == CONTEXT + GiB

    getattr(job, free)(pointer)
    job.sync()
    assert used(job) == held(box, job) == CONTEXT


def test_a_shareable_pool_which_cannot_shrink_is_refused_before_it_grows(box):
    job = start_job(box, allocator="direct")
    pool = job.create_pool(shareable=True)
    pointers = [job.alloc_async(GiB, pool=pool) for _ in range(3)]
    job.free_async(pointers[0])
    job.free_async(pointers[2])
    job.sync()
    job.try_async(2 * GiB, pool=pool)  # as much is unused, but not in one piece
    assert box.machine.peak_bytes(0) == CONTEXT + 3 * GiB
    assert job.try_async(2 * GiB + MiB, pool=pool)[0] == OUT_OF_MEMORY


@pytest.mark.slow
def test_a_shareable_pool_reuses_its_memory_at_the_limit(box):
    job = start_job(box, allocator="direct")
    pool = job.create_pool(shareable=True)
    job.alloc_async(MiB, pool=pool)
    for _ in range(3):
        job.free_async(job.alloc_async(3 * GiB, pool=pool))
    assert used(job) == held(box, job) <= LIMIT


@pytest.mark.slow
def test_an_exported_pool_stays_charged_while_its_descriptor_is_open(box):
    job = start_job(box, allocator="direct")
    pool = job.create_pool(shareable=True)
    job.free_async(job.alloc_async(GiB, pool=pool))
    job.sync()
    descriptor = job.export_pool(pool)
    job.must("cuMemPoolDestroy", pool)
    assert used(job) == box.used_bytes() == CONTEXT + GiB
    job.close(descriptor)
    assert used(job) == box.used_bytes() == CONTEXT


@pytest.mark.parametrize("location", [HOST, HOST_NUMA])
@pytest.mark.slow
def test_a_host_pool_costs_no_gpu_memory(box, location):
    job = start_job(box)
    assert job.try_async(5 * GiB, pool=job.create_pool(location))[0] == SUCCESS
    assert used(job) == CONTEXT


@pytest.mark.machine(gpus=[16 * GiB, 16 * GiB])
@pytest.mark.slow
def test_the_gpu_charged_is_the_pools_or_else_the_streams(box):
    job = start_job(box, allocator="direct")
    on_first = job.stream()
    job.open_context(1)
    job.alloc_async(GiB, on_first)
    job.alloc_async(512 * MiB, on_first, pool=job.default_pool(1))
    assert [held(box, job, index=index) for index in (0, 1)] == [CONTEXT + GiB, CONTEXT + 512 * MiB]
    assert used(job) == CONTEXT + 512 * MiB
    assert job.try_async(3 * GiB, on_first)[0] == OUT_OF_MEMORY
    assert job.try_async(3 * GiB)[0] == SUCCESS


@pytest.mark.slow
def test_pool_memory_outlives_its_context_and_stays_charged(box):
    job = start_job(box, allocator="direct")
    job.alloc_async(GiB, pool=job.create_pool())
    job.sync()
    job.must("cuDevicePrimaryCtxRelease_v2", 0)
    wait_for_ledger(box, GiB)
    job.open_context()
    assert used(job) == held(box, job) == CONTEXT + GiB


@pytest.mark.slow
def test_an_ordinary_block_can_be_freed_on_a_stream(box, allocator):
    job = start_job(box, allocator=allocator)
    stream = job.stream()
    job.free_async(job.alloc(GiB), stream)
    job.sync(stream)
    assert used(job) == CONTEXT
    assert job.try_alloc(LIMIT - CONTEXT)[0] == SUCCESS


@pytest.mark.slow
def test_an_imported_pointer_is_charged_to_its_exporter_alone(box):
    exporter = start_job(box, name="exporter", allocator="direct")
    importer = start_job(box, name="importer", allocator="direct", limit=512 * MiB)
    pool = exporter.create_pool(shareable=True)
    pointer = exporter.alloc_async(GiB, pool=pool)
    exporter.sync()
    exporter.write(pointer, b"shared")
    descriptor = pass_descriptor(box, exporter, exporter.export_pool(pool), importer)
    _, seen = importer.import_pointer(descriptor, exporter.export_pointer(pointer))
    assert importer.read(seen, 6) == b"shared"
    assert (used(exporter), used(importer)) == (CONTEXT + GiB, CONTEXT)
    importer.free(seen)
    wait_for_value(lambda: used(importer), CONTEXT)


def test_the_drivers_own_errors_pass_through(box):
    plain, job = equip(box.puppet()), start_job(box)
    for puppet in (plain, job):
        puppet.execute("""
            def mistakes():
                pointer = alloc_async(4096)
                free_async(pointer)
                sync()
                results = [try_async(0), call("cuMemFreeAsync", pointer, 0), call("cuMemFreeAsync", 0, 0)]
                results += [try_async(2**64 - 1)[0], call("cuMemAllocAsync", 0, 4096, 0)]
                results += [call("cuMemPoolDestroy", default_pool()), call("cuMemPoolCreate", 0, 0)]
                must("cuCtxSetCurrent", 0)
                return [*results, try_async(4096)[0]]
        """)
    assert job.mistakes() == plain.mistakes()


@pytest.mark.slow
def test_a_destroyed_shareable_pool_stays_charged_while_a_free_is_queued(box):
    job = start_job(box, allocator="direct")
    pool, stream = job.create_pool(shareable=True), job.stream()
    job.free_async(job.alloc_async(GiB, stream, pool), stream)
    job.must("cuMemPoolDestroy", pool)
    assert box.job_bytes() == held(box, job) == CONTEXT + GiB
    job.sync(stream)
    wait_for_ledger(box, CONTEXT)
    assert held(box, job) == CONTEXT


@pytest.mark.slow
def test_sharing_a_pool_never_overlaps_the_import_of_a_slab(box):
    job = start_job(box, allocator="pool")
    job.execute("""
        import threading
        def export_beside_slabs():
            pool, done, results = create_pool(shareable=True), threading.Event(), set()
            def export():
                while not done.is_set():
                    result, descriptor = out("cuMemPoolExportToShareableHandle", pool, 1, 0, kind=c_int)
                    results.add(result or close(descriptor) or 0)
            thread = threading.Thread(target=export)
            thread.start()
            for _ in range(24):
                alloc(128 << 20)
            done.set()
            thread.join()
            return results
    """)
    assert job.export_beside_slabs() == {SUCCESS}
    assert box.job_bytes(field="pooled_bytes") >= GiB
    assert "at once" not in job.stderr
