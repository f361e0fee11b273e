"""The commands of docs/admin.md, as they stand there, in a private system."""

import os
import re
import sys

import psutil
import pytest

from support import ROOT, greedy, users, wait_until
from support.box import GPUQUOTA

pytestmark = [pytest.mark.simulated, pytest.mark.frameworks]

# No systemd runs here, so it only makes and removes the unit's links.
SYSTEMCTL = '#!/bin/sh\n[ "$1" = daemon-reload ] || exec /bin/systemctl --root=/ "$1" "$3"\n'
ACCOUNT_BACKUPS = ("passwd-", "group-", "shadow-", "gshadow-", "subuid-", "subgid-", ".pwd.lock")


def blocks(heading):
    section = (ROOT / "docs/admin.md").read_text().split(f"# {heading}\n")[1].split("\n##")[0]
    return re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def files(folder):
    """What each file holds, and the folders that are named after us."""
    return {
        path.relative_to(folder): path.is_file() and not path.is_symlink() and path.read_bytes().strip()
        for path in folder.rglob("*")
        if path.name not in ACCOUNT_BACKUPS and ("gpuquota" in path.name or not path.is_dir())
    }


def test_removal_leaves_the_system_as_it_was_and_open_sessions_capped_until_the_end(box):
    greedy.need("/bin/systemctl", "systemd-sysusers", "userdel")
    program, root = greedy.build(box), box.own_system()
    commands = root / "usr/local/bin"
    commands.mkdir(parents=True)
    (commands / "systemctl").write_text(SYSTEMCTL)
    (commands / "systemctl").chmod(0o755)
    (commands / "python3").symlink_to(os.path.realpath(sys.executable))
    (root / "etc/zshenv").write_text("# the admin's own\n")
    before = files(root)

    def as_root(script):
        script = re.sub(r"(?<= )/(opt|usr/local)/", rf"{root}/\1/", script)
        # The harness lays its own accounts over these two files.
        script = f"umount /etc/passwd /etc/group\n{script}"
        box.run("sh", "-ec", script, PATH=f"{commands}:/usr/sbin:/usr/bin:/sbin:/bin")

    # pip would build the package again, and doctor needs a broker. Both have tests of their own.
    (install,), (close_logins, remove) = blocks("Cap every user"), blocks("Remove")
    install = install.replace("-m venv", "-m venv --without-pip").replace("gpuquota doctor", "")
    install = re.sub(r"(\S+)/pip install \.", rf"cp {GPUQUOTA} \1", install)
    as_root(install + "gpuquota integrate slurm | sh -e")
    broker = box.serve_system(root)
    go = box.folder / "go"
    os.mkfifo(go)
    session = box.start("bash", "-lc", f"echo in; read <{go}; {program}", user="user0")
    wait_until(lambda: session.stdout_text)

    as_root(close_logins)
    later = box.run("bash", "-lc", "echo module=$LD_AUDIT", user="user1")
    assert (later.stdout, later.stderr) == ("module=\n", "")
    go.write_text("\n")
    greedy.assert_capped(box, session, "greedy", "user0", 8)

    session.end()
    broker.terminate()
    broker.wait()
    as_root(remove)
    after = files(root)
    assert [path for path in before | after if before.get(path) != after.get(path)] == []


def test_user_removes_their_own_files(box):
    program, user = greedy.build(box), "user5"
    box.own_system()
    home, sockets = box.folder / user, f"/tmp/gpuquota-{users.UIDS[user]}"
    for name in ("CONFIG", "STATE", "DATA"):
        box.machine.env.pop(f"XDG_{name}_HOME", None)

    def as_user(script):
        box.run("sh", "-ec", script, user=user)

    as_user(
        "for file in .profile .bash_profile .bashrc .zshenv; do echo '. ~/mine' >~/$file; done; : >~/mine"
    )
    before = files(home)
    as_user("gpuquota integrate login --user | sh -e; gpuquota integrate jupyter --user | sh -e")
    job = box.start("bash", "-lc", program, user=user, broker_idle="1s")
    wait_until(lambda: "past" in job.stdout_text or job.poll() is not None)
    assert "past 2" in job.stdout_text, job.stderr_text
    with open(f"{sockets}/broker.lock") as lock:
        broker = psutil.Process(int(lock.read()))
    job.end()
    wait_until(lambda: not broker.is_running() or broker.status() == psutil.STATUS_ZOMBIE)

    as_user(*blocks("A user's own files"))
    assert files(home) == before and not os.path.exists(sockets)
