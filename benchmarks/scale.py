"""The broker with many processes: jobs of two processes each, all with a context on one card."""

import random
import resource
import statistics
import time
from collections.abc import Iterator

import psutil

from benchmarks.figures import Figure, ratios
from benchmarks.rig import Options, Rig, cpu_seconds, simulated
from gpuquota.clients.environment import new_token
from support import GiB, MiB

LIMIT_BYTES = GiB
CONTEXT_BYTES = 2 * MiB
GRANTS_A_ROUND = 200
MEAN_GAP_SECONDS = 0.005


class Crowd:
    def __init__(self, rig: Rig, size: int) -> None:
        self.rig, self.size = rig, size
        self.grant_ms: list[float] = []
        self.cpu_us: list[float] = []
        self._random = random.Random(size)
        self._jobs = [
            [rig.worker("direct", LIMIT_BYTES, token=token, context=False) for _ in range(2)]
            for token in (new_token() for _ in range(size // 2))
        ]
        for first in range(0, len(self._jobs), 25):
            batch = [worker for job in self._jobs[first : first + 25] for worker in job]
            for worker in batch:
                worker.send("open")
            if any(worker.receive()[0] for worker in batch):
                raise RuntimeError("a process of the crowd was refused its context")
        for job in self._jobs:
            job[1].must("alloc", 0, LIMIT_BYTES * 3 // 4)
            job[1].must("free", 0)

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.rig.broker.pid)

    def round(self) -> None:
        """Siblings take turns at most of their job's limit, so each block needs credit from the other.

        The gaps are random, so that a request is as likely to meet the broker's other work as any moment is.
        """
        began = self.cpu_seconds()
        for _ in range(GRANTS_A_ROUND):
            job = self._random.choice(self._jobs)
            time.sleep(self._random.expovariate(1 / MEAN_GAP_SECONDS))
            took_ns, requests = job[0].must("alloc", 0, LIMIT_BYTES * 3 // 4)
            if not requests:
                raise RuntimeError("a block that should need a grant sent no request")
            self.grant_ms.append(took_ns / 1e6)
            job[0].must("free", 0)
            job.reverse()
        self.cpu_us.append(1e6 * (self.cpu_seconds() - began) / GRANTS_A_ROUND)


def broker(options: Options) -> Iterator[Figure]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sizes, idle_seconds = ((10, 20), 1) if options.quick else ((100, 1000), 20)
    with (
        simulated(options, 1024 * GiB, CONTEXT_BYTES) as small,
        simulated(options, 1024 * GiB, CONTEXT_BYTES) as large,
    ):
        crowds = [Crowd(small, sizes[0]), Crowd(large, sizes[1])]
        for _ in range(1 if options.quick else 11):
            for crowd in crowds:
                crowd.round()
        time.sleep(idle_seconds / 2)  # the two looks after a change still check every process
        before = [crowd.cpu_seconds() for crowd in crowds]
        time.sleep(idle_seconds)
        for crowd, began in zip(crowds, before, strict=True):
            idle = 100 * (crowd.cpu_seconds() - began) / idle_seconds
            p99 = statistics.quantiles(crowd.grant_ms, n=100)[98]
            resident = psutil.Process(crowd.rig.broker.pid).memory_info().rss / MiB
            yield Figure(f"{crowd.size:,} processes: a grant", crowd.grant_ms, "ms")
            yield Figure("… its 99th percentile", [p99], "ms", at_most=5)
            yield Figure("… the slowest", [max(crowd.grant_ms)], "ms")
            yield Figure("… broker's CPU time a grant", crowd.cpu_us, "µs")
            yield Figure("… broker's resident memory", [resident], "MiB", at_most=100)
            yield Figure("… broker's share of a core when idle", [idle], "%", at_most=1)
        growth = ratios(crowds[1].cpu_us, crowds[0].cpu_us)
        yield Figure(f"CPU time a grant, {sizes[1]:,} processes over {sizes[0]}", growth, at_most=2)
