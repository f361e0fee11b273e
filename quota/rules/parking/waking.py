"""Brings a job back: it queues for its room, the room is proved, and only then is each process restored.

A restore that finds no room loses the process for good, so it is ordered once and never on a guess.
Every way in which an attempt to park can end, a new broker included, leads here.
"""

from collections import Counter

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs import lifecycle, members
from gpuquota.quota.rules.memory import credit
from gpuquota.quota.rules.parking import images, leaving
from gpuquota.quota.rules.state import parked, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job, Member, Waiter
from gpuquota.quota.rules.state.parking import Waking
from gpuquota.quota.rules.state.tuning import (
    PROVE_AGAIN_SECONDS,
    QUIET_WAIT_SECONDS,
    RESTORE_MARGIN_BYTES,
    STEP_SECONDS,
)
from gpuquota.quota.sizes import format_duration
from gpuquota.quota.text import message, printable


def advance(ledger: Ledger, job: Job) -> None:
    parking = parked.of(job)
    if parked.is_in_a_step(job):
        return
    images.unlock(ledger, job)
    if (waking := parking.waking) and waking.step == "returning":
        parking.transfer_seconds += parked.transfer_seconds(ledger, job, waking.since)
    if waking and (waking.step == "returning" or not _has_its_room(job)):
        _give_up_room(ledger, job)
    if parking.waking:
        return _prove(ledger, job, parking.waking)
    if parked.off_cards(job) and not _is_partly_on_cards(job):
        leaving.rest(ledger, job)
    _queue(ledger, job)
    if job.is_parked and not (parked.is_held_up(job) or parked.to_wake(job)):
        _finish(ledger, job)


def _is_partly_on_cards(job: Job) -> bool:
    return any(account.share.admitted for account in parked.on_cards(job))


def _has_its_room(job: Job) -> bool:
    off = parked.off_cards(job)
    return bool(off) and all(account.waking_bytes for account in off) and not parked.draining(job)


def _give_up_room(ledger: Ledger, job: Job) -> None:
    parked.of(job).waking, ledger.unsettled = None, True
    for share in job.shares.values():
        for account in [account for account in share.accounts if account.waking_bytes]:
            account.waking_bytes = 0
            ledger.update(account)


def _is_wanted(job: Job) -> bool:
    return (
        bool(parked.on_cards(job))  # a process that has stayed, or a new one
        or any(member.standing and member.standing.is_wanted for member in job.members)
        or parked.is_asked_to_wake(job)
    )


def _queue(ledger: Ledger, job: Job) -> None:
    cards = [share.card for share in parked.to_wake(job)] if _is_wanted(job) else []
    waiter = next((waiter for waiter in job.waiters if waiter.wakes), None)
    if waiter and waiter.cards != cards:
        lifecycle.dequeue(ledger, waiter)
    if cards and waiter not in job.waiters:
        lifecycle.enqueue(ledger, Waiter(job, cards, len(cards), ledger.now, None, False, wakes=True))
    for account in parked.on_cards(job):  # what it would have woken has died
        if account.demand_count and not account.share.admitted and account.share.card not in cards:
            members.queue_for(ledger, account)


def _sleepers(job: Job) -> list[Member]:
    return list(dict.fromkeys(account.member for account in parked.off_cards(job)))


def _is_ready(member: Member) -> bool:
    """It can hear an order, and this broker knows of every card on which it will need room."""
    accounts = [account for account in member.accounts.values() if account.image]
    is_known = member.standing and not member.standing.order and len(accounts) >= member.standing.gpu_count
    return bool(is_known) and all(account.has_row for account in accounts)


def _prove(ledger: Ledger, job: Job, waking: Waking) -> None:
    if ledger.before(waking.due_at) or not all(map(_is_ready, _sleepers(job))):
        return
    waking.step, sizes = "admitted", Counter[str]()
    for account in parked.off_cards(job):
        assert account.image
        sizes[account.share.card.uuid] += account.image.size_bytes + RESTORE_MARGIN_BYTES
    # One at a time on a card: two would count on the same free memory, and on the same margin.
    for other in (other for gpu in sizes for other in parked.waking_on(ledger, ledger.cards[gpu])):
        theirs = parked.of(other).waking
        if theirs and theirs.step != "admitted" and ledger.before(theirs.due_at):
            return
    waking.step, waking.number = "proving", parked.of(job).next_number()
    waking.due_at = ledger.now + STEP_SECONDS
    ledger.wake(waking.due_at)
    ledger.actions.append(do.ProveRoom(job.key, waking.number, tuple(sizes.items())))


def proved(ledger: Ledger, event: on.RoomProved) -> None:
    job = ledger.jobs.get(event.job)
    waking = job and job.parking and job.parking.waking
    if not (job and waking and (waking.step, waking.number) == ("proving", event.number)):
        return
    ledger.unsettled, cards = True, dict.fromkeys(account.share.card for account in parked.off_cards(job))
    credit.collect_borrowed(ledger)
    # With more promised than there is, a neighbour could grow into the room in the midst of the restore.
    if not _has_its_room(job) or any(card.problem or room.on_card(job, card) < 0 for card in cards):
        return _give_up_room(ledger, job)
    if event.problem or not all(map(_is_ready, _sleepers(job))):
        ledger.actions += [
            do.Evict(card.uuid) for card in cards if card.broker_bytes and card.broker_can_leave
        ]
        return _try_later(ledger, job, waking, printable(event.problem or "a process of it is not connected"))
    waking.step, waking.problem = "returning", None
    waking.since, waking.due_at = ledger.now, ledger.now + parked.step_seconds(job)
    for member in _sleepers(job):
        images.restore(ledger, member)
    for card in cards:
        credit.collect(ledger, job.shares[card.uuid])


def _try_later(ledger: Ledger, job: Job, waking: Waking, problem: str) -> None:
    waited_seconds, (least, most) = ledger.now - waking.since, PROVE_AGAIN_SECONDS
    waking.step, waking.problem = "admitted", problem
    waking.due_at = ledger.now + min(max(least, waited_seconds), most)
    if waited_seconds >= QUIET_WAIT_SECONDS and not waking.is_announced:
        waking.is_announced = True
        event = ledger.publish("waiting", job, f"{wording.named(job)} is {parked.whereabouts(ledger, job)}")
        ledger.answers += parked.to_those_who_wait(job, message(f"{event.message}."))


def _finish(ledger: Ledger, job: Job) -> None:
    parking = parked.of(job)
    assert parking.parked_at is not None
    seconds = ledger.now - parking.parked_at
    parking.parked_at, parking.parked_seconds = None, parking.parked_seconds + seconds
    parking.woke_at = ledger.now
    ledger.unsaved[job], ledger.unsettled = None, True
    for share in job.shares.values():
        if share.admitted:
            credit.collect(ledger, share)
    if any(member.stage == "running" for member in parked.holders(job)):
        ledger.publish("woken", job, f"{wording.named(job)} runs again, after {format_duration(seconds)}")
