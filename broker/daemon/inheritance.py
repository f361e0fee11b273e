"""What a broker inherits from the job that starts it. It sheds what it may, and knows what is left."""

import contextlib
import math
import os
import resource
import signal
import sys
from typing import NamedTuple

from gpuquota import ulimits
from gpuquota.broker.host import linux
from gpuquota.quota.sizes import GIB, MIB, TIB

_LIMIT_KINDS = range(16)  # all of Linux's. Python has no name for some
_MOST_DESCRIPTORS = 1 << 20
_STACK_BYTES = 8 * MIB
_IDLE_NICE = 20

# With this much of each a broker is not hampered. Those that harm most come first.
_ENOUGH = {
    resource.RLIMIT_FSIZE: GIB,  # it also counts for the jobs' pages
    resource.RLIMIT_AS: TIB,  # the driver reserves far more than it uses
    resource.RLIMIT_DATA: 8 * GIB,
    resource.RLIMIT_NPROC: 2048,
    resource.RLIMIT_NOFILE: 4096,
    resource.RLIMIT_CPU: math.inf,
    resource.RLIMIT_STACK: 2 * MIB,
}

# These tune, debug or profile one program. LD_PRELOAD and LD_LIBRARY_PATH stay: they may lead to the driver.
_FOR_THE_JOB = (
    *("PYTHON", "CUDA_", "NVTX_", "NSYS_", "NV_COMPUTE_PROFILER", "NV_SANITIZER", "COVERAGE_PROCESS_"),
    *("MALLOC_", "GLIBC_TUNABLES", "LD_DEBUG", "LD_PROFILE", "TMPDIR", "NOTIFY_SOCKET"),
)
_FOR_US_TOO = {
    *("PYTHONPATH", "PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONUTF8"),
    *("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONUNBUFFERED", "CUDA_MPS_PIPE_DIRECTORY"),
}


class Freedom(NamedTuple):
    """What a process could give a broker. Of two, the greater is the better."""

    limits: tuple[float, ...]  # the hard ones, in the order of `_ENOUGH` and no higher
    priority: int  # minus its nice, and 0 at best

    @classmethod
    def of(cls, pid: int) -> "Freedom":
        """0 is this process. Raises OSError."""
        hard = {kind: resource.prlimit(pid, kind)[1] for kind in _ENOUGH}
        limits = (min(hard[kind], most) if hard[kind] >= 0 else most for kind, most in _ENOUGH.items())
        is_idle = os.sched_getscheduler(pid) == os.SCHED_IDLE
        return cls(tuple(limits), -max(0, _IDLE_NICE if is_idle else os.getpriority(os.PRIO_PROCESS, pid)))

    def handicaps(self) -> list[str]:
        pairs = zip(_ENOUGH, self.limits, strict=True)
        found = [ulimits.spell(kind, int(limit)) for kind, limit in pairs if limit < _ENOUGH[kind]]
        if self.priority:
            found.append("idle priority" if self.priority == -_IDLE_NICE else f"nice {-self.priority}")
        return found


def shed() -> None:
    """Starts this program anew if need be, since Python and glibc read some of it only as they start."""
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    _shed_limits()  # first, as one of them says how far nice may be lowered
    _shed_priorities()
    os.umask(0o077)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores these itself
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if path := os.environ.get("PYTHONPATH"):  # for the holders, which start in another folder
        with contextlib.suppress(OSError):
            os.environ["PYTHONPATH"] = ":".join(map(os.path.abspath, path.split(":")))
    environ = {k: v for k, v in os.environ.items() if k in _FOR_US_TOO or not k.startswith(_FOR_THE_JOB)}
    if len(environ) < len(os.environ) or stack != resource.getrlimit(resource.RLIMIT_STACK)[0]:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environ)


def _shed_limits() -> None:
    for kind in _LIMIT_KINDS:
        hard = resource.getrlimit(kind)[1]
        lifted = max(hard, _MOST_DESCRIPTORS) if kind == resource.RLIMIT_NOFILE else resource.RLIM_INFINITY
        for most in (lifted, hard) if kind in _ENOUGH else (hard,):  # raising a hard limit takes a privilege
            soft = most
            if kind == resource.RLIMIT_STACK and not 0 <= most <= _STACK_BYTES:
                soft = _STACK_BYTES  # each thread takes this much
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(kind, (0 if kind == resource.RLIMIT_CORE else soft, most))
                break


def _shed_priorities() -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    with contextlib.suppress(OSError):  # the kernel leaves out those that the cgroup forbids
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    with contextlib.suppress(OSError):
        linux.reset_io_priority()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"0")
