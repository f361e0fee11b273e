"""The unit, as systemd reads it, and its commands run as systemd would run them."""

import os
import select
import shlex
import socket

import pytest

from support import OUT_OF_MEMORY, GiB, greedy, users, wait_for_value, wait_until

pytestmark = [pytest.mark.simulated, pytest.mark.frameworks]
KEYS = ("ExecStart=", "ExecReload=")


def test_steps_make_an_account_a_config_and_a_hardened_unit_that_systemd_accepts(box):
    greedy.need("systemd-analyze")
    root = box.own_system()
    script = box.gpuquota("integrate", "systemd").stdout.replace("\nsystemctl ", "\n: ")
    # The harness lays its own accounts over these two files.
    box.run("sh", "-ec", f"umount /etc/passwd /etc/group\n{script}\nsystemctl --root=/ enable gpuquota")

    assert "\ngpuquota:x:" in (root / "etc/passwd").read_text()
    assert (root / "etc/systemd/system/multi-user.target.wants/gpuquota.service").is_symlink()
    unit = "/etc/systemd/system/gpuquota.service"
    assert "gpuquota" not in box.run("systemd-analyze", "verify", unit).stderr
    box.run("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)
    box.gpuquota("serve", "--check")


def test_units_commands_report_readiness_reload_and_leave_jobs_running_over_a_restart(box):
    root = box.own_system()
    unit = box.gpuquota("integrate", "systemd", "--file", "gpuquota.service").stdout.splitlines()
    (start,), reloads = ([line.partition("=")[2] for line in unit if line.startswith(key)] for key in KEYS)
    for path in (root / "run/gpuquota", root / "var/lib/gpuquota", root / "etc/gpuquota"):
        path.mkdir()
        os.chown(path, users.UIDS["service"], -1)

    def start_service():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.bind(address := box.socket_path())
            os.chmod(address, 0o777)
            service = box.start(
                *shlex.split(start), user="service", NOTIFY_SOCKET=address, options={"umask": 0o77}
            )
            wait_until(lambda: select.select([manager], [], [], 0)[0] or service.poll() is not None)
            assert service.poll() is None, service.stderr_text
            assert b"READY=1" in manager.recv(4096)
        return service

    service = start_service()
    job = box.puppet(limit="2GiB", name="train", user="user0")
    pointer = job.alloc(GiB)
    job.write(pointer, b"kept")

    (root / "etc/gpuquota/config.toml").write_text('headroom = "1GiB"\n')
    for command in reloads:
        box.run("sh", "-c", command, user="service", MAINPID=service.pid)
    wait_for_value(lambda: box.status()["gpus"][0]["capacity_bytes"], 15 * GiB)

    service.terminate()
    assert service.wait() == 0
    start_service()
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert job.read(pointer, 4) == b"kept"
    assert box.job("train")["user"] == "user0"
