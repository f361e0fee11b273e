"""The shim's C files call each other one way only, so that each can be read without its callers."""

import graphlib
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from support.box import cuda_include

pytestmark = pytest.mark.cardless

ROOT = Path(__file__).parents[2]
SHIM = ROOT / "clients" / "shim"
# nvml/ is another library and cards/ a program. Both need a header that only the build has.
CUDA_SHIM = [path for path in SHIM.glob("*/*.c") if path.parent.name not in ("nvml", "cards")]
AUDIT_MODULE = list(SHIM.glob("loader/audit/*.c"))


def uses_by_file(sources, out):
    """{file: {another file: the functions and variables that it takes from there}}, as the linker sees it."""
    command = [sys.executable, "-I", "cmake/wire_header.py", "quota/wire.py", out / "wire.h"]
    subprocess.run(command, cwd=ROOT, check=True)
    (out / "pressure_py.h").write_text('static const char pressure_py[] = "";\n')
    flags = ["-c", "-D_GNU_SOURCE", "-I", SHIM, "-I", out, "-isystem", cuda_include()]
    homes, wanted = {}, []
    for source in sorted(sources):
        file = f"{source.parent.name}/{source.name}"
        subprocess.run(["cc", *flags, source, "-o", out / "file.o"], check=True)
        for line in subprocess.check_output(["nm", "-gP", out / "file.o"], text=True).splitlines():
            symbol, kind, *_ = line.split()
            if kind == "U":
                wanted.append((file, symbol))
            else:
                homes[symbol] = file
    uses = defaultdict(dict)
    for file, symbol in wanted:
        if symbol in homes:
            uses[file].setdefault(homes[symbol], []).append(symbol)
    return uses


def find_circle(uses):
    """The steps of one circle, or none."""
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        files = error.args[1][::-1]
        return [f"{user} uses {', '.join(uses[user][home])} of {home}" for user, home in pairwise(files)]
    return []


@pytest.mark.parametrize("sources", [CUDA_SHIM, AUDIT_MODULE], ids=["cuda shim", "audit module"])
@pytest.mark.slow
def test_no_files_call_each_other_in_a_circle(sources, tmp_path):
    uses = uses_by_file(sources, tmp_path)
    assert uses
    circle = find_circle(uses)
    assert not circle, "\n".join(["Move what the lower file needs to a file below both:", *circle])


def test_a_planted_circle_is_named(tmp_path):
    folder = tmp_path / "core"
    folder.mkdir()
    for caller, callee in ("ab", "bc", "ca", "da"):
        (folder / f"{caller}.c").write_text(f"void {callee}(void); void {caller}(void) {{ {callee}(); }}")
    assert sorted(find_circle(uses_by_file(folder.glob("*.c"), tmp_path))) == [
        "core/a.c uses b of core/b.c",
        "core/b.c uses c of core/c.c",
        "core/c.c uses a of core/a.c",
    ]
