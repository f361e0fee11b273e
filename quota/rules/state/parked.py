"""Where a job stands with parking, and what keeps it from being parked. Nothing here changes anything."""

from gpuquota.quota import kinds
from gpuquota.quota.messages import Waiting
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Card, Job, Member, Remains, Share
from gpuquota.quota.rules.state.parking import Parking
from gpuquota.quota.rules.state.tuning import (
    QUIET_SECONDS,
    SETBACK_SECONDS,
    SLOWEST_BYTES_PER_SECOND,
    STEP_SECONDS,
)
from gpuquota.quota.sizes import format_bytes as fmt


def of(job: Job) -> Parking:
    assert job.parking
    return job.parking


def consent(ledger: Ledger, job: Job) -> Parking | None:
    """For a new job. The idle policy spares one whose memory is meant to sit and wait."""
    if job.options.park_after is not None:
        return Parking(job.options.park_after)
    policy, reserved = ledger.config.idle, ((each.user, each.name) for each in ledger.config.reservations)
    if policy and policy.parks and not job.options.hold and (job.user.name, job.name) not in reserved:
        return Parking(policy.after_seconds)
    return None


def quiet_seconds(job: Job) -> float:
    least, most = QUIET_SECONDS
    return min(max(least, of(job).after_seconds / 2), most)


def step_seconds(job: Job) -> float:
    return STEP_SECONDS + job.claimed_bytes / SLOWEST_BYTES_PER_SECOND


def transfer_seconds(ledger: Ledger, job: Job, since: float) -> float:
    """Bounded, or the time for which a job was stopped in a step would make its turn longer."""
    return min(ledger.now - since, step_seconds(job))


def on_cards(job: Job) -> list[Account]:
    return [account for share in job.shares.values() for account in share.active]


def holders(job: Job) -> list[Member]:
    return list(dict.fromkeys(account.member for account in on_cards(job)))


def off_cards(job: Job) -> list[Account]:
    return [account for share in job.shares.values() for account in share.accounts if account.is_off]


def bytes_of(share: Share) -> int:
    return sum(account.image.size_bytes for account in share.accounts if account.image and account.is_off)


def to_wake(job: Job) -> list[Share]:
    """Those to which it must be admitted again."""
    if not job.parking:
        return []
    kept = job.reserved_gpus if job.is_parked and job.kept else ()
    return [
        each for uuid, each in job.shares.items() if bytes_of(each) or (uuid in kept and not each.admitted)
    ]


def draining(job: Job) -> list[Remains]:
    """What its parked processes had, and the cards do not seem to have back yet."""
    if not job.parking:
        return []
    away = {member.process for member in job.members if member.stage == "parked"}
    return [remains for share in job.shares.values() for remains in share.remains if remains.process in away]


def is_held_up(job: Job) -> bool:
    """Whether a process of it is anywhere between a lock and its unlock."""
    return any(member.stage not in ("running", "lost") for member in job.members)


def is_asked_to_wake(job: Job) -> bool:
    return any(caller.wants == "wake" for caller in of(job).callers.values())


def is_in_a_step(job: Job) -> bool:
    """Whether memory is on its way to or from the host."""
    return any(member.stage in ("leaving", "returning") for member in job.members)


def waking_on(ledger: Ledger, card: Card) -> list[Job]:
    return [job for job in ledger.tended if of(job).waking and card.uuid in job.shares]


def called_at(job: Job) -> float | None:
    """When it last used a GPU. None if it is busy, or that is unknown."""
    members = dict.fromkeys([*holders(job), *(account.member for account in off_cards(job))])
    times = [member.standing.called_at if member.standing else None for member in members]
    times = times or [share.idle_since for share in job.shares.values() if share.admitted]
    return None if None in times else max((at for at in times if at is not None), default=None)


def untested(job: Job) -> Card | None:
    cards = (share.card for share in job.shares.values() if share.admitted)
    return next((card for card in cards if card.park_test != "passed"), None)


def refusal(job: Job) -> str | None:
    """What would make it unsafe to park the job now, but for a self-test that is still to come."""
    for card in (share.card for share in job.shares.values() if share.admitted):
        if card.park_test == "failed":
            return f"parking is off on GPU {card.index}: {card.park_test_detail}"
        if cause := kinds.why_no_parking(card.traits):
            return cause
        if card.problem:
            return f"GPU {card.index} cannot be read"
    if job.options.hold:
        return "it has --hold, which keeps its memory on the card"
    for member in job.members:
        if member.uses:
            return "it has a shared buffer"
        if member.spilled:
            return "it has spilled memory"
    for member in holders(job):
        if member.role == "buffers":
            return "it has buffers of the Python API"
        if member.role == "uncapped":
            return f"its process {member.process.pid} is uncapped"
        if not member.connected:
            return f"its process {member.process.pid} is not connected to this broker"
        if not member.standing:
            return f"its process {member.process.pid} was not started for parking, or has an older gpuquota"
        if member.standing.obstacle:
            return member.standing.obstacle
    return None


def is_asking(job: Job) -> bool:
    """Whether a call of it is with the broker. One that only waits for room to borrow holds nothing up."""
    demands = (demand for share in job.shares.values() for demand in share.demands)
    is_pending = any(not (each.is_paused and each.awaits and each.over_bytes <= 0) for each in demands)
    return is_pending or bool(job.waiters) or any(account.expected for account in on_cards(job))


def host_refusal(ledger: Ledger, size_bytes: int) -> str | None:
    left_bytes = ledger.host_budget_bytes - ledger.host_bytes - ledger.parked_bytes
    if size_bytes <= left_bytes:
        return None
    return (
        f"it needs {fmt(size_bytes)} of host memory, and {fmt(max(0, left_bytes))} of the "
        f"{fmt(ledger.host_budget_bytes)} host budget is left (`spill.host` in the config)"
    )


def shown_refusal(ledger: Ledger, job: Job) -> str | None:
    if not job.parking or job.is_parked or job.parking.attempt:
        return None
    if cause := refusal(job):
        return cause
    if card := untested(job):
        return test_is_due(card)
    is_fresh = ledger.now < job.parking.retry_at + max(SETBACK_SECONDS)
    return job.parking.setback if is_fresh and job.parking.setback else None


def test_is_due(card: Card) -> str:
    detail = f" ({card.park_test_detail})" if card.park_test_detail else ""
    return f"the self-test of parking has not passed on GPU {card.index} yet{detail}"


def whereabouts(ledger: Ledger, job: Job) -> str | None:
    """Follows "is", for a job that does not simply run."""
    if not (parking := job.parking):
        return None
    if attempt := parking.attempt:
        overdue = ", and the driver has not finished in time" * (ledger.now >= attempt.due_at)
        return f"being parked {attempt.cause}{overdue}"
    if waking := parking.waking:
        return f"waiting for room to wake: {waking.problem}" if waking.problem else "waking"
    if job.is_parked:
        size_bytes = sum(map(bytes_of, job.shares.values()))
        return f"parked, with {fmt(size_bytes)} in host memory, until its next GPU call"
    return None


def to_those_who_wait(job: Job, text: str) -> list[do.Instruction]:
    """For one process whose call waits, each that asks for a card, and whoever has run `wake`."""
    waiting = [member for member in job.members if member.standing and member.standing.is_wanted][:1]
    waiting += [account.member for account in on_cards(job) if account.demand_count]
    told: list[do.Instruction] = [do.Notice(member.key, text) for member in dict.fromkeys(waiting)]
    callers = of(job).callers.items()
    return told + [do.Respond(ticket, Waiting(text)) for ticket, caller in callers if caller.wants == "wake"]
