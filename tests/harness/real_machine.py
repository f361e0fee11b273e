"""The first real card, behind the part of the simulated machine's interface that any test may use."""

import contextlib
import fcntl
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml

from harness import wait_until
from harness.puppet import PROGRAM

KEPT = ("GPUQUOTA_SIM",)  # so that --gpu can be rehearsed under `gpuquota sim`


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


class RealMachine:
    """Counts from what the card held when the tests began, so nothing else may use it meanwhile."""

    def __init__(self):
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
        }

    def __enter__(self):
        wait_until(lambda: self.used_bytes(0) < self.context_bytes // 2, "the card is idle")
        return self

    def __exit__(self, *error):
        with contextlib.suppress(FileNotFoundError), open(self.folder / "run" / "broker.lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.kill(int(lock.read().split()[0]), signal.SIGTERM)
                fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(self.folder)

    def uuid(self, index):
        assert index == 0
        return pynvml.nvmlDeviceGetUUID(_card())

    def used_bytes(self, index):
        assert index == 0
        return max(0, _idle_free_bytes() - _free_bytes())

    def process_bytes(self, index):
        assert index == 0
        return {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(_card())}
