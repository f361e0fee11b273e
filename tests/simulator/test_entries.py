"""Finding the driver's functions, and disturbing calls to them."""

import signal
import time

import pytest

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value

pytestmark = pytest.mark.simulated

RESOLVE = """
def resolve(name, version, flags=0):
    '''The result, the exported name of the answer, and the status. Untouched outputs are 7.'''
    function, status = c_void_p(7), c_int(7)
    result = call("cuGetProcAddress_v2", name.encode(), byref(function), version, flags, byref(status))
    symbols = [name + v + s for v in ("", "_v2", "_v3", "_v4") for s in ("", "_ptsz", "_ptds")]
    names = {ctypes.cast(getattr(driver(), s), c_void_p).value: s for s in symbols if hasattr(driver(), s)}
    return result, names.get(function.value, function.value), status.value
"""


def test_resolver_gives_the_exported_function_of_that_version(box):
    job = box.puppet(context=False)
    job.execute(RESOLVE)
    for asked, symbol in [
        (("cuCtxCreate", 3010), "cuCtxCreate"),
        (("cuCtxCreate", 11030), "cuCtxCreate_v2"),
        (("cuCtxCreate", 11040), "cuCtxCreate_v3"),
        (("cuCtxCreate", 13000), "cuCtxCreate_v4"),
        (("cuMemAlloc", 13000, 2), "cuMemAlloc_v2"),
        (("cuMemAllocAsync", 13000, 2), "cuMemAllocAsync_ptsz"),
        (("cuMemcpyHtoD", 13000, 2), "cuMemcpyHtoD_v2_ptds"),
        (("cuGetProcAddress", 11030), "cuGetProcAddress"),
    ]:
        assert job.resolve(*asked) == (0, symbol, 0)
    assert job.resolve("cuNothing", 13000) == (0, None, 1)
    assert job.resolve("cuMemAllocAsync", 11010) == (0, None, 2)
    assert job.resolve("cuInit", 99000) == (1, 7, 7)
    assert job.try_alloc(MiB)[0] == 3, "before cuInit"


def test_per_thread_symbols_use_another_default_stream(box):
    job = box.puppet()
    block = job.alloc(MiB)
    job.execute("""
        import threading

        def fill_in_a_thread(block, context):
            def fill():
                must("cuCtxSetCurrent", context)
                must("cuMemsetD8Async_ptsz", block, 1, 1, 0)

            thread = threading.Thread(target=fill)
            thread.start()
            thread.join()
    """)
    job.fill_in_a_thread(block, job.get("cuCtxGetCurrent"))
    assert [job.call("cuStreamQuery_ptsz", 0), job.call("cuStreamQuery", 0)] == [0, 600]
    assert job.read(block, 1) == b"\1"


@pytest.mark.parametrize(("release", "has_resolver"), [("no_async", True), ("cuda11", False)])
def test_old_drivers_lack_functions(box, release, has_resolver):
    box.machine.set("driver", release)
    job = box.puppet()
    job.alloc(GiB)
    assert box.used_bytes() == GiB + 256 * MiB
    has = [job.evaluate(f"hasattr(driver(), {name!r})") for name in ("cuMemAllocAsync", "cuGetProcAddress")]
    assert has == [False, has_resolver]
    if has_resolver:
        job.execute(RESOLVE)
        assert job.resolve("cuMemPoolCreate", 13000) == (0, None, 1)


def test_32_bit_calls_give_32_bit_addresses(box):
    job = box.puppet()
    block = job.evaluate("get('cuMemAlloc', 4 << 20, kind=c_uint)")
    job.write(block, b"narrow")
    assert (job.read(block, 6), box.used_bytes()) == (b"narrow", 260 * MiB)
    job.must("cuMemFree", block)
    assert box.used_bytes() == 256 * MiB


@pytest.mark.machine(switches={"reentrant_init": True, "trace": True})
def test_trace_shows_init_calling_itself(box):
    job = box.puppet()
    assert box.machine.calls(job.pid) == ["cuInit", "cuInit", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"]


def test_faults_fail_the_chosen_calls_of_the_chosen_process(box):
    tagged, other = box.puppet(sim_tag="victim"), box.puppet()
    with box.machine.fail("cuMemAlloc", tag="victim", nth=2, times=2) as fault:
        assert other.try_alloc(MiB)[0] == tagged.out("cuMemAllocManaged", MiB, 1)[0] == 0
        assert [tagged.try_alloc(MiB)[0] for _ in range(4)] == [0, OUT_OF_MEMORY, OUT_OF_MEMORY, 0]
    assert (fault.calls, fault.hits) == (4, 2)

    before = box.used_bytes()
    with box.machine.fail("cuMem*", 999, pid=other.pid, after=True):
        assert other.try_alloc(GiB)[0] == 999
    assert box.used_bytes() == before + GiB
    with box.machine.delay("cuMemGetInfo_v2", 0.05):
        started = time.monotonic()
        other.mem_info()
        assert time.monotonic() - started >= 0.05


def test_blocked_and_stopped_caller_delays_nobody_else(box, client):
    stuck, other = box.puppet(), client()
    with box.machine.block("cuMemAlloc", pid=stuck.pid) as fault:
        stuck.send("try_alloc", GiB)
        wait_for_value(lambda: fault.hits, 1)
        stuck.signal(signal.SIGSTOP)
        other.alloc(GiB)
        stuck.signal(signal.SIGCONT)
        assert not stuck.answered()
    assert stuck.receive()[0] == 0
    with box.machine.fail("nvmlDeviceGetMemoryInfo"):
        assert other.nvml("GetMemoryInfo") == "Unknown"
        assert other.nvml("GetMemoryInfo")["used"] == 2 * GiB + 512 * MiB
