"""What the queue asks of Linux: which boot this is, whether a process lives, and what `ps` calls ours."""

import contextlib
import ctypes
import functools
import math
import os
import signal
from typing import NamedTuple

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_STATE, _START, _ARGUMENTS, _EXIT = 0, 19, 45, 49  # in /proc/PID/stat, counted from after the name
_NAME_COLUMNS = 26  # in /proc/PID/limits
_prctl = ctypes.CDLL(None).prctl


class Seen(NamedTuple):
    is_alive: bool
    exit_status: int | None = None  # while nobody has reaped it


@functools.cache
def boot() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def start_of(pid: int) -> int:
    """Tells a process from a later one with its pid."""
    return int(_stat(pid)[_START])


def look_at(pid: int, start: int) -> Seen:
    try:
        fields = _stat(pid)
    except (FileNotFoundError, ProcessLookupError):
        return Seen(False)
    if int(fields[_START]) != start:
        return Seen(False)
    if fields[_STATE] in b"ZX":
        return Seen(False, os.waitstatus_to_exitcode(int(fields[_EXIT])))
    return Seen(True)


def name_of(pid: int) -> str:
    with open(f"/proc/{pid}/comm", errors="replace") as file:
        return file.read().rstrip("\n")


def groups_of(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/status", "rb") as file:
        return [line for line in file if line.startswith((b"Gid:", b"Groups:"))]


def hard_ulimits_of(pid: int) -> list[float]:
    """By their numbers. Unlike `prlimit`, this also works on a process of another group."""
    with open(f"/proc/{pid}/limits") as file:
        texts = [line[_NAME_COLUMNS:].split()[1] for line in file][1:]
    return [math.inf if text == "unlimited" else int(text) for text in texts]


def status_of(ended: os.waitid_result) -> int:
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def signal_group(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def entitle(name: str, detail: str = "") -> None:
    """These processes are forks of one. With one command line, `pkill -f` of one would end them all."""
    start, end = map(int, _stat(os.getpid())[_ARGUMENTS : _ARGUMENTS + 2])
    if end > start:  # a sandbox may not say
        title = os.fsencode(f"{name}\0{detail}")[: end - start - 1]
        ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
    _prctl(_PR_SET_NAME, name.encode())


def close_all_but(*kept: int) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            with contextlib.suppress(OSError):
                os.close(fd)


def _stat(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
