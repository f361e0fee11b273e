"""The dynamic linker ignores LD_AUDIT in a program that gains privileges, and `run` says so."""

import os
import struct

import pytest

from support import users
from support.loading import build

pytestmark = pytest.mark.simulated

# The kernel's own verdict, which is what the linker goes by.
SOURCE = """
#include <stdio.h>
#include <sys/auxv.h>
int main(void) { printf("%lu\\n", getauxval(AT_SECURE)); }
"""
MAY_LOCK_MEMORY = struct.pack("<5I", 0x02000001, 1 << 14, 0, 0, 0)  # as `setcap cap_ipc_lock=ep` writes it


@pytest.fixture
def program(box):
    box.share()
    if os.statvfs(box.folder).f_flag & os.ST_NOSUID:
        pytest.skip("the temporary folder is mounted nosuid")
    box.serve(user="service")
    return build(box.folder / "program", SOURCE)


def run(box, *command, before=()):
    done = box.run(*before, "gpuquota", "run", "--limit", "1GiB", "--", *command, user="user0")
    assert done.stderr.count("NOT capped") == int(done.stdout), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("owner", "mode", "cause"),
    [("user1", 0o4755, "is set-uid"), ("user1", 0o2755, "is set-gid"), ("user0", 0o6755, "")],
)
def test_user_is_told_just_when_the_program_changes_its_ids(box, program, owner, mode, cause):
    os.chown(program, users.UIDS[owner], users.UIDS[owner])
    program.chmod(mode)
    assert cause in run(box, program)


def test_user_is_told_of_file_capabilities(box, program):
    os.setxattr(program, "security.capability", MAY_LOCK_MEMORY)
    assert f"{program} has file capabilities" in run(box, program)


def test_program_is_found_behind_a_launcher_a_shell_and_a_script(box, program):
    program.chmod(0o2755)
    script = box.folder / "script"
    script.write_text(f"#!{program}\n")
    script.chmod(0o755)
    for command in (["nice", "./program"], ["sh", "-c", "true;./program a && true"], [script]):
        assert "program is set-gid" in run(box, *command)
    assert "set-gid" not in run(box, program, before=["setpriv", "--no-new-privs"])
