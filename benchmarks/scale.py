"""The broker with many processes, each a job with a context."""

import random
import resource
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure, ratios
from benchmarks.rig import Options, Rig, Worker, simulated
from harness import GiB, MiB

LIMIT_BYTES = GiB
CONTEXT_BYTES = 2 * MiB
GRANTS_A_ROUND = 200


class Crowd:
    def __init__(self, rig: Rig, size: int) -> None:
        self.rig, self.size = rig, size
        self.workers: list[Worker] = []
        self.grant_ms: list[float] = []
        self.cpu_us: list[float] = []
        self._random = random.Random(size)
        for _ in range(size):
            self.workers.append(rig.worker("direct", LIMIT_BYTES))

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.rig.broker.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def round(self) -> None:
        """A new context starts with no credit, so its first block needs a grant."""
        cpu_seconds = 0.0
        for _ in range(GRANTS_A_ROUND // 10):
            chosen = self._random.sample(self.workers, 10)
            began = self.cpu_seconds()
            for worker in chosen:
                took_ns, requests = worker.must("alloc", 0, LIMIT_BYTES * 3 // 4)
                if requests != 1:
                    raise RuntimeError(f"a first block took {requests:.0f} requests, not one grant")
                self.grant_ms.append(took_ns / 1e6)
            cpu_seconds += self.cpu_seconds() - began
            for worker in chosen:
                worker.must("close")
                worker.must("open")
        self.cpu_us.append(1e6 * cpu_seconds / GRANTS_A_ROUND)


def broker(options: Options) -> Iterator[Figure]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sizes, idle_seconds = ((10, 20), 1) if options.quick else ((100, 1000), 20)
    with (
        simulated(options, 1024 * GiB, CONTEXT_BYTES) as small,
        simulated(options, 1024 * GiB, CONTEXT_BYTES) as large,
    ):
        crowds = [Crowd(small, sizes[0]), Crowd(large, sizes[1])]
        for _ in range(1 if options.quick else 7):
            for crowd in crowds:
                crowd.round()
        time.sleep(idle_seconds / 4)
        before = [crowd.cpu_seconds() for crowd in crowds]
        time.sleep(idle_seconds)
        for crowd, began in zip(crowds, before, strict=True):
            idle = 100 * (crowd.cpu_seconds() - began) / idle_seconds
            p99 = statistics.quantiles(crowd.grant_ms, n=100)[98]
            resident = psutil.Process(crowd.rig.broker.pid).memory_info().rss / MiB
            yield Figure(f"{crowd.size:,} processes: p99 of a grant", [p99], "ms", at_most=5)
            yield Figure("… broker's CPU time a grant", crowd.cpu_us, "µs")
            yield Figure("… broker's resident memory", [resident], "MiB", at_most=100)
            yield Figure("… broker's share of a core when idle", [idle], "%", at_most=1)
        growth = ratios(crowds[1].cpu_us, crowds[0].cpu_us)
        yield Figure(f"CPU time a grant, {sizes[1]:,} processes over {sizes[0]}", growth, at_most=2)
