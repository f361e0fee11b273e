"""gpuquota itself: the broker, both ways of loading the shim, a limit, the pools, and parking."""

import sys
import time
from collections.abc import Iterator

import gpuquota
from gpuquota.cli.checks import crossing, parking, path_python
from gpuquota.cli.checks.finding import Finding, from_error, probe
from gpuquota.clients import environment
from gpuquota.clients.api.client import Client
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.quota import kinds
from gpuquota.quota.errors import Error, NotPermitted
from gpuquota.quota.messages import GpuStatus, Status
from gpuquota.quota.sizes import spell_bytes
from gpuquota.quota.text import printable

_SELF_TEST_SECONDS = 60
_SELF_TESTS = ("pool self-test", parking.CHECK)
_REINSTALL = "Install gpuquota again in this Python, from a wheel or with pip."


class Proof:
    def __init__(self) -> None:
        self.status: Status | None = None
        self._pool_faults: dict[str, Error] = {}  # by the card's UUID
        self._can_checkpoint: bool | None = None  # unknown until a probe has run

    def findings(self, has_gpu: bool) -> Iterator[Finding]:
        if has_gpu:
            yield from self._broker()
        else:
            yield from (
                Finding(check, "skipped", "it needs the driver") for check in ("permissions", "broker")
            )
        python = path_python.find()
        is_own = path_python.is_own(python)  # then the check of the limit is the check of that Python
        roomiest = None
        if self.status is None:
            yield from (Finding(check, "skipped", "it needs a broker") for check in ("shim", "limit"))
        else:
            roomiest = max(self.status.gpus, key=lambda gpu: (not gpu.problem, gpu.available_bytes))
            yield _shim(roomiest)
            for gpu in self.status.gpus:
                yield self._limit(gpu, "the python on PATH" if is_own else "gpuquota's own Python")
        if not is_own:
            yield path_python.finding(python, roomiest)
        yield from self._self_tests()

    def _self_tests(self) -> Iterator[Finding]:
        if self.status is None:
            yield from (Finding(check, "skipped", "it needs a broker") for check in _SELF_TESTS)
            return
        status = self._after_self_tests()
        for gpu in status.gpus:
            yield _self_test(gpu, self._pool_faults.get(gpu.uuid))
        for gpu in status.gpus if self._can_checkpoint else ():
            parking.start_self_test(gpu)
        status = self._after_self_tests()
        for gpu in status.gpus:
            yield parking.finding(gpu, status, has_calls=self._can_checkpoint is not False)

    def _after_self_tests(self) -> Status:
        deadline = time.monotonic() + _SELF_TEST_SECONDS
        while True:
            status = self._look()
            is_testing = any("running" in (gpu.self_test, gpu.parking) for gpu in status.gpus)
            if not is_testing or time.monotonic() >= deadline:
                return status
            time.sleep(0.2)

    def _limit(self, gpu: GpuStatus, python: str) -> Finding:
        if finding := crossing.no_room("limit", gpu):
            return finding
        try:
            found = self._probe_with_pools(gpu) or probe(crossing.variables(gpu), allocate=True)
        except Error as error:
            cure = f"See what holds GPU {gpu.index}, and your quota: gpuquota status"
            return from_error("limit", error, cure)
        self._can_checkpoint = bool(found["checkpoints"])
        who = f"GPU {gpu.index}: {python} with GPUQUOTA_LIMIT={spell_bytes(crossing.small_limit_bytes(gpu))}"
        cure = f"gpuquota.pth must be in its site-packages, which PYTHONPATH does not give. {_REINSTALL}"
        return crossing.judge("limit", gpu, found, who, cure)

    def _probe_with_pools(self, gpu: GpuStatus) -> dict[str, int] | None:
        """Asking for pools has the broker run its self-test. Where they fail, a limit can still hold."""
        try:
            return probe(crossing.variables(gpu, "pool"), allocate=True)
        except Error as error:
            self._pool_faults[gpu.uuid] = error
            return None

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


def _shim(gpu: GpuStatus) -> Finding:
    if finding := crossing.no_room("shim", gpu):
        return finding
    try:
        # -S leaves the start-up hook out, so this is the way in that any other language takes.
        token = environment.new_token()
        environ = environment.job_environment(crossing.variables(gpu), token=token, name="doctor")
        found = probe(environ, allocate=True, python=[sys.executable, "-PS"])
    except Error as error:
        return from_error("shim", error, _REINSTALL)
    return crossing.judge("shim", gpu, found, "a program under `run`", f"It needs glibc. {_REINSTALL}")


def _self_test(gpu: GpuStatus, fault: Error | None) -> Finding:
    if reason := "the card is not served" if gpu.problem else kinds.why_no_pools(gpu.traits):
        return Finding("pool self-test", "skipped", f"GPU {gpu.index}: {reason}")
    if gpu.self_test == "passed" and fault:
        detail = f"GPU {gpu.index}: passed, but a job that asked for pools failed: {fault}"
        return Finding("pool self-test", "warning", detail, "Run this again. If it stays, use `direct`.")
    if gpu.self_test == "passed":
        return Finding("pool self-test", "ok", f"GPU {gpu.index}: passed")
    if gpu.self_test == "failed":
        cure = "Limits hold, with direct memory. Do not force GPUQUOTA_ALLOCATOR=pool."
        return Finding("pool self-test", "warning", f"GPU {gpu.index}: {gpu.self_test_detail}", cure)
    if gpu.self_test not in ("untested", "running"):  # a later broker's word
        return Finding("pool self-test", "skipped", f"GPU {gpu.index}: {printable(gpu.self_test)}")
    if gpu.self_test_detail:
        return Finding("pool self-test", "skipped", f"GPU {gpu.index}: {gpu.self_test_detail}")
    detail = f"GPU {gpu.index}: no verdict yet" + (f": {fault}" if fault else "")
    return Finding("pool self-test", "skipped", detail, "Run this when it has room.")
