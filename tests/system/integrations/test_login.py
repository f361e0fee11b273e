"""A program in C, started from a real shell with no wrapper."""

import pytest

from support import greedy

pytestmark = pytest.mark.simulated


def test_every_users_shell_gets_the_default_limit(box):
    program = greedy.build(box)
    root = box.own_system()
    script = box.gpuquota("integrate", "login").stdout
    for _ in range(2):
        box.run("sh", "-ec", script)
    assert (root / "etc/bash.bashrc").read_text().count(". /etc/profile.d/gpuquota.sh") == 1
    box.serve_system(root)

    greedy.assert_capped(box, box.start("bash", "-lc", program, user="user0"), "greedy", "user0", 8)
    named = f"GPUQUOTA_LIMIT=2GiB GPUQUOTA_NAME=small {program}"
    greedy.assert_capped(box, box.start("bash", "-ic", named, user="user1"), "small", "user1", 2)
    nested = box.run("bash", "-lc", "bash -lc 'echo $LD_AUDIT'", user="user0")
    assert nested.stdout.count("libgpuquota-audit.so") == 1 and not nested.stderr


def test_own_shell_is_capped_with_no_root_and_no_broker_running(box):
    program = greedy.build(box)
    home = box.folder / "it's $HOME"
    home.mkdir()
    (home / ".bashrc").write_text("case $- in *i*) ;; *) return ;; esac\n")
    box.run(
        "sh",
        "-ec",
        box.gpuquota("integrate", "login", "--user", "--limit", "3g", HOME=home).stdout,
        HOME=home,
    )

    # What bash does for `ssh host command`.
    shell = box.start("bash", "-c", f". ~/.bashrc; {program}", HOME=home)
    greedy.assert_capped(box, shell, "greedy", "root", 3)
    assert (home / ".bashrc").read_text().endswith("esac\n")
    assert box.run("sh", "-lc", "echo $GPUQUOTA_LIMIT", HOME=home).stdout == "3GiB\n"

    (home / ".config/gpuquota/gpuquota.sh").unlink()
    undone = box.run("sh", "-lc", "echo limit=$GPUQUOTA_LIMIT", HOME=home)
    assert (undone.stdout, undone.stderr) == ("limit=\n", "")
