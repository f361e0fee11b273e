"""Carries out `ProveRoom`. A restore without room loses the job, so the driver itself is asked first.

The ballast for that has a holder of its own, so that a fault here costs no `--hold` job its ballast.
It needs no context, and is kept ready while a job on the card may have to be woken.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Mapping
from functools import partial

from gpuquota.broker.cards.observer import Proof
from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.host.background import finishes, spawn
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.ballast import seconds_to_move
from gpuquota.broker.pools.child import ORDER_SECONDS, START_SECONDS, HolderGone
from gpuquota.broker.pools.restarter import Restarter, Words
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.sizes import format_bytes

_LAG_SECONDS = 1.5  # for NVML to show that the ballast has gone
_FIRST_PAUSE_SECONDS = 0.005
_REST_SECONDS = 30.0  # after a holder could not work
_WORDS = Words(
    warning="the holder that tries GPU {gpu} for room {fault}. For now, NVML alone decides when a job wakes",
    not_started="cannot be started ({})",
)


class _CardRoom:
    def __init__(self, engine: Engine, watch: CardWatch) -> None:
        self.turn = asyncio.Lock()
        self._engine = engine
        self._watch = watch
        self._holder = Restarter(watch, _WORDS, lambda child: None, is_missed=lambda: False)
        self._rest_until = 0.0
        self._free_bytes = 0  # before the ballast

    def tend(self) -> None:
        if self.turn.locked():
            return
        if not self._engine.rules.parks_on(self._watch.card.uuid):
            self._holder.kill()
        elif self._holder.child is None and self._may_hold:
            spawn(self._get_ready())

    async def look(self, size_bytes: int) -> str | None:
        """Why NVML's figure is not enough. Ballast that cannot fit would only take others' room."""
        reading, index = await self._watch.look(), self._watch.card.index
        if reading is None:
            return f"GPU {index} cannot be read"
        self._free_bytes = reading.free_bytes
        if reading.free_bytes >= size_bytes:
            return None
        free, needed = format_bytes(reading.free_bytes), format_bytes(size_bytes)
        return f"GPU {index} has {free} free, and it needs {needed}"

    async def take(self, size_bytes: int) -> str | None:
        if not (self._holder.alive or await self._start()):
            return None
        self._watch.own.proof = Proof(max(size_bytes, self._free_bytes - size_bytes // 2))
        if await self._ask(orders.SetBallast("", size_bytes, is_whole=True), seconds_to_move(size_bytes)):
            return None
        return f"the driver cannot give {format_bytes(size_bytes)} of GPU {self._watch.card.index}"

    async def let_go(self, size_bytes: int) -> None:
        if (proof := self._watch.own.proof) is None or not proof.is_held:
            return
        try:
            if self._holder.alive:
                await self._ask(orders.SetBallast("", 0), seconds_to_move(size_bytes))
            if (child := self._holder.child) and not child.is_alive:
                await finishes(child.ended, ORDER_SECONDS)
        finally:
            proof.let_go(time.monotonic(), _LAG_SECONDS)

    async def see_free(self, size_bytes: int) -> str | None:
        pause_seconds, end = _FIRST_PAUSE_SECONDS, time.monotonic() + _LAG_SECONDS
        while True:
            is_last = time.monotonic() >= end
            if (problem := await self.look(size_bytes)) is None or is_last:
                return problem
            await asyncio.sleep(min(pause_seconds, end - time.monotonic()))
            pause_seconds *= 2

    @property
    def _may_hold(self) -> bool:
        """A holder ends by a kill, which a card under MPS does not bear."""
        return time.monotonic() >= self._rest_until and not self._watch.card.traits

    async def _get_ready(self) -> None:
        async with self.turn:
            if self._holder.child is None:
                await self._start()

    async def _start(self) -> bool:
        if self._may_hold:
            await self._ask(orders.Prepare(), START_SECONDS)
        return self._holder.alive is not None

    async def _ask(self, order: orders.Order, seconds: float) -> bool:
        """False only if the driver has no room: a holder that cannot work must not strand a job."""
        try:
            await self._holder.outlast_dying(ORDER_SECONDS)
            answer, _ = await self._holder.running().ask(order, seconds)
        except (HolderGone, OSError) as error:
            self._give_up(self._holder.explain(error))
            return True
        is_full = answer.out_of_memory and isinstance(order, orders.SetBallast) and order.size_bytes > 0
        if answer.error and not is_full:
            self._give_up(f"failed ({answer.error})")
        return not is_full

    def _give_up(self, fault: str) -> None:
        self._holder.warn(fault)
        self._holder.kill()
        self._rest_until = time.monotonic() + _REST_SECONDS


class Room:
    def __init__(self, engine: Engine, watches: Mapping[str, CardWatch]) -> None:
        self._engine = engine
        self._cards = {gpu: _CardRoom(engine, watch) for gpu, watch in watches.items()}
        engine.on(instructions.ProveRoom, lambda step: spawn(self._prove(step), partial(self._answer, step)))
        engine.on(instructions.Opened, lambda step: self.tend())
        engine.on(instructions.ClosePage, lambda step: self.tend())

    def tend(self) -> None:
        """Starts and ends holders, as jobs that may be parked come and go."""
        for card in self._cards.values():
            card.tend()

    async def _prove(self, step: instructions.ProveRoom) -> None:
        sizes = [(self._cards[gpu], size_bytes) for gpu, size_bytes in sorted(step.sizes)]
        async with contextlib.AsyncExitStack() as turns:
            for card, _ in sizes:
                await turns.enter_async_context(card.turn)
            problem = _first(await asyncio.gather(*(card.look(size) for card, size in sizes)))
            try:
                problem = problem or _first(await asyncio.gather(*(card.take(size) for card, size in sizes)))
            finally:
                await asyncio.gather(*(card.let_go(size) for card, size in sizes))
            problem = problem or _first(await asyncio.gather(*(card.see_free(size) for card, size in sizes)))
            self._answer(step, problem)

    def _answer(self, step: instructions.ProveRoom, problem: str | None) -> None:
        self._engine.feed(inputs.RoomProved(step.job, step.number, problem))


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)
