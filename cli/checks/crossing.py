"""A small job that tries to cross its limit."""

import os
from collections.abc import Mapping

from gpuquota.cli.checks.finding import Finding
from gpuquota.clients import environment
from gpuquota.quota import kinds
from gpuquota.quota.messages import GpuStatus
from gpuquota.quota.sizes import GIB, MIB, format_bytes

_OUT_OF_MEMORY = 2


def small_limit_bytes(gpu: GpuStatus) -> int:
    return min(4 * GIB, max(GIB, (gpu.context_bytes or 0) + 256 * MIB))


def variables(gpu: GpuStatus, allocator: str = "direct") -> dict[str, str]:
    settings = {
        "LIMIT": f"{small_limit_bytes(gpu)}B",
        "NAME": "doctor",
        "WAIT": "10s",
        "ALLOCATOR": allocator,
    }
    own = {f"GPUQUOTA_{key}": value for key, value in settings.items()}
    return environment.without_job(os.environ) | own | {"CUDA_VISIBLE_DEVICES": gpu.uuid}


def no_room(check: str, gpu: GpuStatus) -> Finding | None:
    if kinds.refusal(gpu.traits):
        return Finding(check, "skipped", f"GPU {gpu.index} cannot be used: {gpu.problem}")
    if gpu.problem:
        return Finding(
            check, "failed", f"GPU {gpu.index} cannot be read: {gpu.problem}", "Check nvidia-smi and dmesg."
        )
    if gpu.available_bytes < small_limit_bytes(gpu):
        detail = f"GPU {gpu.index} has only {format_bytes(gpu.available_bytes)} available"
        return Finding(check, "skipped", detail, "Run this again when there is room.")
    return None


def judge(check: str, gpu: GpuStatus, found: Mapping[str, int], who: str, cure_if_uncapped: str) -> Finding:
    """`found` is what the probe printed, and `who` names it."""
    if found["total_bytes"] != small_limit_bytes(gpu):
        return Finding(check, "failed", f"{who} sees the whole card", cure_if_uncapped)
    if (result := found["past_the_limit"]) != _OUT_OF_MEMORY:
        outcome = f"got result {result}" if result else "was given memory"
        return Finding(check, "failed", f"{who} {outcome} past its limit", "Report this, with --json.")
    return Finding(check, "ok", f"{who} was refused past its limit")
