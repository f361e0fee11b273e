"""Inside a job, NVML's processes are the job's own, and add up to what it says is used."""

import os
import sys

import pytest

from support import ROOT, GiB, MiB, wait_for_value
from support.login import watching
from support.puppet import PuppetError

pytestmark = pytest.mark.simulated

CONTEXT = 256 * MiB
INVALID_ARGUMENT, INSUFFICIENT_SIZE = 2, 7


def test_lists_have_the_jobs_processes_with_what_each_is_charged(box, allocator):
    unmanaged, neighbour = box.puppet(), box.puppet(limit="2GiB")
    unmanaged.alloc(3 * GiB)
    neighbour.alloc(GiB)
    monitor = watching(box.puppet(limit="4GiB", allocator=allocator, context=False))
    assert (monitor.nvml_memory(), monitor.nvml_processes()) == ((4 * GiB, 0, 0, 4 * GiB), {})

    first, second = watching(monitor.child()), monitor.child()
    first.alloc(GiB)
    second.get("cuMemAllocManaged", 512 * MiB, 1)
    for viewer in (monitor, first):
        assert viewer.nvml_memory() == (4 * GiB, 0, 2 * GiB, 2 * GiB)
        assert viewer.nvml_processes() == {first.pid: GiB + CONTEXT, second.pid: 512 * MiB + CONTEXT}
    assert monitor.nvml_misuse() == ((INSUFFICIENT_SIZE, 2, 0), *[INVALID_ARGUMENT] * 3)

    for process in (unmanaged, neighbour):
        box.machine.set_busy(process.pid)
    box.machine.set_busy(second.pid)
    assert {second.pid} <= monitor.nvml_busy() <= {first.pid, second.pid}

    second.kill()
    wait_for_value(monitor.nvml_processes, {first.pid: GiB + CONTEXT})
    assert monitor.nvml_memory()[2] == GiB + CONTEXT


def test_others_work_is_no_sample_of_an_idle_job(box):
    box.machine.set_busy(box.puppet().pid)
    assert watching(box.puppet(limit="4GiB", context=False)).nvml_busy() == set()


@pytest.mark.machine(switches={"nvml_pids": "foreign", "nvml_process_bytes": "unavailable"})
def test_lists_do_not_rest_on_the_drivers_own(box):
    job = watching(box.puppet(limit="4GiB"))
    job.alloc(GiB)
    assert job.nvml_processes() == {job.pid: job.nvml_memory()[2]}


def test_what_cannot_be_borrowed_is_reserved_and_nobodys(box):
    box.puppet(limit="13GiB")
    job = watching(box.puppet(limit="8GiB", request="2GiB", allocator="direct"))
    job.alloc(GiB)
    assert job.nvml_memory() == (8 * GiB, 5 * GiB, GiB + CONTEXT, 1792 * MiB)
    assert job.nvml_processes() == {job.pid: GiB + CONTEXT}


@pytest.mark.parametrize("limit_bytes", [3_000_000_001, 2 * GiB, 300 * MiB], ids=["odd", "over", "far over"])
def test_lists_add_up_under_any_limit(box, limit_bytes):
    first = watching(box.puppet(limit="4GiB", allocator="direct", name="job"))
    second = first.child()
    first.alloc(GiB)
    second.alloc(GiB)
    box.gpuquota("resize", "job", f"--limit={limit_bytes}B")
    total, reserved, used, free = first.nvml_memory()
    assert (total, reserved, free) == (limit_bytes, 0, first.mem_info()[0])
    listed = first.nvml_processes()
    assert (listed.keys(), sum(listed.values())) == ({first.pid, second.pid}, used)


def test_buffers_count_under_the_process_that_has_them(box):
    job = box.puppet(context=False)
    job.execute("import gpuquota; job = gpuquota.Client().reserve('4GiB'); buffer = job.allocate('1GiB')")
    monitor = watching(
        box.puppet(context=False, **job.evaluate("{k: job.env[k] for k in job.env if k.isupper()}"))
    )
    used = monitor.nvml_memory()[2]
    assert monitor.nvml_processes() == {job.pid: used}
    assert used >= GiB


def test_lists_outlive_the_broker(box):
    broker = box.serve()
    job = watching(box.puppet(limit="4GiB", allocator="direct"))
    job.alloc(GiB)
    assert job.nvml_processes() == {job.pid: GiB + CONTEXT}
    broker.end()
    box.serve()
    job.alloc(GiB)
    wait_for_value(job.nvml_processes, {job.pid: 2 * GiB + CONTEXT})


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a pid namespace")
@pytest.mark.machine(switches={"nvml_pids": "host"})
def test_container_sees_its_own_pids(box):
    box.serve()
    source = "import puppet_main, nvml_view; puppet_main.open_context(); print(*nvml_view.nvml_processes())"
    command = ("unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", source)
    assert box.run(*command, limit="4GiB", PYTHONPATH=ROOT / "tests/support").stdout == "1\n"


@pytest.mark.machine(switches={"integrated": "on"})
def test_job_has_figures_where_the_card_has_none(box):
    job = watching(box.puppet(limit="4GiB", allocator="direct"))
    job.alloc(GiB)
    total, reserved, used, free = job.nvml_memory()
    assert (reserved, (free, total), job.nvml_processes()) == (0, job.mem_info(), {job.pid: used})
    with pytest.raises(PuppetError, match="NotSupported"):
        watching(box.puppet(context=False)).nvml_memory()
