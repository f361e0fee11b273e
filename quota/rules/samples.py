"""What the cards themselves say: unmanaged memory, and when a dead process's memory is back."""

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.jobs import idle, lifecycle, members, outsiders, unmanaged
from gpuquota.quota.rules.memory import allowance, buffers, credit
from gpuquota.quota.rules.state import parked
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Card, Job, Remains
from gpuquota.quota.rules.state.tuning import (
    BUSY_SAMPLES,
    DOUBT_SECONDS,
    LEAVE_SECONDS,
    LINGER_SECONDS,
    NOISE_BYTES,
    POLL_GAP_SECONDS,
    POLL_SECONDS,
)
from gpuquota.quota.text import printable


def sampled(ledger: Ledger, card: Card, event: on.Sampled) -> None:
    if event.began_at < card.sampled_at:
        return
    card.problem, card.sampled_at, card.utilization = None, event.began_at, event.utilization
    card.used_bytes = max(0, card.usable_bytes - event.free_bytes)
    buffers.refund_dropped(ledger, card)
    listed = {seen.pid: seen for seen in event.processes}
    unexplained_bytes = _unexplained_bytes(ledger, card, event, listed)

    found = outsiders.find(ledger, card, listed, unexplained_bytes)
    outsiders.without_imports(card, found, unexplained_bytes, event.quiet)
    exact_bytes = min(sum(each.least_bytes for each in found if each.is_exact), card.used_bytes)
    certain_bytes = max(exact_bytes, min(sum(each.least_bytes for each in found), unexplained_bytes))
    dead = _listed_remains(card, listed, event.heirless)
    open_bytes = unexplained_bytes - sum(dead.values())
    outside_bytes = max(certain_bytes, min(open_bytes, certain_bytes + card.unlisted_bytes))
    relieved = _release_remains(ledger, card, dead, unexplained_bytes - outside_bytes, event.heirless)
    outside_bytes = max(outside_bytes, unexplained_bytes - _remains_bytes(card))
    uncapped_bytes = sum(each.own_bytes or 0 for each in found if each.job)
    card.unmanaged_bytes = max(0, outside_bytes - uncapped_bytes)
    card.unlisted_bytes = min(outside_bytes - certain_bytes, card.unmanaged_bytes)
    outsiders.charge(ledger, card, found)
    before = list(card.unmanaged.values())
    outsiders.note_unmanaged(card, found)
    unmanaged.follow(ledger, card, before)

    for job in relieved:
        if job.key in ledger.jobs:
            lifecycle.tidy(ledger, job)
    for share in list(card.shares):
        if allowance.fit(ledger, share):
            credit.collect(ledger, share)
        # Unspent credit would keep the ballast small, or make other borrowers' free memory look small.
        if share.ballast or (share in ledger.borrowers and (len(card.may_borrow) > 1 or share.job.quotas)):
            credit.collect(ledger, share)
        for account in [account for account in share.active if not account.contexts]:
            if account.has_row and ledger.now >= account.touched_at + LEAVE_SECONDS:
                members.leave_if_empty(ledger, account)
    idle.observe(ledger, card, listed)
    ledger.unshown |= card.may_borrow
    ledger.unsettled = True
    _plan_poll(ledger, card)


def failed(ledger: Ledger, card: Card, event: on.SampleFailed) -> None:
    card.problem, card.sampled_at, card.used_bytes = printable(event.problem), ledger.now, None
    before, card.unmanaged, card.utilization = list(card.unmanaged.values()), {}, None
    unmanaged.follow(ledger, card, before)
    buffers.refund_dropped(ledger, card)
    for share in card.shares:
        share.idle_since = None
    # No sample will ever show it back, and nobody is admitted here before one has counted it again.
    card.unmanaged_bytes += _remains_bytes(card)
    for job in _release_remains(ledger, card, {}, 0, frozenset()):
        lifecycle.tidy(ledger, job)
    ledger.unsettled = True


def lingering(card: Card, now: float) -> list[on.Lingering]:
    old = (remains for remains in card.remains if now >= remains.since + LINGER_SECONDS)
    dead = (remains for remains in old if remains not in parked.draining(remains.share.job))
    return [on.Lingering(r.process, r.since, r.share.job.user.uid, r.share.job.token) for r in dead]


def poll(ledger: Ledger) -> None:
    for card in ledger.cards.values():
        if card.poll_at is not None and not ledger.before(card.poll_at):
            card.poll_at = None
            ledger.to_sample[card] = None


def _plan_poll(ledger: Ledger, card: Card) -> None:
    elapsed_seconds = ledger.now - card.polling_since
    awaited = (
        card.remains or card.contested or ledger.demanding or any(b.contested for b in ledger.quotas.values())
    )
    if awaited and elapsed_seconds < POLL_SECONDS:
        shortest, longest = POLL_GAP_SECONDS
        card.poll_at = ledger.now + min(max(shortest, elapsed_seconds / 2), longest)
        ledger.wake(card.poll_at)


