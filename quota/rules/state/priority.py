"""Who goes before whom. A level orders one user's jobs, and a standing orders different users'."""

from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job
from gpuquota.quota.values import PRIORITIES

LOW, NORMAL, HIGH = range(3)


def level(job: Job) -> int:
    return PRIORITIES.index(job.options.priority)


def is_low(job: Job) -> bool:
    return level(job) == LOW


def has_leave(ledger: Ledger, job: Job) -> bool:
    leave = ledger.config.leaves.get(job.user.name)
    return job.has_leave or (leave is not None and leave.holds_at(ledger.epoch + ledger.now))


def standing(ledger: Ledger, job: Job) -> int:
    return NORMAL if level(job) == HIGH and not has_leave(ledger, job) else level(job)


def outranks(ledger: Ledger, job: Job, other: Job) -> bool:
    if job.user is other.user:
        return level(job) > level(other)
    return standing(ledger, job) > standing(ledger, other)


def caveat(ledger: Ledger, job: Job) -> list[str]:
    if standing(ledger, job) == level(job):
        return []
    return [f"High priority counts only among {job.user.name}'s own jobs, unless an admin gives leave."]
