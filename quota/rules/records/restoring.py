"""Makes the ledger again from the last broker's records."""

from typing import TypeVar

import msgspec

from gpuquota.quota.errors import Error
from gpuquota.quota.options import OPTIONS, Options
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import HOST, Restore
from gpuquota.quota.rules.jobs import joining, lifecycle, members
from gpuquota.quota.rules.memory import buffers, hold, spill
from gpuquota.quota.rules.records import formats
from gpuquota.quota.rules.state import entries
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import (
    NEVER,
    Card,
    Job,
    Owner,
    Remains,
    Share,
    SharedBuffer,
    Waiter,
)
from gpuquota.quota.rules.state.parking import Parking
from gpuquota.quota.text import printable

T = TypeVar("T")


def restore(ledger: Ledger, event: Restore) -> None:
    loaders = {
        formats.LAST_ID_KEY: _load_last_id,
        "card": _load_card,
        "job": _load_job,
        "member": _load_member,
        "buffer": _load_buffer,
        "user": _load_user,  # last, since entering the claims has moved the averages
    }
    for kind, load in loaders.items():
        for key, data in event.records.items():
            if key.partition("/")[0] != kind:
                continue
            ledger.turn.serving = key
            try:
                load(ledger, data)
            except (Error, ValueError, RecursionError, msgspec.DecodeError) as error:
                ledger.actions.append(do.Log(printable(f"the stored record {key} is dropped: {error}")))
                ledger.actions.append(do.Store(key, None))
    ledger.turn.serving = None
    ledger.jobs = dict(sorted(ledger.jobs.items(), key=lambda item: int(item[1].id)))
    for card in ledger.cards.values():
        card.remains.sort(key=lambda remains: remains.since)
    for job in list(ledger.jobs.values()):
        lifecycle.tidy(ledger, job)
    ledger.unsettled = True


def _decode(data: bytes, kind: type[T]) -> T:
    version = msgspec.json.decode(data, type=formats.Record).version
    if version != formats.VERSION:
        raise Error(f"it is of version {version}, and this broker reads version {formats.VERSION}")
    return msgspec.json.decode(data, type=kind)


def _load_last_id(ledger: Ledger, data: bytes) -> None:
    ledger.last_id = _decode(data, formats.LastId).last_id
    ledger.unsaved[ledger] = None


def _load_card(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, formats.Card)
    if record.uuid in ledger.cards:
        card = ledger.cards[record.uuid]
        card.context_bytes, ledger.unsaved[card] = record.context_bytes, None


def _load_user(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, formats.User)
    user = entries.user_of(ledger, record.uid, record.name)
    user.average_bytes, user.averaged_at = record.average_bytes, record.averaged_at
    ledger.unsaved[user] = None


def _load_job(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, formats.Job)
    # A later release's option is no reason to lose a running job.
    texts = {name: text for name, text in record.options.items() if name in OPTIONS}
    texts |= {"limit": record.limit, "spill": record.spill} | (
        {"request": record.request} if record.request else {}
    )
    options = Options.parse(texts).replace(name=record.name, hold=record.hold)
    user = entries.user_of(ledger, record.uid, record.user)
    job = Job(
        key=record.key,
        id=record.id,
        user=user,
        groups=record.groups,
        token=record.token,
        options=options,
        command=record.command,
        submitted_at=record.submitted_at,
        branch=record.branch,
        reserved=record.reserved,
        reserved_gpus=[uuid for uuid in record.order if uuid in record.shares and uuid in ledger.cards],
        stopped_by=record.stopped_by,
        is_submitted=record.is_submitted,
        pod=record.pod,
        has_leave=record.has_leave,
        started_at=record.started_at,
        resized=record.resized,
        exit_status=record.exit_status,
        denials=record.denials,
        last_denial=record.last_denial,
        waited_seconds=record.waited_seconds,
    )
    job.quotas = entries.quotas_of(ledger, job)
    if record.parking:
        job.parking = Parking(**msgspec.structs.asdict(record.parking))
        ledger.tend(job)
    owner = Owner(record.owner, record.runs_command) if record.owner or record.detached else None
    lifecycle.reenter(ledger, job, record.root, owner, record.orphaned)
    for uuid, stored in record.shares.items():
        if uuid in ledger.cards:
            _load_share(ledger, job, ledger.cards[uuid], stored)
    for uuid in [uuid for uuid in record.guests if uuid in ledger.cards]:
        _load_remains(ledger, spill.guest_share(job, ledger.cards[uuid]), record.guests[uuid])
    # The claims were held all along, and are entered only now.
    job.byte_seconds, job.integrated_at = record.byte_seconds, record.integrated_at
    for place in record.waiters:
        _load_waiter(ledger, job, place)
    if job.owner and not (job.reserved_gpus or job.waiters):  # it will ask again, and be told
        lifecycle.turn_away(ledger, job, Error("its GPUs have gone"))
    if job.pod and job.owner and job.reserved_gpus:
        lifecycle.resume_pod(ledger, job, job.pod)  # the last broker may have lacked one of its cards
        ledger.actions.append(do.OpenClaimFolder(job.pod.uid))


