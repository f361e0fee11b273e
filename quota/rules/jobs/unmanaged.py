"""Unmanaged memory counts for its user: in their quotas, in their turn in the queue, and in history."""

from collections import Counter

from gpuquota.quota.messages import JobRecord, ShareRecord
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Process
from gpuquota.quota.rules.state import entries
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Quota, Unmanaged, User
from gpuquota.quota.rules.state.tuning import CONTEXT_GUESS_BYTES, SHORTEST_UNMANAGED_SECONDS
from gpuquota.quota.sizes import GIB
from gpuquota.quota.text import printable
from gpuquota.quota.tree import process_name


def follow(ledger: Ledger, card: Card, before: list[Unmanaged]) -> None:
    """After a look at the card. `before` are those that it had."""
    for process in card.unmanaged.values():
        seen = process.seen
        if not (seen.computes or process.user):  # a desktop never ends, and a job would wait for it for ever
            continue
        if process.user is None and seen.uid is not None:
            process.user = entries.user_of(ledger, seen.uid, seen.user or str(seen.uid))
            process.found_at = process.counted_at = ledger.now
        process.byte_seconds += process.counted_bytes * (ledger.now - process.counted_at)
        process.counted_bytes, process.counted_at = seen.used_bytes or 0, ledger.now
        process.peak_bytes = max(process.peak_bytes, process.counted_bytes)
    for process in before:
        has_gone = card.unmanaged.get(process.seen.pid) is not process
        if has_gone and process.counted_at >= process.found_at + SHORTEST_UNMANAGED_SECONDS:
            ledger.actions += map(do.Archive, records(ledger, card, [process]))
    if before or card.unmanaged:
        count(ledger)


def count(ledger: Ledger) -> None:
    totals: Counter[User | Quota] = Counter()
    for card in ledger.cards.values():
        for process in card.unmanaged.values():
            if user := process.user:
                size_bytes = max(0, process.counted_bytes - _excused_bytes(ledger, card, process))
                totals[user] += size_bytes
                for quota in entries.quotas_for(ledger, user, process.seen.groups):
                    totals[quota] += size_bytes
    payers: list[User | Quota] = [*ledger.users.values(), *ledger.quotas.values()]
    for payer in payers:
        if payer.unmanaged_bytes != totals[payer]:
            payer.unmanaged_bytes = totals[payer]
            ledger.moved |= dict.fromkeys(ledger.cards.values())


def _excused_bytes(ledger: Ledger, card: Card, process: Unmanaged) -> int:
    """A program that has a context and then reserves its whole quota would otherwise wait for itself."""
    own = Process(process.seen.pid, process.seen.started or 0)
    jobs = (who for who in ledger.watched.get(own, ()) if isinstance(who, Job))
    is_owner = any(job.owner and job.owner.process == own for job in jobs)
    return max(card.likely_context_bytes, CONTEXT_GUESS_BYTES) * is_owner


def records(ledger: Ledger, card: Card, processes: list[Unmanaged]) -> list[JobRecord]:
    return [
        JobRecord(
            id=f"pid-{process.seen.pid}",
            name=process_name(process.seen.command),
            user=process.user.name,
            uid=process.user.uid,
            submitted_at=ledger.epoch + process.found_at,
            ended_at=ledger.epoch + process.counted_at,
            waited_seconds=0.0,
            denials=0,
            exit_status=None,
            gib_hours=process.byte_seconds / GIB / 3600,
            gpus=[ShareRecord(card.uuid, card.index, 0, 0, process.peak_bytes)],
            stopped_by=process.stopped_by,
            command=printable(" ".join(process.seen.command)),
            unmanaged=True,
        )
        for process in processes
        if process.user and process.peak_bytes
    ]
