"""The figures that only a real card can give."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, ratios
from benchmarks.rig import BACKINGS, Options, Rig, Worker
from support import GiB, MiB
from support.box import Box

LIMIT_BYTES = 6 * GiB


def pooled_pair(rig: Rig) -> Iterator[Figure]:
    """By the clock on the wall, since the driver's own calls sleep in the kernel."""
    workers = {side: rig.capped_worker(side, LIMIT_BYTES) for side in ("bare", "pool")}
    times: dict[str, list[float]] = {side: [] for side in workers}
    for worker in workers.values():
        worker.must("hold", 1, 2 * MiB)
    if not rig.box.job_bytes("pool", "pooled_bytes"):
        raise RuntimeError("the side 'pool' got no slab, so it cannot be timed")
    for _ in range(rig.options.rounds):
        for side, worker in workers.items():
            took_ns = [worker.must("alloc", 1, 2 * MiB)[0] + worker.must("free", 1)[0] for _ in range(200)]
            times[side].append(sum(took_ns) / len(took_ns) / 1e3)
    for worker in workers.values():
        worker.end()
    yield Figure("The driver's own pair of 2 MiB", times["bare"], "µs")
    yield Figure("… over a pooled pair, its wait included", ratios(times["bare"], times["pool"]), at_least=10)


def training_step(rig: Rig, allocator: str) -> Iterator[Figure]:
    # A simulated card has neither cuDNN nor cuBLAS, so a rehearsal trains a network that needs neither.
    is_rehearsal = "GPUQUOTA_SIM" in rig.box.env()
    command = [sys.executable, Path(__file__).with_name("training.py"), *["--no-libraries"] * is_rehearsal]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    uncapped = Worker(rig.box.start(*command, options=pipes))
    capped = Worker(
        rig.box.start(*command, options=pipes, limit=LIMIT_BYTES, allocator=allocator, name="step")
    )
    if capped.receive()[0] != LIMIT_BYTES or uncapped.receive()[0] == LIMIT_BYTES:
        raise RuntimeError("the limit is not in force in just one of the two runs")
    if bool(rig.box.job_bytes("step", "pooled_bytes")) != (allocator == "pool"):
        raise RuntimeError(f"the capped run's memory is not {allocator}, so it cannot be timed as that")
    rounds = [(capped.ask(20)[0], uncapped.ask(20)[0]) for _ in range(rig.options.rounds)]
    capped.end()
    uncapped.end()
    what = f"A training step, capped over uncapped, `{allocator}`" + " (simulated)" * is_rehearsal
    yield Figure(what, [a / b for a, b in rounds], at_most=1.01)


def on_a_real_card(options: Options) -> Iterator[Figure]:
    import pynvml

    from support.real_machine import RealMachine

    try:
        machine = RealMachine()
    except pynvml.NVMLError as error:
        raise RuntimeError(f"--gpu needs an NVIDIA card, and NVML says: {error}") from None
    with contextlib.closing(Box(machine, machine.context_bytes, machine.card_bytes)) as box:
        rig = Rig(box, options)
        for allocator in BACKINGS:
            yield from training_step(rig, allocator)
        yield from pooled_pair(rig)
