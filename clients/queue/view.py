"""What `status`, `top` and `history` learn from the caller's queue. With no queue it costs one `stat`."""

import os

from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import place
from gpuquota.quota import messages


def waiting(rendezvous: Rendezvous, status: messages.Status | None = None) -> list[messages.JobStatus]:
    """The caller's submitted jobs that wait and are not in `status`, in the order of their turns."""
    if not place.has_store(folder := place.folder_for(rendezvous)):
        return []
    from gpuquota.clients.queue import reports

    return reports.waiting(folder, rendezvous, status)


def with_ended(
    rendezvous: Rendezvous, records: list[messages.JobRecord], since: float | None, until: float | None
) -> list[messages.JobRecord]:
    """The broker's `records` and the caller's submitted jobs that they lack, oldest first."""
    if not place.has_store(folder := place.folder_for(rendezvous)):
        return records
    from gpuquota.clients.queue import reports

    return reports.with_ended(folder, rendezvous, records, since, until)


def log_tail(rendezvous: Rendezvous, job_id: str, max_bytes: int = 64 << 10) -> str | None:
    """The end of the job's log, with its control characters. None if the caller has no such log."""
    if not (job_id.isascii() and job_id.isdecimal()):
        return None
    try:
        with open(place.log_path(place.folder_for(rendezvous), int(job_id)), "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - max_bytes))
            return log.read(max_bytes).decode(errors="replace")
    except OSError:
        return None
