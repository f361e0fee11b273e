"""For tests of how the shim gets before the driver. There are two ways in: "audit" and "hook"."""

import re
import subprocess
import sys
from pathlib import Path

from gpuquota.clients.environment import AUDIT_MODULE, library_path
from gpuquota.simulator.driver.entries import read_entries
from support import ROOT
from support.box import cuda_include

PROGRAMS = ROOT / "tests/shim/loader/programs"
AUDIT = library_path(AUDIT_MODULE)
LIB = Path(AUDIT).parent
WAYS_IN = ["audit", "hook"]

_CALL_MAIN = """
import ctypes, os, sys
words = (ctypes.c_char_p * len(sys.argv))(*map(os.fsencode, sys.argv[1:]))
sys.exit(ctypes.CDLL(sys.argv[1]).main(len(sys.argv) - 1, words))
"""


def build(target, source, *flags):
    """Compiles C text or a Path, without linking the driver."""
    text = source.read_text() if isinstance(source, Path) else source
    command = ["cc", "-Wall", "-Wextra", "-Werror", "-isystem", cuda_include(), "-o", target, "-xc", "-"]
    subprocess.run([*command, "-xnone", *flags], input=text, text=True, check=True)
    return target


def build_thin_loader(folder):
    """Builds programs/thin_loader.c as `folder`/libcuda.so.1."""
    entries = read_entries((cuda_include() / "cudaTypedefs.h").read_text())
    rows = [
        f'FUNCTION({entry.exported}, "{entry.name}", {entry.version}, {2 * bool(entry.suffix)})\n'
        for entry in entries
        if entry.name not in ("cuInit", "cuGetProcAddress")
    ]
    (folder / "functions.h").write_text("".join(rows))
    flags = ["-shared", "-fPIC", f"-I{folder}", "-Wl,-soname,libcuda.so.1", "-ldl"]
    return build(folder / "libcuda.so.1", PROGRAMS / "thin_loader.c", *flags)


def flags_for(way):
    """What makes a C program fit for `command_for`."""
    return ["-shared", "-fPIC"] if way == "hook" else []


def command_for(way, program):
    """Runs a C program as itself under the audit module, or as a library in a Python with the hook."""
    if way == "hook":
        return [sys.executable, "-c", _CALL_MAIN, program]
    return ["env", f"LD_AUDIT={AUDIT}", f"GPUQUOTA_PYTHON={sys.executable}", program]


def real_path(box, name="libcuda.so.1"):
    return (box.machine.library_folder / name).resolve()


def exports(library, prefix="cu"):
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return sorted(set(re.findall(rf" [TWi] ({prefix}\w+)", table)))


def look_ups(driver):
    """Every name and version of cudaTypedefs.h with every flag, the versions next to those, and misuse."""
    header = (cuda_include() / "cudaTypedefs.h").read_text()
    typedefs = set(re.findall(r"\*PFN_(cu\w+?)_v(\d+)(?:_ptds|_ptsz)?\)", header))
    assert len(typedefs) > 500
    asked = {(name, int(version) + step) for name, version in typedefs for step in (-1, 0)}
    names = {name for name, _ in typedefs} | {"cuNothing", "cudnnCreate"}
    asked |= {(name, version) for name in names for version in (12000, 13000, 99000)}
    asked |= {(name, 12000) for name in [*exports(driver), *exports(LIB / "libgpuquota-cuda.so")]}
    return "".join(f"{name} {version} {flags}\n" for name, version in sorted(asked) for flags in (0, 1, 2, 3))


def compare_look_ups(folder, driver, way, env, *link_flags, gated=False):
    """Checks that the shim answers as `driver` does, with a hook in place of each hooked function.

    In a `gated` job every function is the shim's. Returns the names of the hooks that were handed out.
    """
    questions = look_ups(driver)

    def answers(command, **variables):
        done = subprocess.run(
            [*command, *exports(driver)], input=questions, env=env | variables, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    source = PROGRAMS / "resolve.c"
    plain = answers([build(folder / "plain", source, "-ldl", *link_flags)])
    program = build(folder / "capped", source, "-ldl", *link_flags, *flags_for(way))
    capped = answers(command_for(way, program), GPUQUOTA_LIMIT="1GiB", GPUQUOTA_PARK_AFTER="1h" * gated)

    hooks = set(exports(LIB / "libgpuquota-cuda.so"))
    if gated:
        hooks = {name for name in exports(driver) if not name.startswith("cudbg")}
    expected = re.sub(r"driver:(\w+)", lambda m: f"shim:{m[1]}" if m[1] in hooks else m[0], plain)
    assert plain.count("\n") == questions.count("\n")
    assert "shim:" not in plain
    assert "unexported" not in plain, "a function with no exported name cannot be hooked by its address"
    pairs = zip(expected.splitlines(), capped.splitlines(), strict=True)
    assert [pair for pair in pairs if pair[0] != pair[1]][:10] == []
    return set(re.findall(r"shim:(\w+)", capped))
