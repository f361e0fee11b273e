"""However a program gets hold of a driver function, it gets the hook, or else the driver's own address."""

import shutil
import sys

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value
from support.loading import (
    AUDIT,
    LIB,
    PROGRAMS,
    WAYS_IN,
    build,
    command_for,
    compare_look_ups,
    flags_for,
    real_path,
)

pytestmark = pytest.mark.simulated

WAY_COUNT = 13

# Opens the driver that it is given, and prints the results of asking for all and for a part of 4 GiB.
BY_PATH = """
import ctypes, sys
driver, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0) == 0
driver.cuCtxSetCurrent(handle)
print(*(driver.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(size)) for size in (4 << 30, 1 << 30)))
"""
CAPPED = f"{OUT_OF_MEMORY} {SUCCESS}\n"


@pytest.fixture(params=WAYS_IN)
def way(request):
    return request.param


def ask_every_way(box, command, size, **variables):
    lines = box.run(*command, size, real_path(box), **variables).stdout.split()
    assert len(lines) == WAY_COUNT
    return {name: int(result) for name, result in (line.split("=") for line in lines)}


def compile_ways(box, *flags):
    (box.folder / "renamed.so").symlink_to(real_path(box))
    return box.compile(PROGRAMS / "ways.c", *flags)


def test_every_way_to_an_allocation_is_capped(box, way, allocator):
    binding = ["-Wl,-z,now", "-fno-plt"] if allocator == "pool" else ["-Wl,-z,lazy"]
    command = command_for(way, compile_ways(box, *binding, *flags_for(way)))
    refused = ask_every_way(box, command, 4 * GiB, limit="4GiB", allocator=allocator)
    assert refused == dict.fromkeys(refused, OUT_OF_MEMORY)
    if allocator == "direct":  # the pool self-test takes memory too
        assert box.machine.peak_bytes() == 256 * MiB
    served = ask_every_way(box, command, 2 * GiB, limit="4GiB", allocator=allocator)
    assert served == dict.fromkeys(served, SUCCESS)


def test_child_that_resets_the_search_path_and_opens_the_driver_by_path(box, allocator):
    child = ["env", "LD_LIBRARY_PATH=/nonexistent", sys.executable, "-S", "-c", BY_PATH, real_path(box)]
    assert box.gpuquota("run", "--limit=4GiB", f"--allocator={allocator}", "--", *child).stdout == CAPPED


@pytest.mark.parametrize("python_flag", ["-S", "-B"], ids=["without_the_package", "with_it"])
def test_grandchild_of_a_python_under_the_variable(box, python_flag):
    box.serve()
    launch = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    shell = ["sh", "-c", 'LD_LIBRARY_PATH= "$@"; exit', "sh"]
    child = [sys.executable, python_flag, "-c", BY_PATH, real_path(box)]
    assert box.python(launch, *shell, *child, limit="4GiB").stdout == CAPPED


def test_python_that_can_find_the_driver_only_by_its_path(box):
    box.serve()
    assert box.python(BY_PATH, real_path(box), limit="4GiB", LD_LIBRARY_PATH=None).stdout == CAPPED


def test_second_copy_of_the_driver_is_no_way_round(box):
    copy = shutil.copy(real_path(box), box.folder / "libcuda.so.999")
    assert box.python(BY_PATH, copy, limit="4GiB").stdout == CAPPED
    bare = [sys.executable, "-S", "-c", f"import ctypes; ctypes.CDLL('libcuda.so.1')\n{BY_PATH}", copy]
    assert box.run(*bare, limit="4GiB", LD_AUDIT=AUDIT).stdout == CAPPED


def test_lib_folder_works_anywhere_with_only_the_default_limit(box):
    """As when it is mounted into a container, or named in a login shell: no package and no variable."""
    box.configure('[defaults]\nlimit = "4GiB"')
    box.serve()
    moved = shutil.copytree(LIB, box.folder / "some where")
    command = [sys.executable, "-S", "-c", BY_PATH, "libcuda.so.1"]
    assert box.run(*command, LD_AUDIT=moved / "libgpuquota-audit.so").stdout == CAPPED


@pytest.mark.parametrize("version", ["current", "no_async", "cuda11"])
def test_look_ups_match_the_driver_and_absent_functions_stay_absent(box, way, version):
    box.machine.set("driver", version)
    hooked = compare_look_ups(box.folder, real_path(box), way, box.env())
    assert "cuMemAlloc_v2" in hooked
    assert ("cuMemAllocAsync" in hooked) == (version == "current")


