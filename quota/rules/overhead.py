"""A process's overhead: what NVML charges it, less what its row accounts for.

Two things make that more than a subtraction. Drivers differ in whom they charge for shared memory, which
the self-test finds out. And the shim charges before it allocates and refunds after it frees, so a call
in flight makes the overhead look too small, though never too large.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Usage(NamedTuple):
    """A row's figures, as far as they are believed."""

    used_bytes: int
    slab_bytes: int  # the broker's own record
    unseen_bytes: int
    pooled_bytes: int
    imported_bytes: int


class Charging(NamedTuple):
    """Whether NVML's figure for a process includes memory that it has imported. None is unknown."""

    while_exporter_lives: bool | None = None
    after_exporter_died: bool | None = None


def overhead_of(figure_bytes: int, usage: Usage, charging: Charging, least_bytes: int) -> int:
    """Slabs that NVML may or may not have included are taken off only if that leaves `least_bytes`.

    Other imported memory stays in: see `without_imports`.
    """
    orphaned_bytes = max(0, min(usage.pooled_bytes, usage.used_bytes) - usage.slab_bytes)
    private_bytes = max(0, usage.used_bytes - usage.unseen_bytes - usage.slab_bytes - orphaned_bytes)
    overhead_bytes = figure_bytes - private_bytes
    shared = tuple(zip((usage.slab_bytes, orphaned_bytes), charging, strict=True))
    overhead_bytes -= sum(size_bytes for size_bytes, included in shared if included)
    for size_bytes, included in shared:
        if included is None and overhead_bytes - size_bytes >= least_bytes:
            overhead_bytes -= size_bytes
    return overhead_bytes


def without_imports(overhead_bytes: int, imported_bytes: int, paid_bytes: int, least_bytes: int) -> int:
    """Imports come off only as far as another pays for them. One whose exporter has let go is charged."""
    rest_bytes = overhead_bytes - min(imported_bytes, paid_bytes)
    return rest_bytes if rest_bytes >= least_bytes else overhead_bytes


@dataclass(slots=True)
class Gauge:
    """One row's overhead over time."""

    contexts: int = 0
    opening: bool = False  # a context is being made, and the rules have charged an estimate for it
    overhead_bytes: int | None = None  # as the rules last heard it
    estimated: bool = False
    resumed: bool = False
    was_listed: bool = False  # by NVML, since it last had no context
    _context_bytes: int = 0
    _candidate_bytes: int | None = None

    @property
    def least_bytes(self) -> int:
        """Less than its first context took can only be a call in flight."""
        return max(1, self._context_bytes) if self.contexts else 0

    def set_contexts(self, contexts: int) -> None:
        if contexts != self.contexts:
            self.contexts, self.overhead_bytes = contexts, None
        if not contexts:
            self._context_bytes, self.was_listed = 0, False

    def resume(self, context_bytes: int) -> None:
        """A new broker never saw its first context, so it goes by the least that one has cost on the card."""
        self._context_bytes, self.resumed = self._context_bytes or context_bytes, True

    def accept(self, overhead_bytes: int, *, created: bool = False) -> None:
        self.overhead_bytes, self.estimated, self._candidate_bytes = overhead_bytes, False, None
        if created and self.contexts == 1:
            self._context_bytes = overhead_bytes

    @property
    def is_in_doubt(self) -> bool:
        return self._candidate_bytes is not None

    def confirms(self, overhead_bytes: int | None) -> bool:
        """Whether an unasked look corrects the figure. Two in a row must agree: the first may be a race."""
        if overhead_bytes is None or (overhead_bytes == self.overhead_bytes and not self.estimated):
            self._candidate_bytes = None
            return False
        earlier_bytes, self._candidate_bytes = self._candidate_bytes, overhead_bytes
        if self.overhead_bytes is None or self.estimated or earlier_bytes == overhead_bytes:
            self.accept(overhead_bytes)
        elif earlier_bytes is not None and min(earlier_bytes, overhead_bytes) > self.overhead_bytes:
            self.accept(min(earlier_bytes, overhead_bytes))  # it keeps growing
        else:
            return False
        return True
