"""The broker's status, laid out for people. All that it repeats goes through `plain`."""

import signal
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from gpuquota.cli.output import plain
from gpuquota.cli.views import folding, unknown
from gpuquota.cli.views.table import Style, align, cells_in
from gpuquota.quota import kinds
from gpuquota.quota.messages import (
    BufferStatus,
    GpuStatus,
    JobRecord,
    JobStatus,
    ShareStatus,
    Status,
    UnmanagedStatus,
)
from gpuquota.quota.sizes import MIB, format_bytes, format_duration
from gpuquota.quota.text import printable

_WIDTH = 80
_IDLE_SECONDS = 60  # shorter pauses are part of any job
_COMMAND_CHARS = 36
_COLUMN_CHARS = 60
_LISTED_JOBS = 4
_WAITING_ROWS = 10
_SIZES = ("USED", "PEAK", "REQUEST", "LIMIT")


class Row(NamedTuple):
    cells: Sequence[str]
    notes: Sequence[str] = ()
    colour: str | None = None  # of the notes
    command: str = ""
    common_words: Set[str] = frozenset()  # what a command that is too long loses first


def render(status: Status, style: Style, *, every_job: bool = False) -> Iterator[str]:
    admitted = [job for job in status.jobs if job.state != "waiting"]
    may_fold = len(status.jobs) > folding.MOST_UNFOLDED and not every_job
    placed = [job for job in admitted if job.gpus]
    # The runs of a sweep are spread over the cards, so one table for them all is far shorter.
    is_brief = may_fold and len(folding.fold(status.jobs, _likeness)) < len(status.jobs)
    commands = _Commands(status.jobs)
    for gpu in status.gpus:
        yield from _brief_heading(gpu, style) if is_brief else _heading(gpu, style)
        shares = [(job, share) for job in placed for share in job.gpus if share.uuid == gpu.uuid]
        rows = [] if is_brief else [commands.add(_job(job, share), [job]) for job, share in shares]
        yield from table(("JOB", "NAME", "USER", *_SIZES), "<<<>>>>", rows, style)
        rows = [_buffer(buffer) for buffer in status.buffers if buffer.uuid == gpu.uuid]
        yield from table(("SHARED", "USER", "SIZE", "STATE", "JOBS"), "<<><<", rows, style)
        rows = [process_row(process) for process in status.unmanaged if process.uuid == gpu.uuid]
        yield from table(("UNMANAGED", "COMMAND", "USER", "USED"), "<<<>", rows, style)
        if not is_brief or gpu is status.gpus[-1]:
            yield ""
    if is_brief and placed:
        yield style.paint("Running", "bold")
        rows = [commands.add(_jobs(group), group) for group in folding.fold(placed, _likeness)]
        yield from table(("JOB", "NAME", "USER", "GPU", *_SIZES), "<<<<>>>>", rows, style)
        yield ""
    yield from _queue(status.jobs, commands, style, may_fold=may_fold)
    if resting := [_resting(job) for job in admitted if not job.gpus]:
        yield style.paint("On no GPU", "bold")
        yield from table(("JOB", "NAME", "USER"), "<<<", resting, style)
        yield ""
    yield from filter(None, [host_use(status)])
    yield from _notes(unknown.fields(status, status.broker), "", "dim", style)
    if is_brief:
        yield style.paint(folding.HINT, "dim")
    counts = unknown.counts(status.jobs) if status.jobs else "No jobs"
    yield style.paint(plain(f"{counts}. Broker {status.broker.version}, pid {status.broker.pid}."), "dim")


def render_queue(jobs: Sequence[JobStatus], style: Style, *, every_job: bool) -> Iterator[str]:
    """Only the jobs that wait."""
    may_fold = len(jobs) > folding.MOST_UNFOLDED and not every_job
    return _queue(jobs, _Commands(jobs), style, may_fold=may_fold)


