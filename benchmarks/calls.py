"""The time that a limiter adds to a call."""

import collections
from collections.abc import Iterator

from benchmarks.figures import Figure, differences, ratios
from benchmarks.rig import BACKINGS, Options, Rig, Worker, simulated
from gpuquota.clients.environment import new_token
from support import GiB, MiB

ORDERS = ("the newest", "the oldest", "at random")
SIZES = {"4 KiB": 4096, "20 MiB": 20 * MiB}
LIVE_COUNTS = (1, 100, 1_000, 10_000, 100_000)
SMALL_BYTES = 4096
LIMIT_BYTES = 4 * GiB
UNHOOKED = ("cuLaunchKernel", "cuMemcpyHtoDAsync", "cuMemcpyAsync", "cuEventRecord", "cuStreamSynchronize")
ROUND_NS = 10e6

Times = dict[str, list[float]]


def _pair_count(worker: Worker, order: int) -> int:
    """Enough for a round of ROUND_NS. The calls also warm the worker up."""
    count = 16
    while (pair_ns := worker.ask("pairs", count, order)[0]) * count < ROUND_NS / 4:
        count *= 4
    return max(16, int(ROUND_NS / pair_ns))


def _workers(rig: Rig, live: int, size: int = SMALL_BYTES) -> dict[str, Worker]:
    sides = ("bare", *BACKINGS, *(["peer"] if rig.options.peer_preload else []))
    workers = {side: rig.capped_worker(side, LIMIT_BYTES) for side in sides}
    for worker in workers.values():
        worker.must("hold", live, size)
    return workers


def _interleave(rig: Rig, cases: dict[str, tuple[Worker, int]]) -> Times:
    """Times each (worker, order) in turn, round after round, and malloc beside them."""
    counts = {name: _pair_count(worker, order) for name, (worker, order) in cases.items()}
    times: Times = collections.defaultdict(list)
    for _ in range(rig.options.rounds):
        for name, (worker, order) in cases.items():
            times[name].append(worker.ask("pairs", counts[name], order)[0])
        times["malloc"].append(cases["bare"][0].ask("mallocs", 200_000)[0])
    return times


def _named(side: str) -> str:
    return {"bare": "the bare simulated driver", "peer": "the peer"}.get(side, f"`{side}`")


def _end(workers: dict[str, Worker]) -> None:
    for worker in workers.values():
        worker.end()


def pair(options: Options) -> Iterator[Figure]:
    with simulated(options, 80 * GiB, fast=True) as rig:
        # The last fills a slab, so each pair takes an empty one and empties it again.
        for label, size in (SIZES | {"1 GiB": GiB}).items():
            workers = _workers(rig, 1, size)
            times = _interleave(rig, {side: (worker, 0) for side, worker in workers.items()})
            added = {side: differences(times[side], times["bare"]) for side in workers}
            if size == SMALL_BYTES:
                yield Figure("`malloc` and `free` of 4 KiB", times["malloc"], "ns")
            yield Figure(f"Pair of {label} on the bare simulated driver", times["bare"], "ns")
            if "peer" in added:
                yield Figure(f"Added to a pair of {label} by the peer", added["peer"], "ns")
            for side in BACKINGS:
                yield Figure(f"Added to a pair of {label} by `{side}`", added[side], "ns")
                yield Figure("… over `malloc` and `free`", ratios(added[side], times["malloc"]), at_most=2.5)
                if "peer" in added:
                    yield Figure("… over the peer's", ratios(added[side], added["peer"]), at_most=0.1)
            _end(workers)


def live_blocks(options: Options) -> Iterator[Figure]:
    with simulated(options, 80 * GiB, fast=True) as rig:
        few = _workers(rig, 1)
        many = _workers(rig, 1)
        counts = (1, 1_000) if options.quick else LIVE_COUNTS
        for live in counts:
            for worker in many.values():
                worker.must("hold", live, SMALL_BYTES)
            cases = {side: (worker, 0) for side, worker in few.items()}
            for order, name in enumerate(ORDERS if live == counts[-1] else ORDERS[:1]):
                cases |= {f"{side} {name}": (worker, order) for side, worker in many.items()}
            times = _interleave(rig, cases)
            for side in many:
                yield Figure(f"{side}: pair with {live} live", times[f"{side} {ORDERS[0]}"], "ns")
    for side in (side for side in many if side != "bare"):
        added = differences(times[side], times["bare"])
        for name in ORDERS:
            # A pooled pair never reaches the driver's allocator, so it gets no allowance for that slowing.
            bare = times["bare" if side == "pool" else f"bare {name}"]
            growth = ratios(differences(times[f"{side} {name}"], bare), added)
            what = f"Added by {_named(side)} with {live:,} live blocks over one, freeing {name}"
            yield Figure(what, growth, at_most=2 if side in BACKINGS else None)


def _threads(rig: Rig) -> Iterator[Figure]:
    for label, size in SIZES.items():
        workers = _workers(rig, 1, size)
        counts = {side: _pair_count(worker, 0) for side, worker in workers.items()}
        growth: Times = collections.defaultdict(list)
        for _ in range(rig.options.rounds):
            for side, worker in workers.items():
                one, two = (worker.ask("threads", counts[side], threads)[0] for threads in (1, 2))
                growth[side].append(two / one)
        for side in workers:
            what = f"Pair of {label} from 2 threads over one: {_named(side)}"
            yield Figure(what, growth[side], at_most=2 if side in BACKINGS else None)
        _end(workers)


def contention(options: Options) -> Iterator[Figure]:
    with simulated(options, 1024 * GiB, fast=True) as rig:
        yield from _threads(rig)
        for side in BACKINGS:
            # One job, and blocks that are each charged, so that all the processes write to one credit page.
            token = new_token()
            crowd = [rig.worker(side, 256 * GiB, token=token) for _ in range(4 if options.quick else 64)]
            for worker in crowd:
                worker.must("hold", 1, 20 * MiB)
            count = _pair_count(crowd[0], 0)
            alone, together = [], []
            for _ in range(options.rounds):
                alone.append(crowd[0].ask("pairs", count, 0)[0])
                for worker in crowd:
                    worker.send("pairs", count, 0)
                together.append(sum(worker.receive()[0] for worker in crowd) / len(crowd))
            yield Figure(
                f"Pair of 20 MiB from {len(crowd)} processes over one: `{side}`",
                ratios(together, alone),
                at_most=2,
            )
            for worker in crowd:
                worker.end()


def other_calls(options: Options) -> Iterator[Figure]:
    with simulated(options, 80 * GiB, fast=True) as rig:
        worker = rig.capped_worker("pool", LIMIT_BYTES)
        if worker.ask("own", "cuMemAlloc")[0]:
            raise RuntimeError("a hooked function passes for the driver's own, so this check sees nothing")
        wrapped = sum(not worker.ask("own", name)[0] for name in UNHOOKED)
        yield Figure("Launch, copy, event and wait calls that go through the shim", [wrapped], at_most=0)
        worker.must("hold", 1, SMALL_BYTES)
        rounds = [worker.ask("infos", 10_000) for _ in range(options.rounds)]
        yield Figure("`cuMemGetInfo`", [took_ns for took_ns, _ in rounds], "ns")
        yield Figure("… messages to the broker", [sum(sent for _, sent in rounds)], at_most=0)
