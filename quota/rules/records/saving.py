"""Turns the ledger into records."""

import msgspec

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.records import formats
from gpuquota.quota.rules.state.ledger import Ledger, Stored
from gpuquota.quota.rules.state.model import Account, Card, Job, Member, Share, SharedBuffer, User, Waiter
from gpuquota.quota.rules.state.parking import Parking
from gpuquota.quota.rules.state.phases import Phase


def save(ledger: Ledger, thing: Stored) -> do.Store:
    record: formats.Record | None
    match thing:
        case Member():
            key = f"member/{thing.key}"
            record = _member(thing) if ledger.members.get(thing.key) is thing else None
        case Job():
            key, record = f"job/{thing.key}", None if thing.phase is Phase.ENDED else _job(thing)
        case SharedBuffer():
            lasts = thing.made_at is not None and thing.is_wanted and thing.key in ledger.buffers
            key, record = f"buffer/{thing.key}", _buffer(thing) if lasts else None
        case Card():
            key, record = f"card/{thing.uuid}", _card(thing) if thing.context_bytes else None
        case User():
            has_past = (thing.average_bytes or thing.claimed_bytes) and ledger.users.get(thing.uid) is thing
            key, record = f"user/{thing.uid}", _user(thing) if has_past else None
        case _:
            key, record = (
                formats.LAST_ID_KEY,
                formats.LastId(last_id=ledger.last_id) if ledger.last_id else None,
            )
    return do.Store(key, msgspec.json.encode(record) if record else None)


def save_all(ledger: Ledger) -> dict[str, bytes]:
    """What the store must hold."""
    tables = (ledger.cards, ledger.users, ledger.jobs, ledger.members, ledger.buffers)
    steps = [save(ledger, ledger), *(save(ledger, thing) for table in tables for thing in table.values())]
    return {step.key: step.value for step in steps if step.value}


def _card(card: Card) -> formats.Card:
    return formats.Card(uuid=card.uuid, context_bytes=card.context_bytes)


def _user(user: User) -> formats.User:
    return formats.User(
        uid=user.uid, name=user.name, average_bytes=user.average_bytes, averaged_at=user.averaged_at
    )


def _job(job: Job) -> formats.Job:
    options, owner = job.options, job.owner
    return formats.Job(
        key=job.key,
        id=job.id,
        uid=job.user.uid,
        user=job.user.name,
        name=options.name,
        limit=str(options.limit),
        request=str(options.request) if options.request else None,
        spill=str(options.spill),
        hold=options.hold,
        options={
            name: text for name, text in options.texts().items() if name not in formats.OPTIONS_WITH_FIELDS
        },
        shares={uuid: _share(share) for uuid, share in job.shares.items()},
        guests={uuid: _remains(share) for uuid, share in job.guests.items() if share.remains},
        waiters=[_waiter(waiter) for waiter in job.waiters if not waiter.wakes],  # its process will ask again
        groups=job.groups,
        token=job.token,
        command=job.command,
        submitted_at=job.submitted_at,
        branch=job.branch,
        root=job.root,
        owner=owner.process if owner else None,
        detached=bool(owner and not owner.process),
        runs_command=bool(owner and owner.runs_command),
        reserved=job.reserved,
        order=job.reserved_gpus,
        orphaned=job.phase in (Phase.ORPHANED, Phase.ORPHAN_WAITING),
        is_submitted=job.is_submitted,
        has_leave=job.has_leave,
        started_at=job.started_at,
        resized=job.resized,
        stopped_by=job.stopped_by,
        exit_status=job.exit_status,
        denials=job.denials,
        last_denial=job.last_denial,
        waited_seconds=job.waited_seconds,
        byte_seconds=job.byte_seconds,
        integrated_at=job.integrated_at,
        parking=_parking(job.parking) if job.parking else None,
        pod=job.pod,
    )


def _parking(parking: Parking) -> formats.Parking:
    return formats.Parking(
        after_seconds=parking.after_seconds,
        count=parking.count,
        parked_seconds=parking.parked_seconds,
        parked_at=parking.parked_at,
    )


def _share(share: Share) -> formats.Share:
    return formats.Share(
        limit_bytes=share.limit_bytes,
        request_bytes=share.request_bytes,
        promised_bytes=share.promised_bytes,
        peak_bytes=share.peak_bytes,
        admitted_at=share.admitted_at,
        remains=_remains(share),
        allowance_bytes=share.allowance_bytes,
        wanted_bytes=share.wanted_bytes,
    )


def _remains(share: Share) -> formats.Remains:
    return [(remains.process, remains.size_bytes, remains.since) for remains in share.remains]


def _waiter(waiter: Waiter) -> formats.Waiter:
    return formats.Waiter(
        gpus=[card.uuid for card in waiter.cards],
        count=waiter.count,
        since=waiter.since,
        wait_seconds=waiter.wait_seconds,
        reserves=waiter.reserves,
        passes=waiter.passes,
        overtakes=waiter.overtakes,
    )


def _member(member: Member) -> formats.Member:
    return formats.Member(
        job=member.job.key,
        process=member.process,
        role=member.role,
        accounts={
            uuid: _account(each)
            for uuid, each in member.accounts.items()
            if each in each.share.active or each.image
        },
        spilled=[(gpu, place, size_bytes) for (gpu, place), size_bytes in member.spilled.items()],
        is_asking=member.is_asking,
        stage=member.stage,
    )


def _account(account: Account) -> formats.Account:
    return formats.Account(
        granted_bytes=account.granted_bytes,
        counted_bytes=account.counted_bytes,
        overhead_bytes=account.fixed_bytes,
        contexts=account.contexts,
        estimated=account.estimated,
        image=account.image,
    )


def _buffer(buffer: SharedBuffer) -> formats.Buffer:
    return formats.Buffer(
        id=buffer.id,
        name=buffer.name,
        uid=buffer.user.uid,
        user=buffer.user.name,
        groups=buffer.groups,
        gpu=buffer.card.uuid,
        asked_bytes=buffer.asked_bytes,
        size_bytes=buffer.size_bytes,
        kept=buffer.kept,
        is_listed=buffer.is_listed,
        uses=[(member.key, number) for member, number in buffer.uses],
        creator=(buffer.creator[0].key, buffer.creator[1]) if buffer.creator else None,
    )