def table(
    titles: Sequence[str], sides: str, rows: Sequence[Row], style: Style, width: int = 0
) -> Iterator[str]:
    """Commands make a last column where `width` leaves room for one, and else go under their rows."""
    if not rows:
        return
    heading, *lines = align([titles, *([plain(cell) for cell in row.cells] for row in rows)], sides)
    width, taken = width or max(style.width, _WIDTH), max(map(cells_in, [heading, *lines]))
    longest, room = max(len(row.command) for row in rows), width - taken - 4
    has_column = longest > 0 and room >= min(max(longest, len("COMMAND")), _COLUMN_CHARS)
    yield "  " + style.paint(heading.ljust(taken) + "  COMMAND" if has_column else heading, "dim")
    for line, row in zip(lines, rows, strict=True):
        command = folding.shorten(plain(row.command), row.common_words, room if has_column else width - 4)
        if has_column and command:
            yield f"  {line}{' ' * (taken - cells_in(line))}  {command}"
        else:
            yield "  " + line
            yield from ["    " + command] * bool(command)
        yield from _notes(row.notes, "    ", row.colour, style)


def process_row(process: UnmanagedStatus) -> Row:
    command = plain(process.command or "?")
    if len(command) > _COMMAND_CHARS:
        program, space, arguments = command.partition(" ")
        command = printable(program.rpartition("/")[2] + space + arguments, _COMMAND_CHARS)
    notes = [*_idle(process.idle_seconds), *filter(None, [process.note]), *unknown.fields(process)]
    return Row(
        (f"pid {process.pid}", command, process.user or "?", size(process.used_bytes)), notes, "yellow"
    )


def card_notes(
    problem: str | None, traits: Iterable[str], notes: Sequence[str], style: Style
) -> Iterator[str]:
    if problem:
        yield from _notes([f"{kinds.problem_phrase(traits)}: {problem}"], "  ", "red", style)
    yield from _notes(notes, "  ", "yellow", style)


def host_use(status: Status) -> str:
    spilled, parked = status.host_spilled_bytes, status.host_parked_bytes
    budget = f"of a budget of {format_bytes(status.host_budget_bytes)}"
    if spilled and parked:
        return f"On the host: {format_bytes(parked)} parked and {format_bytes(spilled)} spilled, {budget}."
    what = "Parked on" if parked else "Spilled to"
    return f"{what} the host: {format_bytes(parked or spilled)} {budget}." if parked or spilled else ""


def parking_notes(job: JobStatus) -> list[str]:
    if job.park_refusal:
        return [] if job.park_refusal in (job.reason or "") else [f"cannot be parked: {job.park_refusal}"]
    if job.park_after_seconds is None or job.state == "parked":
        return []
    return [f"may be parked after {format_duration(job.park_after_seconds)} idle", *times_parked(job.parks)]


def times_parked(count: int) -> list[str]:
    return ["parked once" if count == 1 else f"parked {count} times"] if count else []


def denials(count: int) -> list[str]:
    return [f"{count} denial{'s' * (count > 1)}"] if count else []


def busy(gpu: GpuStatus) -> str:
    return "" if gpu.utilization is None else f"{gpu.utilization}% busy"


def _parking_off(gpu: GpuStatus, style: Style) -> Iterator[str]:
    if gpu.parking == "failed":
        yield from _notes([f"PARKING IS OFF: {gpu.parking_detail or 'no detail'}"], "  ", "red", style)


def _room(gpu: GpuStatus, style: Style) -> tuple[str, str]:
    bar = style.bar(gpu.used_bytes or 0, gpu.total_bytes - gpu.available_bytes, gpu.total_bytes)
    return bar, style.paint(f"{format_bytes(gpu.available_bytes)} available", "green")


def _brief_heading(gpu: GpuStatus, style: Style) -> Iterator[str]:
    bar, available = _room(gpu, style)
    figures = filter(
        None, (f"{size(gpu.used_bytes)} of {size(gpu.total_bytes or None)}", available, busy(gpu))
    )
    yield f"{style.paint(f'GPU {gpu.index}', 'bold')} {bar} {', '.join(figures)}"
    yield from card_notes(gpu.problem, gpu.traits, (), style)
    yield from _parking_off(gpu, style)


