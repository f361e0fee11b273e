"""A process's overhead: what NVML charges it, less what its row accounts for.

Two things make that more than a subtraction. Drivers differ in whom they charge for shared memory, which
the self-test finds out. And the shim charges before it allocates and refunds after it frees, so a call
in flight makes the overhead look too small, though never too large.
"""

from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

PLAUSIBLE_CONTEXT_BYTES = range(32 << 20, 2 << 30)
_USUAL_CONTEXT_BYTES = 640 << 20  # at most. Reported costs run from about 100 to 555 MiB
_AGREEMENT_BYTES = 16 << 20
_KEPT_OBSERVATIONS = 5


class Usage(NamedTuple):
    """A row's figures, as far as they are believed."""

    used_bytes: int
    slab_bytes: int  # the broker's own record
    unseen_bytes: int
    pooled_bytes: int
    imported_bytes: int

    @property
    def orphaned_bytes(self) -> int:
        """Slabs whose holder has ended."""
        return max(0, min(self.pooled_bytes, self.used_bytes) - self.slab_bytes)


class Charging(NamedTuple):
    """Whether NVML's figure for a process includes memory that it has imported. None is unknown."""

    while_exporter_lives: bool | None = None
    after_exporter_died: bool | None = None


def overhead_of(figure_bytes: int, usage: Usage, charging: Charging, least_bytes: int) -> int:
    """Slabs that NVML may or may not have included are taken off only if that leaves `least_bytes`.

    Other imported memory stays in: see `without_imports`.
    """
    orphaned_bytes = usage.orphaned_bytes
    private_bytes = max(0, usage.used_bytes - usage.unseen_bytes - usage.slab_bytes - orphaned_bytes)
    overhead_bytes = figure_bytes - private_bytes
    shared = tuple(zip((usage.slab_bytes, orphaned_bytes), charging, strict=True))
    overhead_bytes -= sum(size_bytes for size_bytes, included in shared if included)
    for size_bytes, included in shared:
        if included is None and overhead_bytes - size_bytes >= least_bytes:
            overhead_bytes -= size_bytes
    return overhead_bytes


def without_imports(
    overhead_bytes: int, imported_bytes: int, paid: list[tuple[int, int]], known_bytes: int, shown_bytes: int
) -> int:
    """Imports come off only as far as another pays for them. One whose exporter has let go is charged.

    NVML may include one and not another. So each size in `paid` is tried by itself, largest first, and comes
    off if it leaves the least that goes with it. A call in flight spoils that guess. So the result is above
    `known_bytes`, if there is such a figure, only by what `shown_bytes` cannot explain: the most of `paid`
    that NVML can have included.
    """
    likely_bytes = overhead_bytes
    for size_bytes, least_bytes in sorted(paid, reverse=True):
        if (rest_bytes := likely_bytes - min(imported_bytes, size_bytes)) >= least_bytes:
            likely_bytes = rest_bytes
    sure_bytes = overhead_bytes - min(imported_bytes, shown_bytes)
    return min(likely_bytes, max(known_bytes or likely_bytes, sure_bytes))


@dataclass(slots=True)
class ContextGuess:
    """A context's cost, from what the card lost while each of the last few was made.

    A neighbour that allocates or frees meanwhile spoils an observation, so no single one is final.
    """

    observed: list[int]

    @property
    def size_bytes(self) -> int | None:
        if not self.observed:
            return None
        size_bytes = median_low(self.observed)
        return size_bytes if size_bytes <= _USUAL_CONTEXT_BYTES or self.is_confirmed else None

    @property
    def is_confirmed(self) -> bool:
        middle_bytes = median_low(self.observed or [0])
        return sum(abs(each - middle_bytes) <= _AGREEMENT_BYTES for each in self.observed) > 1

    def observe(self, size_bytes: int, *, is_sure: bool = False) -> None:
        """It is sure if no neighbour can have had a part in it."""
        if size_bytes in PLAUSIBLE_CONTEXT_BYTES:
            self.observed = (
                [size_bytes] * 2 if is_sure else [*self.observed, size_bytes][-_KEPT_OBSERVATIONS:]
            )

    def bound(self, most_bytes: int) -> None:
        """The card has room for no larger contexts than this."""
        is_news = most_bytes < (self.size_bytes or _USUAL_CONTEXT_BYTES)
        if is_news and most_bytes in PLAUSIBLE_CONTEXT_BYTES:
            self.observed = [each for each in self.observed if each < most_bytes] + [most_bytes]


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

    @property
    def is_guessed(self) -> bool:
        return bool(self.contexts) and (self.estimated or self.overhead_bytes is None)

    def follow(self, guess: ContextGuess) -> bool:
        """Whether the guess changes its figure. A job that runs is charged more only on firm evidence."""
        if not (self.is_guessed and (each_bytes := guess.size_bytes)):
            return False
        new_bytes = self.contexts * each_bytes
        if self.overhead_bytes and (
            new_bytes == self.overhead_bytes or (new_bytes > self.overhead_bytes and not guess.is_confirmed)
        ):
            return False
        self.overhead_bytes, self.estimated = new_bytes, True
        return True

    def set_contexts(self, contexts: int) -> None:
        if contexts != self.contexts:
            self.contexts, self.overhead_bytes = contexts, None
        if not contexts:
            self._context_bytes, self.was_listed = 0, False

    def assume(self, context_bytes: int) -> None:
        """Where its first context was not measured, it goes by the least that one has cost on the card."""
        self._context_bytes = self._context_bytes or context_bytes

    def resume(self, context_bytes: int) -> None:
        self.assume(context_bytes)
        self.resumed = True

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
