"""When a card's self-test of parking runs, and what becomes of its verdict.

The test is the broker's own use of the card. It takes only what is promised to nobody, and ends if a job
comes to need that.
"""

import asyncio
import logging
import time
from functools import partial

import msgspec

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.host.background import finishes, in_thread, spawn
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.child import HolderGone
from gpuquota.broker.pools.restarter import Restarter, Words
from gpuquota.broker.pools.supervisor import Pools
from gpuquota.broker.pools.verdicts import Verdicts
from gpuquota.quota import kinds
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.sizes import format_bytes

_BLOCK_BYTES = 32 << 20
_TEST_SECONDS = 240.0  # above the sum of the test's own bounds
_REST_SECONDS = (1.0, 5.0, 30.0, 600.0)  # after each run in a row that gave no verdict
_CONTEXT_SECONDS = 10.0
_DYING_SECONDS = 3.0
_PAUSE_SECONDS = 0.02
_WORDS = Words(
    warning="the self-test of parking on GPU {gpu} {fault}",
    not_started="its process cannot be started ({})",
    gone="its process {}",
)

_log = logging.getLogger(__name__)


def verdicts_in(state_folder: str, driver: str) -> Verdicts:
    return Verdicts(state_folder, driver, "parking-test")


def how_to_try_again(verdicts: Verdicts, gpu: str) -> str:
    return f"To try again, remove {verdicts.path(gpu)} and reload or restart the broker"


class Testing:
    def __init__(self, engine: Engine, watch: CardWatch, pools: Pools, verdicts: Verdicts) -> None:
        self._engine = engine
        self._watch = watch
        self._pools = pools
        self._verdicts = verdicts
        self._gpu = watch.card.uuid
        self._verdict: orders.Verdict | None = None
        self._stored: orders.Verdict | None = None
        self._files = asyncio.Lock()
        self._tester = Restarter(watch, _WORDS, lambda child: None, program="gpuquota.broker.parking")
        self._running: asyncio.Task[None] | None = None
        self._told = inputs.ParkingTested(self._gpu, "untested")
        self._misses = 0
        self._rest_until = 0.0
        engine.on(instructions.EndParking, lambda step: self._fail(step.cause))

    def load(self) -> None:
        """Only as the broker starts, since it waits for a file."""
        if verdict := self._verdicts.load(self._gpu):
            self._stored = verdict
            self._adopt(verdict)

    async def reload(self) -> None:
        """Forgets a verdict whose file an admin has removed."""
        async with self._files:
            stored = self._stored
            is_gone = await in_thread(partial(self._verdicts.is_absent, self._gpu))
            if is_gone and stored and self._verdict is stored:
                self._verdict = self._stored = None
                self._tell(inputs.ParkingTested(self._gpu, "untested"))

    def test_soon(self) -> None:
        is_running = self._running and not self._running.done()
        if self._verdict or is_running or self._tester.child or time.monotonic() < self._rest_until:
            return
        if reason := self._obstacle(self._pools.claimed_bytes):
            return self._tell(inputs.ParkingTested(self._gpu, "untested", reason))
        self._running = spawn(self._test(), self._miss)
        self._tell(inputs.ParkingTested(self._gpu, "running"))

    def step_aside(self) -> None:
        self._tester.kill()

    def _fail(self, cause: str) -> None:
        """The driver has failed in use. The first cause stands."""
        self._tester.kill()
        if not (self._verdict and self._verdict.failure):
            self._verdict = orders.Verdict(cause)
            spawn(self._settle(self._verdict))

    @property
    def _needed_bytes(self) -> int:
        return self._pools.context_bytes + _BLOCK_BYTES

    def _obstacle(self, movable_bytes: int = 0) -> str | None:
        if reason := kinds.why_no_parking(self._watch.card.traits):
            return reason
        if (
            self._engine.rules.spare_bytes(self._gpu, is_for_waiters=True) + movable_bytes
            < self._needed_bytes
        ):
            return f"the test needs {format_bytes(self._needed_bytes)} that is promised to no job"
        return None

    async def _test(self) -> None:
        await self._await_calm()
        if self._obstacle() and not self._obstacle(self._pools.claimed_bytes):
            await self._pools.make_way()
        if self._verdict:
            return
        if reason := self._obstacle():
            return self._miss(reason)
        try:
            verdict = await self._run()
        except (HolderGone, OSError) as error:
            verdict = orders.Verdict(self._tester.explain(error), certain=False)
        if not verdict.certain:
            self._miss(verdict.failure)
        elif self._verdict is None:
            self._verdict = verdict
            await self._settle(verdict)

    async def _await_calm(self) -> None:
        """The pools' test, and the measuring of a card's first context, go by the card's free memory."""
        await self._pools.outlast_test()
        end = time.monotonic() + _CONTEXT_SECONDS
        while self._watch.context_bytes is None and self._watch.is_opening and time.monotonic() < end:
            await asyncio.sleep(_PAUSE_SECONDS)
        await self._watch.look()

    async def _run(self) -> orders.Verdict:
        child, own = self._tester.running(), self._watch.own
        own.tester_pid, own.tester_bytes = child.pid, self._needed_bytes
        try:
            self._watch.claim("parking", own.tester_bytes)
            answer, _ = await child.ask(orders.SelfTest(self._gpu, _BLOCK_BYTES), _TEST_SECONDS)
            return msgspec.json.decode(answer.data, type=orders.Verdict)
        finally:
            child.kill()
            await finishes(child.ended, _DYING_SECONDS)
            own.tester_pid, own.tester_bytes = None, 0
            await self._watch.look()  # which counts as unmanaged what the driver has not taken back
            self._watch.claim("parking", 0)

    def _miss(self, reason: str | None) -> None:
        self._rest_until = time.monotonic() + _REST_SECONDS[min(self._misses, len(_REST_SECONDS) - 1)]
        self._misses += 1
        if self._verdict is None:
            self._tester.warn(f"gave no verdict: {reason}")
            self._tell(inputs.ParkingTested(self._gpu, "untested", reason))

    async def _settle(self, verdict: orders.Verdict) -> None:
        async with self._files:
            if await in_thread(partial(self._verdicts.save, self._gpu, verdict)):
                self._stored = verdict
        if self._verdict is verdict:
            self._adopt(verdict)

    def _adopt(self, verdict: orders.Verdict) -> None:
        self._verdict, self._misses = verdict, 0
        if verdict.failure:
            cure = how_to_try_again(self._verdicts, self._gpu)
            _log.error("parking is off on GPU %d: %s. %s", self._watch.card.index, verdict.failure, cure)
        self._tell(
            inputs.ParkingTested(self._gpu, "failed" if verdict.failure else "passed", verdict.failure)
        )

    def _tell(self, event: inputs.ParkingTested) -> None:
        if event != self._told:
            self._told = event
            self._engine.feed(event)
