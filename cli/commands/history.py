"""Lists the jobs that have ended, and the GiB-hours of each user: memory promised or borrowed, times hours.

The broker keeps jobs for 90 days, and at most 100,000 of them. A job counts whole, at the time when it
ended. A limit is marked when it is at least twice the peak and 1 GiB above it.
"""

import argparse
import datetime
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from gpuquota.cli.options import checked
from gpuquota.cli.output import print_json
from gpuquota.cli.views import unknown
from gpuquota.cli.views.measure import advised_bytes
from gpuquota.cli.views.report import Row, outcome, table
from gpuquota.cli.views.table import Style
from gpuquota.clients.api.client import Client
from gpuquota.quota.bounds import HISTORY_DAYS, MAX_HISTORY_JOBS
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.messages import STATUS_SCHEMA, JobRecord
from gpuquota.quota.sizes import GIB, format_bytes, format_duration, parse_duration, spell_bytes
from gpuquota.quota.text import printable, quoted

EXAMPLES = """\
  gpuquota history --since 7d --user user0
  gpuquota history --since 2026-09-01 --until 2026-10-01 --json
"""

_SHOWN_JOBS = 30


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--user", type=printable, help="only this user's jobs")
    add("--since", metavar="WHEN", type=checked(moment), help="a time ago, like 7d, or a local date and time")
    add("--until", metavar="WHEN", type=checked(moment), help="the same; a date means the start of that day")
    add("--all", action="store_true", help=f"list every job, not only the last {_SHOWN_JOBS}")
    add("--json", action="store_true", help="print every job for programs, with sizes in bytes")


def main(options: argparse.Namespace) -> int:
    since, until = (text and moment(text) for text in (options.since, options.until))
    if since and until and since >= until:
        raise argparse.ArgumentError(None, "--since must be earlier than --until")
    jobs = Client().history(user=options.user, since=since, until=until)
    if options.json:
        rows = [dict(job) | {"advised_limit_bytes": advice_bytes(job)} for job in jobs]
        kept = {"days": HISTORY_DAYS, "jobs": MAX_HISTORY_JOBS}
        print_json({"schema": STATUS_SCHEMA, "retention": kept, "jobs": rows, "users": _users(jobs)})
    else:
        print("\n".join(_render(jobs, len(jobs) if options.all else _SHOWN_JOBS, Style.of(sys.stdout))))
    return 0


def moment(text: str) -> float:
    """Seconds since the epoch."""
    try:
        if "-" in text[1:]:
            return datetime.datetime.fromisoformat(text.strip()).timestamp()
        return time.time() - parse_duration(text)
    except (ValueError, OverflowError):
        raise InvalidValue(
            f"{quoted(text)} is not a time. Write 7d, 12h, 2026-09-01 or 2026-09-01T08:30"
        ) from None


def advice_bytes(job: JobRecord) -> int | None:
    """A limit that would have been enough, if the job's own was far too large."""
    peak_bytes, limit_bytes = _sizes(job)
    # A job that was refused or cut short may have needed more than its peak.
    is_telling = peak_bytes and not (job.denials or job.exit_status or job.stopped_by)
    is_far_above = limit_bytes >= max(2 * peak_bytes, peak_bytes + GIB)
    return advised_bytes(peak_bytes, limit_bytes) if is_telling and is_far_above else None


class _User(msgspec.Struct):
    user: str
    jobs: int
    gib_hours: float
    waited_seconds: float
    denials: int


def _users(jobs: Sequence[JobRecord]) -> list[_User]:
    grouped = defaultdict(list)
    for job in jobs:
        grouped[job.user].append(job)
    users = [
        _User(
            user,
            len(own),
            *(sum(getattr(job, field) for job in own) for field in _User.__struct_fields__[2:]),
        )
        for user, own in grouped.items()
    ]
    return sorted(users, key=lambda user: -user.gib_hours)


def _sizes(job: JobRecord) -> tuple[int, int]:
    return max((gpu.peak_bytes for gpu in job.gpus), default=0), max(
        (gpu.limit_bytes for gpu in job.gpus), default=0
    )


def _row(job: JobRecord) -> Row:
    notes = [f"on each of {len(job.gpus)} GPUs"] * (len(job.gpus) > 1)
    notes += [f"stopped by {job.stopped_by}"] * bool(job.stopped_by)
    if advice := advice_bytes(job):
        notes.append(f"limit far above the peak: {spell_bytes(advice)} would do")
    notes += unknown.fields(job, *job.gpus)
    ended = time.strftime("%m-%d %H:%M", time.localtime(job.ended_at))
    figures = (*map(format_bytes, _sizes(job)), format_duration(round(job.waited_seconds)), str(job.denials))
    return Row((ended, job.name, job.user, *figures, outcome(job)), notes, "yellow" if advice else "dim")


def _render(jobs: Sequence[JobRecord], shown: int, style: Style) -> Iterator[str]:
    kept = f"Jobs are kept for {HISTORY_DAYS} days."
    if not jobs:
        yield f"No ended job matches. {kept}"
        return
    titles = ("ENDED", "NAME", "USER", "PEAK", "LIMIT", "WAITED", "DENIALS", "EXIT")
    yield from table(titles, "<<<>>>>>", [_row(job) for job in jobs[-shown:]], style)
    yield ""
    rows = [
        Row(
            (
                u.user,
                str(u.jobs),
                f"{u.gib_hours:,.2f}",
                format_duration(round(u.waited_seconds)),
                str(u.denials),
            )
        )
        for u in _users(jobs)
    ]
    yield from table(("USER", "JOBS", "GIB-HOURS", "WAITED", "DENIALS"), "<>>>>", rows, style)
    more = f"The last {shown} of {len(jobs)} are listed; --all lists them all. " * (shown < len(jobs))
    yield "\n" + style.paint(more + kept, "dim")
