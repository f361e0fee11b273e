"""Allocators such as TensorFlow's answer out-of-memory by asking for less, again and again.

Each try is a denial and is counted, but only the first is worth a message.
"""

from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Demand, Denied
from gpuquota.quota.rules.state.tuning import RETRY_SECONDS


def is_retry(ledger: Ledger, demand: Demand) -> bool:
    """Notes a denial. True if it follows one for no less, at once, and nothing has changed in between."""
    account = demand.account
    # A buffer's denial is not printed, but raised.
    if demand.total_bytes is None or account.member.role != "cuda":
        return False
    held_bytes, limit_bytes = demand.total_bytes - demand.block_bytes, account.share.limit_bytes
    last, account.denied = account.denied, Denied(demand.block_bytes, held_bytes, limit_bytes, ledger.now)
    return (
        last is not None
        and demand.block_bytes <= last.block_bytes
        and (held_bytes, limit_bytes) == (last.held_bytes, last.limit_bytes)
        and demand.since < last.at + RETRY_SECONDS
    )
