"""What `run --measure` prints when the job has ended."""

from gpuquota.quota.messages import JobRecord
from gpuquota.quota.sizes import GIB, MIB, format_bytes, spell_bytes

_MARGIN_PERCENT = 5  # for the unused part of slabs, and for runs that differ a little


def report(record: JobRecord | None) -> str:
    if record is None:
        return "the job's peak is unknown: the broker could not be reached when it ended"
    peak_bytes = max((share.peak_bytes for share in record.gpus), default=0)
    if peak_bytes == 0:
        return f'job "{record.name}" used no GPU memory'
    lines = [
        f'job "{record.name}" peaked at {format_bytes(gpu.peak_bytes)} on GPU {gpu.index}, context included.'
        for gpu in record.gpus
    ]
    advice = f"--limit {spell_bytes(advised_bytes(peak_bytes, max(s.limit_bytes for s in record.gpus)))}"
    if len(record.gpus) > 1:
        advice += f" --gpus {len(record.gpus)}"
    if record.denials:
        lines.append("It was refused memory, so it may need more than that. Measure it under a higher limit.")
    elif record.exit_status:
        lines.append(f"It failed, so a whole run may need more. Ask for at least: {advice}")
    else:
        lines.append(f"Ask for: {advice}")
    return "\n".join(lines)


def advised_bytes(peak_bytes: int, limit_bytes: int) -> int:
    """A round figure a little above the peak. But the limit that the job ran under is known to be enough."""
    step_bytes = 64 * MIB if peak_bytes < 4 * GIB else 256 * MIB
    wanted_bytes = peak_bytes * (100 + _MARGIN_PERCENT) // 100
    return max(peak_bytes, min(-(-wanted_bytes // step_bytes) * step_bytes, limit_bytes))
