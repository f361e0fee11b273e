"""Which calls wait instead of failing, and who gives way to them. Nothing here changes a job.

A *patient* job waits for whatever it cannot borrow. Any other waits only for what it has had before and has
since lost to a neighbour, or for jobs to be parked. A call that waits is *paused*. When it is served its job
*goes first* for a moment: it may borrow though others queue, and the rest of what it had is kept for it.
"""

from collections.abc import Collection, Iterable

from gpuquota.quota.rules.memory import victims
from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Demand, Job, Member, Quota, Share, SharedBuffer, Waiter
from gpuquota.quota.rules.state.priority import is_low
from gpuquota.quota.rules.state.tuning import (
    FEW_SUBMITTED,
    GROWING_SECONDS,
    REGROWTH_PARTS,
    STARTING_SECONDS,
)
from gpuquota.quota.sizes import format_bytes as fmt


def is_patient(job: Job) -> bool:
    return job.is_submitted or job.options.on_limit == "wait"


def may_wait(ledger: Ledger, demand: Demand, lack_bytes: int) -> bool:
    """For a call that cannot be served now."""
    share, job = demand.account.share, demand.account.share.job
    if not demand.can_wait or demand.account.member.wait_seconds == 0:
        return False
    if demand.over_bytes > 0:
        is_entitled = job.options.on_limit == "wait"
    else:
        # It must have given something up, and a cache that grows again is never quite the same size.
        had_bytes = share.peak_bytes + share.allowance_bytes
        has_lost = max(share.charged_bytes, demand.wanted_bytes - lack_bytes) < had_bytes
        is_owed = has_lost and demand.wanted_bytes <= had_bytes + had_bytes // REGROWTH_PARTS
        is_entitled = is_owed or is_patient(job) or plan_for(ledger, demand) is not None
    return is_entitled and not blocked_on(ledger, demand, [job])


def plan_for(ledger: Ledger, demand: Demand) -> victims.Plan | None:
    """Whom to park so that the call can borrow."""
    share = demand.account.share
    if not ledger.parkable or is_outranked(ledger, share):
        return None
    lacks = {each: demand.growth_bytes - room.spare_in(each, share.job) for each in share.resources}
    return victims.plan(ledger, share.job, lacks)


def lack_bytes(ledger: Ledger, demand: Demand, goes_first: bool = False) -> int:
    """How much of what it would have to borrow is not to be had."""
    share = demand.account.share
    beyond_bytes = demand.wanted_bytes - share.promised_bytes
    if beyond_bytes <= 0 or not room.may_borrow(share, goes_first) or is_outranked(ledger, share):
        return beyond_bytes
    lack_bytes = demand.growth_bytes - min(room.on_card(share.job, share.card), room.in_quotas(share.job))
    # A job that spills would take the refusal as final, and be slow for the rest of its run.
    if demand.can_wait and not (share.job.options.spill.host_bytes or share.job.options.spill.peer_bytes):
        yielding_bytes = demand.growth_bytes - _left_by_others(ledger, share)
        if yielding_bytes > max(0, lack_bytes) and may_wait(ledger, demand, yielding_bytes):
            return yielding_bytes
    return lack_bytes


# Jobs that grow side by side.


def _left_by_others(ledger: Ledger, share: Share) -> int:
    return min(
        room.spare_in(resource, share.job) - kept_bytes(ledger, share, resource)
        for resource in share.resources
    )


def kept_bytes(ledger: Ledger, share: Share, resource: Card | Quota) -> int:
    """For growing jobs that are ahead of it. Two that each got half of what they need would both wait."""
    others = (each for each in (*ledger.going_first, *ledger.borrowers) if resource in each.resources)
    ahead = (each for each in others if _rank(each) > _rank(share) and not each.is_paused)
    return max((_aim_bytes(ledger, each) - each.claim_bytes for each in ahead if each.active), default=0)


def _rank(share: Share) -> tuple[bool, bool, float, int, int]:
    since = -share.served_at if share.goes_first else 0.0
    return not is_low(share.job), share.goes_first, since, share.borrowed_bytes, -int(share.job.id)


def _aim_bytes(ledger: Ledger, share: Share) -> int:
    began_at = max(share.admitted_at or 0.0, share.served_at)
    if is_patient(share.job) and ledger.before(
        min(share.grew_at + GROWING_SECONDS, began_at + STARTING_SECONDS)
    ):
        return share.limit_bytes
    return shown_bytes(share) if share.goes_first else share.claim_bytes


def shown_bytes(share: Share) -> int:
    """What it has shown that it needs."""
    asked = (demand.wanted_bytes for demand in share.demands if demand.is_paused)
    return max(share.claim_bytes, min(share.limit_bytes, max([share.peak_bytes, *asked])))


# Who could free memory.


def for_room(ledger: Ledger) -> list[Demand]:
    """The paused calls, but for those at their limit, which wait for a person and not for a job."""
    return [demand for demand in ledger.paused if demand.over_bytes <= 0]


def blocked_on(ledger: Ledger, demand: Demand, stuck: Collection[Job]) -> list[Card | Quota]:
    """Where it would lack room even after all but the `stuck` jobs had ended."""
    share = demand.account.share
    return [
        resource
        for resource in share.resources
        if demand.growth_bytes > max(0, _in_the_end(ledger, resource, share.job, stuck))
    ]