@pytest.mark.parametrize("version", ["no_async", "cuda11"])
def test_old_driver_is_still_capped(box, version, allocator):
    box.machine.set("driver", version)
    job = box.puppet(limit="4GiB", allocator="auto" if allocator == "pool" else allocator)
    assert job.try_alloc(4 * GiB)[0] == OUT_OF_MEMORY
    assert job.try_alloc(GiB)[0] == SUCCESS
    assert not job.evaluate("hasattr(driver(), 'cuMemAllocAsync')")


def test_each_version_of_context_creation_runs_the_same_variant(box, allocator):
    source = """
        def create(version):
            function, context, device = c_void_p(), c_void_p(), 0
            must("cuInit", 0)
            must("cuGetProcAddress_v2", b"cuCtxCreate", byref(function), version, 0, None)
            extra = [None] if version >= 12050 else [None, 0] if version >= 11040 else []
            call = ctypes.CFUNCTYPE(c_int)(function.value)
            assert ctypes.cast(call, ctypes.CFUNCTYPE(c_int, *[c_void_p] * (3 + len(extra))))(
                byref(context), *extra, 4, device) == 0
            return get("cuCtxGetFlags", kind=c_uint) & 7
    """
    box.machine.set("trace", True)
    variants = []
    for variables in ({}, {"limit": "4GiB", "allocator": allocator}):
        job = box.puppet(context=False, **variables)
        job.execute(source)
        assert [job.create(version) for version in (3020, 11030, 11040, 12050)] == [4] * 4
        assert box.machine.process_bytes()[job.pid] == 4 * 256 * MiB
        variants.append([name for name in box.machine.calls(job.pid) if name.startswith("cuCtxCreate")])
    assert variants == [["cuCtxCreate_v2", "cuCtxCreate_v2", "cuCtxCreate_v3", "cuCtxCreate_v4"]] * 2
    assert job.mem_info() == (3 * GiB, 4 * GiB)


def test_driver_that_looks_up_its_own_init_from_eight_threads(box, way, allocator):
    box.machine.set("reentrant_init", True)
    source = """
        #include <cuda.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <unistd.h>
        static pthread_barrier_t barrier;
        static void *start(void *result) {
            pthread_barrier_wait(&barrier);
            *(int *)result = cuInit(0);
            return NULL;
        }
        int main(void) {
            pthread_t threads[8];
            int results[8], failed = 0;
            CUcontext context;
            pthread_barrier_init(&barrier, NULL, 8);
            for (int i = 0; i < 8; i++)
                pthread_create(&threads[i], NULL, start, &results[i]);
            for (int i = 0; i < 8; i++)
                failed |= pthread_join(threads[i], NULL) | results[i];
            dprintf(1, "%d %d", failed, cuDevicePrimaryCtxRetain(&context, 0));
            return pause();
        }"""
    process = box.start(
        *command_for(way, box.compile(source, *flags_for(way))), limit="4GiB", allocator=allocator
    )
    wait_for_value(lambda: process.stdout_text, "0 0")
    assert box.job()["pids"] == [process.pid]
    assert box.job_bytes() == 256 * MiB


def test_other_libraries_look_ups_are_left_alone(box, way):
    """A library that wraps cudnnCreate finds the next one by handle and by RTLD_NEXT."""
    inner = build(
        box.folder / "libinner.so", "int cudnnCreate(void) { static int n; return ++n; }", "-shared", "-fPIC"
    )
    source = """
        #define _GNU_SOURCE
        #include <cuda.h>
        #include <dlfcn.h>
        #include <stdio.h>
        int cudnnCreate(void) { return -1; }
        int main(int count, char **paths) {
            int version, (*next)(void) = dlsym(RTLD_NEXT, "cudnnCreate");
            void *by_handle = dlsym(dlopen(paths[count - 1], RTLD_NOW), "cudnnCreate");
            Dl_info info;
            dladdr(by_handle, &info);
            cuDriverGetVersion(&version);
            dprintf(1, "%d %d %s", next == by_handle, next(), info.dli_fname);
            return 0;
        }"""
    program = box.compile(source, "-Wl,--no-as-needed", inner, *flags_for(way))
    moved = shutil.copytree(LIB, box.folder / "unusual")
    command = [str(word).replace(str(LIB), str(moved)) for word in command_for(way, program)]
    assert box.run(*command, inner, limit="4GiB").stdout == f"1 1 {inner}"
