"""What a user has and is using, for `quota` and `history`. Nothing here changes a job."""

from msgspec.structs import replace

from gpuquota.quota import claims
from gpuquota.quota import messages as say
from gpuquota.quota.rules.inputs import Peer
from gpuquota.quota.rules.jobs import lifecycle, unmanaged
from gpuquota.quota.rules.memory import credit
from gpuquota.quota.rules.state import entries
from gpuquota.quota.rules.state.ledger import Ledger


def user_status(ledger: Ledger, peer: Peer) -> say.UserStatus:
    credit.collect_borrowed(ledger)  # unspent credit is no use
    config, user = ledger.config, entries.user_of(ledger, peer.uid, peer.user)
    shared_bytes = sum(buffer.size_bytes for buffer in user.buffers)
    parts = _claimed_bytes(ledger, user.name) - shared_bytes, shared_bytes, user.unmanaged_bytes
    quotas = [say.QuotaStatus("user", user.name, config.quota_bytes_of(user.name), sum(parts), *parts)]
    for quota in entries.quotas_for(ledger, user, peer.groups):
        kind, _, name = quota.label.partition(" ")
        if kind == "group":
            shared_bytes = sum(each.size_bytes for each in ledger.buffers.values() if quota in each.quotas)
            parts = quota.claimed_bytes - shared_bytes, shared_bytes, quota.unmanaged_bytes
            quotas.append(say.QuotaStatus("group", name, quota.size_bytes, sum(parts), *parts))
    if config.is_admin(peer.uid, peer.user):
        for name, quota_bytes in config.namespace_quota_bytes.items():
            used_bytes = _claimed_bytes(ledger, claims.user_name(name))
            quotas.append(say.QuotaStatus("namespace", name, quota_bytes, used_bytes, used_bytes, 0, 0))
    leave = config.leaves.get(user.name)
    return say.UserStatus(
        user=user.name,
        quotas=quotas,
        running_jobs=sum(not job.waiters for job in user.jobs),
        waiting_jobs=sum(bool(job.waiters) for job in user.jobs),
        high_until=leave.last_day if leave and leave.holds_at(ledger.epoch + ledger.now) else None,
        defaults=config.defaults_of(user.name).texts(),
    )


def _claimed_bytes(ledger: Ledger, name: str) -> int:
    """A namespace is many users of one name."""
    return sum(user.claimed_bytes for user in ledger.users.values() if user.name == name)


def running(ledger: Ledger, uid: int, is_admin: bool) -> list[say.JobRecord]:
    jobs = [job for job in ledger.jobs.values() if job.started_at is not None]
    records = [lifecycle.record(ledger, ledger.read_job(job)) for job in jobs]
    for card in ledger.cards.values():
        records += unmanaged.records(ledger, card, list(card.unmanaged.values()))
    return [
        replace(record, running=True, command=record.command if is_admin or record.uid == uid else None)
        for record in records
    ]
