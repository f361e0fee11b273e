"""The processes that have joined a job, and their rows in its credit page."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from gpuquota.broker.core.page import Page, fence
from gpuquota.quota import wire
from gpuquota.quota.rules import instructions
from gpuquota.quota.rules.inputs import Process, Reading, Stage
from gpuquota.quota.rules.overhead import Gauge, Usage


@dataclass(eq=False, slots=True)
class Member:
    key: str
    job: str
    process: Process
    uid: int
    page: Page
    own_pid: int = 0  # what it says that its pid is. Only ever shown to its own job
    has_shim: bool = False  # not only an observer, or a holder of buffers
    connections: int = 0
    buffer_requests: int = 0  # about shared buffers, which have no row to show that they come and go
    gone: bool = False  # dead, or replaced by exec: it holds nothing that it could give back
    stage: Stage = "running"  # of parking, as it last said
    moved_at: float = -math.inf  # when it last said that its memory had left the cards, or was back
    rows: dict[str, "Row"] = field(default_factory=dict)


class Row:
    """One member on one GPU: its cells in the page, and what the broker knows for itself."""

    def __init__(self, member: Member, gpu: str, used_bytes: int) -> None:
        self.member = member
        self.gpu = gpu
        self.index, self.cells = member.page.add_row(gpu)
        self.cells.used, self.cells.pid = used_bytes, member.own_pid
        self.may_pool = False
        self.wants_slabs = False  # it has asked for one
        self.granted_bytes = 0
        self.counted_bytes = 0
        self.pending_bytes = 0  # of `used`: asked for, and not answered yet
        self.slab_bytes = 0  # of `used`: slabs that a live holder keeps for it
        self.pinned_bytes = 0  # others' slabs that only its attachment keeps on the card
        self.is_newcomer = False  # NVML did not list its process before its latest context
        self.gauge = Gauge()

    @property
    def used_bytes(self) -> int:
        """Whatever the page says, a process uses at least the slabs that are kept for it."""
        return max(int(self.cells.used), self.slab_bytes)

    def usage(self) -> Usage:
        cells = self.cells
        used_bytes = max(0, min(self.used_bytes - self.pending_bytes, self.counted_bytes))
        return Usage(used_bytes, self.slab_bytes, cells.unseen, cells.pooled, cells.imported)


class Members:
    """Implements `inputs.Rows`, and carries out the instructions that write to pages."""

    def __init__(self) -> None:
        self.by_key: dict[str, Member] = {}
        self.by_process: dict[Process, list[Member]] = {}
        self.rows_on: defaultdict[str, dict[str, Row]] = defaultdict(dict)  # by GPU, then by member
        self._pages: dict[str, Page] = {}
        self._shares: defaultdict[str, dict[str, instructions.ShowShare]] = defaultdict(dict)

    def join(self, key: str, job: str, process: Process, uid: int) -> Member:
        """Raises OSError if there is no descriptor or memory for the job's page."""
        if job not in self._pages:
            self._pages[job] = Page()
            for share in self._shares[job].values():
                self._pages[job].set_share(share)
        if key not in self.by_key:
            self.by_key[key] = Member(key, job, process, uid, self._pages[job])
            self.by_process.setdefault(process, []).append(self.by_key[key])
        return self.by_key[key]

    def add_row(self, member: Member, gpu: str, used_bytes: int) -> Row:
        """Raises PageFull."""
        row = member.rows[gpu] = self.rows_on[gpu][member.key] = Row(member, gpu, used_bytes)
        return row

    def remove_row(self, row: Row) -> None:
        del row.member.rows[row.gpu], self.rows_on[row.gpu][row.member.key]
        row.member.page.remove_row(row.index)
        row.cells = wire.Row()  # for whatever is still under way: the page's may go to another process

    def read(self, member: str, gpu: str) -> Reading:
        row = self.rows_on[gpu][member]
        cells = row.cells
        return Reading(
            row.used_bytes, cells.peak, cells.pooled, cells.stranded, cells.idle, cells.cached, cells.unseen
        )

    def take_back(self, member: str, gpu: str, at_most: int, pending: int) -> int:
        row = self.rows_on[gpu][member]
        row.cells.granted = 0
        fence()
        held_bytes = max(row.slab_bytes, row.used_bytes - pending)
        row.granted_bytes = row.cells.granted = min(at_most, held_bytes)
        return held_bytes

    def grant(self, step: instructions.Grant) -> None:
        if row := self.rows_on[step.gpu].get(step.member):
            row.granted_bytes = row.cells.granted = step.granted_bytes
            row.counted_bytes = step.counted_bytes
            # The pid again, as a shim of the first release clears it when it moves in.
            row.cells.pid, row.cells.fixed = row.member.own_pid, step.fixed_bytes

    def show_share(self, step: instructions.ShowShare) -> None:
        # A job that waits, or whose processes are silent, needs no page yet.
        self._shares[step.job][step.gpu] = step
        if page := self._pages.get(step.job):
            page.set_share(step)

    def forget(self, step: instructions.Forget) -> None:
        if member := self.by_key.pop(step.member, None):
            for row in list(member.rows.values()):
                self.remove_row(row)
            self.by_process[member.process].remove(member)
            if not self.by_process[member.process]:
                del self.by_process[member.process]

    def close_page(self, step: instructions.ClosePage) -> None:
        self._shares.pop(step.job, None)
        if page := self._pages.pop(step.job, None):
            page.close()
