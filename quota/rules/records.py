"""What is stored for the next broker: one small JSON record for each card, user, job, member and buffer.

Fields may be added within a version, with defaults. Times are on the clock of `now`, which holds for
as long as the machine is up, as do the processes.
"""

from typing import Annotated, TypeVar

import msgspec

from gpuquota.quota.errors import Error
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import HOST, Process, Restore
from gpuquota.quota.rules.jobs import admission, joining, lifecycle, members
from gpuquota.quota.rules.memory import buffers, hold, spill
from gpuquota.quota.rules.state import entries
from gpuquota.quota.rules.state.ledger import Ledger, Stored
from gpuquota.quota.rules.state.model import (
    NEVER,
    Card,
    Job,
    Member,
    Remains,
    Role,
    Share,
    SharedBuffer,
    User,
    Waiter,
)
from gpuquota.quota.settings import NO_SPILL, Settings, parse_spill
from gpuquota.quota.sizes import parse_size
from gpuquota.quota.text import printable

VERSION = 1
LAST_ID_KEY = "last_id"

Count = Annotated[int, msgspec.Meta(ge=0)]
T = TypeVar("T")


class _Record(msgspec.Struct, kw_only=True):
    version: int = VERSION


class _LastId(_Record):
    last_id: Count


class _Card(_Record):
    uuid: str
    context_bytes: Count | None


class _User(_Record):
    uid: int
    name: str
    average_bytes: float
    averaged_at: float


_Remains = list[tuple[Process, Count, float]]


class _Share(msgspec.Struct):
    limit_bytes: Count
    request_bytes: Count
    promised_bytes: Count
    peak_bytes: Count
    admitted_at: float | None
    remains: _Remains


class _Waiter(msgspec.Struct):
    gpus: list[str]
    count: Annotated[int, msgspec.Meta(ge=1)]
    since: float
    wait_seconds: float | None
    reserves: bool
    passes: int
    overtakes: int


class _Job(_Record):
    key: str
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}\Z")]
    uid: int
    user: str
    name: Annotated[str, msgspec.Meta(min_length=1)]
    limit: str
    request: str | None
    shares: dict[str, _Share]
    waiters: list[_Waiter]
    groups: tuple[str, ...]
    token: str
    command: str
    submitted_at: float
    branch: str
    root: Process | None
    owner: Process | None
    reserved: bool
    runs_command: bool
    hold: bool
    order: list[str]
    orphaned: bool
    resized: bool
    stopped_by: str | None
    exit_status: int | None
    denials: int
    last_denial: str | None
    waited_seconds: float
    byte_seconds: float
    integrated_at: float
    spill: str = ""
    guests: dict[str, _Remains] = {}


_FIELDS = _Job.__struct_fields__
_AS_IN_JOB = _FIELDS[_FIELDS.index("groups") : _FIELDS.index("spill")]


class _Account(msgspec.Struct):
    granted_bytes: Count
    counted_bytes: Count
    overhead_bytes: Count
    contexts: Count
    estimated: bool


class _Member(_Record):
    job: str
    process: Process
    role: Role
    accounts: dict[str, _Account]
    spilled: list[tuple[str, str, Count]] = []  # from which GPU, to which place


class _Buffer(_Record):
    id: Count
    name: str
    uid: int
    user: str
    groups: tuple[str, ...]
    gpu: str
    asked_bytes: Count
    size_bytes: Count
    kept: bool
    is_listed: bool
    uses: list[tuple[str, int]]  # by member
    creator: tuple[str, int] | None


def save(ledger: Ledger, thing: Stored) -> do.Store:
    record: _Record | None
    match thing:
        case Member():
            key = f"member/{thing.key}"
            record = _member(thing) if ledger.members.get(thing.key) is thing else None
        case Job():
            key, record = f"job/{thing.key}", _job(thing) if thing.key in ledger.jobs else None
        case SharedBuffer():
            lasts = thing.made_at is not None and thing.is_wanted and thing.key in ledger.buffers
            key, record = f"buffer/{thing.key}", _buffer(thing) if lasts else None
        case Card():
            key, record = f"card/{thing.uuid}", _Card(thing.uuid, thing.context_bytes)
        case _:
            key, record = f"user/{thing.uid}", _user(thing)
    return do.Store(key, msgspec.json.encode(record) if record else None)


