"""`--hold`: memory that the broker keeps on the card for a job, so that no unmanaged process can take it.

It has a holder of its own, which needs no context and so costs the card nothing else.
"""

import asyncio

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.host.background import spawn
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.child import ORDER_SECONDS, START_SECONDS, Child, HolderGone
from gpuquota.broker.pools.restarter import Restarter, Words
from gpuquota.quota.rules import inputs

_SLOWEST_BYTES_PER_SECOND = 2 << 30
_WORDS = Words(
    warning="the ballast's holder on GPU {gpu} {fault}",
    not_started="no process could be started to hold it ({})",
    gone="the process that holds it {}",
)


def seconds_to_move(size_bytes: int) -> float:
    """How long a holder may take over that much ballast."""
    return ORDER_SECONDS + size_bytes / _SLOWEST_BYTES_PER_SECOND


class Ballast:
    def __init__(self, engine: Engine, watch: CardWatch) -> None:
        self._engine = engine
        self._watch = watch
        self._holder = Restarter(watch, _WORDS, self._ended, is_missed=lambda: bool(self._held_bytes))
        self._turn = asyncio.Lock()
        self._wanted_bytes: dict[str, int] = {}
        self._held_bytes: dict[str, int] = {}

    def set(self, job: str, size_bytes: int) -> None:
        self._wanted_bytes[job] = size_bytes
        if not size_bytes:
            del self._wanted_bytes[job]
        spawn(
            self._apply(job, size_bytes), lambda cause: self._note(job, self._held_bytes.get(job, 0), cause)
        )

    async def _apply(self, job: str, size_bytes: int) -> None:
        async with self._turn:
            held_bytes, problem = 0, None
            try:
                if size_bytes or job in self._held_bytes:
                    answer = await self._ask(orders.SetBallast(job, size_bytes))
                    held_bytes, problem = answer.ballast_bytes, answer.error
            except (HolderGone, OSError) as error:
                problem = self._holder.explain(error)
            self._note(job, held_bytes, problem)
            if not self._wanted_bytes:
                self._holder.kill()

    async def _ask(self, order: orders.SetBallast) -> orders.Answer:
        await self._holder.outlast_dying(ORDER_SECONDS)
        change_bytes = abs(order.size_bytes - self._held_bytes.get(order.job, 0))
        seconds = seconds_to_move(change_bytes) if self._holder.alive else START_SECONDS
        return (await self._holder.running().ask(order, seconds))[0]

    def _note(self, job: str, held_bytes: int, problem: str | None) -> None:
        self._watch.own.ballast_bytes += held_bytes - self._held_bytes.pop(job, 0)
        if held_bytes:
            self._held_bytes[job] = held_bytes
        self._engine.feed(inputs.Held(job, self._watch.card.uuid, held_bytes, problem))
        self._watch.look_soon()

    def _ended(self, child: Child) -> None:
        lost, self._held_bytes = self._held_bytes, {}
        self._watch.own.ballast_bytes = 0
        if child.fault:
            for job in lost.keys() & self._wanted_bytes.keys():
                spawn(self._apply(job, self._wanted_bytes[job]))
