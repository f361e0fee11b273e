"""What the login script costs the programs that never use a GPU, which is nearly all of them."""

import compileall
import os
import shutil
import time
import venv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gpuquota
from benchmarks.figures import Figure, differences, ratios
from benchmarks.rig import Options, simulated
from gpuquota.clients.environment import AUDIT_MODULE, library_path
from support import GiB
from support.login import log_in

TURNS = 10  # that the sides take in a round
SHORT_PROCESSES = ["sh", "-c", f"for _ in {'. ' * (1000 // TURNS)}; do /bin/true; done"]
TOTAL = """
import ctypes
cuda, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
assert not (cuda.cuInit(0) or cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0))
print(total.value)
"""


def cost(options: Options) -> Iterator[Figure]:
    with simulated(options, 16 * GiB) as rig:
        python, login = _install(rig.box.folder / "venv"), log_in(rig.box, "flag")
        if int(rig.box.run(python, "-c", TOTAL, **login).stdout) != 8 * GiB:
            raise RuntimeError("the login script's limit is not in force, so it cannot be timed")
        # Every program would load the simulator's stand-ins, which would hide a part of the cost.
        sides = [rig.box.env(**variables, LD_PRELOAD=None, LD_LIBRARY_PATH=None) for variables in (login, {})]

        wall, cpu = take_turns([python, "-c", "pass"], sides, options.rounds)
        yield Figure("A Python that has the package, starts and exits", [ms / TURNS for ms in wall[1]], "ms")
        for what, both, most in (("… added by the login script", wall, 5), ("… in CPU time", cpu, None)):
            yield Figure(what, [ms / TURNS for ms in differences(*both)], "ms", most)

        wall, cpu = take_turns(SHORT_PROCESSES, sides, options.rounds)
        yield Figure("1,000 short processes", wall[1], "ms")
        yield Figure("… under the login script over without it", ratios(*wall), "", 1.12)
        yield Figure("… in CPU time", ratios(*cpu))


def take_turns(
    command: Sequence[str], sides: Sequence[Mapping[str, str]], rounds: int
) -> tuple[list[list[float]], list[list[float]]]:
    """Milliseconds by the wall clock and of CPU time, for each side and round."""
    wall, cpu = ([[0.0] * rounds for _ in sides] for _ in range(2))
    for number in range(rounds):
        for _ in range(TURNS):
            for side, env in enumerate(sides):
                began = time.perf_counter()
                _, status, usage = os.wait4(os.posix_spawnp(command[0], command, env), 0)
                wall[side][number] += 1e3 * (time.perf_counter() - began)
                cpu[side][number] += 1e3 * (usage.ru_utime + usage.ru_stime)
                if status:
                    raise RuntimeError(f"{command[0]} failed with status {status}")
    return wall, cpu


def _install(folder: Path) -> str:
    """A Python with the package as pip leaves it. An editable install has a slow importer of its own."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    package = shutil.copytree(
        Path(gpuquota.__file__).parent, site / "gpuquota", ignore=shutil.ignore_patterns("lib", "__pycache__")
    )
    (package / "lib").symlink_to(Path(library_path(AUDIT_MODULE)).parent)
    shutil.copy(package / "clients/gpuquota.pth", site)
    compileall.compile_dir(package, quiet=1)
    return str(folder / "bin/python")
