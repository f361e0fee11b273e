"""Runs a command under a real uid, changing nothing on the machine: `users.py FOLDER USER COMMAND...`.

The accounts exist only in a private mount namespace. That also opens the way to a Python or a
checkout that lies in a folder closed to others, such as root's home.
"""

import ctypes
import os
import sys
from pathlib import Path

UIDS = {"root": 0, "service": 61000} | {f"user{n}": 61001 + n for n in range(6)}
GROUPS = {"lab": (61100, ["user0", "user1", "user2", "user3"]), "students": (61101, ["user2", "user3"])}

SYSTEM_FOLDERS = ("/etc", "/run", "/var/lib")  # a box may have its own: see `Box.own_system`

_CLONE_NEWNS, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def write_accounts(folder):
    ours = {name: uid for name, uid in UIDS.items() if uid}
    passwd = "".join(f"{name}:x:{uid}:{uid}::{folder}/{name}:/bin/sh\n" for name, uid in ours.items())
    groups = {name: (uid, []) for name, uid in ours.items()} | GROUPS
    group = "".join(f"{name}:x:{gid}:{','.join(members)}\n" for name, (gid, members) in groups.items())
    (folder / "passwd").write_text(Path("/etc/passwd").read_text() + passwd)
    (folder / "group").write_text(Path("/etc/group").read_text() + group)
    for name, uid in ours.items():
        (folder / name).mkdir()
        os.chown(folder / name, uid, uid)


def _libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}")


def _mount(source, target, kind=None, flags=_MS_BIND | _MS_REC):
    _libc("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)


def _expose(paths):
    descriptors = {path: os.open(path, os.O_PATH) for path in paths}
    covered, umask = set(), os.umask(0o022)
    for path, descriptor in sorted(descriptors.items()):
        closed = next((p for p in reversed(path.parents) if p in covered or not p.stat().st_mode & 1), None)
        if closed:
            if closed not in covered:
                _mount("tmpfs", closed, b"tmpfs", 0)
                covered.add(closed)
            path.mkdir(parents=True, exist_ok=True)
            _mount(f"/proc/self/fd/{descriptor}", path)
    os.umask(umask)


def _become(folder, user, *command):
    _libc("unshare", _CLONE_NEWNS)
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    for path in SYSTEM_FOLDERS if os.path.isdir(f"{folder}/system") else ():
        _mount(f"{folder}/system{path}", path)
    _mount(f"{folder}/passwd", "/etc/passwd")
    _mount(f"{folder}/group", "/etc/group")
    uid = UIDS[user]
    if uid or os.path.isdir(f"{folder}/system"):  # there, root's daemons start programs for other users
        _expose({Path(p).resolve() for p in (sys.base_prefix, sys.prefix, Path(__file__).parents[2])})
    if uid:
        os.setgroups([gid for gid, members in GROUPS.values() if user in members])
        os.setgid(uid)
        os.setuid(uid)
        os.environ.update(HOME=f"{folder}/{user}", USER=user, LOGNAME=user)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _become(*sys.argv[1:])
