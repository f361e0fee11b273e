"""The driver and the cards, as any program finds them."""

import contextlib
import glob
import os
import platform
from collections.abc import Iterator

import psutil

from gpuquota.broker.cards import nvml
from gpuquota.cli.checks.finding import Finding, from_error, probe
from gpuquota.clients.environment import without_job
from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import format_bytes

_POOLS_SINCE = 12020  # the first driver whose pools have a size limit


def findings() -> Iterator[Finding]:
    yield _driver()
    yield _device_files()
    try:
        version, cards = nvml.start(), nvml.find_cards()
    except Error as error:
        yield from_error("NVML", error, "Check nvidia-smi.")
        yield Finding("MIG", "skipped", "it needs NVML")
    else:
        names = "; ".join(
            f"GPU {card.index}: {card.name}, {format_bytes(card.total_bytes)}" for card in cards
        )
        yield Finding("NVML", "ok", f"driver {version}; {names}")
        yield _partitions(cards)
    yield _mps()
    yield _wsl()


def _driver() -> Finding:
    environ = without_job(os.environ)
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        found = probe(environ, allocate=False)
    except Error as error:
        cure = (
            "Install NVIDIA's driver and check nvidia-smi. With no GPU, try: gpuquota sim -- gpuquota doctor"
        )
        return from_error("driver", error, cure)
    detail = f"CUDA {found['version'] // 1000}.{found['version'] % 1000 // 10}, {found['count']} visible"
    if found["version"] < _POOLS_SINCE:
        return Finding(
            "driver", "warning", f"{detail}: too old for pools", "Limits hold. For pools, upgrade it."
        )
    return Finding("driver", "ok", detail)


def _device_files() -> Finding:
    files = sorted(
        glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/nvidiactl") + glob.glob("/dev/nvidia-uvm")
    )
    if closed := [path for path in files if not os.access(path, os.R_OK | os.W_OK)]:
        cure = f"Join the group that owns them (ls -l {closed[0]}), and log in again."
        return Finding("device files", "failed", f"you may not open {', '.join(closed)}", cure)
    return Finding("device files", "ok" if files else "skipped", f"{len(files) or 'no'} /dev/nvidia* files")


def _partitions(cards: list[nvml.Card]) -> Finding:
    if split := [str(card.index) for card in cards if card.has_mig()]:
        detail = f"on for GPU {', '.join(split)}. gpuquota shares whole cards, not MIG instances"
        cure = f"Use MIG's own limits there, or turn it off: sudo nvidia-smi -i {','.join(split)} -mig 0"
        return Finding("MIG", "failed" if len(split) == len(cards) else "warning", detail, cure)
    return Finding("MIG", "ok", "off")


def _mps() -> Finding:
    names = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            names.add(process.name())
    if nvml.has_mps_daemon() or any(n.startswith("nvidia-cuda-mps") for n in names):
        detail = "in use. NVML may charge a client's memory to the MPS server, so contexts are estimated"
        return Finding("MPS", "warning", detail, "Limits hold, with direct memory.")
    return Finding("MPS", "ok", "not in use")


def _wsl() -> Finding:
    if "microsoft" in platform.release().lower() or "WSL_DISTRO_NAME" in os.environ:
        detail = (
            "pools cannot be shared here, and NVML gives no figure for a process, so contexts are estimated"
        )
        return Finding(
            "WSL", "warning", detail, "Limits hold, with direct memory. Leave headroom for Windows."
        )
    return Finding("WSL", "ok", "not WSL")
