"""The broker's status, laid out for people. All that it repeats goes through `plain`."""

import signal
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuquota.cli.output import plain
from gpuquota.cli.views import unknown
from gpuquota.cli.views.table import Style, align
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
_LISTED_JOBS = 4


class Row(NamedTuple):
    cells: Sequence[str]
    notes: Sequence[str] = ()
    colour: str | None = None  # of the notes


def render(status: Status, style: Style) -> Iterator[str]:
    admitted = [job for job in status.jobs if job.state != "waiting"]
    for gpu in status.gpus:
        yield from _heading(gpu, style)
        rows = [_job(job, share) for job in admitted for share in job.gpus if share.uuid == gpu.uuid]
        yield from table(("JOB", "NAME", "USER", "USED", "PEAK", "REQUEST", "LIMIT"), "<<<>>>>", rows, style)
        rows = [_buffer(buffer) for buffer in status.buffers if buffer.uuid == gpu.uuid]
        yield from table(("SHARED", "USER", "SIZE", "STATE", "JOBS"), "<<><<", rows, style)
        rows = [process_row(process) for process in status.unmanaged if process.uuid == gpu.uuid]
        yield from table(("UNMANAGED", "COMMAND", "USER", "USED"), "<<<>", rows, style)
        yield ""
    if queue := [_waiting(job) for job in status.jobs if job.state == "waiting"]:
        yield style.paint("Waiting", "bold")
        yield from table(("JOB", "NAME", "USER", "REQUEST", "FOR"), "<<<>>", queue, style)
        yield ""
    if resting := [_resting(job) for job in admitted if not job.gpus]:
        yield style.paint("On no GPU", "bold")
        yield from table(("JOB", "NAME", "USER"), "<<<", resting, style)
        yield ""
    if status.host_spilled_bytes:
        spilled, budget = map(format_bytes, (status.host_spilled_bytes, status.host_budget_bytes))
        yield f"Spilled to the host: {spilled} of a budget of {budget}."
    yield from _notes(unknown.fields(status, status.broker), "", "dim", style)
    counts = unknown.counts(status.jobs) if status.jobs else "No jobs"
    yield style.paint(plain(f"{counts}. Broker {status.broker.version}, pid {status.broker.pid}."), "dim")


def table(titles: Sequence[str], sides: str, rows: Sequence[Row], style: Style) -> Iterator[str]:
    if not rows:
        return
    heading, *lines = align([titles, *([plain(cell) for cell in row.cells] for row in rows)], sides)
    yield "  " + style.paint(heading, "dim")
    for line, row in zip(lines, rows, strict=True):
        yield "  " + line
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


def _heading(gpu: GpuStatus, style: Style) -> Iterator[str]:
    yield style.paint(plain(f"GPU {gpu.index}  {gpu.name}"), "bold")
    bar = style.bar(gpu.used_bytes or 0, gpu.total_bytes - gpu.available_bytes, gpu.total_bytes)
    available = style.paint(f"{format_bytes(gpu.available_bytes)} available", "green")
    yield f"  {bar}  {size(gpu.used_bytes)} of {size(gpu.total_bytes or None)} used, {available}"
    yield from card_notes(gpu.problem, gpu.traits, gpu.notes, style)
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


def _job(job: JobStatus, share: ShareStatus) -> Row:
    warnings = [] if job.state == "running" else [printable(job.state)]
    warnings += _idle(job.idle_seconds)
    if job.denials:
        warnings.append("1 denial" if job.denials == 1 else f"{job.denials} denials")
    if job.reason:
        warnings.append(job.reason)
    parts = (
        (min(share.used_bytes, share.limit_bytes) - share.request_bytes, "borrowed"),
        (share.allowance_bytes, "context beside its limit"),
        (share.pooled_bytes, "pooled"),
        (share.stranded_bytes, "stranded in slabs"),
        (share.held_bytes, "held"),
        (share.spilled_bytes - share.host_spilled_bytes, "spilled to other GPUs"),
        (share.host_spilled_bytes, "spilled to the host"),
    )
    notes = [f"{format_bytes(size_bytes)} {what}" for size_bytes, what in parts if size_bytes >= MIB]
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


def _waiting(job: JobStatus) -> Row:
    request = size(job.gpus[0].request_bytes if job.gpus else None)
    if len(job.gpus) > 1:
        request = f"{len(job.gpus)} x {request}"
    cells = (job.id, job.name, job.user, request, format_duration(job.age_seconds))
    return Row(cells, [*filter(None, [job.reason]), *unknown.fields(job, *job.gpus[:1])], "yellow")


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