def _heading(gpu: GpuStatus, style: Style) -> Iterator[str]:
    yield f"{style.paint(plain(f'GPU {gpu.index}  {gpu.name}'), 'bold')}  {busy(gpu)}".rstrip()
    bar, available = _room(gpu, style)
    yield f"  {bar}  {size(gpu.used_bytes)} of {size(gpu.total_bytes or None)} used, {available}"
    yield from card_notes(gpu.problem, gpu.traits, gpu.notes, style)
    yield from _parking_off(gpu, style)
    parts = (
        (gpu.granted_bytes, "granted"),
        (gpu.spilled_bytes, "of it spilled here"),
        (gpu.shared_bytes, "shared"),
        (gpu.reserved_bytes, "reserved"),
        (gpu.unmanaged_bytes, "unmanaged"),
        (gpu.broker_bytes, "for the broker"),
    )
    notes = [f"{format_bytes(size_bytes)} {what}" for size_bytes, what in parts if size_bytes]
    notes += unknown.fields(gpu)
    if gpu.problem:
        yield from _notes(notes, "  ", "dim", style)
    elif gpu.self_test == "failed":
        yield from _notes(notes, "  ", "dim", style)
        failure = f"allocator direct: the pool self-test failed ({gpu.self_test_detail or 'no detail'})"
        yield from _notes([failure], "  ", "yellow", style)
    else:
        not_run = f"not run: {gpu.self_test_detail}" if gpu.self_test_detail else "not run yet"
        outcome = not_run if gpu.self_test == "untested" else gpu.self_test
        yield from _notes([*notes, f"pool self-test {outcome}"], "  ", "dim", style)


class _Commands:
    """Gives a row its command where the name alone may not tell which run it is."""

    def __init__(self, jobs: Sequence[JobStatus]) -> None:
        self._families = Counter(map(folding.family, jobs))
        self._common = folding.common_words(jobs)

    def add(self, row: Row, group: Sequence[JobStatus]) -> Row:
        job = group[0]
        if not (job.submitted or self._families[folding.family(job)] > 1):
            return row
        return row._replace(command=folding.commands(group), common_words=self._common[folding.family(job)])


def _likeness(job: JobStatus) -> Hashable:
    """A job that is in trouble never hides among those that are not."""
    if job.state == "waiting":
        return folding.family(job), job.priority
    troubles = bool(job.denials), bool(job.reason), bool(_idle(job.idle_seconds)), bool(job.park_refusal)
    return folding.family(job), job.priority, job.state, len(job.gpus), troubles


def _queue(jobs: Sequence[JobStatus], commands: _Commands, style: Style, *, may_fold: bool) -> Iterator[str]:
    if not (waiting := [job for job in jobs if job.state == "waiting"]):
        return
    groups = folding.fold(waiting, _likeness)[:_WAITING_ROWS] if may_fold else [[job] for job in waiting]
    yield style.paint("Waiting", "bold")
    rows = [commands.add(_waiting(group), group) for group in groups]
    yield from table(("JOB", "NAME", "USER", "REQUEST", "FOR"), "<<<>>", rows, style)
    if more := len(waiting) - sum(map(len, groups)):
        yield style.paint(f"  and {more} more; --all lists them", "dim")
    yield ""


def _priority(job: JobStatus) -> list[str]:
    return [f"{job.priority} priority"] * (job.priority != "normal")


def _warnings(group: Sequence[JobStatus]) -> list[str]:
    job = group[0]
    is_told = job.state == "running" or (job.reason or "").startswith(f"{job.state},")
    warnings = [] if is_told else [printable(job.state)]
    warnings += _idle(max(each.idle_seconds or 0 for each in group))
    warnings += denials(max(each.denials for each in group))
    warnings += filter(None, [job.reason])
    return warnings + parking_notes(job) * bool(job.park_refusal)


