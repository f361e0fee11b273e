"""A job's time runs from when it first had a GPU."""

from gpuquota.quota.rules.jobs import lifecycle
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.tuning import GRACE_SECONDS
from gpuquota.quota.sizes import format_duration


def enforce(ledger: Ledger) -> None:
    for job in list(ledger.timed):
        ledger.turn.serving, limit_seconds = job.key, job.options.time_limit
        assert limit_seconds
        if job.started_at is None or job.stopped_by or ledger.before(job.started_at + limit_seconds):
            continue
        if job.members or job.owner or job.root:
            by = f"its time limit of {format_duration(limit_seconds)}"
            ledger.actions.append(lifecycle.stop(ledger, job, by, GRACE_SECONDS, None))
