"""Finds the ledger's entry for a user, a quota or a share, and makes it if there is none."""

from gpuquota.quota import claims
from gpuquota.quota.rules.state import room
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Quota, Share, SharedBuffer, User
from gpuquota.quota.text import MAX_NAME_CHARS, printable


def user_of(ledger: Ledger, uid: int, name: str) -> User:
    if uid not in ledger.users:
        ledger.users[uid] = User(uid, printable(name, MAX_NAME_CHARS), averaged_at=ledger.now)
    return ledger.users[uid]


def quotas_of(ledger: Ledger, payer: Job | SharedBuffer) -> list[Quota]:
    return quotas_for(ledger, payer.user, payer.groups)


def quotas_for(ledger: Ledger, user: User, groups: tuple[str, ...]) -> list[Quota]:
    config, name = ledger.config, user.name
    namespace = claims.namespace_of(name)
    sizes = {f"namespace {namespace}" if namespace else f"user {name}": config.quota_bytes_of(name)}
    sizes |= {f"group {printable(group)}": config.group_quota_bytes.get(group) for group in groups}
    return [
        ledger.quotas.setdefault(label, Quota(label, quota_bytes))
        for label, quota_bytes in sizes.items()
        if quota_bytes is not None
    ]


def share_of(ledger: Ledger, job: Job, card: Card) -> Share:
    if card.uuid not in job.shares:
        share = job.shares[card.uuid] = Share(job, card, 0, 0, reservation=room.reservation_of(job, card))
        card.shares[share] = None
        set_sizes(ledger, share)
    return job.shares[card.uuid]


def set_sizes(ledger: Ledger, share: Share, spare_bytes: int | None = None) -> None:
    """Turns the job's options into bytes. `max` asks for its claim and `spare_bytes`."""
    job, card = share.job, share.card
    share.allowance_bytes *= share.admitted
    limit_bytes = room.limit_bytes(job.options, card)
    # An observer has a share even of a card that is too small for the job.
    share.limit_bytes = min(limit_bytes, card.usable_bytes or limit_bytes) + share.allowance_bytes
    request_bytes = room.least_request_bytes(job.options, card) + share.allowance_bytes
    if room.takes_available(job.options):
        if spare_bytes is None:
            spare_bytes = min(room.on_card(job, card), room.in_quotas(job))
        request_bytes = max(request_bytes, share.claim_bytes + spare_bytes)
    share.request_bytes = min(request_bytes, share.limit_bytes)
    ledger.unsaved[job] = None
    ledger.recount(share)
