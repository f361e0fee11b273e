"""What the cards themselves say: unmanaged memory, and when a dead process's memory is back."""

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.jobs import idle, lifecycle, members
from gpuquota.quota.rules.memory import buffers, credit
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Card, Job, Unmanaged
from gpuquota.quota.rules.state.tuning import (
    BUSY_SAMPLES,
    DOUBT_SECONDS,
    LEAVE_SECONDS,
    NOISE_BYTES,
    POLL_GAP_SECONDS,
    POLL_SECONDS,
)
from gpuquota.quota.text import printable


def sampled(ledger: Ledger, card: Card, event: on.Sampled) -> None:
    if event.began_at < card.sampled_at:
        return
    card.problem, card.sampled_at = None, event.began_at
    card.used_bytes = max(0, card.usable_bytes - event.free_bytes)
    buffers.refund_dropped(ledger, card)
    listed = {seen.pid: seen for seen in event.processes}
    unexplained_bytes = _unexplained_bytes(ledger, card, event, listed)

    unmanaged, with_buffers = _unmanaged(ledger, card, listed)
    # A process that cannot be seen from here may be a member under its pid in another namespace.
    certain = [seen for seen in unmanaged if seen.started is not None and seen.pid not in with_buffers]
    certain_bytes = min(sum(seen.used_bytes or 0 for seen in certain), card.used_bytes)
    unmanaged_bytes = max(certain_bytes, min(unexplained_bytes, certain_bytes + card.unlisted_bytes))
    relieved = _release_remains(ledger, card, listed, unexplained_bytes - unmanaged_bytes)
    card.unmanaged_bytes = max(unmanaged_bytes, unexplained_bytes - _remains_bytes(card))
    card.unlisted_bytes = card.unmanaged_bytes - certain_bytes
    _note_unmanaged(card, unmanaged)

    for job in relieved:
        lifecycle.tidy(ledger, job)
    for share in list(card.shares):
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
    card.unmanaged.clear()
    buffers.refund_dropped(ledger, card)
    for share in card.shares:
        share.idle_since = None
    # No sample will ever show it back, and nobody is admitted here before one has counted it again.
    card.unmanaged_bytes += _remains_bytes(card)
    for job in _release_remains(ledger, card, {}, 0):
        lifecycle.tidy(ledger, job)
    ledger.unsettled = True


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
    """What is on the card and belongs to no live member, nor to the broker."""
    likely_bytes = most_bytes = doubtful_bytes = 0
    quiet = event.quiet
    if card.spilled_at >= event.began_at:  # guests have no rows to show that they have moved
        quiet, most_bytes = False, card.unspilled_bytes
    card.unspilled_bytes = 0
    for share in card.shares:
        ledger.used_bytes(share)
        for account in share.active:
            resident_bytes = account.reading.used + account.overhead_bytes
            seen = listed.get(account.member.process.pid)
            if not account.has_row and seen and seen.used_bytes:
                resident_bytes = min(resident_bytes, seen.used_bytes)
            likely_bytes += resident_bytes
            doubtful_bytes += _not_yet_listed_bytes(account, resident_bytes, seen)
            most_bytes += account.charge_bytes
            quiet &= not account.expected
    settled_bytes = buffers.settled_bytes(card)
    likely_bytes, most_bytes = likely_bytes + settled_bytes, most_bytes + card.shared_bytes
    quiet &= settled_bytes == card.shared_bytes
    others_bytes = card.usable_bytes - event.free_bytes - event.broker_bytes
    before_bytes = card.unmanaged_bytes + _remains_bytes(card)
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


def _unmanaged(ledger: Ledger, card: Card, listed: dict[int, on.Seen]) -> tuple[list[on.Seen], set[int]]:
    """The listed processes that no job pays for, and the pids of those whose buffers one does pay for."""
    present = [account.member for share in card.shares for account in share.active]
    ours = {member.process.pid for member in present if member.role == "cuda"}
    ours |= {
        r.process.pid for r in card.remains if (seen := listed.get(r.process.pid)) and _is(seen, r.process)
    }
    with_buffers = {member.process.pid for member in present if member.role == "buffers"}
    with_buffers |= {member.process.pid for buffer in card.buffers for member, _ in buffer.uses}
    return [seen for pid, seen in listed.items() if pid not in ours], with_buffers


def _is(seen: on.Seen, process: on.Process) -> bool:
    return seen.pid == process.pid and seen.started in (None, process.started)


def _remains_bytes(card: Card) -> int:
    return sum(remains.size_bytes for remains in card.remains)


def _release_remains(ledger: Ledger, card: Card, listed: dict[int, on.Seen], left_bytes: int) -> list[Job]:
    """Puts `left_bytes` down to the dead: first to those that NVML still lists, then to the oldest."""
    relieved: dict[Job, None] = {}
    figures = {
        remains: seen.used_bytes or 0
        for remains in card.remains
        if (seen := listed.get(remains.process.pid)) and _is(seen, remains.process)
    }
    for remains in sorted(card.remains, key=lambda remains: remains not in figures):
        if remains.since > card.sampled_at:
            continue
        kept_bytes = min(remains.size_bytes, max(left_bytes, figures.get(remains, 0)))
        if kept_bytes < NOISE_BYTES:
            kept_bytes = 0
        left_bytes -= kept_bytes
        if kept_bytes == remains.size_bytes:
            continue
        share = remains.share
        share.charged_bytes -= remains.size_bytes - kept_bytes
        remains.size_bytes = kept_bytes
        if not kept_bytes:
            share.remains.remove(remains)
            card.remains.remove(remains)
        ledger.recount(share)
        if share.frozen:
            credit.collect(ledger, share)
        relieved[share.job] = ledger.unsaved[share.job] = None
    return list(relieved)


def _note_unmanaged(card: Card, unmanaged: list[on.Seen]) -> None:
    before, card.unmanaged = card.unmanaged, {}
    for seen in unmanaged:
        if seen.started is None and (seen.used_bytes or 1) > card.unlisted_bytes:
            continue  # the members explain its memory, so it is one of them
        known = before.get(seen.pid)
        process = known if known and known.seen.started == seen.started else Unmanaged(seen)
        process.seen = seen
        card.unmanaged[seen.pid] = process
