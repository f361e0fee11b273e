"""NVML, truthful and otherwise, through pynvml."""

import os
import time

import pytest

from support import GiB, MiB

pytestmark = pytest.mark.simulated
CONTEXT = 256 * MiB


@pytest.mark.machine(gpus=[16 * GiB, 8 * GiB], reserved_bytes=308 * MiB)
def test_cards_and_their_memory(box, client):
    job = client(CUDA_VISIBLE_DEVICES="1")
    assert job.nvml("GetName", card=1) == "Simulated GPU 8GiB"
    assert [job.nvml("GetUUID", card=n) for n in range(2)] == [box.machine.uuid(n) for n in range(2)]
    assert job.nvml("GetMemoryInfo", card=1) == {"total": 8 * GiB, "used": 564 * MiB, "free": 7628 * MiB}
    memory = job.nvml_memory_v2()
    assert (memory["reserved"], memory["used"], memory["free"]) == (308 * MiB, 0, 16076 * MiB)
    box.machine.set("nvml_used_includes_reserved", True)
    assert job.nvml_memory_v2()["used"] == 308 * MiB
    box.machine.set("lost_gpu", 1)
    assert job.nvml("GetMemoryInfo", card=1) == "GpuIsLost"
    assert job.result("cuMemAlloc", MiB) == "UNKNOWN"
    box.machine.set("nvml", False)
    assert client(context=False).nvml("GetName") == "LibraryNotFound"


def test_architecture_and_branch_agree_with_the_card_and_the_driver(box, client):
    job = client(context=False)
    ampere = 7
    assert (job.nvml("GetCudaComputeCapability"), job.nvml("GetArchitecture")) == ((8, 0), ampere)
    assert job.nvml_branch() == "r595_00"
    box.machine.set("cgroup_limits", True)
    assert job.nvml_branch() == "r615_00"
    assert job.nvml("GetBAR1MemoryInfo") == job.nvml("GetCurrPcieLinkWidth") == "NotSupported"


def test_process_figures_follow_the_switches(box, client):
    owner, guest, watcher = client(), client(), client(context=False)
    watcher.cu("cuInit", 0)
    watcher.create(GiB)  # with no context it is not listed
    owner.cu("cuMemAllocManaged", GiB, 1)  # nor is managed memory counted
    guest.ipc_open(owner.ipc_handle(owner.cu("cuMemAlloc", 64 * MiB)))
    shares = {"owner": (64, 0), "importer": (0, 64), "both": (64, 64), "nobody": (0, 0)}
    for setting, (first, second) in shares.items():
        box.machine.set("nvml_charges", setting)
        assert watcher.nvml_processes() == {
            owner.pid: CONTEXT + first * MiB,
            guest.pid: CONTEXT + second * MiB,
        }

    box.machine.set("nvml_pids", "sandbox")
    assert watcher.nvml_processes() == {1: 2 * CONTEXT + (first + second) * MiB}
    box.machine.set("nvml_pids", "caller")

    for setting, figures in [("unavailable", [None, None]), ("unlisted", []), ("zero", [0, 0])]:
        box.machine.set("nvml_process_bytes", setting)
        assert list(watcher.nvml_processes().values()) == figures
    box.machine.set("nvml_pids", "foreign")
    assert [os.path.exists(f"/proc/{pid}") for pid in watcher.nvml_processes()] == [False, False]
    box.machine.set("nvml_pids", "host")
    assert list(watcher.nvml_processes()) == [owner.pid, guest.pid]
    box.machine.set("nvml_wide_records", True)
    assert list(watcher.nvml_processes()) == [owner.pid, 0], "pynvml reads the first record's tail as a pid"


def test_only_processes_that_worked_have_utilization_samples(box, client):
    job = client()

    def working(since_us=0):
        samples = job.nvml("GetProcessUtilization", since_us)
        return samples if isinstance(samples, str) else [sample["pid"] for sample in samples]

    assert working() == "NotFound"
    job.put(job.cu("cuMemAlloc", 4), b"work")
    later_us = time.time_ns() // 1000
    assert (working(), working(later_us)) == ([job.pid], "NotFound")
    box.machine.set_busy(job.pid)
    assert working(later_us) == [job.pid]
    box.machine.set("utilization", "garbage")
    assert working()[0] > 2**31
    box.machine.set("utilization", "unsupported")
    assert working() == "NotSupported"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may set the driver's limits")
def test_cgroup_limit_caps_its_members_together(box, client, tmp_path):
    first, second, outsider = client(), client(), client()
    (tmp_path / "cgroup.procs").write_text(f"{first.pid}\n{second.pid}\n")
    assert outsider.limit_cgroup(str(tmp_path), 2 * GiB) == "FunctionNotFound"
    box.machine.set("cgroup_limits", True)
    assert outsider.limit_cgroup(str(tmp_path / "missing"), 2 * GiB) == "OperatingSystem"
    assert outsider.limit_cgroup(str(tmp_path), 2 * GiB) is None
    first.cu("cuMemAlloc", GiB)
    assert second.cu("cuMemGetInfo") == (512 * MiB, 2 * GiB)
    assert [job.result("cuMemAlloc", GiB) for job in (second, outsider)] == ["OUT_OF_MEMORY", "SUCCESS"]
