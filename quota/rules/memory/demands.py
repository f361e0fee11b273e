"""An admitted job's requests for contexts and credit.

Before a denial the rules try, in this order: the job's own unspent credit, what its other processes
can trim, its dead processes' memory, other jobs' unspent credit, the holder's room, and other
borrowers' good will. Each of those waits is short. A call that may wait for longer goes on to `pauses.py`.
"""

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.memory import credit, hold, patience, pressure, retries
from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Account, Demand, Share
from gpuquota.quota.rules.state.tuning import (
    FEW_ACCOUNTS,
    FRESH_SAMPLE_SECONDS,
    GIVE_BACK_SECONDS,
    TRIM_SECONDS,
)
from gpuquota.quota.text import message


def add(ledger: Ledger, demand: Demand) -> None:
    account = demand.account
    account.demand_count += 1
    account.asked_bytes += demand.asked_bytes
    account.share.demands.append(demand)
    ledger.demanding[account.share] = None


def remove(ledger: Ledger, demand: Demand, answer: do.Instruction | None = None) -> None:
    account = demand.account
    account.demand_count -= 1
    account.asked_bytes -= demand.asked_bytes
    account.touched_at = ledger.now
    account.share.demands.remove(demand)
    if demand.is_paused:
        del ledger.paused[demand]
    if not account.share.demands:
        del ledger.demanding[account.share]
    if answer:
        ledger.answers.append(answer)


def drop(ledger: Ledger, account: Account) -> None:
    """Its process can hear no answer."""
    for demand in list(account.share.demands):
        if demand.account is account:
            remove(ledger, demand)
    trimmed(ledger, account)


def trimmed(ledger: Ledger, account: Account) -> None:
    for demand in account.share.demands:
        if demand.trimming:
            demand.trimming.pop(account, None)
    ledger.unsettled = True


def serve_all(ledger: Ledger) -> None:
    for share in list(ledger.demanding):
        if share.admitted:
            ledger.turn.serving = share.job.key
            for demand in [demand for demand in share.demands if not demand.is_paused]:
                serve(ledger, demand)


def arrive(ledger: Ledger, demand: Demand) -> None:
    """Room that has appeared unseen is first for the calls that wait."""
    if ledger.paused and demand.wanted_bytes > demand.account.share.promised_bytes:
        ledger.unsettled = True
    else:
        serve(ledger, demand)


def serve(ledger: Ledger, demand: Demand) -> None:
    """Answers the demand, unless something that it can wait for may yet make room."""
    share = demand.account.share
    if demand.awaits:
        return _pause(ledger, demand)
    if share.frozen or demand.wanted_bytes > share.promised_bytes:
        credit.collect(ledger, share)
    if (lack_bytes := patience.lack_bytes(ledger, demand)) > 0 and demand.over_bytes <= 0:
        credit.collect_borrowed(ledger)
        lack_bytes = patience.lack_bytes(ledger, demand)

    if demand.over_bytes <= 0 and lack_bytes <= 0:
        allow(ledger, demand, demand.need_bytes)
    elif demand.total_bytes is None and _only_a_guess(demand.account):
        # The measurement will decide.
        allow(ledger, demand, max(0, min(demand.need_bytes, share.promised_bytes - share.charged_bytes)))
    elif demand.quiet:
        remove(ledger, demand, do.Deny(demand.ticket, "", share.limit_bytes, share.charged_bytes, False))
    elif _own_may_return(ledger, demand):
        return
    elif patience.may_wait(ledger, demand, lack_bytes):
        _pause(ledger, demand)
    elif demand.over_bytes > 0 or not _others_may_return(ledger, demand):
        deny(ledger, demand)


def _pause(ledger: Ledger, demand: Demand) -> None:
    share = demand.account.share
    share.due_at, ledger.unsettled = NEVER, True  # it has no more to give
    if demand.awaits or demand.total_bytes is None:
        demand.is_paused, ledger.paused[demand] = True, None
    else:  # it may have a cache to drop first, and has locks to let go of
        remove(
            ledger, demand, do.Deny(demand.ticket, "", share.limit_bytes, share.charged_bytes, False, True)
        )


