"""Where to start a broker for a job whose cards no running broker has. See `gpuquota.annexes`.

One broker is better than two: it has one queue, one history and one sum for each quota. So the user's folder
comes first, wherever taking it leaves no job without a broker that can open its cards.
"""

import contextlib
import ctypes
import hashlib
import os
import socket

from gpuquota import annexes, sockets
from gpuquota.broker.core.database import may_hold_jobs
from gpuquota.broker.daemon.folder import SocketFolder
from gpuquota.broker.daemon.paths import Settings
from gpuquota.quota import wire
from gpuquota.quota.folder import ANNEXES_NAME

_ANSWER_SECONDS = 10.0


def choose(main: SocketFolder, cards: frozenset[str]) -> SocketFolder | None:
    """None if a broker has come meanwhile. Call it during the turn to start in `main`."""
    is_served = main.server_pid() is not None
    if annexes.find(main.path, cards) or (is_served and not annexes.lacks(main.path, cards)):
        return None
    name = hashlib.sha256(",".join(sorted(cards)).encode()).hexdigest()[:8]
    annex = SocketFolder(path=os.path.join(main.path, ANNEXES_NAME, name))
    last = annexes.cards_of(main.path) or cards
    if is_served:
        is_free = _steps_aside(main, cards) if last < cards or not _has_jobs(annex) else False
    else:
        is_free = last < cards or not (_has_jobs(annex) or (not cards <= last and _has_jobs(main)))
    chosen = main if is_free else annex
    chosen.started_for, chosen.is_widened = cards, is_free and last < cards
    return chosen


def _has_jobs(folder: SocketFolder) -> bool:
    return os.path.isdir(folder.path) and may_hold_jobs(Settings(folder.choice, None).state_folder)


def _steps_aside(folder: SocketFolder, cards: frozenset[str]) -> bool:
    request = wire.Frame(version=wire.VERSION, kind=wire.Kind.ASIDE, id=1, count=os.getpid())
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        with sockets.address(folder.path, wire.SOCKET_NAME) as address:
            connection.connect(address)
        connection.send(bytes(request) + ",".join(cards).encode(), socket.MSG_NOSIGNAL)
        if answer := connection.recv(ctypes.sizeof(wire.Frame)):
            return bool(wire.Frame.from_buffer_copy(answer).kind == wire.Kind.OK)
    return False
