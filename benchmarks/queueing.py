"""`submit` through real processes: a long sweep, what it costs while it waits, and the gap between jobs."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterator

import psutil

from benchmarks.figures import Figure, ratios
from benchmarks.rig import Options, Rig, simulated
from support import GiB, MiB, wait_until
from support.box import GPUQUOTA

LIMIT = ("--limit", "12GiB")  # of 16, so that one job runs at a time

# Appends when it began and ended. The first waits until all the others are queued.
STAMP = r"""
#include <stdio.h>
#include <time.h>
#include <unistd.h>
static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}
int main(int count, char **words) {
    double began_ms = now_ms();
    FILE *file = count == 3 ? fopen(words[1], "a") : NULL;
    do usleep(100000);
    while (file && access(words[2], F_OK));
    return !file || fprintf(file, "%f %f\n", began_ms, now_ms()) < 0;
}
"""


@contextlib.contextmanager
def _busy_card(options: Options) -> Iterator[Rig]:
    """One submitted job runs, and one waits."""
    with simulated(options, 16 * GiB) as rig:
        try:
            for _ in range(2):
                rig.box.gpuquota("submit", *LIMIT, "--", "sleep", "3600")
            wait_until(lambda: {job["state"] for job in rig.box.status()["jobs"]} == {"running", "waiting"})
            yield rig
        finally:
            rig.box.gpuquota("stop", "--all", "--grace", "0")


def _seconds(rig: Rig, *arguments: object) -> float:
    began = time.perf_counter()
    rig.box.gpuquota(*arguments)
    return time.perf_counter() - began


def _submit_seconds(rig: Rig, count: int) -> float:
    path = rig.box.folder / "sweep.txt"
    path.write_text("".join(f"python train.py --seed {seed} --out runs/{seed}\n" for seed in range(count)))
    return _seconds(rig, "submit", *LIMIT, "--file", path)


def _services(rig: Rig) -> list[psutil.Process]:
    (lock,) = rig.box.machine.folder.rglob("runner.lock")
    runner = psutil.Process(int(lock.read_text()))
    return [runner, runner.parent(), psutil.Process(rig.broker.pid)]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    """Linux numbers a process's CPU clock like this."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def long_sweep(options: Options) -> Iterator[Figure]:
    few, many, rounds, idle_seconds = (10, 100, 1, 1) if options.quick else (1000, 10_000, 5, 20)
    seconds: dict[int, list[float]] = {few: [], many: []}
    for _, count in itertools.product(range(rounds), seconds):
        with _busy_card(options) as rig:
            seconds[count].append(_submit_seconds(rig, count))
    yield Figure(f"`submit --file` with {many:,} lines", seconds[many], "s", at_most=5)
    growth = [ratio * few / many for ratio in ratios(seconds[many], seconds[few])]
    yield Figure(f"… its time a job, over that with {few:,} lines", growth, at_most=2)

    with _busy_card(options) as rig:
        services = _services(rig)
        idle_bytes = sum(process.memory_info().rss for process in services)
        _submit_seconds(rig, many)
        time.sleep(idle_seconds / 4)  # for the first offers
        began = _cpu_seconds(services)
        time.sleep(idle_seconds)
        share = 100 * (_cpu_seconds(services) - began) / idle_seconds
        status_seconds = [_seconds(rig, "status") for _ in range(options.rounds)]
        added_bytes = sum(process.memory_info().rss for process in services) - idle_bytes
        if (listed := len(rig.box.status()["jobs"])) != many + 2:
            raise RuntimeError(f"status lists {listed} jobs, and {many + 2} were submitted")
    yield Figure(f"{many:,} waiting: memory added to runner and broker", [added_bytes / MiB], "MiB", 100)
    yield Figure("… their share of a core", [share], "%", at_most=1)
    yield Figure("… `gpuquota status`", status_seconds, "s", at_most=0.5)


def next_job(options: Options) -> Iterator[Figure]:
    count = 4 if options.quick else 50
    with simulated(options, 16 * GiB) as rig:
        box, stamp = rig.box, rig.box.compile(STAMP, "-O2")

        def gaps_ms(side: str, submit: list[object], wait: list[object], **variables: object) -> list[float]:
            stamps, go = box.folder / f"{side}.stamps", box.folder / f"{side}.go"
            try:
                for _ in range(count):
                    box.run(*submit, stamp, stamps, go, **variables)
            finally:
                go.touch()
            box.run(*wait, **variables)
            times = [list(map(float, line.split())) for line in stamps.read_text().splitlines()]
            gaps = [later[0] - earlier[1] for earlier, later in itertools.pairwise(times)]
            if len(times) != count or min(gaps) < 0:
                raise RuntimeError(f"{side} did not run {count} jobs one after another")
            return gaps

        ours = gaps_ms("gpuquota", [GPUQUOTA, "submit", *LIMIT, "--"], [GPUQUOTA, "wait", "--all"])
        yield Figure("From a submitted job's end to the next one's start", ours, "ms", at_most=50)
        if not shutil.which("tsp"):
            yield Figure("… under task-spooler, which is not installed (`tsp`)", [])
            return
        private = {"TS_SOCKET": box.socket_path(), "TMPDIR": box.folder}
        try:
            yield Figure("… under task-spooler", gaps_ms("tsp", ["tsp"], ["tsp", "-w"], **private), "ms")
        finally:
            box.run("tsp", "-K", check=False, **private)
