"""Asking jobs to give memory back. Nothing is ever taken from them."""

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.memory import credit
from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Card, Share
from gpuquota.quota.rules.state.tuning import PRESS_AGAIN_SECONDS, PRESS_GAP_SECONDS
from gpuquota.quota.sizes import format_bytes as fmt


def ask(ledger: Ledger, share: Share, size_bytes: int, cause: str) -> None:
    job, card = share.job, share.card
    share.pressed_at = ledger.now
    text = f"{wording.named(job)} is asked to give back {fmt(size_bytes)} on GPU {card.index}: {cause}"
    event = ledger.publish("pressure", job, text, card, size_bytes)
    for account in share.active:
        if account.member.connected:
            ledger.answers.append(do.Pressure(account.member.key, card.uuid, size_bytes))
    ledger.tell_owner(job, event)
    ledger.poll(card)


def ask_soon(ledger: Ledger, share: Share, size_bytes: int, cause: str) -> None:
    """For causes that can come in bursts."""
    if ledger.now >= share.pressed_at + PRESS_GAP_SECONDS:
        ask(ledger, share, size_bytes, cause)


def renew(share: Share, cause_since: float) -> None:
    """A share that was last asked before this cause arose is asked again, without the long pause."""
    if share.pressed_at < cause_since:
        share.pressed_at = NEVER


def squeeze(ledger: Ledger) -> None:
    """Freezes and asks every job that holds more than it may, and thaws those that no longer do."""
    for share in list(ledger.borrowers):
        if share.frozen or share.charged_bytes > room.ceiling_bytes(share):
            credit.collect(ledger, share)
        if share.frozen and share.active and not ledger.before(share.pressed_at + PRESS_AGAIN_SECONDS):
            excess_bytes = share.charged_bytes - room.ceiling_bytes(share)
            cause = "it is over its limit" if share.over_limit else wording.cannot_borrow(share, 0)
            ask(ledger, share, excess_bytes, cause)
    for card in ledger.cards.values():
        if card.available_bytes < 0:
            evict(ledger, card)


def evict(ledger: Ledger, card: Card) -> None:
    if card.evictable_bytes and not card.evicting:
        card.evicting = True
        ledger.actions.append(do.Evict(card.uuid))
