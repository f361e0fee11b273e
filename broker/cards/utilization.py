"""How busy a card is. It is read in a thread of its own, so that no look, and so no grant, waits for it."""

import time

from gpuquota.broker.cards.card import Card
from gpuquota.broker.cards.observer import PERIOD_SECONDS
from gpuquota.broker.host.background import in_thread, spawn

_HUNG_SECONDS = 3.0


class Utilization:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._percent: int | None = None
        self._asked_at = -PERIOD_SECONDS
        self._is_reading = False

    @property
    def percent(self) -> int | None:
        """The latest figure, unless NVML has since hung."""
        is_hung = self._is_reading and time.monotonic() - self._asked_at > _HUNG_SECONDS
        return None if is_hung else self._percent

    def read_if_due(self) -> None:
        if not self._is_reading and time.monotonic() - self._asked_at >= 0.9 * PERIOD_SECONDS:
            self._is_reading, self._asked_at = True, time.monotonic()
            spawn(self._read())

    async def _read(self) -> None:
        try:
            device = self._card.device
            self._percent = await in_thread(device.utilization) if device else None
        finally:
            self._is_reading = False
