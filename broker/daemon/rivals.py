"""Notices other brokers on the same card: two would each promise the same memory.

A broker announces a card by binding a name in the abstract socket namespace, which needs no shared folder and
vanishes with its process. The names are read from /proc. A new broker knocks at those that it finds, with an
empty datagram, so that they look again at once.
"""

import contextlib
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuquota.broker.core.troubles import Troubles
from gpuquota.broker.host import peers
from gpuquota.broker.host.background import in_thread

_NAME = re.compile(r"@(gpuquota/(\S+)/(\d{1,10})/(\d{1,20}))$", re.MULTILINE)
_MAX_NAMESAKES = 10
_MAX_KNOCKS = 64
_ALONE_SECONDS = 60.0  # the first release does not knock
_RIVALLED_SECONDS = 3.0  # nor does a broker that leaves


class _Rival(NamedTuple):
    name: str
    gpu: str
    uid: int
    pid: int


class Rivals:
    def __init__(self, indexes: Mapping[str, int], troubles: Troubles) -> None:
        """Announces the cards, which `indexes` has by UUID."""
        self._indexes = indexes
        self._troubles = troubles
        self._markers = dict(filter(None, map(_announce, indexes)))
        self._known: set[_Rival] = set()
        self._look_at = 0.0

    def close(self) -> None:
        for marker in self._markers.values():
            marker.close()

    async def look_if_due(self) -> None:
        if not self._take_knocks() and time.monotonic() < self._look_at:
            return
        found = await in_thread(self._find)
        self._look_at = time.monotonic() + (_RIVALLED_SECONDS if found else _ALONE_SECONDS)
        for rival in found.keys() - self._known:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as knocker:
                knocker.sendto(b"", socket.MSG_DONTWAIT, f"\0{rival.name}")
        self._known = set(found)
        own = {rival for rival in found if rival.uid == os.geteuid()}
        self._report_own(own)
        self._report_others({rival: user for rival, user in found.items() if rival not in own})

    def _report_others(self, others: Mapping[_Rival, str]) -> None:
        if not others:
            return self._troubles.clear("rivals")
        users = ", ".join(sorted(set(others.values())))
        self._troubles.report(
            "rivals",
            f"another user's broker ({users}) also serves GPU {self._cards(others)}. Limits hold, but each "
            "broker may promise the same memory. Share one with: gpuquota serve --group GROUP",
        )

    def _report_own(self, own: set[_Rival]) -> None:
        if not own:
            return self._troubles.clear("twins")
        pids = ", ".join(map(str, sorted({rival.pid for rival in own})))
        self._troubles.report(
            "twins",
            f"another broker of the same user (pid {pids}) also serves GPU {self._cards(own)}, from another "
            "folder, a private /tmp or another device cgroup. Limits hold, but each broker may promise the "
            "same memory. Give all jobs one GPUQUOTA_DIR that they can all see, with a broker that sees all "
            "their GPUs",
            to_every_job=True,
        )

    def _cards(self, rivals: Iterable[_Rival]) -> str:
        return ", ".join(map(str, sorted({self._indexes[rival.gpu] for rival in rivals})))

    def _take_knocks(self) -> bool:
        has_heard = False
        for marker in self._markers.values():
            with contextlib.suppress(OSError):
                for _ in range(_MAX_KNOCKS):
                    marker.recv(1, socket.MSG_DONTWAIT)
                    has_heard = True
        return has_heard

    def _find(self) -> dict[_Rival, str]:
        """Each with its user's name."""
        try:
            with open("/proc/net/unix", errors="replace") as file:
                announced = _NAME.findall(file.read())
        except OSError:
            return {}
        return {
            _Rival(name, gpu, int(uid), int(pid)): peers.user_name(int(uid))
            for name, gpu, uid, pid in announced
            if gpu in self._indexes and name not in self._markers
        }


def _announce(uuid: str) -> tuple[str, socket.socket] | None:
    marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    for zeros in range(_MAX_NAMESAKES):  # a broker in another pid namespace may have our pid
        name = f"gpuquota/{uuid}/{os.geteuid()}/{'0' * zeros}{os.getpid()}"
        with contextlib.suppress(OSError):
            marker.bind(f"\0{name}")
            return name, marker
    marker.close()
    return None
