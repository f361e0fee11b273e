"""Pitched and managed blocks, and arrays: memory that belongs to a context."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB
from support.hooks import CONTEXT, LIMIT, equip, held, start_job, used, wait_for_ledger

pytestmark = pytest.mark.simulated

LAYERED, DEFERRED = 0x01, 0x80

# How to take 1 GiB, and the call that frees it.
GIB_OF = {
    "pitched": ("try_pitched(65536 - 100, 16384)", "cuMemFree_v2"),
    "pitched, 32-bit": ("try_pitched(65536 - 100, 16384, 'cuMemAllocPitch')", "cuMemFree"),
    "managed": ("out('cuMemAllocManaged', 2**30, 1)", "cuMemFree_v2"),
    "array": ("try_array(16384, 16384)", "cuArrayDestroy"),
    "array, 32-bit": ("try_array(16384, 16384, 'cuArrayCreate')", "cuArrayDestroy"),
    "3D array": ("try_array3d(1024, 1024, 256)", "cuArrayDestroy"),
    "3D array, 32-bit": ("try_array3d(1024, 1024, 256, name='cuArray3DCreate')", "cuArrayDestroy"),
    "layered array": (f"try_array3d(4096, 4096, 16, {LAYERED})", "cuArrayDestroy"),
    "mipmap": ("try_mipmap(16384, 16384, 1)", "cuMipmappedArrayDestroy"),
}


def test_each_kind_is_charged_refused_and_refunded(box, allocator):
    job = start_job(box, allocator=allocator, limit=2 * GiB)
    for kind, (take, release) in GIB_OF.items():
        result, handle, *_ = job.evaluate(take)
        assert (result, used(job)) == (SUCCESS, CONTEXT + GiB), kind
        assert job.evaluate(take)[0] == OUT_OF_MEMORY, kind
        job.must(release, handle)
        assert used(job) == held(box, job) == CONTEXT, kind
    assert held(box, job) == CONTEXT


def test_each_kind_is_refunded_when_its_context_ends(box, allocator):
    job = start_job(box, allocator=allocator, limit=12 * GiB)
    survivor = job.try_array(16384, 16384)[1]
    context = job.get("cuCtxCreate_v2", 0, 0)
    assert {job.evaluate(take)[0] for take, _ in GIB_OF.values()} == {SUCCESS}
    assert used(job) == 2 * CONTEXT + (1 + len(GIB_OF)) * GiB
    job.must("cuCtxDestroy_v2", context)
    assert used(job) == held(box, job) == CONTEXT + GiB
    job.must("cuArrayDestroy", survivor)
    assert used(job) == held(box, job) == CONTEXT


@pytest.mark.slow
def test_a_call_that_the_driver_fails_costs_nothing(box):
    job = start_job(box, allocator="direct")
    for function in ["cuMemAlloc*", "cuArray*", "cuMipmappedArrayCreate"]:
        box.machine.fail(function, 999, pid=job.pid, times=None)
    assert {job.evaluate(take)[0] for take, _ in GIB_OF.values()} == {999}
    assert used(job) == CONTEXT


@pytest.mark.slow
def test_padding_is_charged(box):
    job = start_job(box, allocator="direct")
    assert job.try_pitched(4, 8 * MiB)[0] == OUT_OF_MEMORY  # 32 MiB of data in 4 GiB of rows
    assert job.try_array(2**40, 2**40)[0] == OUT_OF_MEMORY  # a size that would wrap to 0
    assert job.try_pitched(4, 2 * MiB)[::2] == (SUCCESS, 512)
    assert box.job_bytes() == held(box, job) == CONTEXT + GiB


@pytest.mark.parametrize("driver_tells_sizes", [True, False])
@pytest.mark.slow
def test_every_level_of_a_mipmap_is_charged(box, driver_tells_sizes):
    job = start_job(box, allocator="direct", limit=1536 * MiB)
    if not driver_tells_sizes:
        box.machine.fail("cuMipmappedArrayGetMemoryRequirements", 801, times=None)
    assert job.try_mipmap(16384, 16384, 3)[0] == OUT_OF_MEMORY  # 1024 + 256 + 64
    assert job.try_mipmap(16384, 16384, 2)[0] == SUCCESS
    assert used(job) == held(box, job) == box.machine.peak_bytes(0) == 1536 * MiB


@pytest.mark.slow
def test_many_small_arrays_do_not_pass_the_limit(box):
    job = start_job(box, allocator="direct", limit=CONTEXT + 8 * MiB)
    count = job.evaluate("[try_array(250, 250)[0] for _ in range(60)].count(0)")
    assert 16 <= count <= 33
    assert box.machine.peak_bytes(0) <= CONTEXT + 8 * MiB


@pytest.mark.slow
def test_an_array_with_no_memory_of_its_own_is_free(box):
    job = start_job(box)
    assert job.try_array3d(2048, 2048, 512, DEFERRED)[0] == SUCCESS
    assert used(job) == held(box, job) == CONTEXT


@pytest.mark.slow
def test_memory_that_only_an_array_keeps_stays_charged(box):
    job = start_job(box, allocator="direct")
    array = job.try_array3d(1024, 1024, 256, DEFERRED)[1]
    tiles = job.create(GiB, tiles=True)
    job.back_array(array, tiles)
    job.must("cuMemRelease", tiles)
    assert used(job) == held(box, job) == CONTEXT + GiB
    job.must("cuArrayDestroy", array)
    assert used(job) == held(box, job) == CONTEXT


@pytest.mark.slow
def test_managed_memory_which_nvml_does_not_see_hides_no_module(box):
    job = start_job(box, allocator="direct")
    job.get("cuMemAllocManaged", GiB, 1)
    job.get("cuModuleLoadData", b"image")
    wait_for_ledger(box, CONTEXT + GiB + 8 * MiB)
    assert job.try_alloc(LIMIT - CONTEXT - GiB)[0] == OUT_OF_MEMORY


@pytest.mark.slow
def test_the_drivers_own_errors_pass_through(box):
    plain, job = equip(box.puppet()), start_job(box)
    for puppet in (plain, job):
        puppet.execute("""
            def mistakes():
                results = [try_pitched(0, 8), try_pitched(8, 0), try_pitched(2**63, 4), try_array(0, 8)]
                results += [try_array3d(8, 0, 8), try_mipmap(0, 0, 0), out("cuMemAllocManaged", 0, 1)]
                results += [out("cuMemAllocManaged", 4096, 77), out("cuArrayCreate_v2", 0)]
                results += [try_array(2**20, 1), try_mipmap(2**20, 1, 99)]
                array = try_array(8, 8)[1]
                results += [[call("cuArrayDestroy", handle) for handle in (array, array, 0)]]
                must("cuCtxSetCurrent", 0)
                return [*results, try_array(8, 8), try_pitched(8, 8), out("cuMemAllocManaged", 8, 1)]
        """)
    assert job.mistakes() == plain.mistakes()
