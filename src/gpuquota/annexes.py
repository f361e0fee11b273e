"""Finds the broker for a caller's cards, where one user has several. shim/link/annex.c does the same.

A broker can open only the cards of the device cgroup that it was started in. It names them in its folder.
While it has jobs, those on other cards get a broker of their own, in an *annex* of that folder.

`status` imports this, so it imports nothing that Python has not loaded by then.
"""

import contextlib
import os
import socket
from collections.abc import Iterable

from gpuquota import sockets
from gpuquota.quota.folder import ANNEXES_NAME, CARDS_NAME, SHIM_SOCKET_NAME


def cards_of(folder: str) -> frozenset[str] | None:
    """Those of the broker that serves there, or last did. None if it is for all who come."""
    with contextlib.suppress(OSError):
        return frozenset(os.readlink(os.path.join(folder, CARDS_NAME)).split(","))
    return None


def lacks(folder: str, cards: Iterable[str]) -> bool:
    served = cards_of(folder)
    return served is not None and not served.issuperset(cards)


def any_in(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, ANNEXES_NAME))


def served(folder: str) -> dict[str, frozenset[str]]:
    """The annexes in which a broker listens, each with its cards."""
    found = {}
    with contextlib.suppress(OSError), os.scandir(os.path.join(folder, ANNEXES_NAME)) as entries:
        for entry in entries:
            if (cards := cards_of(entry.path)) and _listens(entry.path):
                found[entry.path] = cards
    return found


def find(folder: str, cards: Iterable[str]) -> str | None:
    """The served annex that has all these cards, and the fewest others."""
    wanted = set(cards)
    fitting = [(len(each), path) for path, each in served(folder).items() if each >= wanted]
    return min(fitting)[1] if fitting else None


def _listens(folder: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        try:
            with sockets.address(folder, SHIM_SOCKET_NAME) as address:
                probe.connect(address)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # its backlog is full
        return True
