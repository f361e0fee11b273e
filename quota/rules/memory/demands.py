"""An admitted job's requests for contexts and credit.

Before a denial the rules try, in this order: the job's own unspent credit, what its other processes
can trim, its dead processes' memory, other jobs' unspent credit, the holder's room, and other
borrowers' good will. Each wait is short and bounded.
"""

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.memory import credit, hold, pressure, retries, returning
from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Demand, Share
from gpuquota.quota.rules.state.tuning import (
    FEW_ACCOUNTS,
    FRESH_SAMPLE_SECONDS,
    GIVE_BACK_SECONDS,
    TRIM_SECONDS,
)
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.text import message


def add(ledger: Ledger, demand: Demand) -> None:
    account = demand.account
    account.demand_count += 1
    account.asked_bytes += demand.block_bytes
    account.share.demands.append(demand)
    ledger.demanding[account.share] = None


def remove(ledger: Ledger, demand: Demand, answer: do.Instruction | None = None) -> None:
    account = demand.account
    account.demand_count -= 1
    account.asked_bytes -= demand.block_bytes
    account.touched_at = ledger.now
    account.share.demands.remove(demand)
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
            for demand in list(share.demands):
                serve(ledger, demand)


def serve(ledger: Ledger, demand: Demand) -> None:
    """Answers the demand, unless something that it can wait for may yet make room."""
    share = demand.account.share
    if share.frozen or share.charged_bytes + _need_bytes(demand) > share.promised_bytes:
        credit.collect(ledger, share)
    if share.charged_bytes + _need_bytes(demand) <= share.limit_bytes and _lack_bytes(demand) > 0:
        credit.collect_borrowed(ledger)

    need_bytes = _need_bytes(demand)
    over_bytes = share.charged_bytes + need_bytes - share.limit_bytes
    if over_bytes <= 0 and _lack_bytes(demand) <= 0:
        _allow(ledger, demand, need_bytes)
    elif demand.total_bytes is None and _only_a_guess(demand.account):
        # The measurement will decide.
        _allow(ledger, demand, max(0, min(need_bytes, share.promised_bytes - share.charged_bytes)))
    elif demand.quiet:
        remove(ledger, demand, do.Deny(demand.ticket, "", share.limit_bytes, share.charged_bytes, False))
    elif not (_own_may_return(ledger, demand) or (over_bytes <= 0 and _others_may_return(ledger, demand))):
        cause = None if over_bytes > 0 else wording.cannot_borrow(share, _growth_bytes(demand))
        used_bytes = ledger.used_bytes(share)
        what = f"a context of {fmt(need_bytes)}" if demand.total_bytes is None else fmt(demand.block_bytes)
        lines = wording.denial(demand.account, what, used_bytes, share.charged_bytes + need_bytes, cause)
        note_denial(ledger, share, lines, demand.block_bytes or need_bytes)
        demand.account.spill_obstacles.clear()
        card_full = over_bytes <= 0 and room.in_quotas(share.job) >= _growth_bytes(demand)
        text = "" if retries.is_retry(ledger, demand) else message(*lines)
        remove(ledger, demand, do.Deny(demand.ticket, text, share.stated_limit_bytes, used_bytes, card_full))


def note_denial(ledger: Ledger, share: Share, lines: tuple[str, ...], size_bytes: int) -> None:
    job = share.job
    job.denials += 1
    job.last_denial = "\n".join(lines)
    ledger.unsaved[job] = None
    ledger.publish("denied", job, lines[0], share.card, size_bytes)


def _need_bytes(demand: Demand) -> int:
    if demand.total_bytes is None:
        return demand.account.share.card.likely_context_bytes
    return max(0, demand.total_bytes - demand.account.counted_bytes)


def _growth_bytes(demand: Demand) -> int:
    share = demand.account.share
    return share.charged_bytes + _need_bytes(demand) - share.claim_bytes


def _lack_bytes(demand: Demand) -> int:
    """How much of what it would have to borrow is not to be had."""
    share = demand.account.share
    beyond_bytes = share.charged_bytes + _need_bytes(demand) - share.promised_bytes
    if beyond_bytes <= 0 or not room.may_borrow(share):
        return beyond_bytes
    return _growth_bytes(demand) - min(room.on_card(share.job, share.card), room.in_quotas(share.job))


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


def _allow(ledger: Ledger, demand: Demand, need_bytes: int) -> None:
    account, share = demand.account, demand.account.share
    if not hold.makes_way(ledger, share, need_bytes):
        return
    remove(ledger, demand, do.Allow(demand.ticket))
    if demand.total_bytes is None:
        account.expected.append(need_bytes)
        ledger.update(account)
    else:
        credit.grant(ledger, account, demand.total_bytes)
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
    job, card = share.job, share.card
    if card.contested or any(quota.contested for quota in job.quotas):
        return False
    if card.sampled_at < demand.since and ledger.before(demand.since + FRESH_SAMPLE_SECONDS):
        ledger.to_sample[card] = None
        return True

    growth_bytes = _growth_bytes(demand)
    short_bytes = growth_bytes - room.on_card(job, card)
    back = returning.to_card(ledger, card, share)
    if short_bytes > back.total_bytes:
        return False
    borrowers = back.borrowers if short_bytes > back.holder_bytes else []
    for quota in job.quotas:
        if growth_bytes > quota.available_bytes:
            back = returning.to_quota(ledger, quota, share)
            if growth_bytes > quota.available_bytes + back.total_bytes:
                return False
            borrowers += back.borrowers
    if short_bytes > 0:
        pressure.evict(ledger, card)
    if not demand.pressed:
        demand.pressed = True
        for other in borrowers:
            cause = f"{wording.named_with_user(job)} needs to borrow too"
            pressure.ask_soon(ledger, other, min(other.borrowed_bytes, growth_bytes), cause)
    return ledger.before(demand.since + GIVE_BACK_SECONDS)
