"""What follows a fault in the rules, once `Rules.handle` has taken the event back.

A request is answered with the cause, and that is all. Any other event is a fact, which must not be lost
because the rules cannot serve someone who waits. So that one is answered with the cause, and the event comes
again. If the fault is nobody's, all who wait for that step of `settling.py` are answered, and the step rests.
A fact that cannot be entered at all is tried again later.
"""

import traceback
from collections import deque
from collections.abc import Iterator

from gpuquota.quota.messages import Failure
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules import replay, settling
from gpuquota.quota.rules.machine import Fault, Rules
from gpuquota.quota.rules.state.model import NEVER
from gpuquota.quota.text import fault_text, message

RETRY_SECONDS = 1.0
REPORT_AGAIN_SECONDS = 600.0  # for a fault in the same line of code
MAX_VICTIMS = 8  # of one event, one at a time. After so many, the fault is nobody's
MAX_TRIES = 24
MAX_POSTPONED = 4096
# Nobody sends these again, and they stay true.
_LASTING = (on.Died, on.Held, on.BufferMade, on.BufferDropped)

Batches = Iterator[list[do.Instruction]]


class Recovery:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._postponed: deque[on.Input] = deque(maxlen=MAX_POSTPONED)
        self._retry_at = NEVER
        self._reported_at: dict[tuple[str, int | None], float] = {}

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
                yield from self._attempt(self._postponed.popleft(), now)
        yield from self._attempt(event, now)

    def _attempt(self, event: on.Input, now: float) -> Batches:
        for tries in range(MAX_TRIES):
            try:
                yield self._rules.handle(event, now)
                return
            except Fault as caught:
                fault = caught
            yield self._aftermath(fault, now)
            if answer := apology(event, fault_text(fault.error)):
                yield [answer]
                return
            if fault.step is None:
                break
            if tries:  # a fault that does not come twice costs nobody anything
                yield from self._give_up(fault, fault.step, now, one_at_a_time=tries <= MAX_VICTIMS)
        if isinstance(event, _LASTING):
            self._postponed.append(event)
        if isinstance(event, (*_LASTING, on.Tick)):
            self._retry_at = now + RETRY_SECONDS

    def _give_up(self, fault: Fault, step: str, now: float, one_at_a_time: bool) -> Batches:
        waiting, cause = settling.waiting(self._rules.ledger), fault_text(fault.error)
        # Not only in this step's list: the event itself may have brought it here from the queue.
        is_known = any(fault.serving in each for each in waiting.values())
        choices = [on.Faulted(cause, frozenset([fault.serving]))] if one_at_a_time and is_known else []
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
        accounts = [
            (key, gpu, ledger.members[key].accounts.get(gpu)) for key, gpu in dict.fromkeys(fault.turn.cut)
        ]
        out: list[do.Instruction] = [
            do.Grant(key, gpu, account.granted_bytes, account.counted_bytes)
            for key, gpu, account in accounts
            if account and account.has_row
        ]
        last = traceback.extract_tb(fault.error.__traceback__)[-1]
        if now >= self._reported_at.get((last.filename, last.lineno), NEVER) + REPORT_AGAIN_SECONDS:
            self._reported_at[last.filename, last.lineno] = now
            out.append(do.Report(fault.error, replay.lines(ledger, [*self._rules.turns.past, fault.turn])))
        return out


def apology(failed: on.Input | do.Instruction, cause: str) -> do.Instruction | None:
    """The answer to whoever waits for an event or an instruction that met a fault."""
    if (ticket := getattr(failed, "ticket", None)) is None:
        return None
    if isinstance(failed, on.Control | do.Respond):
        return do.Respond(ticket, Failure("Error", cause))
    return do.Refuse(ticket, message(cause))
