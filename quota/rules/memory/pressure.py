"""Asking jobs to give memory back. Nothing is ever taken from them.

No more are asked than are needed. Each has a while to answer, and only then is the next one asked.
"""

from collections.abc import Sequence

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Relieving
from gpuquota.quota.rules.memory import credit, patience, returning
from gpuquota.quota.rules.state import priority, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Card, Demand, Quota, Share
from gpuquota.quota.rules.state.tuning import (
    GIVE_BACK_SECONDS,
    HANDLER_SECONDS,
    PRESS_AGAIN_SECONDS,
    PRESS_GAP_SECONDS,
)
from gpuquota.quota.sizes import format_bytes as fmt


def ask(ledger: Ledger, share: Share, size_bytes: int, cause: str) -> None:
    job, card = share.job, share.card
    share.pressed_at = ledger.now
    share.due_at = ledger.now + (HANDLER_SECONDS if _has_command(share) else GIVE_BACK_SECONDS)
    text = f"{wording.named(job)} is asked to give back {fmt(size_bytes)} on GPU {card.index}: {cause}"
    event = ledger.publish("pressure", job, text, card, size_bytes)
    for account in share.active:
        if account.member.connected:
            ledger.answers.append(do.Pressure(account.member.key, card.uuid, size_bytes))
    ledger.tell_owner(job, event)
    ledger.poll(card)


def _has_command(share: Share) -> bool:
    return bool(share.job.owner and share.job.owner.gives_back)


def relieving(ledger: Ledger, event: Relieving) -> None:
    """What a callback has freed takes a moment more to reach the card."""
    member = ledger.members.get(event.member)
    if account := member and member.accounts.get(event.gpu):
        latest = account.share.due_at - GIVE_BACK_SECONDS + HANDLER_SECONDS
        account.relieving_until = latest if event.is_underway else min(latest, ledger.now + PRESS_GAP_SECONDS)
        ledger.poll(account.share.card)


def _due_at(share: Share) -> float:
    if share.due_at == NEVER or share.is_paused:
        return NEVER
    return max([share.due_at, *(account.relieving_until for account in share.active)])


def is_any_coming(ledger: Ledger, asker: Share) -> bool:
    """From other borrowers, for a job that is in the queue for the same memory."""
    contested = [resource for resource in asker.resources if resource.contested]
    others = (each for resource in contested for each in returning.to(ledger, resource, asker).borrowers)
    return any(ledger.before(_due_at(share)) for share in others)


def patience_seconds(ledger: Ledger, wanted: Sequence[Card | Quota], since: float) -> float:
    """How long even one who may not queue waits for what is being given back."""
    times = (_due_at(share) - since for share in ledger.borrowers if {*wanted} & {*share.resources})
    return min(max([GIVE_BACK_SECONDS, *times]), HANDLER_SECONDS)


def ask_enough(
    ledger: Ledger,
    resource: Card | Quota,
    borrowers: list[Share],
    lack_bytes: int,
    cause: str | None = None,
    since: float = NEVER,
) -> bool:
    """Returns whether any is on its way. One that has not given is asked again for a later cause."""
    coming = [share for share in borrowers if ledger.before(_due_at(share))]
    lack_bytes -= sum(share.borrowed_bytes for share in coming) + _dying_bytes(ledger, resource)
    left = [
        share
        for share in borrowers
        if lack_bytes > 0 and share.active and share not in coming
        if share.pressed_at + PRESS_GAP_SECONDS <= since
        or not ledger.before(share.pressed_at + PRESS_AGAIN_SECONDS)
    ]
    while lack_bytes > 0 and left:
        share = _best(left, lack_bytes)
        # One that is frozen is to give all that it has borrowed.
        size_bytes = min(share.borrowed_bytes, lack_bytes) if cause else share.borrowed_bytes
        ask(ledger, share, size_bytes, cause or wording.cannot_borrow(share, 0))
        ledger.wake(share.due_at)
        lack_bytes -= share.borrowed_bytes
        left.remove(share)
        coming.append(share)
    return bool(coming)


def _best(shares: list[Share], lack_bytes: int) -> Share:
    """`low` jobs first. Then the smallest that is enough, or else the largest."""

    def order(share: Share) -> tuple[bool, bool, bool, int]:
        spare_bytes = share.borrowed_bytes - lack_bytes
        is_unsure = spare_bytes >= 0 and not _has_command(share)
        return not priority.is_low(share.job), spare_bytes < 0, is_unsure, abs(spare_bytes)

    return min(shares, key=order)


