"""`resize`: all of a job's shares change, or none does."""

from gpuquota.quota.errors import DeviceFull, InvalidValue, QuotaExceeded
from gpuquota.quota.messages import Resize
from gpuquota.quota.options import Options
from gpuquota.quota.rules.jobs import placement
from gpuquota.quota.rules.memory import credit, pressure
from gpuquota.quota.rules.state import entries, parked, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job, Share
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.sizes import parse_size


def resize(ledger: Ledger, job: Job, body: Resize) -> None:
    options = _new_options(ledger, job, body)
    admitted = [share for share in job.shares.values() if share.admitted]
    for waiter in job.waiters:
        placement.possible(job, options, waiter.cards, waiter.count)
    if cards := [share.card for share in parked.to_wake(job)]:
        placement.possible(job, options, cards, len(cards))
    for share in admitted:
        if error := room.misfit(job, options, share.card):
            raise error
    if not (admitted or job.waiters) and ledger.cards:
        placement.possible(job, options, list(ledger.cards.values()), 1)
    credit.collect_borrowed(ledger)
    growth = {share: _growth_bytes(share, options) for share in admitted}
    _check_room(job, growth)

    job.options, job.resized = options, True
    quota_spare_bytes = max(0, room.in_quotas(job) - sum(growth.values())) // max(1, len(admitted))
    for share in job.shares.values():
        if share in growth:
            entries.set_sizes(ledger, share, min(_spare_bytes(share), growth[share] + quota_spare_bytes))
            share.promised_bytes = share.request_bytes
            ledger.recount(share)
            credit.collect(ledger, share)
            pressure.renew(share, ledger.now)
        else:
            entries.set_sizes(ledger, share)
    ledger.unsaved[job] = None
    ledger.unsettled = True
    request = f" and a request of {options.request}" if options.request else ""
    limit = "its claim's limits" if options.card_limits else f"a limit of {options.limit}"
    text = f"{wording.named(job)} now has {limit}{request}"
    size_bytes = next((share.stated_limit_bytes for share in job.shares.values()), None)
    ledger.publish("resized", job, text, size_bytes=size_bytes)


def _new_options(ledger: Ledger, job: Job, body: Resize) -> Options:
    if body.limit is None and body.request is None:
        raise InvalidValue("there is nothing to change. Give a limit, a request or both")
    old = job.options
    new = old if body.limit is None else old.replace(limit=parse_size(body.limit), card_limits=None)
    if body.request is not None:
        return new.replace(request=parse_size(body.request))
    cards = [share.card for share in job.shares.values()] or ledger.cards.values()
    too_large = room.request_is_above_limit(new, cards)
    return new.replace(request=None) if too_large or old.request == old.limit else new


def _growth_bytes(share: Share, options: Options) -> int:
    """Borrowed memory counts as growth too: it is about to be asked back if others wait."""
    return max(0, room.least_request_bytes(options, share.card) + share.allowance_bytes - _own_bytes(share))


def _own_bytes(share: Share) -> int:
    return share.claim_bytes if room.may_borrow(share) else share.promised_bytes


def _spare_bytes(share: Share) -> int:
    if not room.may_borrow(share):
        return -share.borrowed_bytes
    return room.on_card(share.job, share.card) + share.card.evictable_bytes


def _check_room(job: Job, growth: dict[Share, int]) -> None:
    total_bytes = sum(growth.values())
    start = f"{wording.named(job)} cannot be guaranteed {fmt(total_bytes)} more"
    advice = "Keep its request with --request, and it borrows the rest when it can"
    for quota in job.quotas:
        if total_bytes > max(0, quota.available_bytes):
            text = f"{start}: {wording.quota_use(quota)}. {advice}"
            raise QuotaExceeded(text, total_bytes, quota.claimed_bytes, quota.size_bytes)
    for share, growth_bytes in growth.items():
        if growth_bytes > max(0, _spare_bytes(share)):
            raise DeviceFull(f"{start}: {wording.cannot_borrow(share, growth_bytes)}. {advice}")
