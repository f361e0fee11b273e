"""The loader against NVIDIA's real libcuda, which resolves names with no GPU, and against glibc 2.28.

`make test-slow` fetches both with scripts/reference-driver. Without them these tests fail: they never skip.
"""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from support import ROOT
from support.loading import AUDIT, LIB, PROGRAMS, WAYS_IN, build, build_thin_loader, compare_look_ups, exports

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

REFERENCE = ROOT / "build" / "reference"
NO_DEVICE = 100


def reference(name, file):
    path = REFERENCE / name / file
    assert path.exists(), f"{path} is missing. Run: scripts/reference-driver build/reference"
    return path


@pytest.fixture(params=["driver-13", "driver-12"])
def driver(request):
    if request.param == "driver-13" and (named := os.environ.get("GPUQUOTA_TEST_DRIVER")):
        return Path(named)
    return reference(request.param, "libcuda.so.1")


def environment(driver, folder):
    """With no GPU in sight, also on a machine that has one."""
    return {
        "PATH": os.environ["PATH"],
        "LD_LIBRARY_PATH": str(driver.parent),
        "CUDA_VISIBLE_DEVICES": "99",
        "GPUQUOTA_DIR": str(folder / "no-broker"),
    }


def old_glibc_flags():
    """Links a program against glibc 2.28, and has that version's dynamic linker run it."""
    folder = reference("glibc", "libc.so.6").parent.resolve()
    linker = next(folder.glob("ld-linux-*"))
    return [
        f"--sysroot={folder.parent}",
        f"-B{folder.parent}/usr/lib64",
        f"-L{folder}",
        f"-Wl,--dynamic-linker={linker},--disable-new-dtags,-rpath,{folder}",
    ]


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_name_version_and_flag_resolves_as_in_the_real_driver(tmp_path, driver, way):
    hooked = compare_look_ups(tmp_path, driver, way, environment(driver, tmp_path))
    assert {"cuMemAlloc_v2", "cuMemAllocAsync_ptsz", "cuGetProcAddress_v2"} <= hooked
    assert hooked == set(exports(LIB / "libgpuquota-cuda.so")) & set(exports(driver))


@pytest.mark.parametrize("way", WAYS_IN)
def test_they_resolve_the_same_through_the_gate_and_the_proof_holds(tmp_path, way):
    driver = reference("driver-13", "libcuda.so.1")
    env = environment(driver, tmp_path)
    assert {"cuLaunchKernel", "cuMemAlloc_v2"} <= compare_look_ups(tmp_path, driver, way, env, gated=True)
    env |= {"GPUQUOTA_LIMIT": "1GiB", "GPUQUOTA_PARK_AFTER": "1h"} | (
        {"LD_AUDIT": AUDIT} if way == "audit" else {}
    )
    assert "the driver finds no GPU" in init(env)


@pytest.mark.parametrize("way_in", [{}, {"LD_AUDIT": AUDIT}], ids=["hook", "audit"])
@pytest.mark.parametrize(
    "source",
    [
        "from cuda.bindings import driver; print(int(driver.cuInit(0)[0]))",
        "import sys; from ctypes import *; print(CDLL(sys.argv[1]).cudaGetDeviceCount(byref(c_int())))",
    ],
    ids=["cuda-python", "libcudart"],
)
def test_nvidias_own_clients_reach_the_hooks(tmp_path, source, way_in):
    """With no GPU they get as far as cuInit. The message shows that they came through the shim."""
    env = environment(reference("driver-13", "libcuda.so.1"), tmp_path)
    runtime = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/lib/libcudart.so.13")

    def run(**variables):
        return subprocess.run(
            [sys.executable, "-c", source, runtime], env=env | variables, capture_output=True, text=True
        )

    plain, capped = run(), run(GPUQUOTA_LIMIT="1GiB", **way_in)
    assert plain.stdout == capped.stdout == f"{NO_DEVICE}\n"
    assert capped.stderr.count("gpuquota: the driver finds no GPU") == 1
    if not way_in:
        refused = run(GPUQUOTA_LIMIT="1GiB", LD_PRELOAD="libcuda.so.1")
        assert refused.stdout == f"{NO_DEVICE}\n"
        assert refused.stderr.count("CUDA was loaded before") == 1


def init(env):
    source = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    done = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("gpuquota:")) == (f"{NO_DEVICE}\n", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize("way_in", [{}, {"LD_AUDIT": AUDIT}], ids=["hook", "audit"])
def test_proof_passes_on_the_real_driver_and_fails_on_a_way_round(tmp_path, driver, way_in):
    """The shim says that there is no GPU only once every way has been proved."""
    env = environment(driver, tmp_path) | way_in | {"GPUQUOTA_LIMIT": "1GiB"}
    assert "the driver finds no GPU" in init(env)
    other = build(tmp_path / "other.so", PROGRAMS / "own_dlsym.c", "-shared", "-fPIC", "-ldl")
    said = init(env | {"LD_PRELOAD": str(other), "SWAPPED": "cuGetProcAddress_v2"})
    assert f"gives a cuMemAlloc that is in {other}" in said


def test_real_driver_behind_a_thin_loader_is_hooked(tmp_path, driver):
    env = environment(build_thin_loader(tmp_path), tmp_path) | {"THIN_INNER": str(driver)}
    runtime = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/lib/libcudart.so.13")
    source = "import sys; from ctypes import *; print(CDLL(sys.argv[1]).cudaGetDeviceCount(byref(c_int())))"
    for way_in in ({}, {"LD_AUDIT": AUDIT}):
        for words in ("at_load global inner_resolver inner_addresses", "at_first_call inner_addresses"):
            capped = env | way_in | {"THIN": words, "GPUQUOTA_LIMIT": "1GiB"}
            assert "the driver finds no GPU" in init(capped)
            if driver.parent.name == "driver-13":  # the runtime refuses an older driver before cuInit
                command = [sys.executable, "-c", source, runtime]
                done = subprocess.run(command, env=capped, capture_output=True, text=True)
                assert (done.stdout, done.stderr.count("finds no GPU")) == (f"{NO_DEVICE}\n", 1)


def test_shim_stands_before_the_real_driver_on_glibc_2_28(tmp_path):
    driver = reference("driver-13", "libcuda.so.1")
    hooked = compare_look_ups(tmp_path, driver, "audit", environment(driver, tmp_path), *old_glibc_flags())
    assert "cuMemAlloc_v2" in hooked


def test_nvml_shim_loads_on_glibc_2_28_with_room_left_for_thread_storage(tmp_path):
    storage = (
        '__thread char kept[1024] __attribute__((tls_model("initial-exec"))); char *f(void) { return kept; }'
    )
    library = build(tmp_path / "libstorage.so", storage, "-shared", "-fPIC", *old_glibc_flags())
    source = """
        #include <dlfcn.h>
        #include <gnu/libc-version.h>
        #include <stdio.h>
        int main(int count, char **paths) {
            for (int i = 1; i < count; i++)
                if (!dlopen(paths[i], RTLD_NOW))
                    puts(dlerror());
            puts(gnu_get_libc_version());
        }"""
    program = build(tmp_path / "program", source, "-ldl", *old_glibc_flags())
    command = [program, LIB / "libgpuquota-nvml.so", LIB / "libgpuquota-cuda.so", library]
    assert subprocess.check_output(command, env={"LD_AUDIT": AUDIT}, text=True) == "2.28\n"
