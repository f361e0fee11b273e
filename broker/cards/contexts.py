"""What a context costs on a card where NVML has no figure for the process that made it.

The evidence is indirect: what the card lost while only one context was being made, and how much the card
holds at all. `overhead.ContextGuess` weighs it.
"""

import time
from collections.abc import Collection, Mapping

from gpuquota.broker.cards.nvml import CardReading
from gpuquota.broker.cards.observer import OwnUse
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.rows import Row
from gpuquota.quota.rules import instructions
from gpuquota.quota.rules.overhead import ContextGuess

_STEADY_SECONDS = 0.5  # a block is charged before it is made, and meanwhile makes the contexts look smaller


class Contexts:
    def __init__(self, gpu: str, own: OwnUse, engine: Engine) -> None:
        self._gpu = gpu
        self._own = own
        self._engine = engine
        self._key = f"context-guess/{gpu}"  # stored, so that a restart changes no job's charge
        stored = engine.store.records.get(self._key, b"").split()
        self.guess = ContextGuess([int(word) for word in stored if word.isdigit()])
        self.openers: set[Row] = set()
        self._listed: Collection[int] = ()  # in the latest look
        self._unexplained_bytes: int | None = None
        self._only_opener: tuple[Row, int | None, Collection[int]] | None = None
        self._room: tuple[int, float] | None = None  # for each context, and since when

    def opening(self, row: Row) -> None:
        self._only_opener = None if self.openers else (row, self._unexplained_bytes, self._listed)
        self.openers.add(row)
        row.is_newcomer = row.member.process.pid not in self._listed

    def row_ended(self, row: Row) -> None:
        self.openers.discard(row)
        self._only_opener = None

    def look(
        self,
        reading: CardReading,
        rows: Collection[Row],
        broker_bytes: int,
        made: Collection[Row],
        quiet: bool,
    ) -> bool:
        """`rows` are on the card, and `made` have just made a context. Returns whether the guess changed."""
        figures, before = reading.processes or {}, list(self.guess.observed)
        self._listed, self._unexplained_bytes = figures.keys(), None
        has_figures = rows and all(figures.get(row.member.process.pid) for row in rows)
        if quiet and not has_figures:
            known_bytes = broker_bytes + self._engine.rules.shared_bytes(self._gpu)
            known_bytes += sum(row.used_bytes for row in rows)
            self._unexplained_bytes = (
                reading.total_bytes - reading.reserved_bytes - reading.free_bytes - known_bytes
            )
            self._observe(figures, made, self._unexplained_bytes)
            self._bound(rows, self._unexplained_bytes)
        else:
            self._room = None
        if self.guess.observed == before:
            return False
        stored = b" ".join(b"%d" % size_bytes for size_bytes in self.guess.observed)
        self._engine.store.save([instructions.Store(self._key, stored)])
        return True

    def _observe(self, figures: Mapping[int, int | None], made: Collection[Row], now_bytes: int) -> None:
        if self._only_opener is None or self._only_opener[0] not in made:
            return
        (row, before_bytes, listed), self._only_opener = self._only_opener, None
        if figures.get(row.member.process.pid):
            return
        # Under a pid of another namespace, it is still the one process that is new.
        new = [figure_bytes for pid, figure_bytes in figures.items() if pid not in listed]
        if len(new) == 1 and new[0] and len(figures) > 1 and row.gauge.contexts == 1:
            self.guess.observe(new[0] - row.used_bytes, is_sure=True)
        elif before_bytes is not None:
            self.guess.observe(now_bytes - before_bytes, is_sure=len(figures) == 1)

    def _bound(self, rows: Collection[Row], unexplained_bytes: int) -> None:
        """All contexts together are no larger than what the card holds beside the blocks."""
        guessed = [row.gauge for row in rows if row.gauge.is_guessed]
        if not guessed or self.openers or self._own.testing_bytes or any(row.member.gone for row in rows):
            self._room = None
            return
        count = sum(gauge.contexts for gauge in guessed)
        if self._own.holder_bytes:  # which is no better known than theirs
            count, unexplained_bytes = count + 1, unexplained_bytes + self._own.holder_bytes
        room_bytes, now = unexplained_bytes // count, time.monotonic()
        if self._room is None or self._room[0] != room_bytes:
            self._room = room_bytes, now
        elif now >= self._room[1] + _STEADY_SECONDS:
            self.guess.bound(room_bytes)
