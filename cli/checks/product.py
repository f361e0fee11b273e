"""gpuquota itself: the broker, both ways of loading the shim, a limit, and the pools."""

import os
import time
from collections.abc import Iterator

import gpuquota
from gpuquota.cli.checks.finding import Finding, from_error, probe
from gpuquota.clients import environment
from gpuquota.clients.client import Client
from gpuquota.clients.rendezvous import Rendezvous
from gpuquota.quota.errors import Error, NotPermitted
from gpuquota.quota.messages import GpuStatus, Status
from gpuquota.quota.sizes import GIB, MIB, format_bytes, spell_bytes

_OUT_OF_MEMORY = 2
_SELF_TEST_SECONDS = 60
_REINSTALL = "Install gpuquota again in this Python, from a wheel or with pip."


class Proof:
    def __init__(self) -> None:
        self.status: Status | None = None

    def findings(self, has_gpu: bool) -> Iterator[Finding]:
        if has_gpu:
            yield from self._broker()
        else:
            yield from (
                Finding(check, "skipped", "it needs the driver") for check in ("permissions", "broker")
            )
        if self.status is None:
            yield from (
                Finding(check, "skipped", "it needs a broker")
                for check in ("shim", "limit", "pool self-test")
            )
            return
        cards = sorted(self.status.gpus, key=lambda gpu: -gpu.available_bytes)
        yield _shim(cards[0])
        for gpu in self.status.gpus:
            yield _limit(gpu)
        deadline = time.monotonic() + _SELF_TEST_SECONDS
        while any(gpu.self_test == "running" for gpu in self._look().gpus) and time.monotonic() < deadline:
            time.sleep(0.2)
        yield from map(_self_test, self.status.gpus)

    def _look(self) -> Status:
        self.status = Client().status()
        return self.status

    def _broker(self) -> Iterator[Finding]:
        folder = Rendezvous().path
        try:
            broker = self._look().broker
        except NotPermitted as error:
            yield from_error("permissions", error, "Ask the broker's owner to let you in.")
            yield Finding("broker", "skipped", "it needs permission")
            return
        except Error as error:
            yield Finding("permissions", "skipped", "it needs a broker")
            yield from_error("broker", error, "Start one, and read what it says: gpuquota serve")
            return
        yield Finding("permissions", "ok", f"you may use {folder}")
        detail = f"version {broker.version}, pid {broker.pid}"
        if broker.version != gpuquota.__version__:
            yield Finding(
                "broker", "warning", f"{detail}; this is {gpuquota.__version__}", "Restart it. Jobs run on."
            )
        else:
            yield Finding("broker", "ok", detail)
        for warning in broker.warnings:
            yield Finding(
                "broker", "warning", warning, "Its log has more, and so has: gpuquota serve --check"
            )


def _small_limit_bytes(gpu: GpuStatus) -> int:
    return min(4 * GIB, max(GIB, (gpu.context_bytes or 0) + 256 * MIB))


def _variables(gpu: GpuStatus) -> dict[str, str]:
    settings = {"LIMIT": f"{_small_limit_bytes(gpu)}B", "NAME": "doctor", "WAIT": "10s"}
    own = {f"GPUQUOTA_{key}": value for key, value in settings.items()}
    return environment.without_job(os.environ) | own | {"CUDA_VISIBLE_DEVICES": gpu.uuid}


def _no_room(check: str, gpu: GpuStatus) -> Finding | None:
    if gpu.problem:
        return Finding(
            check, "failed", f"GPU {gpu.index} cannot be read: {gpu.problem}", "Check nvidia-smi and dmesg."
        )
    if gpu.available_bytes < _small_limit_bytes(gpu):
        detail = f"GPU {gpu.index} has only {format_bytes(gpu.available_bytes)} available"
        return Finding(check, "skipped", detail, "Run this again when there is room.")
    return None


def _shim(gpu: GpuStatus) -> Finding:
    if finding := _no_room("shim", gpu):
        return finding
    try:
        # -S leaves the start-up hook out, so this is the way in that any other language takes.
        environ = environment.job_environment(_variables(gpu), token=environment.new_token(), name="doctor")
        found = probe(environ, allocate=True, flags="-PS")
    except Error as error:
        return from_error("shim", error, _REINSTALL)
    if found["total_bytes"] != _small_limit_bytes(gpu):
        return Finding(
            "shim", "failed", "a program under `run` sees the whole card", f"It needs glibc. {_REINSTALL}"
        )
    return Finding("shim", "ok", "it loads into a program of any language")


def _limit(gpu: GpuStatus) -> Finding:
    if finding := _no_room("limit", gpu):
        return finding
    try:
        found = probe(_variables(gpu), allocate=True)
    except Error as error:
        return from_error("limit", error, f"See what holds GPU {gpu.index}, and your quota: gpuquota status")
    what = f"GPU {gpu.index}: a Python with GPUQUOTA_LIMIT={spell_bytes(_small_limit_bytes(gpu))}"
    if found["total_bytes"] != _small_limit_bytes(gpu):
        cure = f"gpuquota.pth must be in its site-packages, which PYTHONPATH does not give. {_REINSTALL}"
        return Finding("limit", "failed", f"{what} sees the whole card", cure)
    if (result := found["past_the_limit"]) != _OUT_OF_MEMORY:
        return Finding("limit", "failed", f"{what} got result {result} past it", "Report this, with --json.")
    return Finding("limit", "ok", f"{what} was refused past it")


def _self_test(gpu: GpuStatus) -> Finding:
    if gpu.self_test == "passed":
        return Finding("pool self-test", "ok", f"GPU {gpu.index}: passed")
    if gpu.self_test == "failed":
        cure = "Limits hold, with direct memory. Do not force GPUQUOTA_ALLOCATOR=pool."
        return Finding("pool self-test", "warning", f"GPU {gpu.index}: {gpu.self_test_detail}", cure)
    return Finding(
        "pool self-test", "skipped", f"GPU {gpu.index}: no verdict yet", "Run this when it has room."
    )
