"""One broker, with no root of its own, for several real uids."""

import json
import os
import stat
from pathlib import Path

import psutil
import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until
from support.raw import raw_control, status, used_by_name

pytestmark = pytest.mark.simulated


@pytest.mark.slow
def test_nobody_but_an_admin_reaches_another_users_job(box):
    box.share()
    box.configure('admins = ["user0"]')
    box.serve(user="service")
    job = box.puppet(limit=2 * GiB, name="train", allocator="pool", user="user1")
    job.alloc(GiB)
    (found,) = status(box)["jobs"]
    assert (found["user"], found["gpus"][0]["pooled_bytes"]) == ("user1", GiB)

    for command in (["stop"], ["reclaim"], ["resize", "--limit", "1GiB"]):
        done = box.gpuquota(*command, found["id"], user="user2", check=False)
        assert done.returncode == 1 and "user1" in done.stderr
    seen = json.loads(box.gpuquota("status", "--json", user="user2").stdout)["jobs"][0]
    assert (seen["name"], seen["command"]) == ("train", None)

    names = ("JOB", "JOB_LIMIT", "JOB_PID")
    copied = {f"GPUQUOTA_{name}": job.evaluate(f"os.environ['GPUQUOTA_{name}']") for name in names}
    box.puppet(limit=2 * GiB, name="copy", allocator="direct", user="user2", **copied)
    assert used_by_name(box) == {"train": 1280 * MiB, "copy": 256 * MiB}

    box.gpuquota("resize", found["id"], "--limit", "3GiB", user="user0")
    assert job.mem_info()[1] == 3 * GiB

    assert "already serves" in box.gpuquota("serve", user="user2", check=False).stderr
    by_admin = box.gpuquota("stop", found["id"], user="user0", check=False)
    assert by_admin.returncode == 1 and "lacks CAP_KILL" in by_admin.stderr and job.alive()
    job.execute("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    box.gpuquota("stop", "train", "--grace", "100ms", user="user1")
    assert not job.alive() and used_by_name(box) == {"copy": 256 * MiB}
    box.python(f"import gpuquota; gpuquota.Client().stop({status(box)['jobs'][0]['id']!r})")
    assert used_by_name(box) == {}


@pytest.mark.slow
def test_group_broker_serves_its_members_only_and_counts_their_quota_together(box):
    box.share()
    box.configure('[groups.students]\nquota = "3GiB"')
    folder = box.folder / "user0" / "lab"
    assert (
        "not in the Unix group" in box.gpuquota("serve", "--group", "lab", user="user4", check=False).stderr
    )
    broker = box.start(
        "gpuquota", "serve", "--group", "lab", user="user0", dir=folder, state_dir=folder.parent
    )
    wait_until((folder / "shim.sock").exists)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {
        "lab": 0o750,
        "shim.sock": 0o660,
        "control.sock": 0o660,
        "broker.lock": 0o600,
        "start.lock": 0o600,
    }

    broker.kill()  # its owner's next job starts one that still serves the group
    broker.wait()
    box.puppet(limit=GiB, user="user0", dir=folder, state_dir=folder.parent)
    box.on_close(psutil.Process(int((folder / "broker.lock").read_text())).kill)
    box.puppet(limit=2 * GiB, user="user2", dir=folder)
    for user, cause in (("user3", "students"), ("user4", str(folder))):
        refused = box.puppet(limit=2 * GiB, wait="0", user=user, dir=folder, context=False)
        assert refused.try_open() != SUCCESS and cause in refused.stderr


def test_own_folder_that_another_user_made_first_is_refused(box):
    box.share()
    done = box.python(
        """
        import os, sys
        from gpuquota.broker.daemon import starting
        from gpuquota.quota import errors, folder
        folder.OWN_FOLDER_PREFIX = sys.argv[1] + "/own-"
        path = folder.OWN_FOLDER_PREFIX + "0"
        def serve():
            try:
                starting.serve(None, None)
            except errors.NotPermitted as error:
                print(str(error).splitlines()[0].removeprefix(path))
        os.mkdir(path)
        os.chown(path, 61002, -1)
        serve()
        os.rmdir(path)
        os.symlink(".", path)
        serve()
        """,
        box.folder,
        dir=None,
    )
    assert done.stdout == " belongs to another user.\n is not a plain folder.\n"


@pytest.mark.slow
def test_job_is_warned_of_another_users_broker_on_its_card(box):
    box.share()
    box.serve(user="service")
    folder = box.folder / "user1"
    job = box.puppet(limit=GiB, user="user1", dir=folder, state_dir=folder, broker_idle="1s")
    box.on_close(psutil.Process(int((folder / "broker.lock").read_text())).kill)
    wait_until(lambda: "another user's broker (service) also serves GPU 0" in job.stderr)


def test_reused_pid_is_never_signalled(box):
    from gpuquota.broker.host import processes

    sleeper = box.start("sleep", "600")
    process = processes.find(sleeper.pid)
    earlier = process._replace(started=process.started - 1)
    assert not processes.send_signal(earlier, 9)
    assert processes.tree([earlier], os.geteuid(), None) == processes.tree([process], 61002, None) == set()
    assert sleeper.poll() is None
    assert processes.send_signal(process, 9) and sleeper.wait() == -9


def cgroup_of(pid):
    mount = next(
        line.split()[1] for line in Path("/proc/mounts").read_text().splitlines() if " cgroup2 " in line
    )
    return Path(mount + Path(f"/proc/{pid}/cgroup").read_text().partition("0::")[2].strip())


@pytest.mark.machine(switches={"cgroup_limits": True})
@pytest.mark.slow
def test_drivers_own_limit_binds_a_child_that_sheds_the_shim(box):
    if " cgroup2 " not in Path("/proc/mounts").read_text() or not os.access(cgroup_of("self"), os.W_OK):
        pytest.skip("no cgroup can be made here")
    box.configure("driver_limit = true")
    box.serve()
    job = box.puppet(limit=2 * GiB, name="job", allocator="direct")
    group = cgroup_of(job.pid)
    assert group.parent == cgroup_of("self")
    job.execute("for name in ('GPUQUOTA_LIMIT', 'GPUQUOTA_ALLOCATOR', 'LD_AUDIT'): del os.environ[name]")
    rogue = job.child()
    assert rogue.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY

    raw_control(box).ask("resize", job="job", limit="3GiB")
    wait_for_value(lambda: rogue.try_alloc(2 * GiB)[0], SUCCESS)
    rogue.exit()
    job.exit()
    wait_until(lambda: not group.exists())


@pytest.mark.machine(switches={"cgroup_limits": True})
def test_drivers_own_limit_is_said_to_need_root(box):
    box.share()
    box.configure("driver_limit = true")
    assert "the broker is not root" in box.gpuquota("serve", "--check", user="service").stderr
