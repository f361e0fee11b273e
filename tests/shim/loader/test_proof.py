"""If a way to the allocator leads round the shim, cuInit fails and says why."""

import shutil

import pytest

from support.loading import AUDIT, PROGRAMS, build, real_path

pytestmark = pytest.mark.simulated

NO_DEVICE = 100

# Goes on after cuInit has failed, as a careless program does.
INSIST = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
print(cuda.cuInit(0), cuda.cuInit(0), bool(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)))
"""


def assert_closed(box, done, *words):
    assert done.stdout == f"{NO_DEVICE} {NO_DEVICE} True\n"
    assert done.stderr.count("gpuquota:") == 1, done.stderr
    assert all(word in done.stderr for word in ("its limit would not hold", *words)), done.stderr
    assert box.machine.peak_bytes() == 0


@pytest.mark.parametrize("way_in", [{}, {"LD_AUDIT": AUDIT}], ids=["hook", "audit"])
@pytest.mark.parametrize(
    ("swapped", "words"),
    [
        ("cuMemAlloc_v2", "dlsym gives a cuMemAlloc_v2"),
        ("cuMemCreate", "dlsym gives a cuMemCreate"),
        ("cuGetProcAddress_v2", "cuGetProcAddress_v2 gives a cuMemAlloc "),
    ],
)
def test_library_that_hands_out_another_allocator_is_named(box, way_in, swapped, words):
    other = build(box.folder / "other.so", PROGRAMS / "own_dlsym.c", "-shared", "-fPIC", "-ldl")
    done = box.python(INSIST, limit="1GiB", LD_PRELOAD=other, SWAPPED=swapped, **way_in)
    assert_closed(box, done, words, str(other))


@pytest.mark.machine(switches={"loader": "at_init", "loader_scope": "global"})
def test_inner_driver_whose_symbols_cannot_be_changed_gives_no_gpu(box):
    source = "#include <errno.h>\nint mprotect(void) { errno = EACCES; return -1; }"
    policy = build(box.folder / "policy.so", source, "-shared", "-fPIC")
    done = box.python(INSIST, limit="1GiB", LD_AUDIT=AUDIT, LD_PRELOAD=policy)
    assert_closed(box, done, "a link by name gives a cuMemAlloc_v2")


def test_second_driver_that_every_link_would_find_gives_no_gpu(box):
    copy = shutil.copy(real_path(box), box.folder / "libcuda.so.999")
    load = f"import _ctypes, os; _ctypes.dlopen({str(copy)!r}, os.RTLD_GLOBAL)"
    assert_closed(box, box.python(load + INSIST, limit="1GiB"), str(copy), "gpuquota run")
    assert box.python(load + INSIST, limit="1GiB", LD_AUDIT=AUDIT).stdout == "0 0 False\n"


def test_tracer_that_calls_on_to_the_shim_raises_no_alarm(box):
    tracer = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        int cuMemAlloc_v2(void *block, long bytes) {
            return ((int (*)(void *, long))dlsym(RTLD_NEXT, "cuMemAlloc_v2"))(block, bytes);
        }"""
    source = """
        #include <cuda.h>
        int main(void) {
            CUcontext context;
            CUdeviceptr block;
            return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, 0) ?: cuCtxSetCurrent(context) ?:
                   cuMemAlloc(&block, 1 << 30);
        }"""
    preload = build(box.folder / "tracer.so", tracer, "-shared", "-fPIC", "-ldl")
    done = box.gpuquota("run", "--limit=1GiB", "--", box.compile(source), check=False, LD_PRELOAD=preload)
    assert (done.returncode, done.stderr.count("was refused")) == (2, 1)


def test_loader_that_is_handed_itself_as_its_driver_fails_and_does_not_crash(box):
    """Under a wrapper of dlopen, a driver that is smaller than its loader is taken for a second copy."""
    source = f'''
        #include <dlfcn.h>
        char padding[64 << 20];
        int cuInit(unsigned flags) {{
            return ((int (*)(unsigned))dlsym(dlopen("{real_path(box)}", RTLD_NOW), "cuInit"))(flags);
        }}
        int cuDevicePrimaryCtxRetain(void) {{ return 0; }}'''
    build(box.folder / "libcuda.so.1", source, "-shared", "-fPIC", "-ldl", "-Wl,-soname,libcuda.so.1")
    wrapper = build(box.folder / "wrapper.so", PROGRAMS / "own_dlopen.c", "-shared", "-fPIC", "-ldl")
    done = box.python(INSIST, limit="1GiB", LD_AUDIT=AUDIT, LD_PRELOAD=wrapper, LD_LIBRARY_PATH=box.folder)
    assert_closed(box, done, "leads back to the shim")
