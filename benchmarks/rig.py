"""A machine with a broker, and workers (worker.c) on it: bare, under gpuquota or under the peer."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuquota.clients.environment import job_environment, new_token
from gpuquota.simulator.machine import Machine
from support import GiB, MiB
from support.box import Box

BACKINGS = ("direct", "pool")


@dataclass(frozen=True)
class Options:
    peer_preload: str | None = None
    quick: bool = False  # checks that the benchmark runs; its figures mean little
    tasks: Path | None = None  # a CSV for packing.py

    @property
    def rounds(self) -> int:
        return 3 if self.quick else 15


def cpu_seconds(pid: int) -> float:
    """Of all a process's threads, ended ones too. Linux numbers its CPU clock like this."""
    return time.clock_gettime(~pid << 3 | 2)


class Worker:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self.process, self._commands, self._answers = process, process.stdin, process.stdout

    def send(self, *words: object) -> None:
        self._commands.write(" ".join(map(str, words)).encode() + b"\n")
        self._commands.flush()

    def receive(self) -> list[float]:
        if not (line := self._answers.readline()):
            raise RuntimeError(f"a worker ended: {self.process.stderr_text}")
        return [float(word) for word in line.split()]

    def ask(self, *words: object) -> list[float]:
        self.send(*words)
        return self.receive()

    def must(self, *words: object) -> list[float]:
        """For a command whose answer starts with the driver's result. Returns the rest."""
        result, *rest = self.ask(*words)
        if result:
            raise RuntimeError(f"{words} gave {result:.0f}: {self.process.stderr_text}")
        return rest

    def end(self) -> None:
        self._commands.close()
        self._answers.close()
        self.process.wait()


class Rig:
    def __init__(self, box: Box, options: Options) -> None:
        self.box, self.options = box, options
        self.broker = box.serve()
        self._program = box.compile(Path(__file__).with_name("worker.c"), "-O2", "-rdynamic")

    def worker(
        self, side: str, limit_bytes: int, *, token: str = "", context: bool = True, **options: str
    ) -> Worker:
        """`side` is "bare", "peer" or a backing. Workers with the same token are one job."""
        env = self.box.env()
        if side in BACKINGS:
            token = token or new_token()
            # The job has no root. Were it this process, bare workers would be in its tree and charged to it.
            settings = {"limit": f"{limit_bytes}B", "allocator": side} | options
            env = job_environment(env, token=token, name=settings.pop("name", side), pid=0, **settings)
        elif side == "peer":
            env |= {
                "LD_PRELOAD": str(self.options.peer_preload),
                "CUDA_DEVICE_MEMORY_LIMIT": f"{limit_bytes // MiB}m",
                "CUDA_DEVICE_MEMORY_SHARED_CACHE": self.box.socket_path(),
                "LIBCUDA_LOG_LEVEL": "0",
            }
        pipes = {"env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        worker = Worker(self.box.start(self._program, options=pipes))
        if context:
            worker.must("open")
        return worker

    def capped_worker(self, side: str, limit_bytes: int) -> Worker:
        """A worker that has been seen to be refused past its limit, since a limiter that is off is fast."""
        worker = self.worker(side, limit_bytes)
        if side != "bare" and worker.ask("alloc", 0, limit_bytes + GiB)[0] == 0:
            raise RuntimeError(f"the limit of the side {side!r} does not bite, so it cannot be timed")
        return worker


@contextlib.contextmanager
def simulated(
    options: Options, card_bytes: int, context_bytes: int = 256 * MiB, *, fast: bool = False
) -> Iterator[Rig]:
    box = Box(Machine([card_bytes], context_bytes, switches={"fast": fast}), context_bytes, card_bytes)
    with contextlib.closing(box):
        yield Rig(box, options)
