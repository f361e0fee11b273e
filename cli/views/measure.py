"""What `run --measure` prints when the job has ended."""

from gpuquota.quota.messages import JobRecord
from gpuquota.quota.sizes import advised_limit_bytes, format_bytes, spell_bytes


def report(record: JobRecord | None, most_bytes: int) -> str:
    """`most_bytes` is the largest limit that the job could be given."""
    if record is None:
        return "the job's peak is unknown: the broker could not be reached when it ended"
    peak_bytes = max((share.peak_bytes for share in record.gpus), default=0)
    if peak_bytes == 0:
        return f'job "{record.name}" used no GPU memory'
    lines = [
        f'job "{record.name}" peaked at {format_bytes(gpu.peak_bytes)} on GPU {gpu.index}, context included.'
        for gpu in record.gpus
    ]
    advice = f"--limit {spell_bytes(advised_limit_bytes(peak_bytes, most_bytes))}"
    if len(record.gpus) > 1:
        advice += f" --gpus {len(record.gpus)}"
    if record.denials:
        lines.append("It was refused memory, so it may need more than that.")
    elif record.exit_status:
        lines.append(f"It failed, so a whole run may need more. Ask for at least: {advice}")
    else:
        lines.append(f"Ask for: {advice}")
    return "\n".join(lines)
