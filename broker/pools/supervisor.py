"""One card's holder over time: when it is tested and started, when it leaves, and what follows its death.

The holder and the self-test take only memory that is promised to nobody. Whenever there is no holder,
for whatever reason, blocks go direct.
"""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.host.background import finishes, spawn
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.child import START_SECONDS, Child, HolderGone
from gpuquota.broker.pools.restarter import Restarter, Words
from gpuquota.broker.pools.verdicts import Verdicts
from gpuquota.quota import kinds, wire
from gpuquota.quota.rules import inputs
from gpuquota.quota.rules.overhead import Charging

WAIT_SECONDS = 10.0  # from the start of a test or a holder: how long blocks wait before they go direct
TEST_SECONDS = 60.0
_RETEST_SECONDS = 600.0  # after a failure that a busy card may have caused
_REST_SECONDS = (0.0, 1.0, 5.0, 30.0)  # after each fault in a row; a hang goes straight to the last
_HEALTHY_SECONDS = 60.0
_LARGEST_CONTEXT_BYTES = 640 << 20  # assumed until one has been measured
_DYING_SECONDS = 1.0
_WORDS = Words(
    warning="the holder of GPU {gpu} {fault}. Jobs keep their slabs", not_started="cannot be started ({})"
)

_log = logging.getLogger(__name__)