def _unexplained_bytes(ledger: Ledger, card: Card, event: on.Sampled, listed: dict[int, on.Seen]) -> int:
    """What is on the card and belongs to neither the broker nor a live member that reports its use."""
    likely_bytes = most_bytes = doubtful_bytes = 0
    quiet = event.quiet
    if card.spilled_at >= event.began_at:  # guests have no rows to show that they have moved
        quiet, most_bytes = False, card.unspilled_bytes
    card.unspilled_bytes = 0
    for share in card.shares:
        ledger.used_bytes(share)
        for account in (account for account in share.active if account.member.role != "uncapped"):
            resident_bytes = account.reading.used + account.overhead_bytes
            seen = listed.get(account.member.process.pid)
            if account.image:  # on its way, so only NVML can say how much of it is here
                resident_bytes, quiet = min(resident_bytes, (seen.used_bytes if seen else None) or 0), False
            elif not account.has_row and seen and seen.used_bytes:
                resident_bytes = min(resident_bytes, seen.used_bytes)
            likely_bytes += resident_bytes
            doubtful_bytes += _not_yet_listed_bytes(account, resident_bytes, seen)
            most_bytes += account.charge_bytes
            quiet &= not account.expected
    settled_bytes = buffers.settled_bytes(card)
    likely_bytes, most_bytes = likely_bytes + settled_bytes, most_bytes + card.shared_bytes
    quiet &= settled_bytes == card.shared_bytes
    others_bytes = card.usable_bytes - event.free_bytes - event.broker_bytes
    before_bytes = card.unmanaged_bytes + _remains_bytes(card) + outsiders.charged_bytes(card)
    estimate_bytes = _allow_for_doubt(ledger, card, before_bytes, others_bytes - likely_bytes, doubtful_bytes)
    if quiet:
        card.estimates.clear()
        return max(0, estimate_bytes)
    # The rows have moved since NVML was asked, so the figure may be off either way. It rises only
    # by what no grant could explain, and falls only as far as several samples in a row agree.
    card.estimates = [*card.estimates, estimate_bytes][-BUSY_SAMPLES:]
    if len(card.estimates) == BUSY_SAMPLES:
        before_bytes = min(before_bytes, max(card.estimates))
    return max(0, min(before_bytes, others_bytes), others_bytes - most_bytes)


def _not_yet_listed_bytes(account: Account, charged_bytes: int, seen: on.Seen | None) -> int:
    """What a process has charged and NVML does not show, though it could."""
    figure_bytes = (seen.used_bytes if seen else None) or 0
    if account.contexts and not figure_bytes:
        return 0
    return max(0, charged_bytes - figure_bytes - account.reading.pooled - account.reading.unseen)


def _allow_for_doubt(
    ledger: Ledger, card: Card, before_bytes: int, estimate_bytes: int, doubt_bytes: int
) -> int:
    """A block is charged before the driver makes it, and meanwhile would hide as much of a dead
    process's memory. The wait for it is bounded, since a page can claim anything."""
    cautious_bytes = min(before_bytes, estimate_bytes + doubt_bytes)
    since = ledger.now if card.doubted_since is None else card.doubted_since
    if cautious_bytes > max(0, estimate_bytes) and ledger.now < since + DOUBT_SECONDS:
        card.doubted_since = since
        return cautious_bytes
    card.doubted_since = None
    return estimate_bytes


def _remains_bytes(card: Card) -> int:
    return sum(remains.size_bytes for remains in card.remains)


def _listed_remains(
    card: Card, listed: dict[int, on.Seen], heirless: frozenset[on.Process]
) -> dict[Remains, int]:
    """With how much of each NVML shows. A process that has become another program has that one's figure."""
    figures: dict[Remains, int] = {}
    left: dict[int, int] = {}  # one process may leave several: its blocks, what it spilled, a shared buffer
    for remains in card.remains:
        seen = listed.get(remains.process.pid)
        if (
            seen
            and seen.may_be(remains.process)
            and (seen.started is None or remains.process not in heirless)
        ):
            figures[remains] = min(remains.size_bytes, left.setdefault(seen.pid, seen.used_bytes or 0))
            left[seen.pid] -= figures[remains]
    return figures


def _release_remains(
    ledger: Ledger, card: Card, figures: dict[Remains, int], left_bytes: int, heirless: frozenset[on.Process]
) -> list[Job]:
    """Puts `left_bytes` down to the dead: each its figure, and the rest to the listed, then to the oldest.

    It may as well be a neighbour's growth, so none of it goes to one whose memory nobody could be keeping.
    """
    relieved: dict[Job, None] = {}
    left_bytes -= sum(figures.values())
    for remains in sorted(card.remains, key=lambda remains: remains not in figures):
        if remains.since > card.sampled_at:
            continue
        may_be_kept = remains in figures or remains.process not in heirless
        figure_bytes = figures.get(remains, 0)
        kept_bytes = min(remains.size_bytes, figure_bytes + max(0, left_bytes)) if may_be_kept else 0
        if kept_bytes < NOISE_BYTES:
            kept_bytes = 0
        left_bytes -= kept_bytes - figure_bytes
        if kept_bytes == remains.size_bytes:
            continue
        share = remains.share
        ledger.shrink(remains, kept_bytes)
        if share.frozen:
            credit.collect(ledger, share)
        relieved[share.job] = None
    return list(relieved)
