"""Under the login script the start-up hook loads nothing, and leaves the driver to the audit module."""

import sys

import pytest

from support import OUT_OF_MEMORY, GiB, MiB
from support.loading import AUDIT, real_path
from support.login import SCRIPTS, log_in

pytestmark = pytest.mark.simulated

LOADED = "import sys; print(*sys.modules); print(open('/proc/self/maps').read())"
WAYS = {
    "by name": "cuda = ctypes.CDLL('libcuda.so.1')",
    "by path": "cuda = ctypes.CDLL(sys.argv[1])",
    "by the C library": "dlopen = ctypes.CDLL(None).dlopen; dlopen.restype = ctypes.c_void_p\n"
    "cuda = ctypes.CDLL(None, handle=dlopen(os.fsencode(sys.argv[1]), 2))",
    "by its bindings": "from cuda.bindings import driver\n"
    "driver.cuInit(0); print(driver.cuDeviceTotalMem(0)[1]); sys.exit()",
    "in a fork": "os.fork() and sys.exit(os.wait()[1]); cuda = ctypes.CDLL('libcuda.so.1')",
    "with the variable gone": "del os.environ['LD_AUDIT']; cuda = ctypes.CDLL('libcuda.so.1')",
}
TOTAL = """
total = ctypes.c_size_t()
assert not (cuda.cuInit(0) or cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0))
print(total.value)
"""


@pytest.mark.parametrize(("script", "own"), [*((s, {}) for s in SCRIPTS), ("config", {"limit": "2GiB"})])
def test_python_that_never_uses_cuda_loads_no_library(box, script, own):
    plain = box.python(f"import gpuquota; {LOADED}").stdout  # an editable install has imports of its own
    loaded = box.python(LOADED, **log_in(box, script), **own).stdout
    added = set(loaded.partition("\n")[0].split()) - set(plain.partition("\n")[0].split())
    assert {name.partition(".")[0] for name in added} - {"__future__"} == {"gpuquota"}
    assert "libcuda.so" not in loaded and "libnvidia-ml" not in loaded


def test_limit_holds_however_the_driver_is_reached_later(box):
    login = log_in(box, "flag")
    for way, source in WAYS.items():
        done = box.python(f"import ctypes, os, sys\n{source}{TOTAL}", real_path(box), **login)
        assert (done.stdout, done.stderr) == (f"{8 * GiB}\n", ""), way


def test_launchers_workers_still_share_one_limit(box):
    launcher = box.puppet(context=False, **log_in(box))
    first, second = launcher.child(), launcher.child("fork")
    first.alloc(5 * GiB)
    assert second.mem_info() == (3 * GiB - 512 * MiB, 8 * GiB)
    assert second.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY


def test_hook_loads_the_shim_itself_where_the_linker_has_no_audit_module(box):
    login = log_in(box, "flag") | {"LD_AUDIT": None}
    late = f"""import ctypes, os, site, sys
os.environ["LD_AUDIT"] = {AUDIT!r}
site.main()
cuda = ctypes.CDLL("libcuda.so.1")"""
    assert box.run(sys.executable, "-Sc", late + TOTAL, **login).stdout == f"{8 * GiB}\n"
