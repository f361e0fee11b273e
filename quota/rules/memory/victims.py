"""Whom to park for a job that needs room: nobody unless that is enough, and no more than it takes.

The longest idle go first. A busy job follows only if its priority is low, or if it takes turns: it has
`--park-after` of its own, and a job that is parked, or has that too, has waited for so long.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuquota.quota.rules.state import parked, priority, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Quota, Waiter
from gpuquota.quota.rules.state.parking import Attempt
from gpuquota.quota.rules.state.tuning import (
    GIVE_BACK_SECONDS,
    SHORTEST_TURN_SECONDS,
    TURN_TRANSFERS,
    UNUSED_PROMISE_SECONDS,
)

Sizes = Mapping[Card | Quota, int]
_IDLE, _LOW, _TURN = range(3)


class Victim(NamedTuple):
    ground: int
    since: float
    job: Job


Plan = list[Victim]  # empty if enough are being parked already


def clear(ledger: Ledger, waiter: Waiter, needs: dict[Card, int]) -> tuple[Card, ...]:
    """Returns the cards, of those in `needs`, on which it will fit once jobs have been parked."""
    job, costs = waiter.job, {}
    for card, need_bytes in needs.items():
        if (lack_bytes := need_bytes - room.on_card(job, card)) <= 0:
            costs[card] = (-1, 0, 0.0)
        elif (found := plan(ledger, job, {card: lack_bytes}, waiter)) is not None:
            costs[card] = (len(found), *max((each[:2] for each in found), default=(0, 0.0)))
    cards = sorted(costs, key=costs.__getitem__)[: waiter.count]
    lacks = _lacks(job, {card: needs[card] for card in cards})
    if len(cards) < waiter.count or (found := plan(ledger, job, lacks, waiter)) is None:
        return ()
    begin(ledger, found, job)
    return tuple(cards)


def are_too_few(ledger: Ledger, waiter: Waiter, needs: dict[Card, int]) -> bool:
    """Even if it waited until each job that is idle now, or takes turns, has had its time."""
    needy = waiter.job
    able = (
        job
        for job in ledger.parkable
        if job is not needy and job.claimed_bytes and not parked.refusal(job)
        if job in ledger.tended or any(_grounds(ledger, job, needy, waiter))
    )
    return bool(Counter(_lacks(needy, needs)) - sum((_gains(job, needy) for job in able), Counter()))


def _lacks(job: Job, needs: dict[Card, int]) -> Sizes:
    lacks: dict[Card | Quota, int] = {card: size - room.on_card(job, card) for card, size in needs.items()}
    return lacks | {quota: sum(needs.values()) - quota.available_bytes for quota in job.quotas}


def begin(ledger: Ledger, chosen: Plan, needy: Job) -> None:
    for victim in chosen:
        attempt(ledger, victim.job, f"for {wording.named_with_user(needy)}", victim.ground != _IDLE)


def attempt(ledger: Ledger, job: Job, cause: str, is_forced: bool) -> None:
    parked.of(job).attempt = Attempt(cause, is_forced, ledger.now, ledger.now + parked.step_seconds(job))
    ledger.tend(job)


def plan(ledger: Ledger, needy: Job, lacks: Sizes, waiter: Waiter | None = None) -> Plan | None:
    """None if parking is not needed, or would not be enough."""
    lacks, coming = +Counter(lacks), _coming(ledger, needy)
    left = lacks - coming - Counter({each: _other_bytes(ledger, each) for each in lacks})
    if not left:
        return [] if lacks.keys() & coming.keys() else None
    chosen: Plan = []
    host_bytes = sum(
        _size_bytes(ledger, job) for job in _on_their_way(ledger) if not parked.is_in_a_step(job)
    )
    for victim in sorted(_victims(ledger, needy, left, waiter), key=lambda victim: victim[:2]):
        if (left - _freed(chosen, needy)).keys() & _gains(victim.job, needy).keys():
            size_bytes = _size_bytes(ledger, victim.job)
            if cause := parked.host_refusal(ledger, size_bytes):
                parking = parked.of(victim.job)
                parking.setback, parking.retry_at = cause, ledger.now
                note_refusal(ledger, victim.job, cause)
            elif not parked.host_refusal(ledger, host_bytes + size_bytes):
                chosen.append(victim)
                host_bytes += size_bytes
    if left - _freed(chosen, needy):
        return None
    for victim in reversed(chosen.copy()):
        if not left - _freed([each for each in chosen if each is not victim], needy):
            chosen.remove(victim)
    return chosen


def can_park_now(ledger: Ledger, job: Job) -> bool:
    """Idle or not."""
    is_due = job.parking and ledger.now >= job.parking.retry_at and _is_settled(ledger, job)
    return bool(is_due) and not (parked.refusal(job) or parked.untested(job))


def is_on_its_way(ledger: Ledger, job: Job) -> bool:
    """A job that hangs is no longer counted on."""
    return bool(job.parking and job.parking.attempt and ledger.before(job.parking.attempt.due_at))


def _is_settled(ledger: Ledger, job: Job) -> bool:
    return not (job in ledger.tended or job.stopped_by or job in ledger.reserving or parked.is_asking(job))


def note_refusal(ledger: Ledger, job: Job, cause: str) -> None:
    """Once, until the job has been parked. Its figures may differ each time."""
    parking = parked.of(job)
    if not parking.was_needed:
        ledger.publish("not_parked", job, f"{wording.named(job)} is not parked: {cause}")
    parking.was_needed = True


def _victims(ledger: Ledger, needy: Job, lacks: Sizes, waiter: Waiter | None) -> Iterator[Victim]:
    for job in ledger.parkable:
        parking = parked.of(job)
        if job is needy or not (_is_settled(ledger, job) and lacks.keys() & _gains(job, needy).keys()):
            continue
        turn_ends_at = parking.woke_at + TURN_TRANSFERS * parking.transfer_seconds
        grounds = _grounds(ledger, job, needy, waiter)
        due = (each for each, at in grounds if not ledger.before(max(at, turn_ends_at, parking.retry_at)))
        if not (victim := next(due, None)):
            continue
        if cause := parked.refusal(job):
            note_refusal(ledger, job, cause)
        elif not parked.untested(job):
            yield victim


def _grounds(ledger: Ledger, job: Job, needy: Job, waiter: Waiter | None) -> Iterator[tuple[Victim, float]]:
    """Each with the time from which it holds."""
    parking = parked.of(job)
    began_at = max(parking.woke_at, *(share.admitted_at or 0.0 for share in job.shares.values()))
    started_at = began_at + (0.0 if parked.on_cards(job) else UNUSED_PROMISE_SECONDS)
    if (called_at := parked.called_at(job)) is not None:
        yield Victim(_IDLE, called_at, job), max(started_at, max(called_at, began_at) + parking.after_seconds)
    if priority.is_low(job) and not priority.is_low(needy):
        yield Victim(_LOW, began_at, job), began_at
    # The jobs of a sweep end soonest one after the other.
    wants_a_turn = needy.is_parked or (_takes_turns(needy) and not needy.is_submitted)
    if waiter and wants_a_turn and _takes_turns(job) and not priority.outranks(ledger, job, needy):
        turn_seconds = max(parking.after_seconds, SHORTEST_TURN_SECONDS)
        yield Victim(_TURN, began_at, job), max(started_at, max(waiter.since, began_at) + turn_seconds)


def _takes_turns(job: Job) -> bool:
    return job.options.park_after is not None


def _gains(job: Job, needy: Job) -> Counter[Card | Quota]:
    """What another job's reservation has of a card stays that job's."""
    gains: Counter[Card | Quota] = Counter()
    for share in job.shares.values():
        kept = share.reservation
        kept_bytes = kept.size_bytes if kept and kept is not room.reservation_of(needy, share.card) else 0
        gains[share.card] += share.claim_bytes - kept_bytes
    gains.update(dict.fromkeys(job.quotas, job.claimed_bytes))
    return +gains


def _freed(chosen: Plan, needy: Job) -> Counter[Card | Quota]:
    return sum((_gains(victim.job, needy) for victim in chosen), Counter())


def _on_their_way(ledger: Ledger) -> list[Job]:
    return [job for job in ledger.tended if is_on_its_way(ledger, job)]


def _coming(ledger: Ledger, needy: Job) -> Counter[Card | Quota]:
    left = (
        job for job in ledger.tended if job.is_parked and not parked.on_cards(job) and parked.draining(job)
    )
    return sum((_gains(job, needy) for job in {*_on_their_way(ledger), *left}), Counter())


def _other_bytes(ledger: Ledger, resource: Card | Quota) -> int:
    """What is about to come back without any parking."""
    dead = (each for card in ledger.cards.values() for each in card.remains if not each.share.admitted)
    dying_bytes = sum(
        remains.size_bytes
        for remains in dead
        if resource in remains.share.resources and not remains.share.job.is_parked
        if ledger.before(remains.since + GIVE_BACK_SECONDS)
    )
    return dying_bytes + (resource.evictable_bytes if isinstance(resource, Card) else 0)


def _size_bytes(ledger: Ledger, job: Job) -> int:
    return sum(ledger.peek(account).used + account.overhead_bytes for account in parked.on_cards(job))
