"""Drivers of two layers: libcuda.so.1 and NVML are thin loaders that open a second file of their SONAME."""

import itertools
import re
import subprocess

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB
from support.box import GPUQUOTA
from support.loading import (
    AUDIT,
    LIB,
    PROGRAMS,
    WAYS_IN,
    build,
    build_thin_loader,
    command_for,
    compare_look_ups,
    exports,
    look_ups,
    real_path,
)

pytestmark = pytest.mark.simulated

WAYS = ["first", "dlsym", "v1", "v2", "v1_from_v2", "v2_from_v1", "link", "linked_resolver"]
BOTH_LIBRARIES = ["-Wl,--no-as-needed", "-l:libcuda.so.1", "-l:libnvidia-ml.so.1"]
OPENS = ["at_load", "at_init", "at_first_call"]
SCOPES = ["local", "global", "deepbind", "namespace"]
CALLS = ["dlsym_once", "dlsym_each_time", "inner_resolver", "own_resolver"]
ANSWERS = ["exports", "inner_addresses", "private_addresses"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """programs/layered.c in each of its forms, and the folder of programs/thin_loader.c."""
    folder, source = tmp_path_factory.mktemp("layered"), PROGRAMS / "layered.c"
    link = [f"-L{LIB / 'sim'}", *BOTH_LIBRARIES]
    (folder / "thin").mkdir()
    return {
        "opening": build(folder / "opening", source, "-ldl"),
        "linked": build(folder / "linked", source, "-ldl", *link),
        "library": build(folder / "library", source, "-ldl", "-shared", "-fPIC"),
        "plugin": build(folder / "plugin", source, "-DPLUGIN", "-shared", "-fPIC", *link),
        "thin": build_thin_loader(folder / "thin").parent,
    }


def thin(box, built, words):
    search_path = f"{built['thin']}:{box.machine.library_folder}"
    return {"THIN": words, "THIN_INNER": real_path(box), "LD_LIBRARY_PATH": search_path}


def report(box, built, command, when="before", **variables):
    done = box.run(*command, built["plugin"], when, **variables)
    assert done.stderr.count("gpuquota:") == done.stderr.count("was refused 8"), done.stderr
    return dict(line.split("=") for line in done.stdout.split())


def expected(large, total_bytes):
    totals = dict.fromkeys(["nvml_dlsym", "nvml_link"], str(total_bytes // MiB))
    return dict.fromkeys(WAYS, f"{large},{SUCCESS},512") | totals


def assert_capped(box, built, commands, when="before", allocator="direct", **variables):
    plain = report(box, built, [built["opening"]], when, **variables)
    unhooked = {"unhooked": plain["unhooked"]}
    assert plain == expected(SUCCESS, 16 * GiB) | unhooked
    for command in commands:
        box.machine.reset_peak()
        capped = report(box, built, command, when, limit="2GiB", allocator=allocator, **variables)
        assert capped == expected(OUT_OF_MEMORY, 2 * GiB) | unhooked, (command, when, variables)
        if allocator == "direct":  # the pool self-test takes memory too
            assert box.machine.peak_bytes() == (256 + 512) * MiB


def every_way_in(built):
    return [
        command_for("hook", built["library"]),
        command_for("audit", built["opening"]),
        command_for("audit", built["linked"]),
    ]


@pytest.mark.parametrize("loader", ["at_load", "at_init"])
def test_simulated_loaders_are_capped_and_charged_once(box, built, loader):
    box.machine.set("loader", loader)
    for resolver, scope in itertools.product(["loader", "inner", "unnamed"], ["local", "global"]):
        box.machine.set("loader_resolver", resolver)
        box.machine.set("loader_scope", scope)
        assert_capped(box, built, every_way_in(built))


@pytest.mark.machine(switches={"loader": "at_init", "loader_resolver": "inner"})
def test_run_caps_a_program_behind_a_loader(box, built, allocator):
    command = [GPUQUOTA, "run", "--limit=2GiB", f"--allocator={allocator}", "--", built["linked"]]
    assert_capped(box, built, [command], "after", allocator)


@pytest.mark.parametrize("loader", ["at_load", "at_init"])
@pytest.mark.parametrize("resolver", ["loader", "inner", "unnamed"])
def test_simulated_loader_does_what_its_switches_say(box, loader, resolver):
    box.machine.set("loader", loader)
    box.machine.set("loader_resolver", resolver)
    source = """
        from ctypes import *
        def files():
            return len({line.split()[-1] for line in open("/proc/self/maps") if "libcuda.so" in line})
        cuda, answer, found = CDLL("libcuda.so.1"), c_void_p(), (c_char_p * 4)()
        at_load = files()
        cuda.cuInit(0)
        cuda.cuGetProcAddress_v2(b"cuMemAlloc", byref(answer), 12000, 0, None)
        CDLL(None).dladdr(answer, found)
        print(at_load, files(), b"/../" in found[0], found[2] == b"cuMemAlloc_v2")
    """
    files = 2 if loader == "at_load" else 1
    assert box.python(source).stdout == f"{files} 2 {resolver == 'inner'} {resolver != 'unnamed'}\n"


def other_loaders():
    """A loader whose exports call its own resolver can only hand out the inner driver's addresses."""
    return [
        " ".join(words)
        for words in itertools.product(OPENS, SCOPES, CALLS, ANSWERS)
        if "own_resolver" not in words or "inner_addresses" in words
    ]


def test_loaders_written_in_other_ways_are_capped(box, built):
    for words in [
        "at_load global dlsym_each_time exports",
        "at_load deepbind inner_resolver private_addresses",
        "at_init local inner_resolver inner_addresses",
        "at_init global dlsym_once private_addresses",
        "at_first_call global inner_resolver exports",
        "at_first_call namespace own_resolver inner_addresses",
    ]:
        assert_capped(box, built, every_way_in(built), **thin(box, built, words))


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("opens", OPENS)
def test_every_kind_of_loader_is_capped(box, built, opens, when):
    for words in other_loaders():
        if opens in words:
            assert_capped(box, built, every_way_in(built), when, **thin(box, built, words))


@pytest.mark.slow
@pytest.mark.machine(switches={"loader": "at_init"})
@pytest.mark.parametrize("way", WAYS_IN)
def test_look_ups_match_a_loaders_own(box, way):
    assert "cuMemAllocAsync_ptsz" in compare_look_ups(box.folder, real_path(box), way, box.env())


def test_answers_with_no_name_get_the_hook_of_the_same_version(box):
    """With one layer the hook is chosen by address, so that is the reference for choosing it by name."""
    program = build(box.folder / "resolve", PROGRAMS / "resolve.c", "-ldl")
    command, questions = [*command_for("audit", program), *exports(real_path(box))], look_ups(real_path(box))

    def hooks():
        output = subprocess.check_output(command, input=questions, env=box.env(), text=True)
        return re.sub(r"driver:\w+", "driver", output).splitlines()

    by_address = hooks()
    box.machine.set("loader", "at_init")
    box.machine.set("loader_resolver", "unnamed")
    assert any(line.endswith("shim:cuCtxCreate_v4") for line in by_address)
    assert [pair for pair in zip(by_address, hooks(), strict=True) if pair[0] != pair[1]][:10] == []


@pytest.mark.machine(switches={"loader": "at_load", "loader_scope": "global", "driver": "cuda11"})
def test_loader_of_a_driver_with_no_resolver_is_capped(box):
    job = box.puppet(limit="4GiB", allocator="direct")
    source = "ctypes.CDLL(None).cuMemAlloc_v2(byref(c_void_p()), ctypes.c_size_t(4 << 30))"
    assert job.evaluate(source) == job.try_alloc(4 * GiB)[0] == OUT_OF_MEMORY


@pytest.mark.machine(switches={"loader": "at_load", "loader_resolver": "inner"})
def test_python_that_cannot_be_capped_gets_no_gpu_from_a_loaders_resolver(box):
    source = """
        import os
        from ctypes import *
        os.unsetenv("CUDA_VISIBLE_DEVICES")
        init = c_void_p()
        CDLL("libcuda.so.1").cuGetProcAddress_v2(b"cuInit", byref(init), 12000, 0, None)
        print(CFUNCTYPE(c_int, c_uint)(init.value)(0))
    """
    done = box.python(source, limit="1GiB", LD_PRELOAD=real_path(box))
    assert (done.stdout, done.stderr.count("CUDA was loaded before")) == ("100\n", 1)


def test_allocator_that_is_newer_than_the_shim_is_withheld(box, built):
    source = """
        import sys
        from ctypes import *
        cuda, function = CDLL("libcuda.so.1"), c_void_p()
        cuda.cuGetProcAddress_v2(sys.argv[1].encode(), byref(function), 99000, 0, None)
        print(bool(function), cuda.cuInit(0))
    """
    variables = {"limit": "1GiB", **thin(box, built, "at_load local dlsym_once newer_allocator")}
    unchanged = box.python(source, "cuMemCreate", **variables)
    assert (unchanged.stdout, unchanged.stderr) == ("True 0\n", "")
    newer = box.python(source, "cuMemAlloc", **variables)
    assert newer.stdout == "False 100\n"
    assert newer.stderr.count("cuMemAlloc of CUDA 99.0") == newer.stderr.count("gpuquota:") == 1


@pytest.mark.machine(switches={"loader": "at_init", "loader_scope": "global"})
@pytest.mark.parametrize("way_in", [{}, {"LD_AUDIT": AUDIT}], ids=["hook", "audit"])
def test_driver_that_the_version_query_made_global_is_capped(box, way_in):
    source = """
        from ctypes import *
        CDLL("libcuda.so.1").cuDriverGetVersion(byref(c_int()))
        cuda, handle = CDLL(None), c_void_p()
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(handle), 0) == 0
        cuda.cuCtxSetCurrent(handle)
        print(*(cuda.cuMemAlloc_v2(byref(handle), c_size_t(size)) for size in (8 << 30, 1 << 29)))
    """
    assert box.python(source, limit="1GiB", **way_in).stdout == f"{OUT_OF_MEMORY} {SUCCESS}\n"


def test_loader_works_under_a_library_that_wraps_dlopen(box, built):
    """As a sanitizer's runtime does, so that the linker cannot say who opens the inner driver."""
    wrapper = build(box.folder / "wrapper.so", PROGRAMS / "own_dlopen.c", "-shared", "-fPIC", "-ldl")
    box.machine.set("loader", "at_init")
    commands = [command_for("audit", built["linked"])]
    assert_capped(box, built, commands, LD_PRELOAD=wrapper)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dependency", "indirect"])
def test_loader_that_leaves_the_forwarding_to_the_linker_is_capped(box, built, form):
    """It depends on the inner driver and exports only cuInit, or all its exports are indirect functions."""
    inner, folder = real_path(box), box.folder / "thin"
    folder.mkdir()
    source = f'''
        #include <dlfcn.h>
        static void *find(const char *name) {{ return dlsym(dlopen("{inner}", RTLD_NOW), name); }}
        int cuInit(unsigned flags) {{ return ((int (*)(unsigned))find("cuInit"))(flags); }}
    '''
    flags = ["-shared", "-fPIC", "-ldl"]
    if form == "dependency":
        named_by_path = build(folder / "name.so", "int nothing;", *flags, f"-Wl,-soname,{inner}")
        flags += ["-Wl,--no-as-needed", named_by_path]
    else:
        for name in set(exports(inner)) - {"cuInit"}:
            source += f'static int (*pick_{name}(void))(void) {{ return find("{name}"); }}\n'
            source += f'int {name}(void) __attribute__((ifunc("pick_{name}")));\n'
    build(folder / "libcuda.so.1", source, *flags, "-Wl,-soname,libcuda.so.1")
    assert_capped(box, built, every_way_in(built), LD_LIBRARY_PATH=f"{folder}:{box.machine.library_folder}")
