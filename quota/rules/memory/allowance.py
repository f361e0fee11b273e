"""Room for the context that the Python API makes in a process that has none.

A program that reserves 1 GiB expects to allocate 1 GiB. So its share grows by the context, limit and request
alike, as far as the card and its quotas have room that nobody was promised. The rest comes out of the limit.
Users are shown the limit, request and use without it, and the allowance apart.
"""

from gpuquota.quota.rules.state import room
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Share


def fit(ledger: Ledger, share: Share) -> bool:
    """Returns whether the share has changed. Its credit may then need collecting."""
    change_bytes = _contexts_bytes(share) - share.allowance_bytes
    if change_bytes > 0:
        spare_bytes = room.on_card(share.job, share.card) + share.card.evictable_bytes
        change_bytes = min(change_bytes, max(0, min(spare_bytes, room.in_quotas(share.job))))
    else:  # what the dead have left may include the context
        change_bytes = min(0, change_bytes + sum(remains.size_bytes for remains in share.remains))
    if not (change_bytes and share.admitted):
        return False
    share.allowance_bytes += change_bytes
    share.limit_bytes += change_bytes
    share.request_bytes += change_bytes
    share.promised_bytes = max(0, share.promised_bytes + change_bytes)
    ledger.recount(share)
    ledger.unwritten |= share.active
    ledger.unsaved[share.job] = None
    ledger.unsettled = True
    return True


def _contexts_bytes(share: Share) -> int:
    asked = sum(
        demand.total_bytes is None and demand.account.member.role == "buffers" for demand in share.demands
    )
    made_bytes = sum(account.fixed_bytes for account in share.active if account.member.role == "buffers")
    return made_bytes + asked * share.card.likely_context_bytes