def _in_the_end(ledger: Ledger, resource: Card | Quota, job: Job, stuck: Collection[Job]) -> int:
    # One process may have several jobs, and memory that is in none.
    processes = {member.process for each in stuck for member in each.members if member.role != "observer"}
    beside = (who for process in processes for who in ledger.watched[process] if isinstance(who, Member))
    stuck = {*stuck, *(member.job for member in beside if member.role != "observer")}
    shares = [share for each in stuck for share in each.all_shares if resource in share.resources]
    if isinstance(resource, Quota):
        buffers = (buffer for buffer in ledger.buffers.values() if resource in buffer.quotas)
        unmanaged = (each for card in ledger.cards.values() for each in card.unmanaged.values())
        own = (each for each in unmanaged if any(map(each.seen.may_be, processes)))
        own_bytes = min(resource.unmanaged_bytes, sum(each.counted_bytes for each in own))
        claimed_bytes = sum(share.claim_bytes for share in shares)
        return resource.size_bytes - claimed_bytes - own_bytes - _staying(buffers, stuck)
    left_bytes = room.ever_on_card(job, resource) - _staying(resource.buffers, stuck)
    left_bytes -= resource.holder_excess_bytes - resource.evictable_bytes
    others = [each.seen for each in resource.unmanaged.values() if not any(map(each.seen.may_be, processes))]
    # A desktop never ends. A program with no figure may have any of it.
    ending_bytes = sum(seen.used_bytes or resource.unmanaged_bytes for seen in others if seen.computes)
    left_bytes -= max(0, resource.unmanaged_bytes - ending_bytes)
    home = room.reservation_of(job, resource)
    for reservation in resource.reservations.values():
        inside_bytes = sum(share.claim_bytes for share in shares if share.reservation is reservation)
        left_bytes += min(inside_bytes, reservation.size_bytes) * (reservation is not home)
    return left_bytes - sum(share.claim_bytes for share in shares)


def _staying(buffers: Iterable[SharedBuffer], stuck: Collection[Job]) -> int:
    return sum(
        buffer.size_bytes
        for buffer in buffers
        if (buffer.kept and buffer.is_listed) or any(member.job in stuck for member, _ in buffer.uses)
    )


def is_outranked(ledger: Ledger, share: Share) -> bool:
    """Whether it is `low`, and another waits for the same memory. Not if that one needs it to finish."""
    if not is_low(share.job):
        return False
    paused = for_room(ledger)
    stuck = dict.fromkeys([share.job, *(demand.account.share.job for demand in paused)])
    for resource in share.resources:
        rivals = [
            demand
            for demand in paused
            if resource in demand.account.share.resources and not is_low(demand.account.share.job)
        ]
        if any(not blocked_on(ledger, demand, stuck) for demand in rivals):
            return True
        if (guard := resource.guard) and not rivals:
            fits = room.asked_of(resource, guard) <= _in_the_end(ledger, resource, guard.job, stuck)
            if fits and any(
                each.claim_bytes and each.job not in stuck for each in ledger.shares_in(resource)
            ):
                return True
    return False


# The queue.


def keeps_out(ledger: Ledger, waiter: Waiter, resource: Card | Quota, need_bytes: int) -> str:
    """Why a job that fits must leave the room to those that run already, if it must."""
    job = waiter.job

    def counts(share: Share) -> bool:
        return resource in share.resources and (is_low(job) or not is_low(share.job))

    first = [share for share in ledger.going_first if counts(share)]
    kept_bytes = sum(shown_bytes(share) - share.claim_bytes for share in first)
    if kept_bytes and need_bytes + kept_bytes > room.spare_in(resource, job):
        return f"{wording.named_with_user(first[0].job)} is taking back what it had"

    calls = [each for each in for_room(ledger) if counts(each.account.share)]
    if calls := [each for each in calls if is_low(job) or not each.gives_way]:
        # As in the queue, it may go ahead if it would fit beside them once the earlier jobs have ended.
        paused = dict.fromkeys(demand.account.share for demand in calls)
        since = min(demand.since for demand in calls)
        later = (
            share
            for share in ledger.shares_in(resource)
            if (share.admitted_at or 0.0) >= since and share not in paused
        )
        taken_bytes = sum(map(shown_bytes, paused)) + sum(share.claim_bytes for share in later)
        must_yield = is_low(job) and not all(is_low(share.job) for share in paused)
        if must_yield or need_bytes + taken_bytes > _in_the_end(ledger, resource, job, ()):
            return f"{wording.named_with_user(calls[0].account.share.job)} waits to borrow, and goes first"

    if is_submitted_borrower(job, waiter.cards[0]):
        # A long sweep would otherwise have all the memory promised, and none of its jobs could borrow.
        peers = [
            share
            for share in ledger.shares_in(resource)
            if share.job.is_submitted and share.limit_bytes > share.promised_bytes > 0 and counts(share)
        ]
        if len(peers) >= FEW_SUBMITTED:
            size_bytes = _in_the_end(ledger, resource, job, ())
            loan_bytes = min(max(each.limit_bytes - each.promised_bytes for each in peers), size_bytes // 2)
            if need_bytes + loan_bytes + sum(share.promised_bytes for share in peers) > size_bytes:
                return f"{fmt(loan_bytes)} is kept for {len(peers)} submitted jobs to borrow"
    return ""


def is_submitted_borrower(job: Job, card: Card) -> bool:
    if not job.is_submitted or room.takes_available(job.options):
        return False
    return room.limit_bytes(job.options, card) > room.least_request_bytes(job.options, card)