def _dying_bytes(ledger: Ledger, resource: Card | Quota) -> int:
    """What jobs that have just ended are about to leave."""
    dead = (each for card in ledger.cards.values() for each in card.remains if not each.share.active)
    return sum(
        remains.size_bytes
        for remains in dead
        if resource in remains.share.resources and ledger.before(remains.since + GIVE_BACK_SECONDS)
    )


def _can_give(share: Share) -> bool:
    return not (share.is_paused or share.goes_first)


def _only_takes_turns(share: Share) -> bool:
    """A batch job would drop its cache in the middle of a step, and then wait too, with the rest in hand."""
    return patience.is_patient(share.job) and not (_has_command(share) or priority.is_low(share.job))


def _sources(ledger: Ledger, demand: Demand) -> list[tuple[Card | Quota, list[Share], int]] | None:
    """Who could give how much for a call, in each place that is short. None if that would not be enough."""
    share, sources = demand.account.share, []
    for resource in share.resources:
        if (lack_bytes := demand.growth_bytes - room.spare_in(resource, share.job)) > 0:
            back = returning.to(ledger, resource, share)
            able = [each for each in back.borrowers if _can_give(each)]
            if priority.is_low(share.job):
                able = [each for each in able if priority.is_low(each.job) and not demand.is_paused]
            elif demand.is_paused:
                able = [each for each in able if not _only_takes_turns(each)]
            if lack_bytes > back._replace(borrowers=able).total_bytes:
                return None
            sources.append((resource, able, lack_bytes - back.holder_bytes))
    return sources


def could_make_room(ledger: Ledger, demand: Demand) -> bool:
    return _sources(ledger, demand) is not None


def ask_for_call(ledger: Ledger, demand: Demand) -> bool:
    """Returns whether an answer is worth waiting for, even for a call that may not wait."""
    cause, is_coming = f"{wording.named_with_user(demand.account.share.job)} needs to borrow too", False
    for resource, able, lack_bytes in _sources(ledger, demand) or ():
        if isinstance(resource, Card):
            evict(ledger, resource)
        is_coming |= ask_enough(ledger, resource, able, lack_bytes, cause, demand.since)
    return is_coming and ledger.before(demand.since + HANDLER_SECONDS)


def renew(share: Share, cause_since: float) -> None:
    """A share that was last asked before this cause arose is asked again, without the long pause."""
    if share.pressed_at < cause_since:
        share.pressed_at = NEVER


def squeeze(ledger: Ledger) -> None:
    """Freezes every job that holds more than it may, thaws those that no longer do, and asks enough."""
    for share in list(ledger.borrowers):
        if share.frozen or share.charged_bytes > room.ceiling_bytes(share):
            credit.collect(ledger, share)
        if share.over_limit and share.active and not ledger.before(share.pressed_at + PRESS_AGAIN_SECONDS):
            ask(ledger, share, share.charged_bytes - room.ceiling_bytes(share), "it is over its limit")
    for card in ledger.cards.values():
        if card.available_bytes < 0:
            evict(ledger, card)
    scarce: list[Card | Quota] = [*ledger.cards.values(), *ledger.quotas.values()]
    for resource in scarce:
        if resource.contested or resource.available_bytes < 0:
            _relieve(ledger, resource)


def _relieve(ledger: Ledger, resource: Card | Quota) -> None:
    """For promises that are not covered, and for the first job that waits if that could let it in."""
    back = returning.to(ledger, resource)
    able = [share for share in back.borrowers if share.frozen and _can_give(share)]
    ask_enough(ledger, resource, able, -resource.available_bytes - back.holder_bytes)
    if (guard := resource.guard) and not guard.kept_out:
        if patience.is_submitted_borrower(guard.job, guard.cards[0]):  # the next of a sweep
            able = [
                each for each in able if each.job.user is not guard.job.user or not _only_takes_turns(each)
            ]
        lack_bytes = room.asked_of(resource, guard) - room.spare_in(resource, guard.job)
        if lack_bytes <= back._replace(borrowers=able).total_bytes:
            ask_enough(ledger, resource, able, lack_bytes - back.holder_bytes)


def evict(ledger: Ledger, card: Card) -> None:
    if card.evictable_bytes and not card.evicting:
        card.evicting = True
        ledger.actions.append(do.Evict(card.uuid))
