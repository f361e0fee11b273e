"""After an event that may matter to anyone who waits, goes through all who do."""

from collections.abc import Callable, Hashable

from gpuquota.quota.errors import Error
from gpuquota.quota.messages import Failure
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules import samples
from gpuquota.quota.rules.inputs import Faulted
from gpuquota.quota.rules.jobs import admission, lifecycle, time_limits
from gpuquota.quota.rules.memory import buffers, demands, hold, pauses, pressure, spill
from gpuquota.quota.rules.parking import tending
from gpuquota.quota.rules.requests import dispatch, moving, reserving
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job
from gpuquota.quota.rules.state.tuning import REST_SECONDS
from gpuquota.quota.text import message


def _steps() -> dict[str, Callable[[Ledger], None]]:
    return {
        "parking": tending.run,
        "pauses": pauses.serve_all,
        "queue": admission.run,
        "borrowers": pressure.squeeze,
        "guests": spill.squeeze,
        "demands": demands.serve_all,
        "buffers": buffers.serve_all,
        "ballast": hold.adjust,
        "owners": reserving.confirm,
        "time limits": time_limits.enforce,
        "commands": dispatch.finish_commands,
        "park and wake": moving.answer_all,
        "polls": samples.poll,
    }


def settle(ledger: Ledger) -> None:
    """It ends: a further round needs an answer given or a claim lowered in the one before."""
    turn = ledger.turn
    while ledger.unsettled:
        ledger.unsettled = False
        for name, step in _steps().items():
            if name not in ledger.resting or not ledger.before(ledger.resting[name]):
                turn.step, turn.serving = name, None
                step(ledger)
    turn.step = turn.serving = None


def waiting(ledger: Ledger) -> dict[str, list[Hashable]]:
    """Who waits for an answer from each step: jobs by their keys, and commands by their tickets."""
    return {
        "parking": [job.key for job in ledger.tended],
        "pauses": [demand.account.share.job.key for demand in ledger.paused],
        "queue": [waiter.job.key for waiter in ledger.queue],
        "demands": [share.job.key for share in ledger.demanding if share.admitted],
        "buffers": [demand.member.job.key for demand in ledger.buffer_demands],
        "owners": [job.key for job in ledger.reserving],
        "commands": [command.ticket for command in ledger.commands],
        "park and wake": [job.key for job in ledger.tended],
    }


def give_up(ledger: Ledger, event: Faulted) -> None:
    """Settles nothing itself: the event that met the fault comes again."""
    error = Error(event.cause)
    for command in [command for command in ledger.commands if command.ticket in event.refused]:
        ledger.commands.remove(command)
        ledger.answers.append(do.Respond(command.ticket, Failure.of(error)))
    for job in [job for job in ledger.jobs.values() if job.key in event.refused]:
        _end_waits(ledger, job, error)
    if event.rest:
        ledger.resting[event.rest] = ledger.now + REST_SECONDS
    ledger.unsettled = False
    ledger.wake(ledger.now)


def _end_waits(ledger: Ledger, job: Job, error: Error) -> None:
    while job.waiters:
        admission.refuse(ledger, job.waiters[0], error)
    for share in job.shares.values():
        for demand in list(share.demands):
            demands.remove(ledger, demand, do.Refuse(demand.ticket, message(str(error))))
    buffers.turn_away(ledger, job, error)
    moving.turn_away(ledger, job, error)
    if job in ledger.reserving:
        del ledger.reserving[job]
        lifecycle.turn_away(ledger, job, error)
        lifecycle.tidy(ledger, job)
