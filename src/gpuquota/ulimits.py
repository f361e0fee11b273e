"""Turns a low ulimit into a message. ZeroMQ aborts when it cannot have a descriptor or a thread.

`status` imports this, so it imports little.
"""

import contextlib
import errno
import os
import resource
import threading

from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import MIB

_UNLIMITED = resource.RLIM_INFINITY
_STACK_BYTES = 8 * MIB  # of a thread, at most, where `ulimit -s` is unlimited
_HEAP_BYTES = 8 * MIB
_LEAST_STACK_BYTES = MIB // 4
_M_ARENA_MAX = -8
_MEMORY_CAUSES = ("failed to map segment", "cannot map zero-fill", "Cannot allocate memory")

# The shell's flag for each, and how much its unit is.
FLAGS = {
    resource.RLIMIT_FSIZE: ("-f", 1024),
    resource.RLIMIT_AS: ("-v", 1024),
    resource.RLIMIT_DATA: ("-d", 1024),
    resource.RLIMIT_NPROC: ("-u", 1),
    resource.RLIMIT_NOFILE: ("-n", 1),
    resource.RLIMIT_CPU: ("-t", 1),
    resource.RLIMIT_STACK: ("-s", 1024),
}


class TooLow(Error, OSError):
    """A ulimit leaves too little. As with any OSError, a later try may succeed."""


def spell(kind: int, value: int) -> str:
    flag, unit = FLAGS[kind]
    return f"ulimit {flag} {value // unit}"


def require(descriptors: int, threads: int) -> None:
    """Raises TooLow unless this process can have that many more. A child process counts as a thread."""
    opened = []
    try:
        for _ in range(descriptors):
            opened.append(os.open("/", os.O_PATH))
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise _too_few_descriptors(f"{descriptors - len(opened)} more") from None
    finally:
        for fd in opened:
            os.close(fd)
    if _is_memory_limited():
        import mmap

        stack_bytes = (
            _STACK_BYTES if _soft(resource.RLIMIT_STACK) == _UNLIMITED else _soft(resource.RLIMIT_STACK)
        )
        try:
            mmap.mmap(-1, threads * stack_bytes + _HEAP_BYTES, mmap.MAP_PRIVATE).close()
        except OSError:
            raise _too_little_memory() from None
    if _may_run_out_of(threads):
        _try_threads(threads)


def prepare() -> None:
    """For a process of our own, before it imports ZeroMQ. Raises TooLow."""
    if 0 <= _soft(resource.RLIMIT_STACK) < _LEAST_STACK_BYTES:
        raise _refusal("more stack", resource.RLIMIT_STACK)
    if _soft(resource.RLIMIT_AS) != _UNLIMITED:  # glibc would set 64 MiB of it aside for each thread
        import ctypes

        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def behind(error: BaseException) -> TooLow | None:
    """The ulimit that explains an error, if one does."""
    number, text = getattr(error, "errno", None), str(error)
    if isinstance(error, Error):
        return None
    if number == errno.EMFILE or os.strerror(errno.EMFILE) in text:
        return _too_few_descriptors("more")
    is_thread = "can't start new thread" in text
    # An extension that is refused memory may fail without saying why.
    is_memory = isinstance(error, MemoryError | SystemError) or any(cause in text for cause in _MEMORY_CAUSES)
    if _is_memory_limited() and (is_memory or is_thread):
        return _too_little_memory()
    return _too_few_threads() if is_thread or (number == errno.EAGAIN and _may_run_out_of(1)) else None


def driver_hint() -> str:
    """A line to add where GPUs seem to be missing."""
    if (most := _soft(resource.RLIMIT_AS)) == _UNLIMITED:
        return ""
    return f"\nThe driver may need more address space than {spell(resource.RLIMIT_AS, most)} allows."


def _soft(kind: int) -> int:
    return resource.getrlimit(kind)[0]


def _is_memory_limited() -> bool:
    return _soft(resource.RLIMIT_AS) != _UNLIMITED or _soft(resource.RLIMIT_DATA) != _UNLIMITED


def _may_run_out_of(threads: int) -> bool:
    """The limit counts all of the user's threads, and those are no more than the machine's."""
    with contextlib.suppress(OSError, ValueError, IndexError), open("/proc/loadavg", "rb") as file:
        return 0 <= _soft(resource.RLIMIT_NPROC) < int(file.read().split()[3].partition(b"/")[2]) + threads
    return False


def _try_threads(count: int) -> None:
    enough = threading.Event()
    threads = [threading.Thread(target=enough.wait) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
    except RuntimeError as error:
        if refusal := behind(error):  # or else Python is exiting, which does not stop ZeroMQ's threads
            raise refusal from None
    finally:
        enough.set()
        for thread in filter(lambda thread: thread.native_id, threads):
            thread.join()
            for _ in range(10_000):  # the kernel counts it a little longer
                if not os.path.exists(f"/proc/self/task/{thread.native_id}"):
                    break
                os.sched_yield()


def _refusal(what: str, *kinds: int) -> TooLow:
    limits = [spell(kind, _soft(kind)) for kind in kinds if _soft(kind) != _UNLIMITED]
    return TooLow(
        f"this process needs {what} than {' with '.join(limits) or 'the machine'} allows. Raise that limit"
    )


def _too_few_descriptors(more: str) -> TooLow:
    return _refusal(f"{more} open files", resource.RLIMIT_NOFILE)


def _too_little_memory() -> TooLow:
    return _refusal("more memory", resource.RLIMIT_AS, resource.RLIMIT_DATA)


def _too_few_threads() -> TooLow:
    return _refusal("more processes and threads", resource.RLIMIT_NPROC)
