"""Memory that a process says it holds, and that is not in the ledger.

That means that the store was lost, and samples have taken the memory for unmanaged since. A process can
say anything, so it is believed only as far as it takes nothing that is promised to others.
"""

from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card


def believe(ledger: Ledger, card: Card, said_bytes: int, room_bytes: int, *, in_part: bool = True) -> int:
    """Returns what the caller is to charge. `room_bytes` is what it could have been granted anew."""
    believed_bytes = min(said_bytes, card.unmanaged_bytes + max(0, room_bytes))
    if believed_bytes < said_bytes and not in_part:
        return 0
    card.unmanaged_bytes -= min(believed_bytes, card.unmanaged_bytes)
    card.unlisted_bytes = min(card.unlisted_bytes, card.unmanaged_bytes)
    ledger.to_sample[card] = None
    ledger.unsettled = True
    return believed_bytes
