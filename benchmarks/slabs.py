"""Messages and memory that real models' allocations cost, replayed from benchmarks/traces."""

import csv
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import Options, Rig, simulated
from support import GiB, MiB, wait_until

TRACES = Path(__file__).with_name("traces")
ROOMY_BYTES = 160 * GiB
MAX_POOLED_BYTES = 4 * GiB

Step = tuple[int, int]  # a block's id, and its size or 0 to free it


@dataclass
class Replay:
    completed: bool = True
    requests: int = 0
    slabs: int = 0
    poolable_bytes: int = 0
    pooled_bytes: int = 0
    peak_bytes: int = 0  # on the card, contexts aside
    idle_bytes: int = 0  # the most that was held but not asked for, a second after a run of frees


def read_trace(path: Path) -> list[Step]:
    with path.open() as lines:
        rows = csv.DictReader(lines)
        return [(int(row["id"]), int(row["bytes"]) if row["op"] == "alloc" else 0) for row in rows]


def peak_asked_bytes(steps: list[Step]) -> int:
    live: dict[int, int] = {}
    peak = 0
    for block, size in steps:
        live[block] = size
        peak = max(peak, sum(live.values()))
    return peak


def replay(rig: Rig, steps: list[Step], side: str, limit_bytes: int, *, settle: bool = False) -> Replay:
    machine, outcome = rig.box.machine, Replay()
    worker = rig.worker(side, limit_bytes)
    machine.reset_peak()
    contexts_bytes = rig.box.context_bytes * (2 if side == "pool" else 1)  # the holder has one too
    live: dict[int, int] = {}
    pid = worker.process.pid
    with (
        machine.count("cuMemAlloc", pid=pid) as direct,
        machine.count("cuMemPoolImportPointer", pid=pid) as slabs,
    ):
        for at, (block, size) in enumerate(steps):
            direct_before = direct.calls
            result, _, requests = worker.ask("alloc" if size else "free", block, size)
            if result:
                outcome.completed = False
                break
            live[block] = size
            outcome.requests += int(requests)
            if size <= MAX_POOLED_BYTES:
                outcome.poolable_bytes += size
                outcome.pooled_bytes += size if direct.calls == direct_before else 0
            if settle and not size and (at + 1 == len(steps) or steps[at + 1][1]):
                time.sleep(1)
                idle_bytes = machine.used_bytes() - contexts_bytes - sum(live.values())
                outcome.idle_bytes = max(outcome.idle_bytes, idle_bytes)
        outcome.slabs = slabs.calls
    outcome.peak_bytes = machine.peak_bytes() - contexts_bytes
    worker.end()
    wait_until(lambda: machine.used_bytes() <= rig.box.context_bytes, "the job's memory is back")
    return outcome


def tightest_limit_bytes(rig: Rig, steps: list[Step], side: str) -> int:
    """Steps up by 0.25% and does not bisect: under `pool`, a trace may fail above a limit that served it."""
    floor_bytes = peak_asked_bytes(steps) + rig.box.context_bytes
    for step in range(80):
        limit_bytes = floor_bytes + floor_bytes * step // 400
        if replay(rig, steps, side, limit_bytes).completed:
            return limit_bytes
    raise RuntimeError(f"the trace does not complete under `{side}` with 20% to spare")


def traces(options: Options) -> Iterator[Figure]:
    paths = sorted(TRACES.glob("*.csv"), key=lambda path: path.stat().st_size)
    with simulated(options, 256 * GiB) as rig:
        for path in paths[1:2] if options.quick else paths:
            name, steps = path.name.split(".")[0], read_trace(path)
            direct = replay(rig, steps, "direct", ROOMY_BYTES)
            pool = replay(rig, steps, "pool", ROOMY_BYTES, settle=True)
            if not (direct.completed and pool.completed):
                raise RuntimeError(f"{name} was refused under a roomy limit")
            trips = direct.requests / sum(size > 0 for _, size in steps)
            tight = tightest_limit_bytes(rig, steps, "pool") / tightest_limit_bytes(rig, steps, "direct")
            yield Figure(f"{name}: round trips an allocation, `direct`", [trips], at_most=0.1)
            yield Figure(
                "… `pool`: peak held over asked", [pool.peak_bytes / peak_asked_bytes(steps)], at_most=1.05
            )
            yield Figure("… bytes pooled", [100 * pool.pooled_bytes / pool.poolable_bytes], "%", at_least=90)
            yield Figure("… slabs made", [pool.slabs])
            yield Figure("… idle after `empty_cache`", [pool.idle_bytes / MiB], "MiB", at_most=512)
            yield Figure("… tightest limit, `pool` over `direct`", [tight], at_most=1.03)
