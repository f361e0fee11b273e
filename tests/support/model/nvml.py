"""What NVML says of a modelled card's processes, under the simulator's switches of the same names."""

from collections import Counter
from dataclasses import dataclass

from gpuquota.quota import claims
from gpuquota.quota.rules import inputs as on

FOREIGN_PIDS = 1 << 21


@dataclass
class Nvml:
    charges: str = "owner"  # or importer, both, nobody
    process_bytes: str = "exact"  # or unavailable, zero, unlisted
    pids: str = "caller"  # or foreign

    @property
    def has_figures(self):
        """The broker can look up what a process holds."""
        return self.process_bytes == "exact" and self.pids == "caller"

    def processes(self, world, gpu):
        figures, found = Counter(), {}
        for process in world.processes:
            if process.held(gpu) and (process.alive or process.pinned == "listed"):
                found.setdefault(process.identity, process)
        for process in world.processes:
            if process.identity in found:
                figures[process.identity] += self._figure(world, process, gpu)
        if self.process_bytes == "unlisted":
            return []
        return [self._seen(process, figures[identity]) for identity, process in found.items()]

    def _figure(self, world, process, gpu):
        slab_bytes = sum(process.slabs[gpu])
        buffers = {use.buffer for use in process.uses.values() if use.gpu == gpu}
        own_bytes = process.held(gpu) - slab_bytes
        if self.charges in ("importer", "both"):
            return own_bytes + slab_bytes + sum(world.buffers[number][1] for number in buffers)
        inherits = self.charges == "owner" and gpu not in world.holders
        return own_bytes + slab_bytes * inherits

    def _seen(self, process, figure_bytes):
        figure = {"exact": figure_bytes, "unavailable": None, "zero": 0}[self.process_bytes]
        pid, started = process.identity
        if self.pids == "foreign":
            return on.Seen(FOREIGN_PIDS + pid, figure, process.busy)
        who = (started, process.peer.uid, process.peer.user, process.peer.command) if process.alive else ()
        seen = on.Seen(pid, figure, process.busy, *who, groups=process.peer.groups)
        if process.alive and claims.is_user_id(process.peer.uid):
            seen.uid, seen.user, seen.claim_user = 0, "root", process.peer.uid
        if process.alive and not process.role:
            seen.lineage = tuple(map(on.Forebear, (process.identity, *process.peer.ancestors)))
        return seen