def _load_waiter(ledger: Ledger, job: Job, stored: formats.Waiter) -> None:
    known = ledger.cards if stored.reserves else job.shares
    waiter = Waiter(
        job=job,
        cards=[ledger.cards[uuid] for uuid in stored.gpus if uuid in known],
        count=stored.count,
        since=stored.since,
        wait_seconds=stored.wait_seconds,
        reserves=stored.reserves,
        passes=stored.passes,
        overtakes=stored.overtakes,
    )
    if len(waiter.cards) >= waiter.count:
        lifecycle.enqueue(ledger, waiter)


def _load_share(ledger: Ledger, job: Job, card: Card, stored: formats.Share) -> None:
    share = entries.share_of(ledger, job, card)
    share.limit_bytes, share.request_bytes = stored.limit_bytes, stored.request_bytes
    share.promised_bytes, share.peak_bytes = stored.promised_bytes, stored.peak_bytes
    share.admitted_at, share.allowance_bytes = stored.admitted_at, stored.allowance_bytes
    share.wanted_bytes = stored.wanted_bytes
    if job.started_at is None:  # the first release did not store it
        job.started_at = stored.admitted_at
    _load_remains(ledger, share, stored.remains)
    if job.options.hold and share.admitted and card.uuid in job.reserved_gpus:
        hold.begin(ledger, share)


def _load_remains(ledger: Ledger, share: Share, stored: formats.Remains) -> None:
    share.remains = [Remains(share, *each) for each in stored]
    share.card.remains += share.remains
    share.charged_bytes = sum(remains.size_bytes for remains in share.remains)
    ledger.recount(share)


def _load_member(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, formats.Member)
    job = ledger.jobs.get(record.job)
    if job is None:
        raise Error("its job is not stored")
    member = joining.member_of(ledger, job, record.process, record.role)
    member.is_asking, member.stage = record.is_asking, record.stage
    integral = job.byte_seconds, job.integrated_at
    for uuid, stored in record.accounts.items():
        if uuid in job.shares:
            account = members.account_of(member, job.shares[uuid])
            account.granted_bytes, account.counted_bytes = stored.granted_bytes, stored.counted_bytes
            account.overhead_bytes, account.contexts = stored.overhead_bytes, stored.contexts
            account.estimated, account.image = stored.estimated, stored.image
            if not stored.image or stored.counted_bytes or stored.overhead_bytes:
                account.share.active[account] = None
            ledger.update(account)
    for gpu, place, size_bytes in record.spilled:
        if place == HOST or place in ledger.cards:
            spill.record(ledger, member, gpu, place, size_bytes)
    job.byte_seconds, job.integrated_at = integral


def _load_buffer(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, formats.Buffer)
    uses = {(key, number): ledger.members[key] for key, number in record.uses if key in ledger.members}
    if not uses or record.gpu not in ledger.cards or (record.creator and record.creator not in uses):
        raise Error(f'buffer "{record.name}" of {record.user} ended with the last broker, as no job used it')
    buffer = SharedBuffer(
        id=record.id,
        name=record.name,
        user=entries.user_of(ledger, record.uid, record.user),
        groups=record.groups,
        card=ledger.cards[record.gpu],
        asked_bytes=record.asked_bytes,
        size_bytes=record.size_bytes,
        kept=record.kept,
        is_listed=record.is_listed,
        made_at=NEVER,
    )
    buffer.quotas = entries.quotas_of(ledger, buffer)
    buffer.creator = (uses[record.creator], record.creator[1]) if record.creator else None
    buffers.enter(ledger, buffer)
    for (_, number), member in uses.items():
        buffers.use(ledger, buffer, member, number)
