"""What becomes of a job when an attempt has ended: it is over, or waits again, perhaps with more memory."""

import contextlib
import os
import time

from gpuquota.clients.queue import place, rows
from gpuquota.clients.queue.rows import WAITING, Row
from gpuquota.clients.queue.store import Store
from gpuquota.quota import messages
from gpuquota.quota.options import Options
from gpuquota.quota.sizes import Size, advised_limit_bytes

_OVERLAP_SECONDS = 0.001


def note(folder: str, row: Row, text: str) -> None:
    """Adds a line of ours to the job's log, if the disk has room."""
    with contextlib.suppress(OSError), open(open_log(folder, row), "wb") as log:
        log.write(f"gpuquota: {text}\n".encode())


def open_log(folder: str, row: Row) -> int:
    path = place.log_path(folder, row.id)
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def conclude(
    store: Store, row: Row, exit_status: int | None, record: messages.JobRecord | None, upset: str | None
) -> str | None:
    """Returns a line for the log. `upset` is what interrupted the attempt, through no fault of its own."""
    options = rows.read(row.options)
    stopped_by = row.stopped_by or (record and record.stopped_by)
    if record is None and not upset and exit_status != 0 and options.time_limit:
        is_late = time.time() - (row.started_at or 0) >= options.time_limit
        stopped_by = stopped_by or ("its time limit" if is_late else None)
    row.exit_status, row.stopped_by = exit_status, stopped_by or upset
    told = f"{row.named} {row.outcome}"
    if stopped_by or (exit_status == 0 and not upset) or row.attempts > row.retries:
        store.end(row, exit_status=exit_status, stopped_by=row.stopped_by)
        return f"{told}." if upset else None
    larger = _larger(options, record, store.setting(row).most_limit_bytes) if record else options
    store.set_options(row, larger)
    # History knows an attempt by its having begun to wait before the last one ended.
    queued_at = (record.ended_at if record else time.time()) - _OVERLAP_SECONDS
    store.update(row, state=WAITING, queued_at=queued_at, deadline=None)
    store.update(row, started_at=None, exit_status=None, stopped_by=None)
    changes = [
        key for key in ("limit", "request") if getattr(larger, key) not in (None, getattr(options, key))
    ]
    sizes = "".join(f", with a {key} of {getattr(larger, key)}" for key in changes[:1])
    return f"{told}. It will be tried again ({row.attempts} of {row.retries}){sizes}."


def _larger(options: Options, record: messages.JobRecord, most_bytes: int) -> Options:
    if not (record.denials and record.gpus):
        return options
    share = max(record.gpus, key=lambda share: (share.wanted_bytes, share.peak_bytes))
    borrows = share.request_bytes < share.limit_bytes
    if borrows and share.wanted_bytes <= share.limit_bytes:  # it was within its limit, and found no room
        request_bytes = min(share.limit_bytes, most_bytes)
        return options.replace(limit=Size(share.limit_bytes), request=Size(request_bytes))
    # The block that was denied is seldom its last, so a step to just that would spend a retry on each.
    limit_bytes = max(
        advised_limit_bytes(share.wanted_bytes, most_bytes), min(2 * share.limit_bytes, most_bytes)
    )
    if limit_bytes <= share.limit_bytes:
        return options
    return options.replace(limit=Size(limit_bytes), request=Size(share.request_bytes) if borrows else None)
