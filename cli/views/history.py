"""`history` laid out for people, and its columns for a spreadsheet."""

import datetime
import itertools
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence, Set

from gpuquota.cli.views import folding, records, unknown
from gpuquota.cli.views.records import Run, largest
from gpuquota.cli.views.report import Row, denials, outcome, table, times_parked
from gpuquota.cli.views.table import Style
from gpuquota.quota.bounds import HISTORY_DAYS
from gpuquota.quota.sizes import format_bytes, format_duration, spell_bytes

SHOWN_ROWS = 30
COLUMNS = (
    *("id", "name", "user", "uid", "kind", "state", "attempt", "submitted_at", "ended_at", "waited_seconds"),
    *("gib_hours", "gpus", "peak_bytes", "request_bytes", "limit_bytes", "denials", "exit_status", "signal"),
    *("stopped_by", "command", "parks", "parked_seconds"),
)

_SWEEP_GAP_SECONDS = 60
_PIPE_WIDTH = 180  # for grep, a command stays on its job's line
_WHOLE_WIDTH = 4096


def render(runs: Sequence[Run], style: Style, *, every_job: bool) -> Iterator[str]:
    kept = f"Jobs are kept for {HISTORY_DAYS} days."
    if not runs:
        yield f"No job matches. {kept}"
        return
    is_folded = len(runs) > folding.MOST_UNFOLDED and not every_job
    groups = _folded(runs) if is_folded else [[run] for run in runs]
    groups = groups if every_job else groups[-SHOWN_ROWS:]
    common = folding.common_words(run.job for group in groups for run in group)
    rows = [_row(group, common[folding.family(group[0].job)]) for group in groups]
    titles = ("JOB", "ENDED", "NAME", "USER", "PEAK", "LIMIT", "WAITED", "EXIT")
    yield from table(
        titles, "<<<<>>>>", rows, style, style.width or (_WHOLE_WIDTH if every_job else _PIPE_WIDTH)
    )
    yield ""
    yield from _totals(records.users(runs), style)
    yield ""
    shown = sum(map(len, groups))
    if shown > len(groups):
        yield style.paint(folding.HINT, "dim")
    more = f"The last {shown} of {len(runs)} are listed; --all lists them all. " * (shown < len(runs))
    yield style.paint(more + kept, "dim")


def cells(run: Run) -> Sequence[object]:
    """One for each of `COLUMNS`. None is left empty."""
    job, status = run.job, run.job.exit_status
    kind = ("unmanaged" if job.unmanaged else "job", "running" if job.running else "ended", run.attempt)
    times = (_moment(job.submitted_at), None if job.running else _moment(job.ended_at))
    use = (round(job.waited_seconds, 3), f"{job.gib_hours:.8f}", len(job.gpus))
    sizes = (largest(job, field) or None for field in ("peak_bytes", "request_bytes", "limit_bytes"))
    ending = (None, outcome(job).lstrip("-")) if status and status < 0 else (status, None)
    parking = (job.parks, round(job.parked_seconds, 3))
    who = (job.id, job.name, job.user, job.uid)
    return (*who, *kind, *times, *use, *sizes, job.denials, *ending, job.stopped_by, job.command, *parking)


def _moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _folded(runs: Sequence[Run]) -> list[list[Run]]:
    """Like jobs fold if they overlapped or followed each other closely, and ended alike."""
    sweeps: dict[int, int] = {}
    numbers = itertools.count()
    latest: defaultdict[Hashable, tuple[int, float]] = defaultdict(lambda: (0, -_SWEEP_GAP_SECONDS - 1))
    for run in sorted(runs, key=lambda run: run.job.submitted_at):
        sweep, ended_at = latest[family := folding.family(run.job)]
        if run.job.submitted_at > ended_at + _SWEEP_GAP_SECONDS:
            sweep = next(numbers)
        sweeps[id(run)], latest[family] = sweep, (sweep, max(ended_at, run.job.ended_at))

    def likeness(run: Run) -> Hashable:
        job = run.job
        return sweeps[id(run)], job.running, job.exit_status, bool(job.denials), *_notes(run)

    return sorted(folding.fold(runs, likeness), key=lambda group: group[-1].job.ended_at)


def _notes(run: Run) -> list[str]:
    job = run.job
    notes = ["unmanaged"] * job.unmanaged
    notes += [f"attempt {run.attempt}"] * (run.attempt > 1 or not run.is_last)
    notes += ["tried again"] * (not run.is_last)
    notes += [f"on each of {len(job.gpus)} GPUs"] * (len(job.gpus) > 1)
    notes += [f"stopped by {job.stopped_by}"] * bool(job.stopped_by)
    return notes + unknown.fields(job, *job.gpus)


def _row(group: Sequence[Run], common: Set[str]) -> Row:
    jobs, last = [run.job for run in group], group[-1].job
    notes = _notes(group[-1]) + denials(max(job.denials for job in jobs))
    parked = format_duration(round(max(job.parked_seconds for job in jobs)))
    notes += [f"{times}, for {parked}" for times in times_parked(max(job.parks for job in jobs))]
    advice = [records.advice_bytes(job) or 0 for job in jobs]
    if all(advice):
        notes.append(f"limit far above the peak: {spell_bytes(max(advice))} would do")
    ended = "running" if last.running else time.strftime("%m-%d %H:%M", time.localtime(last.ended_at))
    peak_bytes, limit_bytes = (max(largest(job, f) for job in jobs) for f in ("peak_bytes", "limit_bytes"))
    texts = (
        *(folding.ids(jobs), ended, folding.names(jobs), last.user),
        format_bytes(peak_bytes) if last.gpus else "-",
        format_bytes(limit_bytes) if limit_bytes else "-",
        format_duration(round(max(job.waited_seconds for job in jobs))),
        outcome(last),
    )
    return Row(texts, notes, "yellow" if all(advice) else "dim", folding.commands(jobs), common)


def _totals(users: Sequence[records.User], style: Style) -> Iterator[str]:
    rows = []
    for user in users:
        hours = (user.total_gib_hours, user.running_gib_hours, user.unmanaged_gib_hours)
        waited = format_duration(round(user.waited_seconds))
        jobs = str(user.jobs + user.running_jobs)
        rows.append(Row((user.user, jobs, *(f"{each:,.2f}" for each in hours), waited, str(user.denials))))
    titles = ("USER", "JOBS", "GIB-HOURS", "OF IT RUNNING", "UNMANAGED", "WAITED", "DENIALS")
    return table(titles, "<>>>>>>", rows, style)
