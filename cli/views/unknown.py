"""What a later broker reports and this release has no layout for, as text."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

import msgspec

from gpuquota.quota.messages import JobState, JobStatus, Report
from gpuquota.quota.text import printable

_STATES = frozenset(get_args(JobState))
_STATE_CHARS = 24
_NOTE_CHARS = 72


def fields(*reports: Report) -> list[str]:
    """A note such as `priority: high` for each unknown field that has a value."""
    found = ((key, report[key]) for report in reports for key in report.unknown_keys)
    return [printable(f"{key}: {_text(value)}", _NOTE_CHARS) for key, value in found if value is not None]


def state(job: JobStatus) -> str | None:
    return None if job.state in _STATES else printable(job.state, _STATE_CHARS)


def counts(jobs: Sequence[JobStatus]) -> str:
    """`2 running, 1 waiting`, and then those that are parked, and each unknown state."""
    others = Counter("parked" if job.state == "parked" else state(job) for job in jobs)
    waiting = sum(job.state == "waiting" for job in jobs)
    known = [("running", others.pop(None, 0) - waiting), ("waiting", waiting)]
    return ", ".join(f"{count} {word}" for word, count in (*known, *others.items()))


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
