"""Linux calls that Python's own modules may lack.

A Python has only what the C library that it was built against had. The builds of conda-forge and uv are
made against glibc 2.17, so they have no memfd, seals or pidfd, on any machine.
"""

import ctypes
import fcntl
import os
import signal
import struct

# From the kernel's headers. They are the same on x86-64 and Arm.
F_ADD_SEALS = 1033
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4
MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434  # by number: glibc names them only from 2.36 on
_SYS_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_IOPRIO_WHO_PROCESS = 1
_PR_SET_PDEATHSIG = 1
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")  # its mask and its exit code

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str, flags: int) -> int:
    return _checked(_libc.memfd_create(name.encode(), flags))


def pidfd_open(pid: int) -> int:
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def pidfd_wait_status(pidfd: int) -> int | None:
    """Of a process that its parent has waited for, whoever's it was. None before that, or Linux 6.15."""
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(info)
    return status if mask & _PIDFD_INFO_EXIT else None


def end_with_parent() -> None:
    """A socket's closing would not reach a child that hangs in the driver."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def reset_io_priority() -> None:
    if number := _SYS_IOPRIO_SET.get(os.uname().machine):
        _syscall(number, _IOPRIO_WHO_PROCESS, 0, 0)


def _syscall(*words: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, words)))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
