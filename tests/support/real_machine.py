"""The first real card, behind the part of the simulated machine's interface that any test may use."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import pynvml

from gpuquota.broker.pools.orders import Verdict
from gpuquota.broker.pools.verdicts import Verdicts
from gpuquota.quota.wire import MAX_SLAB_BYTES
from support import MiB, wait_until
from support.puppet import PROGRAM

KEPT = ("GPUQUOTA_SIM",)  # so that --gpu can be rehearsed under `gpuquota sim`
MARK = "REAL_CARD_BOX"  # in the environment of every process of one machine
IDLE_SECONDS = 10


@functools.cache
def _card():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def _free_bytes():
    return pynvml.nvmlDeviceGetMemoryInfo(_card()).free


@functools.cache
def _idle_free_bytes():
    return _free_bytes()


@functools.cache
def _context_bytes():
    idle_bytes = _idle_free_bytes()
    code = (
        "import os, puppet_main, pynvml; puppet_main.open_context(); pynvml.nvmlInit()\n"
        "card = pynvml.nvmlDeviceGetHandleByIndex(0)\n"
        "own = [p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(card)"
        " if p.pid == os.getpid() and p.usedGpuMemory]\n"
        f"print(own[0] if own else {idle_bytes} - pynvml.nvmlDeviceGetMemoryInfo(card).free)"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": pynvml.nvmlDeviceGetUUID(_card())}
    return int(subprocess.check_output([sys.executable, "-c", code], cwd=Path(PROGRAM).parent, env=env))


def every_uuid():
    _card()
    indices = range(pynvml.nvmlDeviceGetCount())
    return [pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in indices]


def describe_card():
    """What must be the same for a finding from another machine to hold on this one."""
    return f"{pynvml.nvmlDeviceGetName(_card())}, driver {pynvml.nvmlSystemGetDriverVersion()}"


class RealMachine:
    """Counts from what the card held when the tests began, so nothing else may use it meanwhile.

    Its brokers find a stored pass of the self-test, so none runs it, and pools are tried even on a driver
    that would fail it. `passed` is a true pass, which also says whom NVML charges.
    """

    # NVML counts a little more for the card than for its processes. And a context has no one size: it
    # grows as the driver loads its own kernels.
    slack_bytes = 32 * MiB

    def __init__(self, passed=None):
        self.context_bytes = _context_bytes()
        self.card_bytes = _idle_free_bytes()
        self.folder = Path(tempfile.mkdtemp(prefix="gpuquota-"))
        (self.folder / "run").mkdir(0o700)
        (self.folder / "config.toml").write_text('headroom = "0"\n')
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name in KEPT or not name.startswith("GPUQUOTA_")
        } | {
            "CUDA_VISIBLE_DEVICES": self.uuid(0),
            "GPUQUOTA_DIR": str(self.folder / "run"),
            "GPUQUOTA_CONFIG": str(self.folder / "config.toml"),
            "GPUQUOTA_STATE_DIR": str(self.folder / "state"),
            MARK: str(self.folder),
        }
        (self.folder / "state").mkdir(0o700)
        self.verdicts = Verdicts(str(self.folder / "state"), pynvml.nvmlSystemGetDriverVersion())
        verdict = msgspec.structs.replace(passed or Verdict(None, True), slab_bytes=MAX_SLAB_BYTES)
        for gpu in every_uuid():  # a broker serves them all
            self.verdicts.save(gpu, verdict)

    def __enter__(self):
        self._wait_until_idle("before this test")
        return self

    def __exit__(self, *error):
        wait_until(lambda: not self._kill_processes(), "the test's processes have ended", IDLE_SECONDS)
        shutil.rmtree(self.folder)
        self._wait_until_idle("after this test's processes had ended")

    def _kill_processes(self):
        """The broker, and whatever has outlived its parent. Returns whether there was any."""
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.folder):
                    found = True
                    process.kill()
        return found

    def _wait_until_idle(self, when):
        deadline = time.monotonic() + IDLE_SECONDS
        while (held_bytes := self.used_bytes(0)) > self.slack_bytes:
            if time.monotonic() > deadline:
                _idle_free_bytes.cache_clear()  # so that one leak fails one test, and not all that follow
                raise AssertionError(f"the card still held {held_bytes // MiB} MiB {when}")
            time.sleep(0.02)

    def uuid(self, index):
        assert index == 0
        return pynvml.nvmlDeviceGetUUID(_card())

    def used_bytes(self, index):
        assert index == 0
        return max(0, _idle_free_bytes() - _free_bytes())

    def process_bytes(self, index):
        assert index == 0
        return {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(_card())}
