"""New code is measured in the background, and only an allocation that could pass the limit waits for that."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value

pytestmark = pytest.mark.machine(switches={"module_bytes": 400 * MiB})

CALLS = """
def load_then(*calls):
    get("cuModuleLoadData", b"image")
    return [out(*call)[0] for call in calls]
"""


@pytest.fixture
def job(box, allocator):
    job = box.puppet(limit=4 * GiB, allocator=allocator)
    job.execute(CALLS)
    return job


def test_allocation_with_ample_credit_waits_for_no_measurement(box, job):
    job.alloc(64 * MiB)
    with box.machine.block("nvmlDeviceGetComputeRunningProcesses"):
        calls = [("cuMemAlloc_v2", 64 * MiB), ("cuMemAllocAsync", 64 * MiB, 0)]
        assert job.load_then(*calls) == [SUCCESS] * 2
        # A wait would have lasted until the broker gave up on NVML, and said so.
        assert not box.status()["gpus"][0].get("problem")
    wait_for_value(box.job_bytes, (256 + 400 + 3 * 64) * MiB)


@pytest.mark.parametrize(("blocks", "size"), [(1, 3584 * MiB), (14, 256 * MiB)])
def test_blocks_that_come_near_the_limit_count_the_new_code(box, job, blocks, size):
    results = job.load_then(*[("cuMemAlloc_v2", size)] * blocks)
    assert results == [SUCCESS] * (blocks - 1) + [OUT_OF_MEMORY]


def test_several_loads_in_a_row_all_count(job):
    results = job.evaluate(
        "[load_then() for _ in range(2)] and load_then(*[('cuMemAlloc_v2', 128 << 20)] * 21)"
    )
    assert results == [SUCCESS] * ((4096 - 256 - 3 * 400) // 128) + [OUT_OF_MEMORY]
