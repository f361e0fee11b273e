"""Keeps the limit and the shim of whoever started the broker away from it and its children."""

import contextlib
import os
import resource
import sys

from gpuquota.quota.tree import RLIMIT_LOCKS

_OF_A_JOB = ("GPUQUOTA_LIMIT", "GPUQUOTA_ALLOCATOR", "GPUQUOTA_GPUS", "GPUQUOTA_JOB", "LD_AUDIT")


def leave_job() -> None:
    """Starts this program anew if it is part of a job. Unsetting the variables would not be enough: the
    shim may be loaded already, and `stop` finds a job's processes by the environment that they began with.
    """
    with contextlib.suppress(OSError, ValueError):  # a forked worker's mark would pass on to the holders
        hard = resource.getrlimit(RLIMIT_LOCKS)[1]
        resource.setrlimit(RLIMIT_LOCKS, (hard, hard))
    environ = {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_JOB)}
    if len(environ) < len(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environ)
