"""One holder after another, for one purpose on one card.

There is never more than one. A killed holder keeps its memory until the driver has let it end, so the next
starts only after that, and after `on_end` has forgotten what the last one held.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.host.background import finishes
from gpuquota.broker.pools.child import Child, HolderGone

_log = logging.getLogger(__name__)


class Words(NamedTuple):
    """What users are told. In the last two, `{}` is the cause."""

    warning: str  # for the log, with `{gpu}` and `{fault}`
    not_started: str
    gone: str = "{}"


class Restarter:
    def __init__(
        self,
        watch: CardWatch,
        words: Words,
        on_end: Callable[[Child], None],
        is_missed: Callable[[], bool] = lambda: True,
        program: str = "gpuquota.broker.pools",
    ) -> None:
        """A holder's fault is logged only if `is_missed`."""
        self.child: Child | None = None  # until it has ended, so it may be dying
        self._watch = watch
        self._words = words
        self._on_end = on_end
        self._is_missed = is_missed
        self._program = program
        self._is_stuck = False

    @property
    def alive(self) -> Child | None:
        return self.child if self.child and self.child.is_alive else None

    async def outlast_dying(self, seconds: float) -> None:
        """Raises HolderGone if a holder is still dying after that long.

        From then on it raises at once: retries that each waited would keep a job's answer back for ever.
        """
        child = self.child
        if child and not child.is_alive and not await finishes(child.ended, 0 if self._is_stuck else seconds):
            self._is_stuck = True
            raise child.gone()

    def running(self) -> Child:
        """Starts one if there is none. Raises OSError if it cannot, and HolderGone while one is dying."""
        if self.child is None:
            self.child = Child(self._watch.card.uuid, self._watch.own, self._ended, self._program)
        if not self.child.is_alive:
            raise self.child.gone()
        return self.child

    def kill(self) -> None:
        if self.child is not None:
            self.child.kill()

    def explain(self, error: HolderGone | OSError) -> str:
        if isinstance(error, OSError):
            return self._words.not_started.format(error.strerror)
        return self._words.gone.format(error)

    def warn(self, fault: str) -> None:
        _log.warning("%s", self._words.warning.format(gpu=self._watch.card.index, fault=fault))

    def _ended(self, child: Child) -> None:
        self.child, self._is_stuck = None, False
        if child.fault and self._is_missed():
            self.warn(child.fault)
        self._on_end(child)
