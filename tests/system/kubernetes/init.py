"""Pid 1 of the node: `init.py FOLDER...` makes all else of the machine read-only, then waits.

It ends when its stdin closes, as it does however pytest dies, and the kernel then kills the whole node.
"""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

PRIVATE_FOLDERS = ("/run", "/dev/shm", "/var/lib", "/var/log", "/etc")
# The kubelet writes each of these that it finds otherwise. It is shown plain files that have its values.
SETTINGS = {
    "/proc/sys/vm/overcommit_memory": 1,
    "/proc/sys/vm/panic_on_oom": 0,
    "/proc/sys/kernel/panic": 10,
    "/proc/sys/kernel/panic_on_oops": 1,
    "/proc/sys/kernel/keys/root_maxkeys": 1_000_000,
    "/proc/sys/kernel/keys/root_maxbytes": 25_000_000,
}
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


def make_all_read_only():
    """The mount command of Debian 12 cannot do this for a whole tree."""
    attributes = (ctypes.c_uint64 * 4)(_READ_ONLY, 0, 0, 0)
    call = ctypes.CDLL(None, use_errno=True).syscall
    if call(_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, ctypes.c_size_t(32)):
        raise OSError(ctypes.get_errno(), "mount_setattr, which needs Linux 5.12")


def seal(writable_folders):
    mount("--bind", "/proc/sys", "/proc/sys")
    # crun wants one kind of tree, even when it uses none. The kernel puts no cgroup2 straight onto another.
    for kind in ("tmpfs", "cgroup2"):
        mount("-t", kind, "none", "/sys/fs/cgroup")
    make_all_read_only()
    for folder in writable_folders:
        mount("--bind", folder, folder)
    for folder in ("/proc", *writable_folders):
        mount("-o", "remount,bind,rw", folder)
    for folder in PRIVATE_FOLDERS:
        if folder == "/etc":
            subprocess.run(["cp", "-a", "/etc", "/run/etc"], check=True)
            mount("--bind", "/run/etc", "/etc")
        else:
            mount("-t", "tmpfs", "-o", "mode=1777" if folder == "/dev/shm" else "mode=755", "none", folder)
    for setting, value in SETTINGS.items():
        stand_in = Path("/run", Path(setting).name)
        stand_in.write_text(f"{value}\n")
        mount("--bind", "-o", "ro", stand_in, setting)
    mount("--make-rshared", "/")  # as under systemd. The machine's mounts are no peers of these


if __name__ == "__main__":
    assert os.getpid() == 1, "only for new namespaces"
    seal(sys.argv[1:])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps orphans
    print("sealed", flush=True)
    sys.stdin.read()