class Pools:
    def __init__(self, engine: Engine, watch: CardWatch, verdicts: Verdicts) -> None:
        self.on_holder_ended: Callable[[], None] = lambda: None
        self.is_owed_a_test = False
        self._engine = engine
        self._watch = watch
        self._gpu = watch.card.uuid
        self._verdicts = verdicts
        self._verdict: orders.Verdict | None = None
        self._holder = Restarter(watch, _WORDS, self._ended)
        self._has_context = False
        self.claimed_bytes = 0
        self._preparing: asyncio.Task[None] | None = None
        self._preparing_since = 0.0
        self._is_testing = False
        self._awaiting = 0  # jobs that must have a verdict before they start
        self._retest_at = 0.0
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
        return self._holder.alive if self._has_context else None

    def test_soon(self, slab_bytes: int = wire.SLAB_UNIT_BYTES) -> None:
        """Starts the self-test, if one is due and nobody could be harmed by it."""
        self.is_owed_a_test = False
        self._forget_doubtful_verdict()
        # Its processes are killed, which MPS's other clients may not survive.
        is_under_mps = kinds.MPS in self._watch.card.traits
        if self._verdict is None and is_under_mps and not self.is_preparing:
            self._engine.feed(inputs.SelfTested(self._gpu, "untested", "the card is under MPS"))
        elif not (self._is_proven(slab_bytes) or self._has_context or is_under_mps):
            self._prepare(slab_bytes)

    @property
    def may_hide_a_context(self) -> bool:
        """With no figures for processes, the first context's cost is found only on a card that is quiet."""
        return self._is_testing and not self._awaiting and self._watch.context_bytes is None

    async def step_aside(self) -> None:
        """Ends the self-test for now, unless NVML tells its processes apart."""
        reading, child = await self._watch.look(), self._holder.child
        has_figures = reading is not None and self._watch.own.is_listed
        if child and self.may_hide_a_context and not has_figures:
            self.is_owed_a_test = True
            child.kill()
            await finishes(child.ended, _DYING_SECONDS)
            await self._watch.look()

    async def await_verdict(self) -> None:
        self._forget_doubtful_verdict()
        if self._verdict is None:
            self._awaiting += 1
            await finishes(self._prepare(wire.SLAB_UNIT_BYTES), TEST_SECONDS)
            self._awaiting -= 1

    async def holder_for(self, slab_bytes: int, *, on_demand: bool) -> Child | None:
        """A holder that has been tested with a slab of this size, if one can be had soon.

        Only a job that has asked for the broker's memory, `on_demand`, waits for a self-test.
        """
        self._forget_doubtful_verdict()
        for _ in range(2):  # what is under way may be only a test, or the last holder's end
            if self.ready is not None:
                break
            if on_demand:
                preparing = self._prepare(self._test_bytes(slab_bytes), slab_bytes)
            elif self._is_proven(slab_bytes) and not self._is_testing:
                preparing = self._prepare(0, slab_bytes)
            else:
                self.test_soon(slab_bytes)
                return None
            if not await finishes(preparing, self._preparing_since + WAIT_SECONDS - time.monotonic()):
                return None
        return self.ready if self._is_proven(slab_bytes) else None

    def end_holder(self) -> None:
        """Importers keep their slabs."""
        self._holder.kill()

    async def make_way(self) -> None:
        """Ends the holder, and waits until its room is free."""
        if child := self._holder.child:
            child.kill()
            await finishes(child.ended, _DYING_SECONDS)
            await self._give_up_claim()

    async def outlast_test(self) -> None:
        if self._is_testing and self._preparing:
            await finishes(self._preparing, TEST_SECONDS)

    def _is_proven(self, slab_bytes: int) -> bool:
        return (
            self._verdict is not None and not self._verdict.failure and slab_bytes <= self._verdict.slab_bytes
        )

    def _test_bytes(self, slab_bytes: int) -> int:
        """The smallest slab with which a test would tell more than is known, or 0."""
        if self._verdict is None or not self._is_proven(slab_bytes):
            return slab_bytes
        tested_bytes = self._verdict.slab_bytes  # below the largest if the card was crowded then
        return min(2 * tested_bytes, wire.MAX_SLAB_BYTES) if tested_bytes < wire.MAX_SLAB_BYTES else 0

    def _forget_doubtful_verdict(self) -> None:
        """A busy card may have caused that failure."""
        if self._verdict and not self._verdict.certain and time.monotonic() >= self._retest_at:
            self._adopt(None)

    def _prepare(self, test_bytes: int, holder_for_bytes: int = 0) -> asyncio.Task[None]:
        """Tests with a slab of at least the first size, then starts a holder for the second. 0 skips one."""
        if self._preparing is None or self._preparing.done():
            self._is_testing = test_bytes > 0
            self._preparing = spawn(self._start(test_bytes, holder_for_bytes), self._broke)
            self._preparing_since = time.monotonic()
        return self._preparing

    async def _start(self, test_bytes: int, holder_for_bytes: int) -> None:
        try:
            if time.monotonic() < self._rest_until or (self._verdict and self._verdict.failure):
                return
            if reason := kinds.why_no_pools(self._watch.card.traits):
                if self._verdict is None:
                    self._engine.feed(inputs.SelfTested(self._gpu, "untested", reason))
                return
            await self._holder.outlast_dying(_DYING_SECONDS)
            if test_bytes:
                await self._test(test_bytes)
            if holder_for_bytes and self._is_proven(holder_for_bytes):
                await self._open_context()
        except HolderGone:
            pass
        except OSError as error:
            self._holder.warn(self._holder.explain(error))
            self._rest()
        finally:
            self._is_testing = False

    def _broke(self, cause: str) -> None:
        self.end_holder()
        self._adopt(orders.Verdict(cause, certain=False))
        self._retest_at = time.monotonic() + _RETEST_SECONDS

    async def _test(self, least_bytes: int) -> None:
        self._engine.feed(inputs.SelfTested(self._gpu, "running"))
        try:
            self._verdict = await self._find_verdict(least_bytes) or self._verdict
        finally:
            self._is_testing = False  # with the verdict: the next block may already be pooled
            self._adopt(self._verdict)
        self._watch.look_soon()
        if self._verdict and self._verdict.failure:
            _log.warning(
                "GPU %d failed the pool self-test: %s", self._watch.card.index, self._verdict.failure
            )
            self.end_holder()
        elif self._holder.alive:
            await self._watch.look()
            self._claim(0)

    async def _find_verdict(self, least_bytes: int) -> orders.Verdict | None:
        """None if the card has no room for the test, or a job came to need it."""
        await self._watch.look()
        contexts_bytes = 2 * self.context_bytes
        room_bytes = min(self._engine.rules.spare_bytes(self._gpu) - contexts_bytes, wire.MAX_SLAB_BYTES)
        slab_bytes = room_bytes - room_bytes % wire.SLAB_UNIT_BYTES
        if slab_bytes < least_bytes:
            return None
        child = self._spawn(contexts_bytes + slab_bytes)
        self._watch.own.testing_bytes = self.claimed_bytes
        try:
            answer, _ = await child.ask(orders.SelfTest(self._gpu, slab_bytes), TEST_SECONDS)
            verdict = msgspec.json.decode(answer.data, type=orders.Verdict)
        except HolderGone:
            if child.fault is None:
                return None
            verdict = orders.Verdict(f"the test {child.fault}", certain=False)
        finally:
            self._watch.own.testing_bytes = 0
        self._retest_at = time.monotonic() + _RETEST_SECONDS
        self._verdicts.save(self._gpu, verdict)
        return verdict

    async def _open_context(self) -> None:
        if self._engine.rules.spare_bytes(self._gpu) < self.context_bytes:
            return
        child = self._spawn(self.context_bytes)
        answer, _ = await child.ask(orders.OpenContext(), START_SECONDS)
        if answer.error:
            return child.kill(f"could not make its context ({answer.error})")
        self._watch.own.holder_bytes = self.claimed_bytes
        # The self-test has measured this program's context, so that no block need wait for NVML here.
        reading = None if self._verdict and self._verdict.context_bytes else await self._watch.look()
        if child.is_alive:
            measured_bytes = (reading.processes or {}).get(child.pid) if reading else None
            self._watch.own.holder_bytes = measured_bytes or self.claimed_bytes
            self._has_context = True
            self._claim(self._watch.own.holder_bytes)

    def _spawn(self, claimed_bytes: int) -> Child:
        """A holder that has only run the test is used again, which saves its start."""
        child = self._holder.running()
        self._watch.own.holder_pid = child.pid
        self._claim(claimed_bytes)
        return child

    def _ended(self, child: Child) -> None:
        self._has_context = False
        self._watch.own.holder_pid, self._watch.own.holder_bytes = None, 0
        if child.fault:
            self._rest(longest=child.has_hung)
        self.on_holder_ended()
        spawn(self._give_up_claim())

    async def _give_up_claim(self) -> None:
        """Only after a look, which counts as unmanaged whatever the driver has not taken back yet."""
        await self._watch.look()
        if self._holder.child is None:
            self._claim(0)

    def _rest(self, *, longest: bool = False) -> None:
        if time.monotonic() > self._rest_until + _HEALTHY_SECONDS:
            self._faults = 0
        seconds = _REST_SECONDS[-1 if longest else min(self._faults, len(_REST_SECONDS) - 1)]
        self._faults, self._rest_until = self._faults + 1, time.monotonic() + seconds

    def _claim(self, size_bytes: int) -> None:
        self.claimed_bytes = size_bytes
        self._watch.claim("pools", size_bytes)

    @property
    def context_bytes(self) -> int:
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
