"""Ends the broker that a simulated machine's jobs started."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path
from typing import TextIO

_GRACE_SECONDS = 5.0


def end_broker(lock_path: Path) -> None:
    """Signal the pid in the lock file, but only while the lock is held: a stale pid may be anyone's."""
    with contextlib.suppress(OSError), lock_path.open() as lock:
        for signals in ([signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]):
            deadline = time.monotonic() + _GRACE_SECONDS
            signalled = None
            while _is_held(lock) and time.monotonic() < deadline:
                pid = _pid(lock)
                if pid and pid != signalled and _has_open(pid, lock):
                    signalled = pid
                    with contextlib.suppress(ProcessLookupError):
                        for number in signals:
                            os.kill(pid, number)
                time.sleep(0.005)


def _is_held(lock: TextIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(lock, fcntl.LOCK_UN)
    return False


def _pid(lock: TextIO) -> int | None:
    words = os.pread(lock.fileno(), 64, 0).split()
    return int(words[0]) if words and words[0].isdigit() else None


def _has_open(pid: int, lock: TextIO) -> bool:
    """A broker in another pid namespace wrote a number that means someone else here."""
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if os.path.samestat(descriptor.stat(), os.fstat(lock.fileno())):
                return pid != os.getpid()
    return False
