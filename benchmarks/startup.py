"""Waits that a person would notice: starting a program or a command, and getting a share that was freed."""

import collections
import compileall
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import gpuquota
from benchmarks.figures import Figure, differences
from benchmarks.rig import Options, simulated
from support import GiB, wait_until
from support.box import GPUQUOTA

FIRST_CONTEXT = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))
"""

# Timed from inside, as it is far below the noise in a whole process's time. -S leaves it for us to run.
HOOK_ALONE = """
import os, site, sys, time
began = time.perf_counter()
site.addpackage(sys.argv[1], "gpuquota.pth", set())
print(1e3 * (time.perf_counter() - began))
"""


def starts(options: Options) -> Iterator[Figure]:
    # As pip does for an installed package. A checkout may have no bytecode, and no leave to write it.
    package = Path(gpuquota.__file__).parent
    for folder in (package, *(package / name for name in ("cli", "clients", "quota"))):
        compileall.compile_dir(folder, maxlevels=0, quiet=1)
    with simulated(options, 16 * GiB) as rig:
        plain, capped = rig.box.env(), rig.box.env(limit="4GiB")
        commands = {
            "plain": ([sys.executable, "-c", FIRST_CONTEXT], plain),
            "capped": ([sys.executable, "-c", FIRST_CONTEXT], capped),
            "run": ([GPUQUOTA, "run", "--limit", "4GiB", "--", "true"], plain),
            "status": ([GPUQUOTA, "status"], plain),
        }
        folder = next(path for path in sys.path if (rig.box.folder / path / "gpuquota.pth").exists())
        times = collections.defaultdict(list)
        for _ in range(2 * options.rounds):
            for name, (command, env) in commands.items():
                began = time.perf_counter()
                subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
                times[name].append(1e3 * (time.perf_counter() - began))
            times["unset"].append(float(rig.box.run(sys.executable, "-Sc", HOOK_ALONE, folder).stdout))
    added = differences(times["capped"], times["plain"])
    yield Figure("A Python that makes a context and exits", times["plain"], "ms")
    yield Figure("… added by the variable", added, "ms", 30)
    yield Figure("Added to Python's start with the variable not set", times["unset"], "ms", 1)
    yield Figure("`gpuquota run -- true`", times["run"], "ms", 150)
    yield Figure("`gpuquota status`", times["status"], "ms", 150)


def handover(options: Options) -> Iterator[Figure]:
    with simulated(options, 16 * GiB) as rig:
        for how in ("closes its context", "is killed"):
            took_ms = []
            for _ in range(options.rounds):
                running = rig.worker("pool", 12 * GiB)
                running.must("alloc", 0, 2 * GiB)
                waiting = rig.worker("pool", 12 * GiB, context=False)
                waiting.send("open")
                wait_until(lambda process=waiting.process: "wait" in process.stderr_text)
                if how == "is killed":
                    freed_ns = time.monotonic_ns()
                    running.process.kill()
                else:
                    freed_ns = int(running.must("close")[0])
                took_ms.append((waiting.receive()[1] - freed_ns) / 1e6)
                running.end()
                waiting.end()
            yield Figure(f"From a job that {how} to the waiting job's context", took_ms, "ms", 50)
