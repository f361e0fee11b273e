"""A pool of managed memory is charged for what it has reserved, though NVML does not see it."""

import pytest

from support import OUT_OF_MEMORY, GiB
from support.hooks import CONTEXT, held, start_job, used, wait_for_ledger

pytestmark = pytest.mark.simulated

NOWHERE, DEVICE = 0, 1

CALLS = """
    from ctypes import byref, c_int

    MANAGED = 2

    def managed_pool(location):
        return get("cuMemPoolCreate", byref(PoolProps(MANAGED, 0, location)))

    def default_managed_pool(location):
        return get("cuMemGetDefaultMemPool", (c_int * 2)(location, 0), MANAGED)
"""


@pytest.mark.parametrize("location", [NOWHERE, DEVICE])
@pytest.mark.parametrize("source", ["managed_pool", "default_managed_pool"])
def test_managed_pool_is_charged_refused_and_refunded(box, source, location):
    job = start_job(box, allocator="direct")
    job.execute(CALLS)
    pool = getattr(job, source)(location)
    pointer = job.alloc_async(3 * GiB, pool=pool)
    assert job.try_async(GiB, pool=pool)[0] == OUT_OF_MEMORY
    assert used(job) == held(box, job) == box.machine.peak_bytes() == CONTEXT + 3 * GiB

    job.free_async(pointer)
    job.sync()
    wait_for_ledger(box, CONTEXT)
    assert held(box, job) == CONTEXT
