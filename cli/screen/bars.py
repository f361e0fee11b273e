"""A GPU as a bar that is split by job, and its use over the last moments."""

import zlib
from collections.abc import Iterator, Sequence

from rich.text import Text

from gpuquota.cli.output import plain
from gpuquota.cli.views import unknown
from gpuquota.cli.views.report import busy
from gpuquota.quota import kinds
from gpuquota.quota.messages import GpuStatus, JobStatus, Status
from gpuquota.quota.sizes import format_bytes

USED, PROMISED, UNMANAGED, FREE = "█▒▓·"
LEGEND = f"{USED} used  {PROMISED} promised  {UNMANAGED} unmanaged  {FREE} free"
TREND_POINTS = 12

_COLOURS = ("#4fc1e9", "#a0d468", "#ffce54", "#ec87c0", "#ac92ec", "#fc9a51", "#48cfad")
_GREY = "#8a8f98"
_WIDE = 90
_LEVELS = "▁▂▃▄▅▆▇█"


def colour(job: JobStatus) -> str:
    return _COLOURS[(int(job.id) if job.id.isdigit() else zlib.crc32(job.id.encode())) % len(_COLOURS)]


def gpu_lines(
    status: Status, gpu: GpuStatus, trend: Sequence[int], width: int, *, brief: bool
) -> Iterator[Text]:
    used = "?" if gpu.used_bytes is None else format_bytes(gpu.used_bytes)
    figures = f"{used} of {format_bytes(gpu.total_bytes)}, {format_bytes(gpu.available_bytes)} available"
    figures += f", {busy(gpu)}" * (gpu.utilization is not None)
    state, title = Text(figures), Text(f"GPU {gpu.index:<2}", "bold")
    if gpu.problem:
        line = Text.assemble(title, " ", (plain(f"{kinds.problem_phrase(gpu.traits)}: {gpu.problem}"), "red"))
        line.truncate(width, overflow="ellipsis")
        yield line
        if gpu.total_bytes and not brief:  # jobs may still be on it
            yield _bar(status, gpu, width)
        return
    if brief:
        yield Text.assemble(title, " ", _bar(status, gpu, max(10, width - 60)), " ", state)
        return
    levels = "".join(_LEVELS[min(7, 8 * size // gpu.total_bytes)] for size in trend).rjust(TREND_POINTS)
    levels = levels if width >= _WIDE else levels[-TREND_POINTS // 2 :]
    traits = [plain(trait).replace("_", " ") for trait in gpu.traits]  # first, since the end may be cut off
    name = Text("; ".join([*traits, plain(gpu.name), *unknown.fields(gpu)]))
    name.truncate(max(0, width - len(title) - len(state) - len(levels) - 3), overflow="ellipsis", pad=True)
    yield Text.assemble(title, " ", name, " ", state, " ", (levels, _GREY))
    yield _bar(status, gpu, width)


def _bar(status: Status, gpu: GpuStatus, width: int) -> Text:
    parts = []
    for job in status.jobs:
        for share in job.gpus:
            if share.uuid == gpu.uuid and job.state not in ("waiting", "parked"):
                unused_bytes = max(0, share.request_bytes - share.used_bytes)
                used_bytes = share.used_bytes + share.allowance_bytes
                parts += [(used_bytes, USED, colour(job)), (unused_bytes, PROMISED, colour(job))]
    parts.append((gpu.shared_bytes, USED, _GREY))
    parts += [(gpu.reserved_bytes, PROMISED, _GREY), (gpu.unmanaged_bytes, UNMANAGED, _GREY)]
    bar, total_bytes = Text(), 0
    for size_bytes, cell, style in parts:
        total_bytes += size_bytes  # the ends are rounded, not the lengths, so that errors do not add up
        bar.append(cell * (min(width, round(width * total_bytes / gpu.total_bytes)) - len(bar)), style)
    return bar.append(FREE * (width - len(bar)), _GREY)
