"""Keeps hold of every process that this one starts, however it detaches, and ends them all."""

import contextlib
import ctypes
import os
import time

import psutil

DYING_SECONDS = 5.0
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> bool:
    """A broker leaves its parent on purpose. From now on it becomes our child, if the kernel allows."""
    return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def reap() -> dict[int, int]:
    """The exit status of each child that has ended. Like init, we must not leave zombies."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def end_all() -> list[int]:
    """Returns the pids that outlive SIGKILL, as one that is stuck in the driver does."""
    deadline = time.monotonic() + DYING_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.01)
        reap()
    return [process.pid for process in left]
