"""Sandboxes such as gVisor, whose sockets and NVML name processes wrongly."""

import os
import stat
from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value
from support.raw import folder_of, raw_shim, status, used_by_name

pytestmark = pytest.mark.simulated

CONNECT_FROM_A_THREAD = """
import threading
thread = threading.Thread(target=open_context)
thread.start()
thread.join()
open_context()
"""


def sandbox(box, *flags):
    library = box.folder / "sandbox.so"
    box.run("cc", "-shared", "-fPIC", *flags, Path(__file__).parent / "programs/sandbox.c", "-o", library)
    return library


@pytest.mark.parametrize("flags", [["-DASKER"], []], ids=["names the asker", "names a thread"])
def test_jobs_and_reservations_last_as_long_as_their_own_process(box, flags):
    box.serve(LD_PRELOAD=sandbox(box, *flags))
    jobs = [box.puppet(limit=GiB, name=name, allocator="direct", context=False) for name in "ab"]
    for job in jobs:
        job.execute(CONNECT_FROM_A_THREAD)
        job.alloc(512 * MiB)
    owner = box.puppet(context=False)
    owner.execute("import gpuquota; job = gpuquota.Client().reserve('1GiB', name='c'); job.__enter__()")
    owner.execute("buffer = job.allocate('64MiB')")
    assert [job.try_alloc(512 * MiB)[0] for job in jobs] == [OUT_OF_MEMORY] * 2
    assert used_by_name(box) == {"a": 768 * MiB, "b": 768 * MiB, "c": 64 * MiB}
    jobs[0].kill()
    owner.kill()
    wait_for_value(lambda: used_by_name(box), {"b": 768 * MiB})


def test_broker_that_cannot_tell_users_apart_serves_only_its_own(box):
    library, folder = sandbox(box, "-DASKER"), Path(folder_of(box))
    refused = box.gpuquota("serve", "--group", str(os.getegid()), LD_PRELOAD=library, check=False)
    assert refused.returncode and "cannot serve a group" in refused.stderr
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    broker = box.serve(LD_PRELOAD=library)
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*.sock")] == [0o600, 0o600]
    assert f"(pid {broker.pid})" in box.gpuquota("serve", LD_PRELOAD=library, check=False).stderr


def test_claimed_pid_counts_for_nothing_where_the_kernel_names_peers(box):
    box.serve()
    other, shim = box.puppet(context=False), raw_shim(box)
    shim.join(pid=other.pid, limit="1GiB", name="liar").charge(2 * MiB)
    assert box.job("liar")["pids"] == [os.getpid()]


@pytest.mark.parametrize("pids", ["foreign", "sandbox"])
def test_job_that_nvml_lists_under_another_pid_is_counted_once(box, pids):
    box.machine.set("nvml_pids", pids)
    box.serve()
    job = box.puppet(limit=8 * GiB, name="job", allocator="pool")
    job.alloc(4 * GiB)
    box.puppet().alloc(GiB)
    wait_for_value(lambda: status(box)["gpus"][0]["unmanaged_bytes"], GiB + 256 * MiB)
    assert used_by_name(box) == {"job": 4 * GiB + 256 * MiB}


@pytest.mark.machine(
    switches={"nvml_pids": "foreign", "free_under_fork_releases": False, "nvml_charges": "both"}
)
@pytest.mark.slow
def test_self_test_sees_a_leak_though_nvml_lists_its_processes_as_strangers(box):
    job = box.puppet(limit=GiB, allocator="pool", context=False)
    assert job.try_open() != SUCCESS
    assert "forked child" in job.stderr
