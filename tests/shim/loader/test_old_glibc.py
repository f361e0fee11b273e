"""Calls between libraries on a glibc that sends them all through its profiler once there is an audit module.

Every release before 2.35 does, unless its distribution has mended it. scripts/reference-driver fetches 2.17
for both processors. GPUQUOTA_TEST_GLIBC names another folder of `x86_64` and `aarch64` system roots.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT, greedy
from support.loading import AUDIT, PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.cardless]

ROOTS = Path(os.environ.get("GPUQUOTA_TEST_GLIBC", ROOT / "build/reference/old-glibc"))
HERE = os.uname().machine
OPENINGS = 5000  # more than the module has stand-ins


class System:
    def __init__(self, machine, folder):
        self.folder, self.root = folder, (ROOTS / machine).resolve()
        assert self.root.exists(), f"{self.root} is missing. Run: scripts/reference-driver build/reference"
        self.compiler = "cc" if machine == HERE else f"{machine}-linux-gnu-gcc"
        self.emulator = [] if machine == HERE else [f"qemu-{machine}"]
        greedy.need(self.compiler, *self.emulator)
        self.libraries = next(self.root.rglob("libc.so.6")).parent
        self.module = AUDIT if machine == HERE else self._build_module()

    def _build_module(self):
        sources = (ROOT / "clients/shim/loader/audit").glob("*.c")
        flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-fvisibility=hidden", "-fPIC"]
        flags += ["-shared", "-ffreestanding", "-fno-stack-protector", "-nostdlib", "-Wl,-z,defs,-z,lazy"]
        module = self.folder / Path(AUDIT).name
        subprocess.run([self.compiler, *flags, *sources, "-o", module], check=True)
        return module

    def build(self, name, *flags, source=PROGRAMS / "calls.c"):
        starts = next(self.root.rglob("crt1.o")).parent
        places = [f"--sysroot={self.root}", f"-B{starts}", f"-L{starts}", f"-L{self.libraries}"]
        command = [self.compiler, *places, source, "-o", self.folder / name, *flags]
        subprocess.run([*command, self.libraries / "libdl.so.2"], check=True)
        return self.folder / name

    def run(self, *command, **variables):
        linker = next(self.libraries.glob("ld-linux-*"))
        settings = [f"{name}={value}" for name, value in variables.items()]
        if self.emulator:  # which must not load the module itself
            settings = [*self.emulator, *(word for setting in settings for word in ("-E", setting))]
        command = ["env", *settings, linker, "--library-path", self.libraries, *command]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder)
        return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("machine", sorted({HERE, "aarch64"}))
@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_calls_arrive_whole_and_go_straight_to_their_function(tmp_path, machine, binding):
    system, link = System(machine, tmp_path), f"-Wl,-z,relro,-z,{binding}"
    # LD_BIND_NOW would be no cure: it refuses a library with a function that is missing and never called.
    incomplete = ["-DINCOMPLETE"] * (binding == "lazy")
    library = system.build("libcalls.so", "-DLIBRARY", *incomplete, "-shared", "-fPIC", link)
    copy = shutil.copy(library, tmp_path / "libcopy.so")
    program = system.build("program", library, link, "-Wl,--allow-shlib-undefined")
    openings = 3 if system.emulator else OPENINGS
    expected = (0, f"program 5 1\nlibrary 1\nopened {openings}\n", "")

    assert system.run(program, copy, str(openings)) == expected
    assert system.run(program, copy, str(openings), LD_AUDIT=system.module) == expected
    # Beside a module that may want to see the calls, ours leaves them to glibc. That shows the fault.
    beside = system.run(program, copy, "1", LD_AUDIT=f"{tmp_path}/tracer.so:{system.module}")
    assert "program 5 1" not in beside[1]


def test_preloaded_allocator_is_not_called_before_libc_is_ready(tmp_path):
    system = System(HERE, tmp_path)
    if b"GLIBC_2.22" not in (system.libraries / "libc.so.6").read_bytes():
        pytest.skip("this is mended from glibc 2.22 on: name such a one in GPUQUOTA_TEST_GLIBC")
    (tmp_path / "allocator.c").write_text(
        """
        #include <ctype.h>
        #include <stdlib.h>
        void *__libc_calloc(size_t, size_t);
        void *calloc(size_t count, size_t size) { return isspace(' ') ? __libc_calloc(count, size) : 0; }"""
    )
    (tmp_path / "empty.c").write_text("int main(void) {}")
    allocator = system.build("allocator.so", "-shared", "-fPIC", source=tmp_path / "allocator.c")
    program = system.build("program", source=tmp_path / "empty.c")
    assert system.run(program, LD_PRELOAD=allocator, LD_AUDIT=AUDIT) == (0, "", "")
    assert system.run(program, LD_PRELOAD=allocator, LD_AUDIT=f"{tmp_path}/tracer.so:{AUDIT}")[0] != 0
