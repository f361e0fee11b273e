"""Serves the calls that wait for a resize or for room, before the queue gets its turn.

`patience.py` says which may. The longest wait goes first, and those of `low` jobs last. If all who could make
room for some calls are themselves waiting, the youngest job that can be is parked, or else the youngest is
refused, so that the others can go on.
"""

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.memory import credit, demands, hold, patience, pressure, victims
from gpuquota.quota.rules.state import priority, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Demand, Share
from gpuquota.quota.rules.state.tuning import (
    ANNOUNCE_AGAIN_SECONDS,
    FIRST_SECONDS,
    QUIET_WAIT_SECONDS,
    STOPPED_SECONDS,
)
from gpuquota.quota.sizes import format_duration
from gpuquota.quota.text import message


def serve_all(ledger: Ledger) -> None:
    for share in list(ledger.going_first):
        is_due = not ledger.before(share.served_at + FIRST_SECONDS)
        if is_due or not share.active or patience.is_outranked(ledger, share):
            share.goes_first = False
            del ledger.going_first[share]
            ledger.unshown[share] = None
    if not ledger.paused:
        return
    credit.collect_borrowed(ledger)
    for demand in sorted(ledger.paused, key=lambda demand: priority.is_low(demand.account.share.job)):
        ledger.turn.serving = demand.account.share.job.key
        _serve(ledger, demand)
    calls = deadlocked(ledger)
    jobs = (demand.account.share.job for demand in calls)
    if job := next((job for job in jobs if victims.can_park_now(ledger, job)), None):
        victims.attempt(ledger, job, "so that other jobs that wait can go on", is_forced=True)
    elif calls:
        cause = "every job that could make room is waiting too, and this is the youngest"
        demands.deny(ledger, calls[0], cause)
        ledger.unsettled = True


def _serve(ledger: Ledger, demand: Demand) -> None:
    account, share = demand.account, demand.account.share
    credit.collect(ledger, share)
    if demand.total_bytes is not None:  # its other threads may have taken or freed some
        demand.total_bytes = account.counted_bytes + demand.block_bytes
    lack_bytes = patience.lack_bytes(ledger, demand, goes_first=True)
    if demand.over_bytes <= 0 and lack_bytes <= 0:
        return _resume(ledger, demand)
    demand.gives_way = None
    if not patience.may_wait(ledger, demand, lack_bytes):
        return _refuse(ledger, demand)
    if share.job.stopped_by:
        demand.stopped_at = demand.stopped_at or ledger.now
        if not ledger.before(demand.stopped_at + STOPPED_SECONDS):
            return demands.remove(ledger, demand, do.Deny(demand.ticket, "", share.limit_bytes, 0, False))
    is_coming = False
    if demand.over_bytes <= 0:
        is_coming = pressure.ask_for_call(ledger, demand)
        if not is_coming and (plan := patience.plan_for(ledger, demand)) is not None:
            victims.begin(ledger, plan, share.job)
            is_coming = True
        if share.idle_since is not None:  # it would work if it could
            share.idle_since = ledger.now
    wait_seconds = account.member.wait_seconds
    if wait_seconds is not None and not ledger.before(demand.since + wait_seconds) and not is_coming:
        return _refuse(ledger, demand, f"It waited {format_duration(wait_seconds)}, as --wait allows.")
    _announce(ledger, demand)


def _resume(ledger: Ledger, demand: Demand) -> None:
    share = demand.account.share
    borrows = demand.wanted_bytes > share.promised_bytes
    # What it has just given back is of use to the queue only together with what the others are giving.
    if borrows and not room.may_borrow(share) and pressure.is_any_coming(ledger, share):
        demand.gives_way = "while others give"
        return _announce(ledger, demand)
    if demand.gives_way == "while others give":
        demand.gives_way, ledger.unsettled = "for one look", True
        return
    if not hold.makes_way(ledger, share, demand.need_bytes):
        return
    if borrows:
        _let_go_first(ledger, share)
    if demand.announced_at is not None:
        if borrows:
            share.pressed_at = ledger.now  # or the next in the queue would have it asked again at once
        waited = format_duration(ledger.now - demand.since)
        text = f"{wording.named(share.job)} goes on, after waiting {waited} for GPU memory."
        ledger.answers.append(do.Notice(demand.account.member.key, message(text)))
    demands.allow(ledger, demand, demand.need_bytes)
    ledger.unsettled = True


def _let_go_first(ledger: Ledger, share: Share) -> None:
    share.goes_first, share.served_at, share.grew_at = True, ledger.now, ledger.now
    ledger.going_first[share] = ledger.unshown[share] = None
    ledger.wake(ledger.now + FIRST_SECONDS)
    credit.collect(ledger, share)  # which thaws it


def _refuse(ledger: Ledger, demand: Demand, *notes: str) -> None:
    demands.deny(ledger, demand, None, *notes)
    ledger.unsettled = True


def _announce(ledger: Ledger, demand: Demand) -> None:
    """Also tells the process that the broker is alive."""
    share, is_at_limit = demand.account.share, demand.over_bytes > 0
    if demand.announced_at is None:
        if not is_at_limit and ledger.before(demand.since + QUIET_WAIT_SECONDS):
            return
    elif is_at_limit == demand.was_at_limit and ledger.before(demand.announced_at + ANNOUNCE_AGAIN_SECONDS):
        return
    demand.announced_at, demand.was_at_limit = ledger.now, is_at_limit
    ledger.wake(ledger.now + ANNOUNCE_AGAIN_SECONDS)
    text = f"{wording.named(share.job)} is {wording.paused(demand)}"
    ledger.publish("waiting", share.job, text, share.card, demand.need_bytes)
    ledger.answers.append(do.Notice(demand.account.member.key, message(f"{text}.", wording.cure(demand))))


def deadlocked(ledger: Ledger) -> list[Demand]:
    """The calls of which one must give way, the youngest first, if no job's end could serve them."""
    calls = [
        demand
        for demand in patience.for_room(ledger)
        if not victims.is_on_its_way(ledger, demand.account.share.job)
    ]
    while True:
        stuck = dict.fromkeys(demand.account.share.job for demand in calls)
        blocks = {
            demand: places for demand in calls if (places := patience.blocked_on(ledger, demand, stuck))
        }
        if len(blocks) == len(calls):
            break
        calls = list(blocks)
    # A job that waits behind the others and holds nothing that they need would be refused in vain.
    holders = [
        demand
        for demand in calls
        if any(
            share.claim_bytes and place in share.resources
            for share in demand.account.share.job.all_shares
            for other, places in blocks.items()
            for place in places
            if other.account.share.job is not share.job
        )
    ]
    return sorted(holders or calls, key=_youth, reverse=True)


def _youth(demand: Demand) -> tuple[bool, float, int]:
    job = demand.account.share.job
    return priority.is_low(job), job.started_at or 0.0, int(job.id)
