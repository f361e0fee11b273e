"""Debuggers, tracers and sanitizers find what they would find without gpuquota, and the limit holds."""

import re

import pytest

from support import OUT_OF_MEMORY, greedy
from support.loading import AUDIT, build

pytestmark = [pytest.mark.simulated, pytest.mark.frameworks]

CAPPED = {"LD_AUDIT": AUDIT, "limit": "1GiB", "LD_PRELOAD": None}
FOUND_AN_ERROR = 9
VALGRIND = ["valgrind", "--quiet", f"--error-exitcode={FOUND_AN_ERROR}"]

GREEDY = r"""
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **arguments) {
    CUcontext context;
    CUdeviceptr block;
    char *name = malloc(100);
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    cuDeviceGetName(name, 100, 0);
    printf("result %d\n", cuMemAlloc(&block, 4ul << 30));
    fflush(stdout);
    if (count > 1) name[100] = *arguments[1];
    free(name);
}
"""

OVERRUN = """
#include <stdlib.h>
char *storage(void);
int main(int count, char **arguments) {
    char *block = malloc(8);
    block[count > 1 ? 8 : 0] = **arguments + *storage();
    free(block);
}
"""


@pytest.fixture(autouse=True)
def programs():
    greedy.need("valgrind", "gdb", "strace")


def program_with_storage(box, model):
    """It links a library with as much thread-local storage as NVIDIA's runtime has."""
    source = "__thread char kept[4096]; char *storage(void) { return kept; }"
    library = build(box.folder / "libstorage.so", source, "-shared", "-fPIC", f"-ftls-model={model}")
    return build(box.folder / "program", OVERRUN, library)


def test_valgrind_passes_a_correct_program_and_fails_a_faulty_one(box):
    program = program_with_storage(box, "global-dynamic")
    assert box.run(*VALGRIND, "--leak-check=full", program, **CAPPED).stderr == ""
    faulty = box.run(*VALGRIND, program, "overrun", check=False, **CAPPED)
    assert (faulty.returncode, faulty.stderr.count("Invalid")) == (FOUND_AN_ERROR, 1)


def test_valgrind_is_never_left_behind_by_a_restart_and_the_advice_works(box):
    program = program_with_storage(box, "initial-exec")
    refused = box.run(*VALGRIND, program, "overrun", check=False, **CAPPED)
    assert refused.returncode == 127
    advice = re.search(r"GLIBC_TUNABLES=\S+", refused.stderr)[0]
    faulty = box.run("env", advice, *VALGRIND, program, "overrun", check=False, **CAPPED)
    assert (faulty.returncode, faulty.stderr.count("Invalid write")) == (FOUND_AN_ERROR, 1)


def test_valgrind_finds_no_leak_or_error_in_a_job(box):
    box.serve()
    done = box.run(*VALGRIND, "--leak-check=full", box.compile(GREEDY), **CAPPED)
    assert done.stdout == f"result {OUT_OF_MEMORY}\n"


@pytest.mark.parametrize("tool", ["massif", "dhat", "callgrind"])
def test_valgrinds_profilers_write_their_files(box, tool):
    program = program_with_storage(box, "global-dynamic")
    box.run(*VALGRIND, f"--tool={tool}", f"--{tool}-out-file=profile", program, **CAPPED)
    assert "main" in (box.folder / "profile").read_text()


def test_gdb_sets_the_same_breakpoints_in_the_driver(box):
    box.serve()
    program = box.compile(GREEDY, "-g")
    steps = ["start", "break cuDeviceGetName", "info breakpoints", "continue", "delete", "continue"]
    gdb = ["gdb", "-batch", "-nx", *(word for step in steps for word in ("-ex", step)), program]
    plain, capped = box.run(*gdb), box.run(*gdb, **CAPPED)
    places = [re.findall(r"0x[0-9a-f]+([0-9a-f]{3}) +in cuDeviceGetName", d.stdout) for d in (plain, capped)]
    assert places[0] and places[0] == places[1]
    assert f"result {OUT_OF_MEMORY}\n" in capped.stdout
    assert not re.search("wrong library|executing new program", capped.stdout + capped.stderr)


def test_strace_sees_one_program(box):
    program = program_with_storage(box, "global-dynamic")
    assert box.run("strace", "--trace=execve", program, **CAPPED).stderr.count("execve(") == 1


@pytest.mark.parametrize("sanitizer", ["address", "thread", "leak"])
def test_sanitized_program_is_capped_and_only_its_own_fault_is_reported(box, sanitizer):
    box.serve()
    program = box.compile(GREEDY, f"-fsanitize={sanitizer}")
    done = box.run(program, **CAPPED)
    assert done.stdout == f"result {OUT_OF_MEMORY}\n" and "Sanitizer" not in done.stderr
    if sanitizer == "address":
        assert "heap-buffer-overflow" in box.run(program, "overrun", check=False, **CAPPED).stderr
