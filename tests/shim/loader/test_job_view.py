"""A job sees its own share through CUDA and NVML alike, on whichever cards it is shown."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB
from support.loading import AUDIT

pytestmark = pytest.mark.simulated

NVML = """
    import pynvml
    pynvml.nvmlInit()

    def nvml_view(index=0):
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        v1 = pynvml.nvmlDeviceGetMemoryInfo(device)
        v2 = pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)
        assert v2.total == v2.reserved + v2.used + v2.free
        assert (v1.total, v1.used, v1.free) == (v2.total, v2.used + v2.reserved, v2.free)
        return v2.total, v2.used, v2.free
"""
FOUR_CARDS = [16 * GiB, 16 * GiB, 8 * GiB, 16 * GiB]


@pytest.mark.machine(reserved_bytes=308 * MiB)
@pytest.mark.parametrize("way_in", [{}, {"LD_AUDIT": AUDIT}], ids=["hook", "audit"])
def test_all_four_queries_agree_on_the_share(box, allocator, way_in):
    box.puppet().alloc(GiB)
    job = box.puppet(limit="4GiB", allocator=allocator, **way_in)
    job.execute(NVML)
    block = job.alloc(GiB)
    assert job.mem_info() == (2816 * MiB, 4 * GiB)
    assert job.get("cuDeviceTotalMem_v2", 0) == 4 * GiB
    assert job.nvml_view() == (4 * GiB, 1280 * MiB, 2816 * MiB)
    job.free(block)
    assert job.nvml_view() == (4 * GiB, 256 * MiB, 3840 * MiB)


def test_process_with_no_cuda_watches_its_job_and_takes_nothing(box):
    monitor = box.puppet(limit="4GiB", allocator="direct", context=False)
    monitor.execute(NVML)
    assert monitor.nvml_view() == (4 * GiB, 0, 4 * GiB)
    assert box.status()["gpus"][0]["available_bytes"] == 16 * GiB
    monitor.child().alloc(GiB)
    assert monitor.nvml_view() == (4 * GiB, 1280 * MiB, 2816 * MiB)
    assert monitor.child("fork", context=False).nvml_view() == (4 * GiB, 1280 * MiB, 2816 * MiB)
    box.gpuquota("resize", "puppet_main", "--limit=1GiB")
    assert monitor.nvml_view() == (GiB, GiB, 0)


def test_nvml_follows_a_limit_that_is_set_later(box):
    job = box.puppet(limit="4GiB", context=False)
    job.execute(NVML)
    assert job.nvml_view()[0] == 4 * GiB
    job.execute("import gpuquota; gpuquota.limit('2GiB')")
    assert job.nvml_view()[0] == 2 * GiB


def test_monitor_still_sees_the_card_with_no_broker(box):
    monitor = box.puppet(limit="4GiB", dir=box.folder / "missing", context=False)
    monitor.execute(NVML)
    assert monitor.nvml_view() == monitor.nvml_view() == (16 * GiB, 0, 16 * GiB)
    assert monitor.stderr.count("gpuquota:") == 1


@pytest.mark.machine(gpus=FOUR_CARDS)
@pytest.mark.parametrize("form", ["indices", "uuids", "prefixes", "cut_short", "set_late", "reversed"])
def test_limits_follow_the_cards_that_are_visible(box, allocator, form):
    uuids = [box.machine.uuid(3), box.machine.uuid(2)]
    visible = {
        "uuids": ",".join(uuids),
        "prefixes": ",".join(uuid[:12] for uuid in uuids),
        "cut_short": "3,2,-1,0",
        "reversed": "0,1",
    }.get(form, "3,2")
    if form == "reversed":
        box.machine.set("cuda_order", "reversed")
    at_start = "0" if form == "set_late" else visible
    job = box.puppet(limit="25%", allocator=allocator, context=False, CUDA_VISIBLE_DEVICES=at_start)
    job.execute(NVML)
    job.execute("os.environ['CUDA_VISIBLE_DEVICES'] = visible", visible=visible)

    job.open_context(0)
    assert job.try_alloc(3 * GiB)[0] == SUCCESS
    job.open_context(1)
    assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY

    assert [box.used_bytes(index) for index in (0, 1)] == [0, 0]
    held = [
        box.machine.process_bytes(i).get(job.pid, 0) + box.machine.imported_bytes(i).get(job.pid, 0)
        for i in (2, 3)
    ]
    assert held == [256 * MiB, 3328 * MiB]
    assert job.nvml_view(2) == (2 * GiB, 256 * MiB, 1792 * MiB)
    assert job.nvml_view(3) == (4 * GiB, 3328 * MiB, 768 * MiB)


@pytest.mark.parametrize("visible", ["", "-1", "7", "GPU-nothing"])
def test_job_that_is_shown_no_card_gets_the_drivers_answer(box, visible):
    expected = box.puppet(context=False, CUDA_VISIBLE_DEVICES=visible).try_open()
    assert expected != SUCCESS
    assert box.puppet(limit="1GiB", context=False, CUDA_VISIBLE_DEVICES=visible).try_open() == expected