def deny(ledger: Ledger, demand: Demand, cause: str | None = None, *notes: str) -> None:
    account, share = demand.account, demand.account.share
    borrows = demand.over_bytes <= 0
    if borrows and not cause:
        cause = wording.cannot_borrow(share, demand.growth_bytes)
        if room.may_borrow(share) and patience.is_outranked(ledger, share):
            cause = "its priority is low, and another job waits to"
    used_bytes = ledger.used_bytes(share)
    first, *advice = wording.denial(
        account, wording.asked_for(demand), used_bytes, demand.wanted_bytes, cause
    )
    lines = (first, *notes, *advice)
    share.wanted_bytes = demand.wanted_bytes - share.allowance_bytes
    note_denial(ledger, share, lines, demand.block_bytes or demand.need_bytes)
    account.spill_obstacles.clear()
    card_full = borrows and room.in_quotas(share.job) >= demand.growth_bytes
    text = "" if retries.is_retry(ledger, demand) else message(*lines)
    remove(ledger, demand, do.Deny(demand.ticket, text, share.stated_limit_bytes, used_bytes, card_full))


def note_denial(ledger: Ledger, share: Share, lines: tuple[str, ...], size_bytes: int) -> None:
    job = share.job
    job.denials += 1
    job.last_denial = "\n".join(lines)
    ledger.unsaved[job] = None
    ledger.publish("denied", job, lines[0], share.card, size_bytes)


def _only_a_guess(account: Account) -> bool:
    """Costs differ between programs, so other jobs' contexts do not refuse a job its first."""
    share = account.share
    if share.card.context_bytes is not None or not share.charged_bytes:
        return not share.charged_bytes
    # With no figures no measurement will refuse it, so it must not need room that others were promised.
    costs = [
        each.overhead_bytes // each.contexts for each in share.active if each.estimated and each.contexts
    ]
    spare_bytes = share.claim_bytes - share.charged_bytes + max(0, room.on_card(share.job, share.card))
    return min(costs, default=0) <= spare_bytes


def allow(ledger: Ledger, demand: Demand, need_bytes: int) -> None:
    account, share = demand.account, demand.account.share
    if not hold.makes_way(ledger, share, need_bytes):
        return
    remove(ledger, demand, do.Allow(demand.ticket))
    if demand.total_bytes is None:
        account.expected.append(need_bytes)
        ledger.update(account)
    else:
        is_behind = demand.can_wait and demand.wanted_bytes > share.promised_bytes
        is_behind = is_behind and any(patience.kept_bytes(ledger, share, each) for each in share.resources)
        credit.grant(ledger, account, demand.total_bytes, lends=not is_behind)
        if len(share.active) <= FEW_ACCOUNTS:
            # For the job's peak. The row's own does not have this block yet.
            account.reading = account.reading._replace(peak=max(account.reading.peak, demand.total_bytes))
            ledger.used_bytes(share)


def _own_may_return(ledger: Ledger, demand: Demand) -> bool:
    share = demand.account.share
    if demand.trimming is None:
        siblings = [
            account
            for account in share.active
            if account is not demand.account
            and account.member.connected
            and (account.reading.pooled or account.reading.cached)
        ]
        demand.trimming = dict.fromkeys(siblings)
        ledger.answers += [do.Trim(account.member.key, share.card.uuid) for account in siblings]
    if demand.trimming and ledger.before(demand.since + TRIM_SECONDS):
        return True
    # An estimate for a sibling's context may prove too high, as may the stored grant of one that has not
    # found the new broker yet. A dead one's memory is on its way back.
    others = [account for account in share.active if account is not demand.account]
    doubtful = any(account.expected or account.is_silent for account in others)
    dying = any(ledger.now < remains.since + GIVE_BACK_SECONDS for remains in share.remains)
    return (doubtful or dying) and ledger.before(demand.since + GIVE_BACK_SECONDS)


def _others_may_return(ledger: Ledger, demand: Demand) -> bool:
    share = demand.account.share
    card = share.card
    if any(each.contested for each in share.resources) or patience.is_outranked(ledger, share):
        return False
    if card.sampled_at < demand.since and ledger.before(demand.since + FRESH_SAMPLE_SECONDS):
        ledger.to_sample[card] = None
        return True

    if not pressure.could_make_room(ledger, demand):
        return False
    return pressure.ask_for_call(ledger, demand) or ledger.before(demand.since + GIVE_BACK_SECONDS)
