"""The driver and the cards, as any program finds them."""

import contextlib
import glob
import os
import platform
from collections.abc import Iterator
from typing import Literal

import psutil

from gpuquota.broker.cards.card import find_cards, has_mps_daemon
from gpuquota.broker.cards.nvml import CardReading
from gpuquota.cli.checks.finding import Finding, from_error, probe
from gpuquota.cli.views.report import size
from gpuquota.clients.environment import without_job
from gpuquota.quota import kinds
from gpuquota.quota.errors import Error

_POOLS_SINCE = 12020  # the first driver whose pools have a size limit


def findings() -> Iterator[Finding]:
    yield _driver()
    yield _device_files()
    cards: list[CardReading] = []
    try:
        version, found = find_cards()
    except Error as error:
        yield from_error("NVML", error, "Check nvidia-smi.")
        yield Finding("MIG", "skipped", "it needs NVML")
    else:
        cards = [card.reading_or_problem(every_kind=True) for card in found]
        yield _nvml(version, cards)
        yield _partitions(cards)
        yield from _cards(cards)
    yield _mps(cards)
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


def _nvml(version: str, cards: list[CardReading]) -> Finding:
    names = "; ".join(f"GPU {card.index}: {card.name}, {size(card.total_bytes or None)}" for card in cards)
    if any(kinds.NO_NVML in card.traits for card in cards):
        trait = kinds.TRAITS[kinds.NO_NVML]
        return Finding("NVML", "warning", f"{trait.meaning}; {names}", trait.advice)
    return Finding("NVML", "ok", f"driver {version}; {names}")


def _if_refused(cards: list[CardReading]) -> Literal["warning", "failed"]:
    """A mode that an admin has chosen is no failure while some card is served."""
    return "failed" if all(card.problem for card in cards) else "warning"


def _partitions(cards: list[CardReading]) -> Finding:
    if split := [str(card.index) for card in cards if kinds.MIG in card.traits]:
        trait = kinds.TRAITS[kinds.MIG]
        detail = f"GPU {', '.join(split)}: {trait.meaning}"
        return Finding("MIG", _if_refused(cards), detail, trait.advice.format(index=",".join(split)))
    return Finding("MIG", "ok", "off")


def _cards(cards: list[CardReading]) -> Iterator[Finding]:
    """The problems and traits that have no check of their own."""
    for card in cards:
        if card.problem and not kinds.refusal(card.traits):
            detail = f"GPU {card.index} cannot be read: {card.problem}"
            yield Finding("card", "failed", detail, "Check nvidia-smi and dmesg.")
        for trait in kinds.described(card.traits - {kinds.MIG, kinds.MPS, kinds.NO_NVML}):
            status = _if_refused(cards) if trait.is_refused else "warning"
            detail = f"GPU {card.index}: {trait.meaning}"
            yield Finding("card", status, detail, trait.advice.format(index=card.index))


def _mps(cards: list[CardReading]) -> Finding:
    names = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            names.add(process.name())
    shared = [str(card.index) for card in cards if kinds.MPS in card.traits]
    if shared or has_mps_daemon() or any(n.startswith("nvidia-cuda-mps") for n in names):
        trait, who = kinds.TRAITS[kinds.MPS], f"GPU {', '.join(shared)}" if shared else "some GPU"
        return Finding("MPS", "warning", f"{who} is {trait.meaning}", trait.advice)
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
