"""What parking costs a job that runs, a job that wakes, and a machine whose jobs are parked."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.calls import UNHOOKED
from benchmarks.figures import Figure, differences
from benchmarks.rig import Options, Rig, Worker, cpu_seconds, simulated
from gpuquota.clients.api.client import Client
from support import GiB, MiB, wait_until

LAUNCHES, TURNS = 10_000, 200
IDLE_SECONDS = 0.1
BLOCK_BYTES = 64 * MiB


def _job(rig: Rig, name: str, limit_bytes: int, park_after: str = f"{IDLE_SECONDS}s") -> Worker:
    worker = rig.worker("direct", limit_bytes, name=name, park_after=park_after)
    worker.must("alloc", 0, BLOCK_BYTES)
    return worker


def _client(rig: Rig) -> Client:
    """Once the card's self-test has passed, which a job that may be parked sets going."""
    client = Client(rig.box.env()["GPUQUOTA_DIR"])
    wait_until(lambda: client.status().gpus[0].parking == "passed", "parking has passed its self-test")
    return client


def _launches(options: Options) -> Iterator[Figure]:
    with simulated(options, 16 * GiB, fast=True) as rig:
        rig.box.machine.set("kernels", "skip")
        sides = rig.worker("direct", GiB), _job(rig, "parkable", GiB, "30s")
        plain_own, parkable_own = (sum(side.ask("own", name)[0] for name in UNHOOKED) for side in sides)
        if parkable_own:
            raise RuntimeError("a job that can be parked has the driver's own pointers, so nothing is timed")
        what = "A job that cannot be parked: launch, copy, event and wait calls that are not the driver's own"
        yield Figure(what, [len(UNHOOKED) - plain_own], at_most=0)
        _client(rig)
        plain, added = [], []
        for _ in range(options.rounds):  # new processes, since the layout of each is worth a few nanoseconds
            for side in sides:
                side.end()
            sides = rig.worker("direct", GiB), _job(rig, "parkable", GiB, "30s")
            turns = range(3 if options.quick else TURNS)
            times = zip(*([side.ask("launches", LAUNCHES)[0] for side in sides] for _ in turns), strict=True)
            without, with_slot = times
            plain.append(statistics.median(without))
            added.append(statistics.median(differences(with_slot, without)))
        yield Figure("A launch on the simulated driver", plain, "ns")
        yield Figure("… added in a job that can be parked", added, "ns", at_most=2)


def _wake_ms(rig: Rig, worker: Worker) -> float:
    if rig.box.machine.checkpoint_state(worker.process.pid) != "checkpointed":
        raise RuntimeError("a job that should be parked is not, so its wake cannot be timed")
    return worker.must("touch", 0)[0] / 1e6


def _wakes(options: Options) -> Iterator[Figure]:
    """The simulated driver moves the few bytes that were written, at once, and NVML does not lag."""
    with simulated(options, 16 * GiB) as rig:
        first = _job(rig, "first", 10 * GiB)
        client, with_room, in_turn = _client(rig), [], []
        for _ in range(options.rounds):
            client.park("first")
            with_room.append(_wake_ms(rig, first))
        yield Figure("A call in a parked job, with room on the card", with_room, "ms", at_most=50)
        jobs = [first, _job(rig, "second", 10 * GiB)]
        for _ in range(options.rounds):
            time.sleep(1)  # the other has been idle long enough, and has had its turn
            in_turn.append(_wake_ms(rig, jobs[0]))
            jobs.reverse()
        yield Figure("… when an idle job must be parked first", in_turn, "ms", at_most=150)


def _at_rest(options: Options) -> Iterator[Figure]:
    count, seconds = (2, 1) if options.quick else (20, 20)
    with simulated(options, 32 * GiB) as rig:
        pids = [rig.broker.pid, *(_job(rig, f"job{number}", GiB).process.pid for number in range(count))]
        client = _client(rig)
        for number in range(count):
            client.park(f"job{number}")
        time.sleep(seconds / 4)
        before = sum(map(cpu_seconds, pids))
        time.sleep(seconds)
        share = 100 * (sum(map(cpu_seconds, pids)) - before) / seconds
        if any(job.state != "parked" for job in client.status().jobs):
            raise RuntimeError("a job did not stay parked")
        yield Figure(f"{count} parked jobs and their broker: share of a core", [share], "%", at_most=1)


def costs(options: Options) -> Iterator[Figure]:
    yield from _launches(options)
    yield from _wakes(options)
    yield from _at_rest(options)
