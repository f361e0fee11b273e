"""What /proc says of a card's processes: whose children those with no shim are, and whom the dead left.

It is part of a look, and runs in its thread.
"""

import dataclasses
import itertools
import os
import time
from collections.abc import Collection, Sequence

from gpuquota.broker.host import processes
from gpuquota.quota.rules.inputs import Forebear, Lingering, Process, Seen

_REJOIN_SECONDS = 10.0  # for a shim to find a broker that has lost its store


class Kin:
    def __init__(self) -> None:
        self._lineages: dict[Process, tuple[tuple[Forebear, ...], float]] = {}  # and from when each holds
        self._heirs: dict[Process, Process] = {}

    def trace(self, listed: Sequence[Seen], shims: Collection[int]) -> list[Seen]:
        """A lineage is read once: an orphan is still the child of those who started it."""
        known, self._lineages, now = self._lineages, {}, time.monotonic()
        traced = []
        for seen in listed:
            if seen.started is not None and seen.pid not in shims:
                process = Process(seen.pid, seen.started)
                lineage, since = self._lineages[process] = known.get(process) or _read(process, now)
                seen = dataclasses.replace(seen, lineage=lineage) if now >= since else seen
            traced.append(seen)
        return traced

    def heirless(self, dead: Sequence[Lingering], shims: Collection[int]) -> frozenset[Process]:
        known, self._heirs = self._heirs, {}
        for each in dead:
            heir = known.get(each.process)
            if heir is None or not processes.is_alive(heir):
                heir = processes.find_heir(each, but=shims)
            if heir:
                self._heirs[each.process] = heir
        return frozenset(each.process for each in dead if each.process not in self._heirs)


def _read(process: Process, now: float) -> tuple[tuple[Forebear, ...], float]:
    # A job may have started this broker, whose children are none of that job's.
    chain = itertools.takewhile(lambda each: each.pid != os.getpid(), processes.ancestors(process.pid))
    lineage = [Forebear(each, processes.token_marks(each.pid)) for each in (process, *chain)]
    # Last, as it is inherited through any job in between. It is all that an orphan has left.
    lineage.append(Forebear(process, processes.fork_marks(process.pid)))
    since = now + _REJOIN_SECONDS if processes.has_shim(process.pid) else now
    return tuple(lineage), since
