"""What could come back soon to a card or a quota, and so is worth a short wait. Nothing here asks for it."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Quota, Remains, Share, SharedBuffer


class Returning(NamedTuple):
    leaving_bytes: int  # on its way already: dead processes' memory, and shared buffers that were dropped
    holder_bytes: int  # if the holder is evicted
    borrowers: list[Share]  # if they are asked, and comply

    @property
    def total_bytes(self) -> int:
        return self.leaving_bytes + self.holder_bytes + sum(share.borrowed_bytes for share in self.borrowers)


def to_card(ledger: Ledger, card: Card, asker: Share | None = None) -> Returning:
    borrowers = [share for share in ledger.borrowers if share.card is card and share is not asker]
    return Returning(_leaving_bytes(ledger, card.remains, card.buffers), card.evictable_bytes, borrowers)


def to_quota(ledger: Ledger, quota: Quota, asker: Share | None = None) -> Returning:
    borrowers = [share for share in ledger.borrowers if quota in share.job.quotas and share is not asker]
    dead = (each for card in ledger.cards.values() for each in card.remains if quota in each.share.job.quotas)
    buffers = (buffer for buffer in ledger.buffers.values() if quota in buffer.quotas)
    return Returning(_leaving_bytes(ledger, dead, buffers), 0, borrowers)


def to(ledger: Ledger, resource: Card | Quota, asker: Share | None = None) -> Returning:
    return (
        to_card(ledger, resource, asker) if isinstance(resource, Card) else to_quota(ledger, resource, asker)
    )


def _leaving_bytes(ledger: Ledger, dead: Iterable[Remains], buffers: Iterable[SharedBuffer]) -> int:
    def frees_room(share: Share) -> bool:
        """A job that runs on keeps its promise. A borrower's dead are part of what it has borrowed."""
        return not (share.admitted and share.active) and share not in ledger.borrowers

    dead_bytes = sum(remains.size_bytes for remains in dead if frees_room(remains.share))
    return dead_bytes + sum(buffer.size_bytes for buffer in buffers if buffer.is_leaving)
