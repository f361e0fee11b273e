"""Descriptors that pin shared GPU memory on the card for as long as any copy is open.

A driver may keep duplicates of one that it imports, and leave them to every child. A duplicate shares its
original's open file, so a mark on that finds them all. The shim does the same in `memory/pins.c`.
"""

import contextlib
import fcntl
import os
import resource
from collections.abc import Iterator

from gpuquota.quota.wire import PIN_MARK

_SELECTABLE = 1024  # however high the limit is, a program that calls select needs low numbers


def mark(fd: int) -> int:
    fcntl.fcntl(fd, fcntl.F_SETSIG, PIN_MARK)
    return fd


@contextlib.contextmanager
def importing(fd: int) -> Iterator[None]:
    """Around the driver's import of `fd`. A broker of an earlier release has not marked it."""
    mark(fd)
    yield
    for pin in _pins():
        with contextlib.suppress(OSError):  # another thread has closed it
            os.set_inheritable(pin, False)


def have_room() -> bool:
    """Whether another slab would still leave the program most of its descriptors."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return len(list(_pins())) < min(limit, _SELECTABLE) // 4 and 0 < len(_open()) < limit // 4 * 3


def drop_in_child() -> None:
    """The numbers stay taken, because their owners still believe in them and may close them."""
    for pin in _pins():
        os.close(pin)  # first, in case no other number is free
        if (null := os.open(os.devnull, os.O_RDONLY)) != pin:
            os.dup2(null, pin, inheritable=False)
            os.close(null)


def _open() -> list[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:  # listing them takes one more
        return []


def _pins() -> Iterator[int]:
    for fd in _open():
        with contextlib.suppress(OSError):
            if fcntl.fcntl(fd, fcntl.F_GETSIG) == PIN_MARK:
                yield fd
