"""What follows a fault in the rules, once `Rules.handle` has taken the event back.

A request for something is answered with the cause, and that is all. Any other event tells of a fact, such
as a death or a release, and must not be lost because the rules cannot serve someone who waits. So that one
is answered with the cause, and the event comes again. If the fault is nobody's, all who wait for that step
of `settling.py` are answered, and the step rests. A fact that fails by itself is tried again later.
"""

import dataclasses
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

from gpuquota.quota.messages import Failure, Release, Remove, Stop, Unclaim
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules import replay, settling
from gpuquota.quota.rules.machine import Fault, Rules
from gpuquota.quota.rules.records.formats import LAST_ID_KEY
from gpuquota.quota.rules.state.model import NEVER
from gpuquota.quota.text import fault_text, message

RETRY_SECONDS = 1.0
REPORT_AGAIN_SECONDS = 600.0  # for a fault with the same traceback
MAX_SINGLED_OUT = 8  # by one event. After so many, the fault is nobody's
MAX_TRIES = 24
MAX_POSTPONED = 4096
# Events, and bodies of `Control`, that nobody sends again and that stay true.
_LASTING = (on.Died, on.Held, on.BufferMade, on.BufferDropped, on.LeaveBuffer, Release)
# Requests that make room for others.
_GIVING = (on.LeaveBuffer, on.Measured, Release, Stop, Remove, Unclaim)

Batches = Iterator[list[do.Instruction]]


class Recovery:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._postponed: deque[on.Input] = deque(maxlen=MAX_POSTPONED)
        self._retry_at = NEVER
        self._reported_at: dict[tuple[object, ...], float] = {}

    @property
    def deadline(self) -> float | None:
        """When to send `Tick`: not at once after a fault, which the `Tick` might meet again."""
        if self._postponed:
            return self._retry_at
        deadline = self._rules.deadline
        return None if deadline is None else max(deadline, self._retry_at)

    def handle(self, event: on.Input, now: float) -> Batches:
        """Carry out each list before asking for the next."""
        if self._postponed and now >= self._retry_at:
            for _ in range(len(self._postponed)):
                for batch in self._attempt(self._postponed.popleft(), now):
                    # A request that is tried again has had its answer.
                    yield [step for step in batch if getattr(step, "ticket", True) is not None]
        yield from self._attempt(event, now)

    def _attempt(self, event: on.Input, now: float) -> Batches:
        ticket, what = getattr(event, "ticket", None), getattr(event, "body", event)
        for tries in range(MAX_TRIES):
            try:
                yield self._rules.handle(event, now)
                return
            except Fault as caught:
                fault = caught
            yield self._aftermath(fault, now)
            if ticket is not None and (fault.turn.serving == ticket or not isinstance(what, _GIVING)):
                break
            if not tries:
                continue  # a fault that does not come twice costs nobody anything
            if fault.turn.step is not None:
                yield from self._give_up(fault, fault.turn.step, now, singly=tries <= MAX_SINGLED_OUT)
            elif isinstance(event, on.Restore) and event.records:
                event, dropping = _without_record(event, fault, singly=tries <= MAX_SINGLED_OUT)
                yield dropping
            else:
                break
        if answer := apology(event, fault_text(fault.error)):
            yield [answer]
        if isinstance(what, _LASTING):
            answered: dict[str, Any] = {} if ticket is None else {"ticket": None}
            self._postponed.append(dataclasses.replace(event, **answered))
        if isinstance(what, (*_LASTING, on.Tick)):
            self._retry_at = now + RETRY_SECONDS

    def _give_up(self, fault: Fault, step: str, now: float, singly: bool) -> Batches:
        waiting, cause = settling.waiting(self._rules.ledger), fault_text(fault.error)
        # Not only in this step's list: the event itself may have brought it here from the queue.
        is_known = any(fault.turn.serving in each for each in waiting.values())
        choices = [on.Faulted(cause, frozenset([fault.turn.serving]))] if singly and is_known else []
        choices += [on.Faulted(cause, frozenset(waiting.get(step, ())), step), on.Faulted(cause, rest=step)]
        for choice in choices:
            try:
                yield self._rules.handle(choice, now)
                return
            except Fault as caught:
                second = caught
            yield self._aftermath(second, now)

    def _aftermath(self, fault: Fault, now: float) -> list[do.Instruction]:
        """Credit that the event took back is the one thing that it changed outside the ledger."""
        ledger = self._rules.ledger
        rows = dict.fromkeys((key, gpu) for key, gpu, _ in fault.turn.taken_back)
        accounts = [(key, gpu, ledger.members[key].accounts.get(gpu)) for key, gpu in rows]
        out: list[do.Instruction] = [
            do.Grant(key, gpu, *account.row_figures)
            for key, gpu, account in accounts
            if account and account.has_row
        ]
        place = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(fault.error.__traceback__))
        if now >= self._reported_at.get(place, NEVER) + REPORT_AGAIN_SECONDS:
            self._reported_at[place] = now
            out.append(do.Report(fault.error, replay.lines(ledger, [*self._rules.turns, fault.turn])))
        return out


def _without_record(event: on.Restore, fault: Fault, singly: bool) -> tuple[on.Restore, list[do.Instruction]]:
    """As with a record that cannot be read, the job's processes will tell what they hold."""
    keys = [key for key in event.records if key == fault.turn.serving and singly]
    keys = keys or [key for key in event.records if key != LAST_ID_KEY] or [LAST_ID_KEY]
    dropping: list[do.Instruction] = [do.Store(key, None) for key in keys]
    dropping += [do.Log(f"the stored record {key} is dropped: {fault_text(fault.error)}") for key in keys]
    return on.Restore({key: data for key, data in event.records.items() if key not in keys}), dropping


def apology(failed: on.Input | do.Instruction, cause: str) -> do.Instruction | None:
    """The answer to whoever waits for an event or an instruction that met a fault."""
    if (ticket := getattr(failed, "ticket", None)) is None:
        return None
    if isinstance(failed, on.Control | do.Respond):
        return do.Respond(ticket, Failure("Error", cause))
    return do.Refuse(ticket, message(cause))
