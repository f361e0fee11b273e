"""Watches one card through NVML: samples for the rules, and each member's overhead.

Each look is taken in a thread, one at a time, and serves everyone who asked before it began. If NVML
hangs, those who wait for a measurement get an estimate, and the card is reported unreadable.

A survey is a look that also goes through every process. It holds up all other requests meanwhile, so on a
crowded card a look that was taken only to measure some process is none.

NVML's figure says nothing of a process that is parked, nor for a while after its memory has moved.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import cast

from gpuquota.broker.cards import nvml
from gpuquota.broker.cards.card import Card
from gpuquota.broker.cards.contexts import Contexts
from gpuquota.broker.cards.kin import Kin
from gpuquota.broker.cards.meter import Meter, State
from gpuquota.broker.cards.observer import PERIOD_SECONDS, Look, Observer, OwnUse
from gpuquota.broker.cards.utilization import Utilization
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.link import Request
from gpuquota.broker.core.rows import Member, Members, Row
from gpuquota.broker.host import processes
from gpuquota.broker.host.background import finishes, in_thread, spawn
from gpuquota.quota.rules import inputs

HUNG_SECONDS = 3.0
_PROCESSES_PER_SECOND = 250  # on a crowded card the period grows, so that idling stays cheap
_CROWD = 64
_MAX_TRIES = 3
_MAX_WAITS = 50
_WAIT_SECONDS = 0.01
_CONFIRM_SECONDS = 0.1
_LAG_SECONDS = 2.0  # NVML is reported to follow a checkpoint about a second late

_Waiter = asyncio.Future[nvml.CardReading | None]


@dataclasses.dataclass(slots=True)
class _Question:
    row: Row
    ticket: inputs.Ticket | None
    created: bool
    tries: int = 0
    waits: int = 0


class CardWatch:
    def __init__(self, card: Card, engine: Engine, members: Members) -> None:
        self.card = card
        self._found = card.found()
        self.own = OwnUse()
        self.on_replaced: Callable[[Member], None] = lambda member: None
        self._engine = engine
        self._members = members
        self._rows = members.rows_on[card.uuid]
        self._observer = Observer(card, self.own)
        self._meter = Meter(self.own, engine, members)
        self._contexts = Contexts(card.uuid, self.own, engine)
        self._kin = Kin()
        self._utilization = Utilization(card)
        self._wanted = asyncio.Event()
        self._survey_wanted = False
        self._questions: list[_Question] = []
        self._waiters: list[_Waiter] = []
        self._claims: dict[str, int] = {}
        self._absent: set[Row] = set()  # parked, or not yet measured since
        self._hung = False
        self._settled: tuple[object, ...] = ()
        self._agreed: dict[Row, tuple[object, ...]] = {}  # what each gauge was last found to agree with

    @property
    def context_bytes(self) -> int | None:
        """What a context most likely costs here."""
        return self._contexts.guess.size_bytes

    @property
    def is_opening(self) -> bool:
        """Whether a job's context is being made or measured."""
        return bool(self._contexts.openers)

    def claim(self, purpose: str, size_bytes: int) -> None:
        """Tells the rules what the broker's own children take in all."""
        self._claims[purpose] = size_bytes
        self._engine.feed(inputs.BrokerUse(self.card.uuid, sum(self._claims.values())))

    async def start(self) -> None:
        spawn(self._run())
        await self.look()

    def look_soon(self, *, survey: bool = True) -> None:
        self._survey_wanted |= survey or len(self._rows) <= _CROWD
        self._wanted.set()

    async def look(self) -> nvml.CardReading | None:
        """A reading that begins after this call. None if NVML fails or hangs."""
        if self._hung:
            return None
        self._waiters.append(asyncio.get_running_loop().create_future())
        self.look_soon()
        return await self._waiters[-1]

    async def look_until_measured(self, row: Row) -> None:
        """A call in flight spoils a look, so it may take a few."""
        await self.look()
        while any(question.row is row for question in self._questions):
            await self.look()

    def context_allowed(self, row: Row) -> None:
        row.gauge.opening = True
        self._contexts.opening(row)

    def measure(self, row: Row, contexts: int, ticket: inputs.Ticket | None, created: bool = False) -> None:
        row.gauge.set_contexts(contexts)
        row.gauge.opening = False
        question = _Question(row, ticket, created)
        if self._hung:
            self._answer(question, None)
        else:
            self._questions.append(question)
        self.look_soon(survey=False)

    def moved(self, row: Row) -> None:
        """Its memory has left the card or is back, or is on its way."""
        self._absent.add(row)
        row.gauge.was_listed = False

    def row_ended(self, row: Row) -> None:
        self._contexts.row_ended(row)
        self._absent.discard(row)
        self.look_soon()

    def report(self, row: Row) -> None:
        """Tells the rules the row's overhead as it stands."""
        self._engine.feed(self._measured(row))

    async def _run(self) -> None:
        timer: asyncio.TimerHandle | None = None
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            survey, self._survey_wanted = self._survey_wanted, False
            if survey and timer:
                timer.cancel()
            questions, self._questions = self._questions, []
            waiters, self._waiters = self._waiters, []
            # A fault in one look must not end them all.
            look = self._look_once(survey, questions, waiters)
            await asyncio.wait([spawn(look, partial(self._abandon, questions, waiters))])
            if survey:
                self._utilization.read_if_due()  # after the answers: the driver may serve one query at a time
                seconds = max(PERIOD_SECONDS, len(self._rows) / _PROCESSES_PER_SECOND)
                timer = asyncio.get_running_loop().call_later(seconds, self.look_soon)

    def _abandon(self, questions: list[_Question], waiters: list[_Waiter], cause: str) -> None:
        _wake(waiters, None)
        for question in questions:
            self._contexts.openers.discard(question.row)
            if question.ticket is not None:
                cast(Request, question.ticket).refuse(cause)

    async def _look_once(self, survey: bool, questions: list[_Question], waiters: list[_Waiter]) -> None:
        began_at, before, own_changes = time.monotonic(), self._changes(), self.own.changes
        shims = {row.member.process.pid for row in self._rows.values() if row.member.has_shim}
        with_contexts = {row.member.process.pid for row in self._present() if row.gauge.contexts}
        cut_off = {row.member.process for row in self._absent if not row.member.connections}
        dead = self._engine.rules.lingering(self.card.uuid, began_at) if survey else []
        looking = in_thread(partial(self._look, shims, with_contexts, dead, cut_off, survey))
        if not await finishes(looking, HUNG_SECONDS):
            self._hung = True
            questions, waiters = questions + self._questions, waiters + self._waiters
            self._questions, self._waiters = [], []
            self._fail(f"NVML has not answered for {HUNG_SECONDS:g}s", questions, waiters)
            await asyncio.wait([looking])
            looking.exception()  # what it read is stale either way
            self._hung = False
            return self.look_soon()
        if (found := self.card.found()) != self._found:
            self._found = found
            self._engine.feed(found)
        if error := looking.exception():
            return self._fail(str(error), questions, waiters)

        (look, heirless, replaced), after = looking.result(), self._changes()
        self._follow_absent(began_at, replaced)
        shows_proof = self._may_show_proof(look.reading, began_at)
        quiet = before == after and own_changes == self.own.changes and not self.own.changing
        steady = {
            row: state for row, state in after.items() if before.get(row) == state and row not in self._absent
        }
        self.own.is_listed |= bool(look.own_bytes)
        broker_bytes = self.own.holder_bytes + self.own.ballast_bytes
        if self.own.testing_bytes:
            broker_bytes += min(self.own.testing_bytes, look.own_bytes or 0)
        broker_bytes += min(self.own.tester_bytes, look.tester_bytes)
        made = {question.row for question in questions if question.created}
        is_calm = quiet and not shows_proof and all(_has_left(row, began_at) for row in self._absent)
        if self._contexts.look(look.reading, self._present(), broker_bytes, made, is_calm):
            self._follow_guess()
        if questions:
            self._charge_importers(look.reading, steady)
        for question in questions:
            self._try_to_answer(question, look.reading, steady.get(question.row))
        if not survey:
            return
        self._correct(look.reading, steady, after)
        figures = (look.reading.free_bytes, look.seen, broker_bytes, quiet, heirless)
        if not shows_proof:  # the rules would take it for unmanaged memory
            self._engine.feed(inputs.Sampled(self.card.uuid, began_at, *figures, self._utilization.percent))
        _wake(waiters, look.reading)

    def _present(self) -> list[Row]:
        return [row for row in self._rows.values() if row not in self._absent]

    def _follow_absent(self, began_at: float, replaced: set[inputs.Process]) -> None:
        for row in list(self._absent):
            member = row.member
            if member.process in replaced and not member.connections:
                self.on_replaced(member)
            elif began_at >= member.moved_at + _LAG_SECONDS and not self._is_away(row):
                self._absent.discard(row)
                self._settled = ()
                if row.gauge.is_guessed and not (row.gauge.opening or row in self._contexts.openers):
                    self.measure(row, row.gauge.contexts, None)

    def _is_away(self, row: Row) -> bool:
        return self._engine.rules.is_away(row.member.key)

    def _may_show_proof(self, reading: nvml.CardReading, began_at: float) -> bool:
        if self.own.proof and not self.own.proof.may_be_in(reading, began_at):
            self.own.proof = None
        elif self.own.proof:
            asyncio.get_running_loop().call_later(_CONFIRM_SECONDS, self.look_soon)
        return self.own.proof is not None

    def _look(
        self,
        shims: set[int],
        with_contexts: set[int],
        dead: list[inputs.Lingering],
        cut_off: set[inputs.Process],
        survey: bool,
    ) -> tuple[Look, frozenset[inputs.Process], set[inputs.Process]]:
        """Runs in a thread. Also returns those of the dead whose memory nobody can be keeping, and those
        of the cut off that have become another program."""
        if not survey:
            return self._observer.look(shims, with_contexts, survey), frozenset(), set()
        heirless = self._kin.heirless(dead, shims)
        look = self._observer.look(shims, with_contexts, survey)
        replaced = set(filter(processes.has_left_shim, cut_off))
        return look._replace(seen=self._kin.trace(look.seen, shims)), heirless, replaced

    def _changes(self) -> dict[Row, State]:
        return {row: self._meter.state(row) for row in self._rows.values()}

    def _fail(self, problem: str, questions: list[_Question], waiters: list[_Waiter]) -> None:
        for question in questions:
            self._answer(question, None)
        self._engine.feed(inputs.SampleFailed(self.card.uuid, problem))
        _wake(waiters, None)

    def _try_to_answer(self, question: _Question, reading: nvml.CardReading, steady: State | None) -> None:
        row = question.row
        if row.gauge.resumed and row.gauge.contexts and not row.cells.changes and question.waits < _MAX_WAITS:
            # The process has yet to write its slabs and imports into the new page.
            question.waits += 1
            self._questions.append(question)
            asyncio.get_running_loop().call_later(_WAIT_SECONDS, lambda: self.look_soon(survey=False))
            return
        is_new = question.created and row.is_newcomer
        overhead_bytes = None
        if steady and not row.gauge.opening:
            overhead_bytes = self._meter.overhead(row, reading, steady, is_new=is_new)
        has_figure = (reading.processes or {}).get(row.member.process.pid) is not None
        question.tries += 1
        if overhead_bytes is None and has_figure and row.gauge.contexts and question.tries < _MAX_TRIES:
            self._questions.append(question)
            self.look_soon(survey=False)
        else:
            self._answer(question, overhead_bytes)

    def _answer(self, question: _Question, overhead_bytes: int | None) -> None:
        row, gauge = question.row, question.row.gauge
        self._contexts.openers.discard(row)
        if self._is_away(row):
            if question.ticket is None:
                return
        elif not gauge.contexts:
            gauge.accept(0)
        elif overhead_bytes is not None:
            gauge.accept(overhead_bytes, created=question.created)
            if question.created and gauge.contexts == 1:
                self._contexts.guess.observe(overhead_bytes, is_sure=True)
        else:
            gauge.assume(self._engine.rules.least_context_bytes(row.gpu))
            gauge.follow(self._contexts.guess)
        self._settled = ()
        event = self._measured(row)
        if question.ticket is not None:
            event.ticket, event.contexts, event.created = question.ticket, gauge.contexts, question.created
        self._engine.feed(event)

    def _measured(self, row: Row) -> inputs.Measured:
        overhead_bytes = row.gauge.overhead_bytes
        if overhead_bytes is not None:
            overhead_bytes += row.pinned_bytes
        return inputs.Measured(row.member.key, row.gpu, overhead_bytes, estimated=row.gauge.estimated)

    def _follow_guess(self) -> None:
        for row in list(self._rows.values()):
            is_busy = row.member.gone or row in self._contexts.openers or self._is_away(row)
            if not is_busy and row.gauge.follow(self._contexts.guess):
                self.report(row)

    def _charge_importers(self, reading: nvml.CardReading, steady: dict[Row, State]) -> None:
        """An exporter measures when it lets go. What an importer pins is charged before it is answered."""
        for row, state in steady.items():
            known_bytes = row.gauge.overhead_bytes
            if (
                row.member.has_shim
                and row.cells.imported
                and known_bytes
                and not row.gauge.opening
                and not row.member.gone
            ):
                overhead_bytes = self._meter.overhead(row, reading, state)
                if overhead_bytes is not None and overhead_bytes > known_bytes:
                    row.gauge.accept(overhead_bytes)
                    self.report(row)

    def _correct(
        self, reading: nvml.CardReading, steady: dict[Row, State], changes: dict[Row, State]
    ) -> None:
        """Finds memory that no hooked call took, and members that have become another program."""
        state = (reading.processes, changes, self.own.changes)
        if self._settled[:-1] == state and self._settled[-1]:
            return
        self._settled = (*state, self._settled[:-1] == state)  # the second look confirms the first
        asking = {question.row for question in self._questions} | self._contexts.openers
        figures, agreed, self._agreed = reading.processes or {}, self._agreed, {}
        own = self.own.changes, self.own.holder_pid in figures
        for row in steady:
            member, gauge = row.member, row.gauge
            if member.gone or gauge.opening or not gauge.contexts or row in asking:
                continue
            facts = (
                figures.get(member.process.pid),
                changes[row],
                row.counted_bytes,
                gauge.overhead_bytes,
                own,
            )
            # What an importer is charged depends on other processes too.
            if agreed.get(row) == facts and not (gauge.estimated or row.cells.imported):
                self._agreed[row] = facts
                continue
            had_doubt, overhead_bytes = gauge.is_in_doubt, self._meter.overhead(row, reading, steady[row])
            if overhead_bytes is not None and overhead_bytes == gauge.overhead_bytes:
                self._agreed[row] = facts
            if gauge.confirms(overhead_bytes):
                self.report(row)
            elif gauge.is_in_doubt and not had_doubt:
                asyncio.get_running_loop().call_later(_CONFIRM_SECONDS, self.look_soon)
        for row in list(self._rows.values()):
            # It may only have closed its descriptors. But exec also ends its contexts.
            silent = row.gauge.was_listed and not row.member.connections and not row.member.gone
            if silent and reading.processes is not None and row.member.process.pid not in reading.processes:
                self.on_replaced(row.member)

    def measure_again(self) -> None:
        """The same figures may now mean something else."""
        self._settled = ()
        self.look_soon()


def _has_left(row: Row, now: float) -> bool:
    return row.member.stage == "parked" and now >= row.member.moved_at + _LAG_SECONDS


def _wake(waiters: list[_Waiter], reading: nvml.CardReading | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(reading)
