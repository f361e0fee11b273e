"""Memory with no size argument is charged once, whatever NVML makes of it."""

import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.puppet import PROGRAM, Puppet
from support.raw import holders, status, used_by_name

LIMIT = 4 * GiB

pytestmark = pytest.mark.simulated


def share(box):
    return status(box)["jobs"][0]["gpus"][0]


def load_module(job):
    return job.get("cuModuleLoadData", b"module")


def test_failed_driver_call_leaves_the_ledger_as_it_was(box, allocator):
    box.serve()
    job = box.puppet(limit=LIMIT, name="job", allocator=allocator, context=False)
    box.machine.fail("cuDevicePrimaryCtxRetain", pid=job.pid)
    steps = [
        job.try_open,
        job.open_context,
        job.open_context,
        lambda: job.alloc(1024 * MiB),
        lambda: job.must("cuDevicePrimaryCtxRelease_v2", 0),
        lambda: job.must("cuDevicePrimaryCtxRelease_v2", 0),
    ]
    used = []
    for step in steps:
        step()
        used.append(used_by_name(box).get("job", 0) // MiB)
    assert used == [0, 256, 256, 1280, 1280, 0]


@pytest.mark.parametrize("charged", ["owner", "importer", "both", "nobody"])
@pytest.mark.slow
def test_slab_is_counted_once_whoever_nvml_charges(box, charged):
    box.machine.set("nvml_charges", charged)
    box.machine.set(
        "module_bytes", 200 * MiB
    )  # more than the slab, so that size alone cannot tell them apart
    broker = box.serve()
    job = box.puppet(limit=LIMIT, allocator="pool")
    job.alloc(128 * MiB)
    assert share(box)["pooled_bytes"] == 128 * MiB

    load_module(job)
    assert job.mem_info()[0] == LIMIT - (256 + 128 + 200) * MiB
    card = status(box)["gpus"][0]
    assert (card["broker_bytes"], card["unmanaged_bytes"]) == (256 * MiB, 0)
    assert status(box)["unmanaged"] == []

    holders(broker.pid)[0].kill()
    wait_for_value(lambda: status(box)["gpus"][0]["broker_bytes"], 0)
    load_module(job)
    assert job.mem_info()[0] == LIMIT - (256 + 128 + 400) * MiB == LIMIT - box.used_bytes()


def test_memory_taken_past_the_hooks_is_found_and_charged(box):
    job = box.puppet(limit=GiB, allocator="direct")
    box.machine.set("kernels", "skip")
    box.machine.set("launch_stack_bytes", 16 << 10)
    function = job.get("cuModuleGetFunction", load_module(job), b"kernel")
    job.must("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    assert box.used_bytes() > GiB

    wait_for_value(lambda: share(box)["used_bytes"], box.used_bytes())
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY
    assert status(box)["jobs"][0]["reason"]


PROCESSES = "nvmlDeviceGetComputeRunningProcesses"


@pytest.mark.slow
@pytest.mark.parametrize("was_measured", [True, False])
def test_allocation_in_flight_does_not_shrink_the_overhead(box, was_measured):
    broker = box.serve()
    box.puppet(limit=GiB, allocator="direct").exit()
    wait_for_value(lambda: status(box)["jobs"], [])
    job = box.puppet(limit=LIMIT, allocator="direct", context=False)
    with contextlib.ExitStack() as stack:
        with box.machine.block("cuDevicePrimaryCtxRetain", pid=job.pid) as blocked:
            job.send("open_context")
            wait_until(lambda: blocked.hits)
            if not was_measured:
                stack.enter_context(box.machine.fail("nvmlDeviceGetMemoryInfo*", pid=broker.pid, times=1000))
        job.receive()
    wait_for_value(lambda: share(box)["estimated"], False)
    with box.machine.block("cuMemAlloc", pid=job.pid) as blocked:
        job.send("alloc", 100 * MiB)
        wait_until(lambda: blocked.hits)
        looks = box.machine.count(PROCESSES, pid=broker.pid)
        wait_until(lambda: looks.calls >= 6)
        assert share(box)["overhead_bytes"] == 256 * MiB
    job.receive()


@pytest.mark.slow
def test_context_that_the_store_has_lost_is_charged_before_more_is_granted(box):
    broker = box.serve()
    job = box.puppet(limit=2 * GiB, allocator="direct")
    with box.machine.block("cuMemAlloc", pid=job.pid, times=1) as blocked:
        # While this block is in flight, no reading of the card shows what the context takes.
        job.execute(
            "import threading; threading.Thread(target=lambda: (open_context(), alloc(1 << 29))).start()"
        )
        wait_until(lambda: blocked.hits)
        job.signal(signal.SIGSTOP)
        broker.kill()
        broker.wait()
        shutil.rmtree(box.env()["GPUQUOTA_STATE_DIR"])
        broker = box.serve()
        with box.machine.delay(PROCESSES, 0.3, pid=broker.pid):
            job.signal(signal.SIGCONT)
            assert job.try_alloc(1400 * MiB)[0] == OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("switch", "value"),
    [("nvml_process_bytes", v) for v in ("unavailable", "zero", "unlisted")] + [("nvml_pids", "foreign")],
)
@pytest.mark.machine(context_bytes=414 * MiB)
@pytest.mark.slow
def test_with_no_figure_for_a_process_its_context_is_estimated_and_said_to_be(box, switch, value):
    box.machine.set(switch, value)
    broker = box.serve()
    job = box.puppet(limit=LIMIT, allocator="direct")
    job.alloc(GiB)
    assert (share(box)["used_bytes"], share(box)["estimated"]) == (1438 * MiB, True)
    broker.kill()
    assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
    assert share(box)["used_bytes"] == 1438 * MiB
    wait_for_value(lambda: status(box)["gpus"][0]["available_bytes"], 12 * GiB)
    job.exit()
    wait_for_value(lambda: status(box)["gpus"][0]["available_bytes"], 16 * GiB)


def test_processes_are_read_right_from_records_of_either_width(box):
    box.serve()
    expected = {}
    for wide, size in ((False, 100 * MiB), (False, 200 * MiB), (False, 300 * MiB), (True, 400 * MiB)):
        box.machine.set("nvml_wide_records", wide)
        process = box.puppet()
        process.alloc(size)
        expected[process.pid] = 256 * MiB + size
        if len(expected) >= 3:
            wait_for_value(lambda: {p["pid"]: p["used_bytes"] for p in status(box)["unmanaged"]}, expected)


def in_own_pid_namespace(box, *command, **variables):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("pid namespaces cannot be made here")
    return box.start(*unshare, *command, **variables)


def stored_roots(box):
    """From a copy, since the broker keeps its store locked."""
    copy = shutil.copytree(box.env()["GPUQUOTA_STATE_DIR"], box.folder / "copy")
    with contextlib.closing(sqlite3.connect(copy / "store.sqlite3")) as database:
        rows = database.execute("SELECT value FROM ledger WHERE key LIKE 'job/%'").fetchall()
    return {json.loads(value)["root"][0] for (value,) in rows}


def test_jobs_that_both_believe_they_are_pid_1_are_told_apart(box, allocator):
    box.machine.set("nvml_pids", "host")
    box.serve()
    jobs = []
    for name, size in (("first", 1024 * MiB), ("second", 2048 * MiB)):
        variables = {"limit": LIMIT, "name": name, "allocator": allocator}
        job = Puppet(box, lambda at, v=variables: in_own_pid_namespace(box, sys.executable, PROGRAM, at, **v))
        assert job.evaluate("os.getpid()") == 1
        job.open_context()
        job.alloc(size)
        jobs.append(job)
    assert used_by_name(box) == {"first": 1280 * MiB, "second": 2304 * MiB}
    assert not share(box)["estimated"]
    assert stored_roots(box) == {job.pid for job in jobs}  # `stop` ends a root's whole tree
    jobs[0].exit()
    wait_for_value(lambda: used_by_name(box), {"second": 2304 * MiB})


@pytest.mark.slow
def test_broker_that_cannot_see_a_process_says_so(box):
    in_own_pid_namespace(box, "gpuquota", "serve")
    wait_until((box.machine.folder / "run" / "shim.sock").exists)
    job = box.puppet(limit=LIMIT, context=False)
    assert job.try_open() != 0
    assert "pid namespace" in job.stderr


MASS_START = r"""
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    for (int i = 0; i < 200; i++)
        if (fork() == 0) {
            if (write(1, cuInit(0) ? "x" : ".", 1) != 1) return 1;
            break;
        }
    pause();
}
"""


@pytest.mark.slow
def test_mass_start_makes_no_context_and_charges_nothing(box):
    box.serve()
    contexts = [box.machine.delay(name, 0.06) for name in ("cuCtxCreate", "cuDevicePrimaryCtxRetain")]
    crowd = box.start("gpuquota", "run", "--limit", "4GiB", "--name", "crowd", "--", box.compile(MASS_START))
    wait_for_value(lambda: crowd.stdout_text, "." * 200, timeout_seconds=120)
    assert [fault.calls for fault in contexts] == [0, 0]
    assert (used_by_name(box), box.used_bytes()) == ({"crowd": 0}, 0)


CROWD = r"""
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    for (int child = 1; child < 70 && fork(); child++) {
    }
    CUcontext context;
    putchar(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) ? 'x' : '.');
    fflush(stdout);
    pause();
}
"""


@pytest.mark.slow
@pytest.mark.machine(gpus=[80 * GiB])
def test_crowded_card_measures_at_once_and_still_finds_what_nobody_reports(box):
    box.serve()
    crowd = box.start("gpuquota", "run", "--limit", "40GiB", "--name", "crowd", "--", box.compile(CROWD))
    wait_for_value(lambda: crowd.stdout_text, "." * 70, timeout_seconds=120)
    job = box.puppet(limit=4 * GiB, name="job", allocator="direct")
    function = job.get("cuModuleGetFunction", load_module(job), b"kernel")
    assert job.mem_info()[0] == (4 * GiB - box.used_bytes() + 70 * box.context_bytes) // (2 * MiB) * 2 * MiB

    status(box)  # a survey that finds nothing new
    before_bytes = box.used_bytes()
    box.machine.set("kernels", "skip")
    box.machine.set("launch_stack_bytes", 16 << 10)
    job.must("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    assert box.used_bytes() > before_bytes
    crowd_bytes = 70 * box.context_bytes
    job_bytes = box.used_bytes() - crowd_bytes
    wait_for_value(lambda: job.mem_info()[0], (4 * GiB - job_bytes) // (2 * MiB) * 2 * MiB)
    assert used_by_name(box) == {"crowd": crowd_bytes, "job": job_bytes}


@pytest.mark.slow
def test_block_on_its_way_during_a_restart_is_not_taken_off_the_context(box):
    broker = box.serve()
    job = box.puppet(limit=LIMIT, allocator="direct")
    job.free(job.alloc(100 * MiB))
    with box.machine.block("cuMemAlloc", pid=job.pid) as held:
        job.send("alloc", 100 * MiB)
        wait_until(lambda: held.hits)
        broker.kill()
        broker.wait()
        box.serve()
        looks = box.machine.count("nvmlDeviceGetComputeRunningProcesses")
        wait_until(lambda: looks.calls >= 5, "the job has resumed and been measured")
        assert (share(box)["overhead_bytes"], share(box)["used_bytes"]) == (256 * MiB, 356 * MiB)
    job.receive()
    assert job.mem_info()[0] == LIMIT - 356 * MiB
