"""cuMemCreate memory is charged for as long as a handle, a mapping or a descriptor keeps it."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value
from support.hooks import CONTEXT, held, pass_descriptor, start_job, used, wait_for_ledger

pytestmark = pytest.mark.simulated

HOST = 2


def test_a_mapping_keeps_a_released_handle_charged(box, allocator):
    job = start_job(box, allocator=allocator)
    address = job.reserve(1024 * GiB)
    assert used(job) == CONTEXT
    handles = [job.create(GiB) for _ in range(3)]
    assert job.try_create(GiB)[0] == OUT_OF_MEMORY
    job.map_handle(handles[0], GiB, address)
    job.must("cuMemRelease", handles[0])
    assert used(job) == held(box, job) == 3328 * MiB
    job.must("cuMemUnmap", address, GiB)
    assert used(job) == held(box, job) == 2304 * MiB


@pytest.mark.machine(gpus=[16 * GiB] * 4)
def test_a_thread_with_no_context_is_charged_where_the_memory_is(box, allocator):
    job = start_job(box, allocator=allocator)
    job.execute("""
        from concurrent.futures import ThreadPoolExecutor
        def create_in_a_thread(*args):
            return ThreadPoolExecutor().submit(try_create, *args).result()[0]
    """)

    def ledger():
        return {gpu["uuid"]: gpu["used_bytes"] for gpu in box.job()["gpus"]}

    assert job.create_in_a_thread(2 * MiB, HOST) == SUCCESS
    assert ledger() == {box.machine.uuid(0): CONTEXT}
    assert job.create_in_a_thread(2 * MiB, 1, 1) == SUCCESS
    assert ledger() == {box.machine.uuid(0): CONTEXT, box.machine.uuid(1): 2 * MiB}


@pytest.mark.slow
def test_one_unmap_ends_every_mapping_in_its_range(box):
    job = start_job(box)
    address = job.reserve(GiB)
    for index in range(4):
        handle = job.create(20 * MiB, HOST if index == 1 else 1)
        job.map_handle(handle, 20 * MiB, address + index * 20 * MiB)
        job.must("cuMemRelease", handle)
    job.must("cuMemUnmap", address, 60 * MiB)
    assert used(job) == held(box, job) == CONTEXT + 20 * MiB


@pytest.mark.slow
def test_memory_mapped_twice_is_charged_once_until_both_mappings_end(box):
    job = start_job(box)
    handle = job.create(GiB)
    first, second = job.map_handle(handle, GiB), job.map_handle(handle, GiB)
    job.must("cuMemRelease", handle)
    job.must("cuMemUnmap", first, GiB)
    assert used(job) == held(box, job) == CONTEXT + GiB
    job.must("cuMemUnmap", second, GiB)
    assert used(job) == held(box, job) == CONTEXT


@pytest.mark.slow
def test_a_handle_retained_from_an_address_keeps_the_memory_charged(box):
    job = start_job(box)
    handle = job.create(GiB)
    address = job.map_handle(handle, GiB)
    job.must("cuMemRelease", handle)
    retained = job.get("cuMemRetainAllocationHandle", address + 5 * MiB)
    job.must("cuMemUnmap", address, GiB)
    assert used(job) == held(box, job) == CONTEXT + GiB
    job.must("cuMemRelease", retained)
    assert used(job) == held(box, job) == CONTEXT


@pytest.mark.slow
def test_calls_that_fail_change_no_charge(box):
    job = start_job(box)
    assert job.try_create(MiB + 1)[0] not in (SUCCESS, OUT_OF_MEMORY)
    assert job.try_create(2 * MiB, ordinal=7)[0] not in (SUCCESS, OUT_OF_MEMORY)
    handle = job.create(GiB)
    address = job.map_handle(handle, GiB)
    assert job.call("cuMemMap", address, GiB, 0, handle, 0) != SUCCESS
    job.must("cuMemRelease", handle)
    assert job.call("cuMemRelease", handle) != SUCCESS
    assert job.call("cuMemUnmap", address, 512 * MiB) != SUCCESS
    assert used(job) == held(box, job) == CONTEXT + GiB
    job.must("cuMemUnmap", address, GiB)
    assert used(job) == held(box, job) == CONTEXT


def test_an_exported_descriptor_keeps_the_memory_charged_until_it_is_closed(box):
    job = start_job(box, allocator="direct")
    handle = job.create(3 * GiB, shareable=True)
    descriptor = job.export_handle(handle)
    job.must("cuMemRelease", handle)
    assert job.try_create(3 * GiB)[0] == OUT_OF_MEMORY
    assert used(job) == box.used_bytes() == CONTEXT + 3 * GiB
    job.evaluate("os.dup2(os.open(os.devnull, 0), d)", d=descriptor)  # closed, and its number used again
    wait_for_ledger(box, CONTEXT)
    assert box.used_bytes() == CONTEXT


@pytest.mark.slow
def test_a_process_that_imports_its_own_export_pays_once(box):
    job = start_job(box, allocator="direct")
    handle = job.create(GiB, shareable=True)
    descriptor = job.export_handle(handle)
    again = job.import_handle(descriptor)
    job.close(descriptor)
    assert used(job) == CONTEXT + GiB
    job.must("cuMemRelease", handle)
    assert used(job) == box.used_bytes() == CONTEXT + GiB
    job.must("cuMemRelease", again)
    assert used(job) == box.used_bytes() == CONTEXT


@pytest.mark.slow
def test_memory_that_only_an_importer_keeps_still_counts_against_the_job(box):
    job = start_job(box, allocator="direct")
    sibling = job.child()
    sibling.execute("from hooks_calls import *")
    handle = job.create(2 * GiB, shareable=True)
    descriptor = pass_descriptor(box, job, job.export_handle(handle), sibling)
    imported = sibling.import_handle(descriptor)
    address = sibling.map_handle(imported, 2 * GiB)
    sibling.close(descriptor)
    assert used(job) == used(sibling) == 2 * CONTEXT + 2 * GiB

    job.must("cuMemRelease", handle)
    assert job.try_create(2 * GiB)[0] == OUT_OF_MEMORY
    assert used(job) == box.used_bytes() == 2 * CONTEXT + 2 * GiB
    sibling.must("cuMemUnmap", address, 2 * GiB)
    sibling.must("cuMemRelease", imported)
    wait_for_ledger(box, 2 * CONTEXT)
    assert job.try_create(2 * GiB)[0] == SUCCESS


@pytest.mark.slow
def test_a_handle_outlives_its_context_and_stays_charged(box):
    job = start_job(box, allocator="direct")
    handle = job.create(GiB)
    job.must("cuDevicePrimaryCtxRelease_v2", 0)
    wait_for_ledger(box, GiB)
    job.must("cuMemRelease", handle)
    wait_for_value(lambda: box.status()["gpus"][0]["granted_bytes"], 0)
