"""The table's rows: running jobs, then the queue in its order, then unmanaged processes."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, replace

from rich.text import Text

from gpuquota.cli.output import plain
from gpuquota.cli.screen.bars import colour
from gpuquota.cli.views import folding, unknown
from gpuquota.cli.views.report import parking_notes
from gpuquota.quota.messages import JobStatus, Report, Status
from gpuquota.quota.sizes import format_bytes, format_duration
from gpuquota.quota.text import printable

TITLES = ("JOB", "NAME", "USER", "GPU", "USED", "REQUEST", "LIMIT", "STATE")

_MAX_WAITING = 100  # the table is drawn anew each time. A filter finds the others
_IDLE_SECONDS = 60
_COMMAND_CHARS = 70
_FIXED_CELLS = 69  # all that is not the name


@dataclass(frozen=True)
class Row:
    key: str
    group: int
    name: str
    user: str
    gpu: int | None
    used_bytes: int | None
    state: str
    detail: str
    idle_seconds: int = 0
    request_bytes: int | None = None
    limit_bytes: int | None = None
    job: JobStatus | None = None

    def cells(self, width: int) -> list[Text]:
        label = Text(self.job.id, f"bold {colour(self.job)}") if self.job else Text("-", "dim")
        name, user = printable(self.name, max(8, width - _FIXED_CELLS)), printable(self.user, 8)
        sizes = (self.used_bytes, self.request_bytes, self.limit_bytes)
        figures = [Text("-" if size is None else format_bytes(size), justify="right") for size in sizes]
        state = Text(self.state, "" if self.state == "running" else "yellow")
        gpu = Text("-" if self.gpu is None else str(self.gpu), justify="right")
        return [label, Text(name), Text(user), gpu, *figures, state]


ORDERS: dict[str, Callable[[Row], tuple[int | str, ...]]] = {
    "use": lambda row: (-(row.used_bytes or 0),),
    "limit": lambda row: (-(row.limit_bytes or 0),),
    "idle time": lambda row: (-row.idle_seconds,),
    "GPU": lambda row: (row.gpu or 0,),
    "user": lambda row: (row.user,),
    "name": lambda row: (row.name,),
}


def rows(status: Status, order: str, wanted: str) -> list[Row]:
    def place(row: Row) -> tuple[int | str, ...]:
        return (row.group, *(() if row.group == 1 else ORDERS[order](row)))

    wanted = wanted.lower()
    jobs = [job for job in status.jobs if wanted == job.id or wanted in _words(job).lower()]
    waiting = [job for job in jobs if job.state == "waiting"]
    jobs = [job for job in jobs if job.state != "waiting"] + waiting[:_MAX_WAITING]
    common = folding.common_words(jobs)
    found = [row for job in jobs for row in _of_job(job, common[folding.family(job)])]
    if more := len(waiting[_MAX_WAITING:]):
        detail = f"{more} more jobs wait. Press / to find one by its id, name or command"
        found.append(Row("more", 1, f"{more} more", "", None, None, "waiting", detail))
    found += (row for row in _of_unmanaged(status) if wanted in f"{row.name} {row.user} {row.state}".lower())
    return sorted(found, key=place)


def _words(job: JobStatus) -> str:
    return f"{job.name} {job.user} {_job_state(job)} {job.command or ''}"


def _job_state(job: JobStatus) -> str:
    if job.state == "parked":
        return job.state
    return unknown.state(job) or _state(job.state, job.idle_seconds)


def _state(state: str, idle_seconds: int | None) -> str:
    is_idle = idle_seconds is not None and idle_seconds >= _IDLE_SECONDS and state != "waiting"
    return f"idle {format_duration(idle_seconds or 0)}" if is_idle else state


def _detail(text: str, *reports: Report) -> str:
    # A command may fill the pane, so it comes last.
    return "; ".join([*unknown.fields(*reports), plain(text)])


def _of_job(job: JobStatus, common_words: Set[str]) -> Iterator[Row]:
    """A submitted job that has not been offered to the broker may have no card and no sizes yet."""
    waits, command = job.state == "waiting", job.command or job.name
    about = f"{job.priority} priority; " * (job.priority != "normal")
    about += "".join(f"{note}; " for note in parking_notes(job))
    bare = Row(job.id, int(waits), job.name, job.user, None, None, _job_state(job), "", job.idle_seconds or 0)
    if job.reason:
        which = f"{folding.shorten(command, common_words, _COMMAND_CHARS)}: " * job.submitted
        about += which + " ".join(job.reason.split())
    if waits and not job.gpus:
        yield replace(bare, detail=_detail(about, job), job=job)
    for share in job.gpus:
        parked = f"{format_bytes(share.parked_bytes)} in host memory; " * bool(share.parked_bytes)
        age = format_duration(job.age_seconds)
        facts = f"peak {format_bytes(share.peak_bytes)}, {job.denials} denied, age {age}: "
        facts += folding.shorten(command, common_words, _COMMAND_CHARS) if common_words else command
        yield replace(
            bare,
            key=job.id if share is job.gpus[0] else f"{job.id} {share.uuid}",
            gpu=share.index,
            used_bytes=None if waits else share.used_bytes,
            detail=_detail(parked + about + facts * (not job.reason), job, share),
            request_bytes=share.request_bytes,
            limit_bytes=share.limit_bytes,
            job=job,
        )


def _of_unmanaged(status: Status) -> Iterator[Row]:
    indexes = {gpu.uuid: gpu.index for gpu in status.gpus}
    for process in status.unmanaged:
        command = process.command or "?"
        yield Row(
            key=f"pid {process.pid} {process.uuid}",
            group=2,
            name=command.partition(" ")[0].rpartition("/")[2],
            user=process.user or "?",
            gpu=indexes[process.uuid],
            used_bytes=process.used_bytes,
            state=_state("unmanaged", process.idle_seconds),
            detail=_detail(f"unmanaged, pid {process.pid}: {process.note or command}", process),
            idle_seconds=process.idle_seconds or 0,
        )
