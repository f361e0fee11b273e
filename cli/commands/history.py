"""Lists jobs and unmanaged processes, ended or running, and the GiB-hours of each user.

GiB-hours are memory times hours: what a job was promised or borrowed, and what an unmanaged process held.
The broker keeps jobs for 90 days, and at most 100,000 of them. A job counts whole, at the time when it
ended. A limit is marked when it is at least twice the peak and 1 GiB above it. In a long list, like jobs
share a row. Only a job's owner and admins see its command.
"""

import argparse
import datetime
import sys
import time

from gpuquota.cli.options import checked
from gpuquota.cli.output import say
from gpuquota.cli.views import history, records
from gpuquota.cli.views.export import print_csv, print_report
from gpuquota.cli.views.table import Style
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.client import Client
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.quota.bounds import HISTORY_DAYS, MAX_HISTORY_JOBS
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.messages import STATUS_SCHEMA, GetRunning, History, JobRecord
from gpuquota.quota.sizes import parse_duration
from gpuquota.quota.text import printable, quoted

EXAMPLES = """\
  gpuquota history --since 7d --user user0
  gpuquota history --since 2026-09-01 --until 2026-10-01 --csv > september.csv
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--user", type=printable, help="only this user's jobs")
    add("--since", metavar="WHEN", type=checked(moment), help="a time ago, like 7d, or a local date and time")
    add("--until", metavar="WHEN", type=checked(moment), help="the same; a date means the start of that day")
    add("--all", action="store_true", help=f"a row for each job, and not only the last {history.SHOWN_ROWS}")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print every job for programs, with sizes in bytes")
    add("--csv", action="store_true", help="the same for a spreadsheet")


def main(options: argparse.Namespace) -> int:
    since, until = (text and moment(text) for text in (options.since, options.until))
    if since and until and since >= until:
        raise argparse.ArgumentError(None, "--since must be earlier than --until")
    runs = records.runs(_jobs(options.user, since, until))
    if options.json:
        print_report(_report(runs))
    elif options.csv:
        print_csv(history.COLUMNS, map(history.cells, runs))
    else:
        print("\n".join(history.render(runs, Style.of(sys.stdout), every_job=options.all)))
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


def _jobs(user: str | None, since: float | None, until: float | None) -> list[JobRecord]:
    """The running ones are asked for first, so that one which ends meanwhile is not missed."""
    is_now = (since or 0.0) <= time.time() and (until is None or time.time() < until)
    running = [job for job in _running() if user in (None, job.user)] if is_now else []
    ended = Client().history(user=user, since=since, until=until, unmanaged=True)
    ends = {(job.uid, job.id): job.ended_at for job in ended}
    return ended + [job for job in running if ends.get((job.uid, job.id), 0.0) < job.ended_at]


def _running() -> list[JobRecord]:
    try:
        return Control(Rendezvous()).call(GetRunning(), History).jobs
    except InvalidValue:  # how an earlier release refuses a request that it does not know
        say("warning: this broker is too old to tell of running jobs, unmanaged processes or commands")
        return []


def _report(runs: list[records.Run]) -> dict[str, object]:
    lists: dict[str, list[object]] = {"jobs": [], "running": [], "unmanaged": []}
    for run in runs:
        job = run.job
        more = {"advised_limit_bytes": records.advice_bytes(job), "attempt": run.attempt}
        lists["unmanaged" if job.unmanaged else "running" if job.running else "jobs"].append(dict(job) | more)
    kept = {"days": HISTORY_DAYS, "jobs": MAX_HISTORY_JOBS}
    return {"schema": STATUS_SCHEMA, "retention": kept, **lists, "users": records.users(runs)}
