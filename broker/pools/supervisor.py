"""One card's holder over time: when it is tested and started, when it leaves, and what follows its death.

The holder and the self-test take only memory that is promised to nobody. Whenever there is no holder,
for whatever reason, blocks go direct.
"""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from gpuquota.broker.background import finishes, spawn
from gpuquota.broker.engine import Engine
from gpuquota.broker.overhead import Charging
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.child import START_SECONDS, Child, HolderGone
from gpuquota.broker.pools.verdicts import Verdicts
from gpuquota.broker.watch import CardWatch
from gpuquota.quota import inputs, wire

WAIT_SECONDS = 10.0  # from the start of a test or a holder: how long blocks wait before they go direct
TEST_SECONDS = 60.0
_RETEST_SECONDS = 600.0  # after a failure that a busy card may have caused
_REST_SECONDS = (0.0, 1.0, 5.0, 30.0)  # after each fault in a row; a hang goes straight to the last
_HEALTHY_SECONDS = 60.0
_LARGEST_CONTEXT_BYTES = 640 << 20  # assumed until one has been measured

_log = logging.getLogger(__name__)


class Pools:
    def __init__(self, engine: Engine, watch: CardWatch, verdicts: Verdicts) -> None:
        self.on_holder_ended: Callable[[], None] = lambda: None
        self._engine = engine
        self._watch = watch
        self._gpu = watch.card.uuid
        self._verdicts = verdicts
        self._verdict: orders.Verdict | None = None
        self._child: Child | None = None
        self._has_context = False
        self._claimed_bytes = 0
        self._preparing: asyncio.Task[None] | None = None
        self._preparing_since = 0.0
        self._faults = 0
        self._rest_until = 0.0
        if verdict := verdicts.load(self._gpu):
            self._adopt(verdict)

    @property
    def is_preparing(self) -> bool:
        return self._preparing is not None and not self._preparing.done()

    @property
    def ready(self) -> Child | None:
        """The holder, if it can make slabs now."""
        return self._child if self._child and self._child.is_alive and self._has_context else None

    async def await_verdict(self) -> None:
        if self._verdict is None:
            await finishes(self._prepare(wire.SLAB_UNIT_BYTES, open_context=False), TEST_SECONDS)

    async def holder_for(self, slab_bytes: int) -> Child | None:
        """A holder that has been tested with a slab of this size, if one can be had soon."""
        for _ in range(2):  # what is under way may be only a test, or the last holder's end
            if self.ready is None:
                preparing = self._prepare(slab_bytes, open_context=True)
                if not await finishes(preparing, self._preparing_since + WAIT_SECONDS - time.monotonic()):
                    return None
        return self.ready if self._is_proven(slab_bytes) else None

    def end_holder(self) -> None:
        """Importers keep their slabs."""
        if self._child is not None:
            self._child.kill()

    def _is_proven(self, slab_bytes: int) -> bool:
        return (
            self._verdict is not None and not self._verdict.failure and slab_bytes <= self._verdict.slab_bytes
        )

    def _prepare(self, slab_bytes: int, *, open_context: bool) -> asyncio.Task[None]:
        if self._preparing is None or self._preparing.done():
            self._preparing = spawn(self._start(slab_bytes, open_context))
            self._preparing_since = time.monotonic()
        return self._preparing

    async def _start(self, slab_bytes: int, open_context: bool) -> None:
        if time.monotonic() < self._rest_until or (self._verdict and self._verdict.failure):
            return
        if self._child and not self._child.is_alive and not await finishes(self._child.ended, 1.0):
            return
        try:
            if not self._is_proven(slab_bytes):
                await self._test(slab_bytes)
            elif (
                self._verdict and self._verdict.slab_bytes < wire.MAX_SLAB_BYTES
            ):  # the card was crowded then
                await self._test(min(2 * self._verdict.slab_bytes, wire.MAX_SLAB_BYTES))
            if open_context and self._is_proven(slab_bytes):
                await self._open_context()
        except HolderGone:
            pass
        except OSError as error:
            self._rest(f"cannot be started ({error.strerror})")

    async def _test(self, least_bytes: int) -> None:
        await self._watch.look()
        contexts_bytes = 2 * self._context_bytes()
        room_bytes = min(self._engine.rules.spare_bytes(self._gpu) - contexts_bytes, wire.MAX_SLAB_BYTES)
        slab_bytes = room_bytes - room_bytes % wire.SLAB_UNIT_BYTES
        if slab_bytes < least_bytes:
            return
        child = self._spawn(contexts_bytes + slab_bytes)
        self._watch.own.testing_bytes = self._claimed_bytes
        self._engine.feed(inputs.SelfTested(self._gpu, "running"))
        try:
            answer, _ = await child.ask(orders.SelfTest(self._gpu, slab_bytes), TEST_SECONDS)
            verdict = msgspec.json.decode(answer.data, type=orders.Verdict)
        except HolderGone:
            if child.fault is None:  # a job needed the room
                return self._adopt(self._verdict)
            verdict = orders.Verdict(f"the test {child.fault}", certain=False)
        finally:
            self._watch.own.testing_bytes = 0
        if verdict.certain:
            self._verdicts.save(self._gpu, verdict)
        else:
            asyncio.get_running_loop().call_later(_RETEST_SECONDS, self._adopt, None)
        self._adopt(verdict)
        self._watch.look_soon()
        if verdict.failure:
            _log.warning("GPU %d failed the pool self-test: %s", self._watch.card.index, verdict.failure)
            child.kill()
        elif child.is_alive:
            await self._watch.look()
            self._claim(0)

    async def _open_context(self) -> None:
        if self._engine.rules.spare_bytes(self._gpu) < self._context_bytes():
            return
        child = self._spawn(self._context_bytes())
        answer, _ = await child.ask(orders.OpenContext(), START_SECONDS)
        if answer.error:
            return child.kill(f"could not make its context ({answer.error})")
        self._watch.own.holder_bytes = self._claimed_bytes
        reading = await self._watch.look()
        if child.is_alive:
            measured_bytes = (reading.processes or {}).get(child.pid) if reading else None
            self._watch.own.holder_bytes = measured_bytes or self._claimed_bytes
            self._has_context = True
            self._claim(self._watch.own.holder_bytes)

    def _spawn(self, claimed_bytes: int) -> Child:
        """A holder that has only run the test is used again, which saves its start."""
        if self._child is not None and not self._child.is_alive:
            raise HolderGone
        if self._child is None:
            child = self._child = Child(self._gpu, self._watch.own)
            child.ended.add_done_callback(lambda _: self._ended(child))
            self._watch.own.holder_pid = child.pid
        self._claim(claimed_bytes)
        return self._child

    def _ended(self, child: Child) -> None:
        self._child, self._has_context = None, False
        self._watch.own.holder_pid, self._watch.own.holder_bytes = None, 0
        if child.fault:
            self._rest(child.fault, longest=child.has_hung)
        self.on_holder_ended()
        spawn(self._give_up_claim())

    async def _give_up_claim(self) -> None:
        """Only after a look, which counts as unmanaged whatever the driver has not taken back yet."""
        await self._watch.look()
        if self._child is None:
            self._claim(0)

    def _rest(self, fault: str, *, longest: bool = False) -> None:
        _log.warning("the holder of GPU %d %s. Jobs keep their slabs", self._watch.card.index, fault)
        if time.monotonic() > self._rest_until + _HEALTHY_SECONDS:
            self._faults = 0
        seconds = _REST_SECONDS[-1 if longest else min(self._faults, len(_REST_SECONDS) - 1)]
        self._faults, self._rest_until = self._faults + 1, time.monotonic() + seconds

    def _claim(self, size_bytes: int) -> None:
        self._claimed_bytes = size_bytes
        self._engine.feed(inputs.BrokerUse(self._gpu, size_bytes))

    def _context_bytes(self) -> int:
        tested_bytes = self._verdict.context_bytes if self._verdict else None
        return tested_bytes or self._watch.context_bytes or _LARGEST_CONTEXT_BYTES

    def _adopt(self, verdict: orders.Verdict | None) -> None:
        self._verdict = verdict
        if verdict is None:
            self._engine.feed(inputs.SelfTested(self._gpu, "untested"))
            return
        self._watch.own.charging = Charging(verdict.charges_importer, verdict.charges_survivor)
        self._engine.feed(
            inputs.SelfTested(self._gpu, "failed" if verdict.failure else "passed", verdict.failure)
        )