def save_last_id(ledger: Ledger) -> do.Store:
    return do.Store(LAST_ID_KEY, msgspec.json.encode(_LastId(ledger.last_id)))


def _buffer(buffer: SharedBuffer) -> _Buffer:
    return _Buffer(
        *(buffer.id, buffer.name, buffer.user.uid, buffer.user.name, buffer.groups, buffer.card.uuid),
        *(buffer.asked_bytes, buffer.size_bytes, buffer.kept, buffer.is_listed),
        [(member.key, number) for member, number in buffer.uses],
        (buffer.creator[0].key, buffer.creator[1]) if buffer.creator else None,
    )


def _user(user: User) -> _User:
    return _User(user.uid, user.name, user.average_bytes, user.averaged_at)


def _member(member: Member) -> _Member:
    accounts = {
        uuid: _Account(a.granted_bytes, a.counted_bytes, a.fixed_bytes, a.contexts, a.estimated)
        for uuid, a in member.accounts.items()
        if a in a.share.active
    }
    spilled = [(gpu, place, size_bytes) for (gpu, place), size_bytes in member.spilled.items()]
    return _Member(member.job.key, member.process, member.role, accounts, spilled)


def _remains(share: Share) -> _Remains:
    return [(remains.process, remains.size_bytes, remains.since) for remains in share.remains]


def _job(job: Job) -> _Job:
    shares = {
        uuid: _Share(
            *(share.limit_bytes, share.request_bytes, share.promised_bytes, share.peak_bytes),
            share.admitted_at,
            _remains(share),
        )
        for uuid, share in job.shares.items()
    }
    waiters = [
        _Waiter(
            [card.uuid for card in w.cards],
            w.count,
            w.since,
            w.wait_seconds,
            w.reserves,
            w.passes,
            w.overtakes,
        )
        for w in job.waiters
    ]
    limit, request = str(job.settings.limit), str(job.settings.request) if job.settings.request else None
    same = {name: getattr(job, name) for name in _AS_IN_JOB}
    same["spill"] = str(job.settings.spill)
    same["guests"] = {uuid: _remains(share) for uuid, share in job.guests.items()}
    return _Job(
        job.key, job.id, job.user.uid, job.user.name, job.name, limit, request, shares, waiters, **same
    )


def restore(ledger: Ledger, event: Restore) -> None:
    loaders = {
        LAST_ID_KEY: _load_last_id,
        "card": _load_card,
        "user": _load_user,
        "job": _load_job,
        "member": _load_member,
        "buffer": _load_buffer,
    }
    for kind, load in loaders.items():
        for key, data in event.records.items():
            if key.partition("/")[0] != kind:
                continue
            try:
                load(ledger, data)
            except (Error, ValueError, RecursionError, msgspec.DecodeError) as error:
                ledger.actions.append(do.Log(printable(f"the stored record {key} is dropped: {error}")))
                ledger.actions.append(do.Store(key, None))
    ledger.jobs = dict(sorted(ledger.jobs.items(), key=lambda item: int(item[1].id)))
    for card in ledger.cards.values():
        card.remains.sort(key=lambda remains: remains.since)
    for job in list(ledger.jobs.values()):
        lifecycle.tidy(ledger, job)
    ledger.stirred = True


def _decode(data: bytes, kind: type[T]) -> T:
    version = msgspec.json.decode(data, type=_Record).version
    if version != VERSION:
        raise Error(f"it is of version {version}, and this broker reads version {VERSION}")
    return msgspec.json.decode(data, type=kind)


def _load_last_id(ledger: Ledger, data: bytes) -> None:
    ledger.last_id = _decode(data, _LastId).last_id


def _load_card(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, _Card)
    if record.uuid in ledger.cards:
        ledger.cards[record.uuid].context_bytes = record.context_bytes


def _load_user(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, _User)
    user = entries.user_of(ledger, record.uid, record.name)
    user.average_bytes, user.averaged_at = record.average_bytes, record.averaged_at


