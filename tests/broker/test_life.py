"""A broker's start, reload and end."""

import os
import shutil
import signal
import socket
import stat
import sys
from pathlib import Path

import psutil
import pytest

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.raw import folder_of, holders, status, used_by_name

DETACH = (sys.executable, "-P", "-m", "gpuquota.broker", "--detach")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_broker_serves_a_folder_and_ends_cleanly(box):
    broker = box.serve()
    second = box.gpuquota("serve", check=False)
    assert second.returncode == 1 and f"pid {broker.pid}" in second.stderr
    job = box.puppet(limit=2 * GiB, allocator="pool")
    pointer = job.alloc(64 * MiB)
    job.write(pointer, b"kept")
    (holder,) = holders(broker.pid)
    job.signal(signal.SIGSTOP)  # or it would start the next broker

    broker.terminate()
    assert broker.wait() == 0
    assert "Traceback" not in broker.stderr_text and "warning" not in broker.stderr_text
    assert not list(Path(folder_of(box)).glob("*.sock"))
    wait_until(lambda: has_ended(holder.pid))
    job.signal(signal.SIGCONT)
    assert job.read(pointer, 4) == b"kept"


@pytest.mark.slow
def test_racing_starters_get_one_broker_which_keeps_nothing_of_the_job_and_leaves_when_idle(box):
    reader, writer = os.pipe()
    variables = {"limit": "1GiB", "job": "token", "CUDA_VISIBLE_DEVICES": "7", "broker_idle": "2s"}
    starters = [box.start(*DETACH, options={"pass_fds": [writer]}, **variables) for _ in range(3)]
    os.close(writer)
    assert [starter.wait() for starter in starters] == [0, 0, 0], starters[0].stderr_text
    found = status(box)
    broker = psutil.Process(found["broker"]["pid"])

    assert found["gpus"][0]["total_bytes"] > GiB
    assert not {"GPUQUOTA_LIMIT", "GPUQUOTA_JOB"} & broker.environ().keys()
    assert broker.cwd() == "/" and os.getsid(broker.pid) not in [starter.pid for starter in starters]
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    wait_until(lambda: has_ended(broker.pid))
    assert (Path(folder_of(box)) / "broker.log").read_text().count("serving") == 1


def test_serve_takes_over_from_a_broker_that_a_job_started(box):
    job = box.puppet(limit=2 * GiB, name="early", allocator="direct")
    job.alloc(GiB)
    first_pid = status(box)["broker"]["pid"]

    box.configure('headroom = "4X"')
    assert box.gpuquota("serve", check=False).returncode == 1
    assert status(box)["broker"]["pid"] == first_pid

    box.configure("")
    box.serve()
    wait_until(lambda: has_ended(first_pid))
    wait_for_value(lambda: used_by_name(box), {"early": box.context_bytes + GiB})
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY


@pytest.mark.simulated
def test_reload_applies_a_good_config_keeps_the_old_for_a_bad_one_and_tells_systemd(box):
    manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    box.on_close(manager.close)
    manager.bind(address := box.socket_path())
    manager.settimeout(30)
    broker = box.serve(NOTIFY_SOCKET=address)
    assert manager.recv(100) == b"READY=1"

    def reload():
        broker.send_signal(signal.SIGHUP)
        assert manager.recv(100).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
        assert manager.recv(100) == b"READY=1"
        found = status(box)
        return found["gpus"][0]["available_bytes"], found["broker"]["warnings"]

    box.configure('headroom = "1GiB"')
    assert reload() == (15 * GiB, [])
    box.configure('headrom = "2GiB"')
    available_bytes, (warning,) = reload()
    assert available_bytes == 15 * GiB and "config.toml:2" in warning and "old config" in warning
    os.unlink(box.env()["GPUQUOTA_CONFIG"])
    available_bytes, (warning,) = reload()
    assert available_bytes == 15 * GiB and "No such file" in warning
    box.configure('headroom = "2GiB"')
    assert reload() == (14 * GiB, [])
    broker.terminate()
    assert manager.recv(100) == b"STOPPING=1"


@pytest.mark.simulated
def test_check_reports_the_config_and_the_machine_and_changes_nothing(box):
    box.is_tested = False
    config = box.folder / "new.toml"
    config.write_text(
        'admins = ["user9"]\n[reservations.chat]\nuser = "root"\ndevice = 3\nrequest = "1GiB"\n'
    )
    done = box.gpuquota("serve", "--check", "--config", config)
    assert "is valid" in done.stdout and "unavailable: it needs driver R615" in done.stdout
    assert 'no user "user9"' in done.stderr and "no GPU 3" in done.stderr
    assert os.listdir(folder_of(box)) == os.listdir(box.env()["GPUQUOTA_STATE_DIR"]) == []

    for text, warning in (
        ('headroom = "9TiB"', "leaves nothing of GPU 0"),
        ('[reservations.chat]\nuser = "root"\ndevice = 0\nrequest = "1TiB"', "they want 1.0 TiB of GPU 0"),
        ('[defaults]\nlimit = "1TiB"', "no GPU has 1024GiB"),
        ('[defaults]\nlimit = "2GiB"\nquota = "1GiB"', "above defaults.quota"),
    ):
        config.write_text(text)
        assert warning in box.gpuquota("serve", "--check", "--config", config).stderr

    config.write_text('[defaults]\nlimit = "8"\n')
    done = box.gpuquota("serve", "--check", "--config", config, check=False)
    assert done.returncode == 1 and f"{config}:2" in done.stderr
    done = box.gpuquota("serve", "--config", "absent.toml", check=False)
    assert done.returncode == 1 and "absent.toml cannot be read" in done.stderr


@pytest.mark.machine(switches={"nvml": False, "driver": "none"})
def test_broker_with_no_driver_says_so_to_whoever_started_it(box):
    done = box.run(*DETACH, check=False)
    assert done.returncode == 1 and "driver" in done.stderr and "Traceback" not in done.stderr


def test_removed_runtime_files_are_made_again(box):
    broker = box.serve()
    job = box.puppet(limit=2 * GiB, name="old", allocator="direct")
    shutil.rmtree(folder_of(box))

    wait_until(lambda: os.path.exists(f"{folder_of(box)}/shim.sock"))
    assert stat.S_IMODE(os.stat(folder_of(box)).st_mode) == 0o700
    assert status(box)["broker"]["pid"] == broker.pid
    assert job.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY
    box.puppet(limit=2 * GiB, name="new", allocator="direct")
    assert used_by_name(box).keys() == {"old", "new"}


@pytest.mark.slow
def test_broker_whose_folder_another_has_taken_leaves_its_jobs_to_that_one(box):
    first = box.serve()
    job = box.puppet(limit=2 * GiB, name="job", allocator="direct")
    job.alloc(GiB)
    first.send_signal(signal.SIGSTOP)
    shutil.rmtree(folder_of(box))
    second = box.serve(state_dir=box.folder / "state")

    first.send_signal(signal.SIGCONT)
    assert first.wait() == 0 and "another broker has taken the folder" in first.stderr_text
    wait_for_value(lambda: used_by_name(box), {"job": box.context_bytes + GiB})
    assert status(box)["broker"]["pid"] == second.pid


@pytest.mark.slow
def test_folder_with_a_long_name_and_spaces_works(box):
    folder = box.folder / ("a long name " * 12)
    folder.mkdir()
    box.on_close(box.start("gpuquota", "serve", dir=folder).end)
    wait_until((folder / "shim.sock").exists)
    assert box.puppet(limit=2 * GiB, dir=folder).mem_info()[1] == 2 * GiB
