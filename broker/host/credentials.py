"""What the kernel says of a socket's other end, and what to do where it says less than Linux does.

gVisor before November 2025 answers with the asker's own credentials. Later ones, until June 2026, give
the id of the thread that connected, which `accounts.identify` turns into its process's.
"""

import functools
import os
import socket
import struct
from typing import NamedTuple

_UCRED = struct.Struct("iII")
_MAX_PID = 1 << 22


class Credentials(NamedTuple):
    pid: int  # 0 if the process is outside our pid namespace
    uid: int

    def counted_as(self, uid: int | None) -> "Credentials":
        return self if uid is None else self._replace(uid=uid)

    def or_claimed(self, pid: int) -> "Credentials":
        """A client's word for its pid counts only where the kernel gives none."""
        return self if kernel_names_peers() else self._replace(pid=pid if 0 < pid <= _MAX_PID else 0)


def credentials_of(connection: socket.socket) -> Credentials:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return Credentials(*_UCRED.unpack(raw)[:2])


@functools.cache
def kernel_names_peers() -> bool:
    """If not, users cannot be told apart, and a broker must let in no user but its own."""
    with socket.socket(socket.AF_UNIX) as unconnected:
        try:
            return credentials_of(unconnected).pid != os.getpid()
        except OSError:  # it knows that there is no peer
            return True
