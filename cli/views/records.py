"""What the records of `history` add up to."""

from collections.abc import Iterable, Sequence

import msgspec

from gpuquota.quota.messages import JobRecord
from gpuquota.quota.sizes import GIB, advised_limit_bytes


class Run(msgspec.Struct):
    """An unmanaged process, or one attempt of a job."""

    job: JobRecord
    attempt: int = 1
    is_last: bool = True


class User(msgspec.Struct):
    """Up to `denials`, the figures are those of jobs that have ended."""

    user: str
    jobs: int = 0
    gib_hours: float = 0.0
    waited_seconds: float = 0.0
    denials: int = 0
    running_jobs: int = 0
    running_gib_hours: float = 0.0
    unmanaged_gib_hours: float = 0.0
    total_gib_hours: float = 0.0


def runs(jobs: Iterable[JobRecord]) -> list[Run]:
    """`jobs` are oldest first."""
    found = []
    latest: dict[tuple[int, str], Run] = {}
    for job in jobs:
        run, before = Run(job), latest.get((job.uid, job.id))
        # An id may be given out again, but only after its job has ended.
        if before and not job.unmanaged and job.submitted_at < before.job.ended_at:
            run.attempt, before.is_last = before.attempt + 1, False
        latest[job.uid, job.id] = run
        found.append(run)
    return found


def users(found: Sequence[Run]) -> list[User]:
    """The heaviest first. A job counts once, with all its attempts."""
    totals: dict[str, User] = {}
    for run in found:
        job, total = run.job, totals.setdefault(run.job.user, User(run.job.user))
        total.total_gib_hours += job.gib_hours
        if job.unmanaged:
            total.unmanaged_gib_hours += job.gib_hours
        elif job.running:
            total.running_jobs += 1
            total.running_gib_hours += job.gib_hours
        else:
            total.jobs += run.is_last
            total.gib_hours += job.gib_hours
            total.waited_seconds += job.waited_seconds
            total.denials += job.denials
    return sorted(totals.values(), key=lambda user: -user.total_gib_hours)


def largest(job: JobRecord, field: str) -> int:
    """Of a figure on the job's GPUs."""
    return max((getattr(gpu, field) for gpu in job.gpus), default=0)


def advice_bytes(job: JobRecord) -> int | None:
    """A limit that would have been enough, if the job's own was far too large."""
    peak_bytes, limit_bytes = largest(job, "peak_bytes"), largest(job, "limit_bytes")
    # A job that was refused or cut short, or still runs, may need more than its peak.
    is_telling = peak_bytes and not (job.denials or job.exit_status or job.stopped_by or job.running)
    is_far_above = limit_bytes >= max(2 * peak_bytes, peak_bytes + GIB)
    advised_bytes = advised_limit_bytes(peak_bytes)
    return advised_bytes if is_telling and is_far_above and advised_bytes < limit_bytes else None
