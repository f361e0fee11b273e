"""Rows in the broker's own terms, for the jobs that it does not have."""

import functools
import os
import time

import msgspec

from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import launch, logout, rows, store
from gpuquota.clients.queue.rows import Row
from gpuquota.quota import messages
from gpuquota.quota.errors import Error
from gpuquota.quota.options import Options

IN_LINE = "waiting for its turn, behind your earlier jobs"


def waiting(folder: str, rendezvous: Rendezvous, status: messages.Status | None) -> list[messages.JobStatus]:
    trouble = _resume(folder, rendezvous)
    with store.reading(folder) as queue:
        columns = "id, name, command, options, queued_at, blockers"
        found = queue.execute(
            f"SELECT {columns} FROM jobs WHERE state = 'waiting' ORDER BY rank, id"
        ).fetchall()
        firsts = dict(queue.execute("SELECT job, min(first) FROM needs GROUP BY job"))
    known = {job.id for job in status.jobs if job.submitted} if status else set()
    user, now = logout.user_name(), time.time()
    reason = f"waiting for your runner: {trouble}" if trouble else IN_LINE
    shares = functools.cache(lambda text: shares_of(rows.read(text), status.gpus if status else []))
    return [
        messages.JobStatus(
            id=str(job_id),
            name=name,
            user=user,
            state="waiting",
            reason=after(firsts.get(job_id), blockers) if blockers else reason,
            pids=[],
            denials=0,
            idle_seconds=None,
            gpus=shares(options),
            command=command,
            age_seconds=max(0, int(now - queued_at)),
            priority=rows.read(options).priority,
            submitted=True,
        )
        for job_id, name, command, options, queued_at, blockers in found
        if str(job_id) not in known
    ]


def _resume(folder: str, rendezvous: Rendezvous) -> str | None:
    """Whoever looks at the queue after a restart wants it to go on. Returns what keeps it from that."""
    with store.reading(folder) as queue:
        if not queue.has_work():
            return None
    try:
        launch.wake(folder, rendezvous, b"")
    except Error as error:
        return str(error)
    return launch.trouble(folder)


def after(first: int | None, blockers: int) -> str:
    others = f" and {blockers - 1} more" if blockers > 1 else ""
    return f"waiting for job {first}{others} to succeed"


def shares_of(options: Options, gpus: list[messages.GpuStatus]) -> list[messages.ShareStatus]:
    """What it asks for, on the first cards that it could have. Only the broker knows a default or `auto`."""
    if "limit" not in options or options.limit.is_auto:
        return []
    named = [gpu for gpu in gpus if any(each in (str(gpu.index), gpu.uuid) for each in options.device)]
    size = options.request or options.limit
    fitting = sorted(gpus, key=lambda gpu: size.of(gpu.capacity_bytes) > gpu.capacity_bytes)
    return [
        messages.ShareStatus(
            gpu.uuid, options.limit.of(gpu.capacity_bytes), size.of(gpu.capacity_bytes), 0, 0, 0, 0, gpu.index
        )
        for gpu in named or fitting[: options.gpus or 1]
    ]


def with_ended(
    folder: str,
    rendezvous: Rendezvous,
    records: list[messages.JobRecord],
    since: float | None,
    until: float | None,
) -> list[messages.JobRecord]:
    _resume(folder, rendezvous)
    with store.reading(folder) as queue:
        ended = {str(row.id): row for row in queue.select("state = 'ended'")}
    uid, user = os.geteuid(), logout.user_name()
    merged, told = [], set()
    for record in records:
        row = ended.get(record.id) if record.uid == uid else None
        # The last attempt's. The broker was away when it ended, if it has no exit status.
        if row and row.started_at is not None and record.ended_at >= row.started_at:
            told.add(record.id)
            if record.exit_status is None and not record.running:
                record = msgspec.structs.replace(
                    record, exit_status=row.exit_status, stopped_by=record.stopped_by or row.stopped_by
                )
        merged.append(record)
    for job_id, row in ended.items():
        ended_at = row.ended_at or 0.0
        if job_id not in told and ended_at >= (since or 0.0) and (until is None or ended_at < until):
            merged.append(_record(row, uid, user))
    return sorted(merged, key=lambda record: record.ended_at)


def _record(row: Row, uid: int, user: str) -> messages.JobRecord:
    ended_at = row.ended_at or 0.0
    return messages.JobRecord(
        id=str(row.id),
        name=row.name,
        user=user,
        uid=uid,
        submitted_at=row.queued_at,
        ended_at=ended_at,
        waited_seconds=max(0.0, (row.started_at or ended_at) - row.queued_at),
        denials=0,
        exit_status=125 if row.problem else row.exit_status,
        gib_hours=0.0,
        gpus=[],
        stopped_by=row.stopped_by,
        command=row.command,
    )
