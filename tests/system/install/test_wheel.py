"""`make wheel` gives a wheel for any machine with glibc 2.28, which needs no compiler there."""

import os
import re
import zipfile
from pathlib import Path

import pytest

from support.loading import LIB
from system.install.installed import TOTAL, assert_demo_worked
from system.install.machines import COMPILERS, new_environment, path_without, pip, run

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(900)]


def files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def test_every_library_keeps_its_name_and_links_on_glibc_2_28(tmp_path, conda, wheel):
    machine = os.uname().machine
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{machine}.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    lib = tmp_path / "gpuquota" / "lib"
    assert files(lib) == files(LIB)
    assert not list(tmp_path.glob("*.libs"))

    sysroot = conda(f"sysroot_linux-{machine.removeprefix('x86_')}=2.28").parent
    linker = next(sysroot.glob("*/sysroot/lib64/ld-linux-*"))
    for kind, name in [("cuda", "libcuda.so.1"), ("nvml", "libnvidia-ml.so.1")]:  # the audit module's work
        (tmp_path / f"gpuquota-real-{kind}").symlink_to(lib / "sim" / name)
    search = f"{linker.parent}:{lib}:{tmp_path}"
    for name in [name for name in files(lib) if name.suffix not in (".sh", ".supp")]:
        # As `ldd -r` does, it binds every symbol and reports what it cannot find.
        trace = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "1", "LD_BIND_NOW": "1"}
        done = run(linker, "--library-path", search, lib / name, cwd=tmp_path, **trace)
        found = [Path(path) for path in re.findall(r"=> (/\S+)", done.stdout)]
        assert all(path.is_relative_to(sysroot) or path.is_relative_to(tmp_path) for path in found), name
        assert "not found" not in done.stdout + done.stderr, name
        assert [text for text in done.stderr.splitlines() if not re.search(r"symbol: Py", text)] == [], name


@pytest.mark.parametrize("installer", ["uv", "pipx"])
def test_it_installs_as_a_tool_and_caps_a_python_that_lacks_it(tmp_path, conda, wheel, installer):
    python, commands = conda("python") / "python", tmp_path / "commands"
    programs = new_environment(tmp_path)
    pip(programs, "install", installer, "cuda-bindings")
    install = {"uv": ["uv", "tool", "install"], "pipx": ["pipx", "install"]}[installer]
    places = {
        **dict.fromkeys(["UV_TOOL_DIR", "PIPX_HOME"], tmp_path / "tools"),
        **dict.fromkeys(["UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"], commands),
        **dict.fromkeys(["UV_CACHE_DIR", "PIPX_MAN_DIR"], tmp_path / "other"),
        "PATH": path_without(tmp_path, *COMPILERS),
    }
    run(programs / install[0], *install[1:], "--python", python, wheel, cwd=tmp_path, **places)

    gpuquota = commands / "gpuquota"
    assert_demo_worked(run(gpuquota, "demo", "--simulated", cwd=tmp_path).stdout)
    job = [gpuquota, "run", "--limit", "3GiB", "--", programs / "python", "-c", TOTAL]
    assert run(gpuquota, "sim", "--", *job, cwd=tmp_path).stdout == f"{3 << 30}\n"
