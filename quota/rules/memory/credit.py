"""Giving credit and taking it back.

Credit is generous, since taking it back needs nobody's help. A job's only process gets all of the
request, and never asks again. Several get equal parts of what is left. A borrower gets most of
what the card has spare if nobody else may borrow there, and otherwise a part.
"""

from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Share


def grant(ledger: Ledger, account: Account, at_least_bytes: int = 0, lends: bool = True) -> None:
    """Raises the account's credit to a figure that the caller has found room for, and adds some."""
    share = account.share
    granted_bytes = max(account.granted_bytes, at_least_bytes)
    counted_bytes = max(account.counted_bytes, at_least_bytes)
    # With ballast, unspent credit would be memory that the ballast does not keep.
    if not (share.ballast or share.frozen):
        charged_bytes = share.charged_bytes + counted_bytes - account.counted_bytes
        spare_bytes = share.promised_bytes - charged_bytes
        if spare_bytes < 0 and at_least_bytes and lends:
            spare_bytes = min(share.limit_bytes - charged_bytes, _loan_bytes(share, charged_bytes))
        granted_bytes = counted_bytes = counted_bytes + max(0, spare_bytes) // len(share.active)
    account.granted_bytes, account.counted_bytes = granted_bytes, counted_bytes
    ledger.update(account)


def _loan_bytes(share: Share, charged_bytes: int) -> int:
    """Its part of what is left to borrow once it is charged that much."""
    room_bytes = min(room.on_card(share.job, share.card), room.in_quotas(share.job))
    lendable_bytes = room_bytes - (charged_bytes - share.claim_bytes)
    rivals = len(share.card.may_borrow) - 1
    return lendable_bytes // (2 + rivals) if rivals > 0 else lendable_bytes * 7 // 8


def take_back(ledger: Ledger, account: Account) -> None:
    """Cuts an account's credit to what it has spent. A silent one keeps all of it."""
    if not account.has_row:
        return
    ledger.read(account)  # its peak is believed only up to the grant that it had
    held_bytes = ledger.take_back(account)
    if held_bytes < account.counted_bytes:
        account.counted_bytes = held_bytes
        account.granted_bytes = min(account.granted_bytes, held_bytes)
        account.written = None
        ledger.update(account)


def collect(ledger: Ledger, share: Share) -> None:
    """Takes back all of a share's unspent credit.

    If it still holds more than it may, it is frozen: what it frees, it cannot spend again.
    """
    for account in share.active:
        take_back(ledger, account)
    excess_bytes = share.charged_bytes - room.ceiling_bytes(share)
    share.frozen = excess_bytes > 0
    for account in share.active:
        granted_bytes = account.counted_bytes
        if share.frozen:
            # With siblings, no figure is safe: one could spend while another still holds too much.
            granted_bytes = max(0, granted_bytes - excess_bytes) if len(share.active) == 1 else 0
        if account.has_row and granted_bytes != account.granted_bytes:
            account.granted_bytes = granted_bytes
            ledger.update(account)

    is_over = share.admitted and share.charged_bytes > share.limit_bytes and not share.job.is_parked
    was_over, share.over_limit = share.over_limit, is_over
    if share.over_limit and not was_over:
        text = f"{wording.named(share.job)} is {wording.over_limit(share, ledger.used_bytes(share))}"
        ledger.publish("over_limit", share.job, text, share.card, share.charged_bytes - share.limit_bytes)


def collect_borrowed(ledger: Ledger) -> None:
    for share in list(ledger.borrowers):
        collect(ledger, share)


def page_figures(share: Share) -> tuple[int, int, int, int]:
    """`wire.Share`'s limit, reach, fixed and request."""
    in_rows_bytes = share.in_rows_bytes
    if len(share.active) == 1 and (only := next(iter(share.active))).has_row:
        in_rows_bytes = only.counted_bytes  # even if frozen, its row shows what it frees at once
    fixed_bytes = share.charged_bytes - in_rows_bytes - share.allowed_bytes
    reach_bytes = max(0, room.reach_bytes(share) - share.allowance_bytes)
    return share.stated_limit_bytes, reach_bytes, fixed_bytes, share.stated_request_bytes
