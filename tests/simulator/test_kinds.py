"""Cards that are not plain, healthy and discrete, as any program finds them."""

import pytest

from gpuquota.simulator.machine import Machine
from support import GiB, MiB

CONTEXT = 256 * MiB
UNAVAILABLE, NOT_PERMITTED = 46, 800
TWO = [16 * GiB] * 2


@pytest.mark.machine(
    gpus=TWO * 2, switches={"exclusive": "gpu0", "prohibited": "gpu1", "no_permission": "gpu2"}
)
def test_compute_modes_and_permission_decide_who_gets_a_context(box, client):
    first, second = box.puppet(), client(context=False)
    assert [second.try_open(n) for n in range(4)] == [UNAVAILABLE, UNAVAILABLE, NOT_PERMITTED, 0]
    assert [second.nvml("GetComputeMode", card=n) for n in range(4)] == [3, 2, "NoPermission", 0]
    first.kill()
    assert second.try_open() == 0
    box.machine.set("mps", True)
    box.puppet()


@pytest.mark.machine(gpus=TWO, switches={"mig": "gpu0"})
def test_mig_gives_cuda_an_instance_and_may_deny_nvml(box, client):
    job = client()
    assert job.mem_info() == (8 * GiB - CONTEXT, 8 * GiB)
    assert job.nvml("GetMemoryInfo")["used"] == CONTEXT
    box.machine.set("mig_denies_queries", True)
    assert [job.nvml("GetMemoryInfo", card=n) == "NoPermission" for n in range(2)] == [True, False]


@pytest.mark.machine(switches={"mps": True, "mps_server_pid": 77})
def test_mps_server_is_given_its_clients_memory_and_work(box, client):
    job, other = client(), box.puppet()
    box.machine.set_busy(other.pid)
    listed = [job.nvml(f"Get{kind}RunningProcesses") for kind in ("Compute", "MPSCompute")]
    assert [{each["pid"]: each["usedGpuMemory"] for each in found} for found in listed] == [
        {77: 2 * CONTEXT},
        {job.pid: CONTEXT, other.pid: CONTEXT},
    ]
    assert [sample["pid"] for sample in job.nvml("GetProcessUtilization", 0)] == [77]


@pytest.mark.machine(switches={"integrated": True, "host_used_bytes": 2 * GiB, "host_cache_bytes": 10 * GiB})
def test_integrated_card_has_the_hosts_memory_and_no_figure_in_nvml(client):
    job = client()
    assert job.nvml("GetMemoryInfo") == "NotSupported"
    assert job.mem_info() == (4 * GiB - CONTEXT, 16 * GiB)
    job.alloc(12 * GiB)
    assert job.try_alloc(2 * GiB)[0] == 2
    assert f"MemAvailable: {(2 * GiB - CONTEXT) // 1024} kB" in job.evaluate("open('/proc/meminfo').read()")


@pytest.mark.machine(switches={"keeps_dead_pages": True})
def test_dead_processs_pages_show_as_used_until_another_needs_them(box, client):
    dead, job = box.puppet(), client(context=False)
    dead.alloc(12 * GiB)
    dead.kill()
    assert job.nvml("GetMemoryInfo")["used"] == 12 * GiB + CONTEXT
    job.open_context()
    job.free(job.alloc(15 * GiB))
    assert job.nvml("GetMemoryInfo")["used"] == GiB


@pytest.mark.machine(gpus=[4 * GiB, 8 * GiB, 16 * GiB], switches={"cuda_order": "reversed"})
def test_cuda_and_nvml_number_only_the_cards_that_can_be_opened(client):
    job = client(GPUQUOTA_SIM_CARDS="1,2")
    assert job.mem_info()[1] == 16 * GiB and job.get("cuDeviceGetCount") == 2
    assert [job.nvml("GetName"), job.nvml("GetIndex", card=1)] == ["Simulated GPU 8GiB", 1]
    assert client(GPUQUOTA_SIM_CARDS="1,2", CUDA_DEVICE_ORDER="PCI_BUS_ID").mem_info()[1] == 8 * GiB


@pytest.mark.parametrize(
    ("value", "cause"), [("gpu1", "has 1 GPUs"), ("2", "as in gpu0"), ("gpu", "as in gpu0")]
)
def test_switch_for_a_card_that_is_not_there_is_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        Machine([GiB], switches={"mig": value})
