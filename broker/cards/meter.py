"""Works out a member's overhead from one reading of its card: NVML's figure, less all that is paid for.

Besides its own blocks, a figure may include what the process has imported: slabs, other processes' blocks,
and the buffers that it has from the Python API.
"""

from typing import NamedTuple

from gpuquota.broker.cards.nvml import CardReading
from gpuquota.broker.cards.observer import OwnUse
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.rows import Members, Row
from gpuquota.quota.rules.overhead import PLAUSIBLE_CONTEXT_BYTES, Usage, overhead_of, without_imports

State = tuple[int, ...]


class _Exported(NamedTuple):
    """The most that NVML can have added to importers while another process pays for it."""

    paid_bytes: int
    shown_bytes: int  # the same, less what the card holds and no process's figure shows


class Meter:
    def __init__(self, own: OwnUse, engine: Engine, members: Members) -> None:
        self._own = own
        self._engine = engine
        self._members = members
        self._shared: tuple[CardReading | None, _Exported] = None, _Exported(0, 0)

    def state(self, row: Row) -> State:
        """A reading says something about the row only if this stood still while it was taken."""
        state = [row.cells.changes, row.cells.imported]
        for member in self._members.by_process.get(row.member.process, ()):
            if member is not row.member:
                other = member.rows.get(row.gpu)
                state += [member.buffer_requests, *((other.cells.changes, other.slab_bytes) if other else ())]
        return tuple(state)

    def overhead(self, row: Row, reading: CardReading, state: State, *, is_new: bool = False) -> int | None:
        """None if NVML has no figure, or if a call in flight has made it useless.

        `state` is the row's while the reading was taken. `is_new` says that the process has just made a
        context, and was not on the card before.
        """
        overhead_bytes = self._overhead(row, reading, is_new)
        # Last, since the process runs on: a block that it has freed by now would pass for overhead.
        return overhead_bytes if self.state(row) == state else None

    def _overhead(self, row: Row, reading: CardReading, is_new: bool) -> int | None:
        if (figure_bytes := (reading.processes or {}).get(row.member.process.pid)) is None:
            return None
        row.gauge.was_listed = bool(row.gauge.contexts)
        if not row.member.has_shim:
            return self._api_context(row, figure_bytes, is_new)
        overhead_bytes = self._with_imports(row, reading, figure_bytes)
        if row.cells.imported:
            overhead_bytes = self._without_imports(row, reading, figure_bytes, overhead_bytes)
        # NVML counts a buffer from its import on, and the shim learns its size only when it is mapped.
        known_bytes = row.gauge.overhead_bytes
        if unsure_bytes := self._unsure_bytes(row):
            if known_bytes is None:
                return None
            overhead_bytes = max(min(overhead_bytes, known_bytes), overhead_bytes - unsure_bytes)
        return overhead_bytes if overhead_bytes >= row.gauge.least_bytes else None

    def _api_context(self, row: Row, figure_bytes: int, is_new: bool) -> int | None:
        """Whatever the program takes later is its own affair, so this figure only ever falls."""
        if is_new and figure_bytes in PLAUSIBLE_CONTEXT_BYTES:
            return figure_bytes
        known_bytes = row.gauge.overhead_bytes or self._engine.rules.least_context_bytes(row.gpu)
        return min(known_bytes, figure_bytes) or None

    def _usage(self, row: Row, reading: CardReading) -> Usage:
        usage = row.usage()
        if self._own.holder_pid not in (reading.processes or {}):  # it has died, though we may not have heard
            return usage._replace(slab_bytes=0, pooled_bytes=max(usage.pooled_bytes, usage.slab_bytes))
        return usage

    def _with_imports(self, row: Row, reading: CardReading, figure_bytes: int) -> int:
        figure_bytes -= self._engine.rules.spilled_bytes(row.member.key, row.gpu)
        return overhead_of(figure_bytes, self._usage(row, reading), self._own.charging, row.gauge.least_bytes)

    def _without_imports(self, row: Row, reading: CardReading, figure_bytes: int, overhead_bytes: int) -> int:
        rules, gauge, imported_bytes = self._engine.rules, row.gauge, row.cells.imported
        buffers = rules.mapped_buffers(row.member.process, row.gpu)
        blocks_bytes = max(0, imported_bytes - sum(buffers.values()))
        exported, slab_bytes = self._paid_by_exporters(row.gpu, reading), self._paid_slab_bytes(row, reading)
        left_out = self._own.buffers if self._own.charging.while_exporter_lives is False else set()
        sizes = [size for key, size in buffers.items() if key not in left_out and size <= figure_bytes]
        least_bytes = max(gauge.least_bytes, rules.least_context_bytes(row.gpu))  # that outlasts a restart
        parts = [(min(blocks_bytes, exported.paid_bytes + slab_bytes), gauge.least_bytes)]
        parts += [(size_bytes, least_bytes) for size_bytes in sizes]
        shown_bytes = min(blocks_bytes, exported.shown_bytes + slab_bytes) + sum(sizes)
        # With the store lost, no context's cost may be known.
        resumed_bytes = least_bytes if gauge.resumed and least_bytes in PLAUSIBLE_CONTEXT_BYTES else 0
        known_bytes = gauge.overhead_bytes or resumed_bytes
        return without_imports(overhead_bytes, imported_bytes, parts, known_bytes, shown_bytes)

    def _paid_by_exporters(self, gpu: str, reading: CardReading) -> _Exported:
        if self._shared[0] is not reading:
            figures = reading.processes or {}
            used_bytes = reading.total_bytes - reading.reserved_bytes - reading.free_bytes
            excess_bytes = sum(filter(None, figures.values())) - used_bytes  # shown twice, or for nobody
            moved_bytes = 0  # what exporters pay for and NVML shows with their importers instead
            for row in self._members.rows_on[gpu].values():
                figure_bytes = figures.get(row.member.process.pid)
                if row.member.has_shim and row.gauge.contexts and figure_bytes is not None:
                    rest_bytes = self._with_imports(row, reading, figure_bytes)
                    moved_bytes += max(0, row.gauge.least_bytes - rest_bytes)
            paid_bytes = moved_bytes + max(0, excess_bytes)
            self._shared = reading, _Exported(paid_bytes, max(0, moved_bytes + excess_bytes))
        return self._shared[1]

    def _paid_slab_bytes(self, row: Row, reading: CardReading) -> int:
        """The same for slabs that are not in the row: those that it pins, and those of its buffers."""
        usages = [self._usage(other, reading) for other in self._buffer_rows(row)]
        charging, paid_bytes = self._own.charging, sum(usage.imported_bytes for usage in usages)
        if charging.while_exporter_lives or not self._own.holder_pid:
            paid_bytes += row.pinned_bytes + sum(usage.slab_bytes for usage in usages)
        if charging.after_exporter_died is not False:
            paid_bytes += sum(usage.orphaned_bytes for usage in usages)
        return paid_bytes

    def _unsure_bytes(self, row: Row) -> int:
        """Buffers that are on their way to or from the process, or that a new broker has yet to hear of."""
        rules, process, rows = self._engine.rules, row.member.process, self._buffer_rows(row)
        handed_bytes = sum(rules.mapped_buffers(process, row.gpu).values())
        handed_bytes += sum(
            max(other.slab_bytes, other.cells.pooled) + other.cells.imported for other in rows
        )
        unheard_bytes = rules.silent_buffer_bytes(process, row.gpu)
        unheard_bytes += sum(other.used_bytes for other in rows if not other.cells.changes)
        return max(0, handed_bytes - row.cells.imported) + min(unheard_bytes, row.cells.imported)

    def _buffer_rows(self, row: Row) -> list[Row]:
        members = self._members.by_process.get(row.member.process, ())
        return [member.rows[row.gpu] for member in members if row.gpu in member.rows and not member.has_shim]