def _jobs(group: Sequence[JobStatus]) -> Row:
    job, shares = group[0], [share for job in group for share in job.gpus]
    gpus = folding.spans(share.index for share in shares)
    sizes = (max(getattr(share, f"{title.lower()}_bytes") for share in shares) for title in _SIZES)
    cells = (folding.ids(group), folding.names(group), job.user, gpus, *map(format_bytes, sizes))
    warnings = _warnings(group)
    return Row(cells, warnings + _priority(job), "yellow" if warnings else "dim")


def _job(job: JobStatus, share: ShareStatus) -> Row:
    warnings = _warnings([job])
    is_told = f"{format_bytes(share.parked_bytes)} in host memory" in (job.reason or "")
    parts = (
        (min(share.used_bytes, share.limit_bytes) - share.request_bytes, "borrowed"),
        (share.allowance_bytes, "context beside its limit"),
        (share.pooled_bytes, "pooled"),
        (share.stranded_bytes, "stranded in slabs"),
        (share.held_bytes, "held"),
        (share.spilled_bytes - share.host_spilled_bytes, "spilled to other GPUs"),
        (share.host_spilled_bytes, "spilled to the host"),
        (share.parked_bytes * (not is_told), "in host memory"),
    )
    notes = _priority(job)
    notes += [f"{format_bytes(size_bytes)} {what}" for size_bytes, what in parts if size_bytes >= MIB]
    notes += parking_notes(job) * (not job.park_refusal)
    if share.estimated:
        notes.append(f"context estimated at {format_bytes(share.overhead_bytes)}")
    notes += unknown.fields(job, share)
    used = ("~" if share.estimated else "") + format_bytes(share.used_bytes)
    sizes = map(format_bytes, (share.peak_bytes, share.request_bytes, share.limit_bytes))
    return Row((job.id, job.name, job.user, used, *sizes), warnings + notes, "yellow" if warnings else "dim")


def _buffer(buffer: BufferStatus) -> Row:
    state = buffer.state + (", kept" if buffer.kept else "")
    jobs = ", ".join(buffer.jobs) if len(buffer.jobs) <= _LISTED_JOBS else f"{len(buffer.jobs)} jobs"
    cells = (buffer.name, buffer.user, format_bytes(buffer.size_bytes), state, jobs or "none")
    return Row(cells, unknown.fields(buffer), "dim")


def _waiting(group: Sequence[JobStatus]) -> Row:
    """The reason is that of the first."""
    job = group[0]
    request = size(max((each.gpus[0].request_bytes for each in group if each.gpus), default=None))
    if len(job.gpus) > 1:
        request = f"{len(job.gpus)} x {request}"
    age = format_duration(max(each.age_seconds for each in group))
    notes = [*_priority(job), *filter(None, [job.reason]), *unknown.fields(job, *job.gpus[:1])]
    return Row((folding.ids(group), folding.names(group), job.user, request, age), notes, "yellow")


def _resting(job: JobStatus) -> Row:
    state = unknown.state(job)
    notes = [*filter(None, [state, state and job.reason]), *unknown.fields(job)]
    return Row((job.id, job.name, job.user), notes, "yellow" if state else "dim")


def _notes(notes: Sequence[str], indent: str, colour: str | None, style: Style) -> Iterator[str]:
    """As many to a line as fit. Only one that is too long for a line is broken."""
    room = _WIDTH - len(indent)
    lines: list[str] = []
    for number, note in enumerate(notes, 1):
        text = plain(note.replace("\n", " ")) + (";" if number < len(notes) else "")
        if lines and len(lines[-1]) + 1 + len(text) <= room:
            lines[-1] += f" {text}"
        else:
            lines += textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return (indent + style.paint(line, colour) for line in lines)


def _idle(seconds: int | None) -> list[str]:
    return [f"idle for {format_duration(seconds)}"] if seconds and seconds >= _IDLE_SECONDS else []


def size(size_bytes: int | None) -> str:
    return "?" if size_bytes is None else format_bytes(size_bytes)


def outcome(job: JobRecord) -> str:
    if job.exit_status is None:
        return "-"
    names = {-number: number.name for number in signal.Signals}
    return names.get(job.exit_status, str(job.exit_status))
