"""`park` and `wake`, which are answered when they are done."""

from gpuquota.quota import messages as say
from gpuquota.quota.bounds import MAX_PENDING_PER_USER
from gpuquota.quota.errors import Error, NotPermitted
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Control, Ticket
from gpuquota.quota.rules.jobs import admission
from gpuquota.quota.rules.memory import victims
from gpuquota.quota.rules.requests import report
from gpuquota.quota.rules.state import parked, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job
from gpuquota.quota.rules.state.parking import Caller
from gpuquota.quota.rules.state.tuning import REST_SECONDS
from gpuquota.quota.text import printable


def park(ledger: Ledger, event: Control, job: Job) -> None:
    if not job.parking:
        way = "the parameter park_after in its claim" if job.pod else "--park-after or GPUQUOTA_PARK_AFTER"
        raise NotPermitted(
            f"{wording.named(job)} has not agreed to be parked, which it can do only as it starts. "
            f"Start it with {way}"
        )
    _add(ledger, job, event.ticket, Caller("park", event.peer.user, job.parking.count - _is_resting(job)))


def wake(ledger: Ledger, event: Control, job: Job) -> None:
    if not job.parking:
        return _answer(ledger, job, event.ticket)
    _add(ledger, job, event.ticket, Caller("wake", event.peer.user))
    for waiter in job.waiters:
        if waiter.wakes and waiter.announced_at is not None:
            admission.announce(ledger, waiter)


def _is_resting(job: Job) -> bool:
    return job.is_parked and not (parked.of(job).waking or parked.on_cards(job))


def _add(ledger: Ledger, job: Job, ticket: Ticket, caller: Caller) -> None:
    callers = parked.of(job).callers
    if len(callers) >= MAX_PENDING_PER_USER:  # the oldest has most likely gone
        _fail(ledger, job, next(iter(callers)), Error(f"too many requests wait for {wording.named(job)}"))
    callers[ticket] = caller
    ledger.tend(job)


def answer_all(ledger: Ledger) -> None:
    for job in list(ledger.tended):
        ledger.turn.serving, parking = job.key, parked.of(job)
        is_running = not (job.is_parked or parked.is_held_up(job))
        for ticket, caller in list(parking.callers.items()):
            if lost := next((member for member in job.members if member.stage == "lost"), None):
                text = f"the driver has lost process {lost.process.pid} of {wording.named(job)}"
                _fail(ledger, job, ticket, Error(text))
            elif caller.wants == "wake":
                if is_running and not parking.attempt:
                    _answer(ledger, job, ticket)
            elif parking.count > caller.parks:
                if not parked.draining(job):
                    _answer(ledger, job, ticket)
            elif parking.attempt:
                parking.attempt.is_forced = True
            elif is_running:
                victims.attempt(ledger, job, f"by {printable(caller.user)}", is_forced=True)


def turn_away(ledger: Ledger, job: Job, error: Error) -> None:
    """After a fault. A call at the job's gate cannot be refused, so that is tried again later."""
    if job.parking:
        job.parking.rests_until = ledger.now + REST_SECONDS
        for ticket in list(job.parking.callers):
            _fail(ledger, job, ticket, error)


def _answer(ledger: Ledger, job: Job, ticket: Ticket) -> None:
    _respond(ledger, job, ticket, say.JobReply(report.job_status(ledger, job)))


def _fail(ledger: Ledger, job: Job, ticket: Ticket, error: Error) -> None:
    _respond(ledger, job, ticket, say.Failure.of(error))


def _respond(ledger: Ledger, job: Job, ticket: Ticket, body: say.ReplyBody) -> None:
    if job.parking:
        del job.parking.callers[ticket]
    ledger.answers.append(do.Respond(ticket, body))
    ledger.unsettled = True
