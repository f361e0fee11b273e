"""The table's rows: running jobs, then the queue in its order, then unmanaged processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.text import Text

from gpuquota.cli.output import plain
from gpuquota.cli.screen.bars import colour
from gpuquota.cli.views import unknown
from gpuquota.quota.messages import JobStatus, Report, Status
from gpuquota.quota.sizes import format_bytes, format_duration
from gpuquota.quota.text import printable

TITLES = ("JOB", "NAME", "USER", "GPU", "USED", "REQUEST", "LIMIT", "STATE")

_IDLE_SECONDS = 60
_FIXED_CELLS = 69  # all that is not the name


@dataclass(frozen=True)
class Row:
    key: str
    group: int
    name: str
    user: str
    gpu: int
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
        return [label, Text(name), Text(user), Text(str(self.gpu), justify="right"), *figures, state]


ORDERS: dict[str, Callable[[Row], tuple[int | str, ...]]] = {
    "use": lambda row: (-(row.used_bytes or 0),),
    "limit": lambda row: (-(row.limit_bytes or 0),),
    "idle time": lambda row: (-row.idle_seconds,),
    "GPU": lambda row: (row.gpu,),
    "user": lambda row: (row.user,),
    "name": lambda row: (row.name,),
}


def rows(status: Status, order: str, wanted: str) -> list[Row]:
    def place(row: Row) -> tuple[int | str, ...]:
        return (row.group, *(() if row.group == 1 else ORDERS[order](row)))

    found = [*_of_jobs(status), *_of_unmanaged(status)]
    return sorted((r for r in found if wanted.lower() in f"{r.name} {r.user} {r.state}".lower()), key=place)


def _state(state: str, idle_seconds: int | None) -> str:
    is_idle = idle_seconds is not None and idle_seconds >= _IDLE_SECONDS and state != "waiting"
    return f"idle {format_duration(idle_seconds or 0)}" if is_idle else state


def _detail(text: str, *reports: Report) -> str:
    # A command may fill the pane, so it comes last.
    return "; ".join([*unknown.fields(*reports), plain(text)])


def _of_jobs(status: Status) -> Iterator[Row]:
    for job in status.jobs:
        waits = job.state == "waiting"
        for share in job.gpus:
            age = format_duration(job.age_seconds)
            facts = f"peak {format_bytes(share.peak_bytes)}, {job.denials} denied, age {age}"
            about = job.reason or f"{facts}: {job.command or job.name}"
            yield Row(
                key=f"{job.id} {share.uuid}",
                group=int(waits),
                name=job.name,
                user=job.user,
                gpu=share.index,
                used_bytes=None if waits else share.used_bytes,
                state=unknown.state(job) or _state(job.state, job.idle_seconds),
                detail=_detail(" ".join(about.split()), job, share),
                idle_seconds=job.idle_seconds or 0,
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