def _load_job(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, _Job)
    settings = Settings(
        record.name,
        parse_size(record.limit),
        parse_size(record.request) if record.request else None,
        parse_spill(record.spill) if record.spill else NO_SPILL,
    )
    user = entries.user_of(ledger, record.uid, record.user)
    job = Job(record.key, record.id, user, settings=settings, **{n: getattr(record, n) for n in _AS_IN_JOB})
    job.budgets = entries.budgets_of(ledger, job)
    lifecycle.enter(ledger, job)
    for uuid, stored in record.shares.items():
        if uuid in ledger.cards:
            _load_share(ledger, job, ledger.cards[uuid], stored)
    for uuid in [uuid for uuid in record.guests if uuid in ledger.cards]:
        _load_remains(ledger, spill.guest_share(job, ledger.cards[uuid]), record.guests[uuid])
    job.order = [uuid for uuid in job.order if uuid in job.shares]
    # The claims were held all along, and are entered only now.
    job.byte_seconds, job.integrated_at = record.byte_seconds, record.integrated_at
    for place in record.waiters:
        known = ledger.cards if place.reserves else job.shares
        cards = [ledger.cards[uuid] for uuid in place.gpus if uuid in known]
        if len(cards) >= place.count:
            counts = place.passes, place.overtakes
            admission.enqueue(
                ledger,
                Waiter(job, cards, place.count, place.since, place.wait_seconds, place.reserves, *counts),
            )
    if job.owner and not (job.order or job.waiters):  # its GPUs have gone: it will ask again, and be told
        lifecycle.set_kin(ledger, job, job.root, None)


def _load_share(ledger: Ledger, job: Job, card: Card, stored: _Share) -> None:
    share = entries.share_of(ledger, job, card)
    share.limit_bytes, share.request_bytes = stored.limit_bytes, stored.request_bytes
    share.promised_bytes, share.peak_bytes = stored.promised_bytes, stored.peak_bytes
    share.admitted_at = stored.admitted_at
    _load_remains(ledger, share, stored.remains)
    if job.hold and share.admitted and card.uuid in job.order:
        hold.begin(ledger, share)


def _load_remains(ledger: Ledger, share: Share, stored: _Remains) -> None:
    share.remains = [Remains(share, *each) for each in stored]
    share.card.remains += share.remains
    share.charged_bytes = sum(remains.size_bytes for remains in share.remains)
    ledger.recount(share)


def _load_member(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, _Member)
    job = ledger.jobs.get(record.job)
    if job is None:
        raise Error("its job is not stored")
    member = joining.member_of(ledger, job, record.process, record.role)
    for uuid, stored in record.accounts.items():
        if uuid in job.shares:
            account = members.account_of(member, job.shares[uuid])
            account.granted_bytes, account.counted_bytes = stored.granted_bytes, stored.counted_bytes
            account.overhead_bytes, account.contexts = stored.overhead_bytes, stored.contexts
            account.estimated = stored.estimated
            account.share.active[account] = None
            ledger.update(account)
    for gpu, place, size_bytes in record.spilled:
        if place == HOST or place in ledger.cards:
            spill.record(ledger, member, gpu, place, size_bytes)


def _load_buffer(ledger: Ledger, data: bytes) -> None:
    record = _decode(data, _Buffer)
    uses = {(key, number): ledger.members[key] for key, number in record.uses if key in ledger.members}
    if not uses or record.gpu not in ledger.cards or (record.creator and record.creator not in uses):
        raise Error(f'buffer "{record.name}" of {record.user} ended with the last broker, as no job used it')
    user, card = entries.user_of(ledger, record.uid, record.user), ledger.cards[record.gpu]
    sizes = record.asked_bytes, record.size_bytes
    buffer = SharedBuffer(record.id, record.name, user, record.groups, card, *sizes, record.kept)
    buffer.budgets, buffer.is_listed, buffer.made_at = (
        entries.budgets_of(ledger, buffer),
        record.is_listed,
        NEVER,
    )
    buffer.creator = (uses[record.creator], record.creator[1]) if record.creator else None
    buffers.enter(ledger, buffer)
    for (_, number), member in uses.items():
        buffers.use(ledger, buffer, member, number)
