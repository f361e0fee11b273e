"""Notices other users' brokers on the same card: two would each promise the same memory.

A broker announces a card by binding a name in the abstract socket namespace, which needs no shared
folder and vanishes with its process. Nobody listens or connects: the names are only read from /proc.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterable

_NAME = re.compile(r"@gpuquota/(\S+)/(\d+)/\d+$", re.MULTILINE)


def announce(uuid: str) -> socket.socket:
    marker = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        marker.bind(f"\0gpuquota/{uuid}/{os.geteuid()}/{os.getpid()}")
    return marker


def find(uuids: Iterable[str]) -> set[tuple[str, int]]:
    """The card and uid of each other user's broker."""
    try:
        with open("/proc/net/unix", errors="replace") as file:
            announced = {(uuid, int(uid)) for uuid, uid in _NAME.findall(file.read())}
    except OSError:
        return set()
    ours = set(uuids)
    return {(uuid, uid) for uuid, uid in announced if uuid in ours and uid != os.geteuid()}
