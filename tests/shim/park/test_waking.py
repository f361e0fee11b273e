"""What a parked process can do without waking, and what wakes it."""

import signal
from pathlib import Path

import psutil
import pytest

from support import GiB, raw, wait_until
from support.loading import real_path

pytestmark = pytest.mark.simulated

UNAVAILABLE, NOT_INITIALIZED = 46, 3

# A runtime's way to the answer, on a thread that has no context yet.
ASK_ON_NEW_THREAD = """
from concurrent.futures import ThreadPoolExecutor
worker = ThreadPoolExecutor(1)

def ask():
    assert get("cuCtxGetCurrent") == 0 and get("cuDeviceGet", 0, kind=c_int) == 0
    must("cuCtxSetCurrent", context)
    must("cuCtxPushCurrent_v2", context)
    assert get("cuCtxGetDevice", kind=c_int) == 0
    return mem_info()

def on_worker(name, *args):
    return worker.submit(globals()[name], *args).result()
"""


def test_memory_queries_and_calls_that_need_no_gpu_do_not_wake_it(box, lot):
    job = lot.start()
    context = job.get("cuCtxGetCurrent")
    job.execute(ASK_ON_NEW_THREAD, context=context)
    lot.park(job.pid)
    assert job.mem_info()[1] == job.on_worker("ask")[1] == job.get("cuDeviceTotalMem_v2", 0) == 4 * GiB
    assert job.evaluate("get('cuDriverGetVersion', kind=c_int)") >= 12080
    job.execute("must('cuGetErrorName', 2, byref(c_void_p()))")
    job.execute("must('cuGetProcAddress_v2', b'cuMemAlloc', byref(c_void_p()), 12000, 0, 0)")
    job.execute("import pynvml as n; n.nvmlInit(); card = n.nvmlDeviceGetHandleByIndex(0)")
    assert job.evaluate("n.nvmlDeviceGetMemoryInfo(card).total") == 4 * GiB
    assert lot.state(job.pid) == "checkpointed"

    assert lot.is_intact(job)
    assert job.on_worker("read", job.pointer, len(lot.MARK)) == lot.MARK
    assert job.on_worker("get", "cuCtxPopCurrent_v2") == job.on_worker("get", "cuCtxGetCurrent") == context


@pytest.mark.slow
def test_job_that_only_asks_after_memory_is_idle_and_one_that_copies_is_not(box, lot):
    job = lot.start(park_after="300ms")
    other = box.puppet(limit="14GiB", context=False)
    job.execute(
        """
        import threading
        def work():
            must("cuCtxSetCurrent", context)
            while True:
                mem_info()
                if is_copying:
                    read(pointer, 1)
                threading.Event().wait(0.01)
        threading.Thread(target=work, daemon=True).start()
        """,
        context=job.get("cuCtxGetCurrent"), pointer=job.pointer, is_copying=True,
    )  # fmt: skip
    copies = box.machine.count("cuMemcpyDtoH_v2", pid=job.pid)
    other.send("open_context")
    wait_until(lambda: copies.calls > 100, "it has copied for longer than its period")
    assert box.machine.checkpoint_counts(job.pid).locks == 0
    job.execute("is_copying = False")
    other.receive()
    assert lot.state(job.pid) == "checkpointed"


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_for_room_and_the_job_stays_whole(box, lot):
    job = lot.start()
    job.execute("import signal; heard = []; signal.signal(signal.SIGINT, lambda *_: heard.append(1))")
    lot.park(job.pid)
    other = lot.take_the_room()
    job.send("call", "cuCtxSynchronize")
    wait_until(lot.is_waiting)
    job.signal(signal.SIGINT)
    assert (job.receive(), job.evaluate("heard")) == (UNAVAILABLE, [1])
    wait_until(lambda: not lot.is_waiting())
    other.exit()
    assert lot.is_intact(job)


def test_ctrl_c_does_not_fail_a_call_that_a_destructor_makes(box, lot):
    job = lot.start()
    job.execute("import signal; signal.signal(signal.SIGINT, lambda *_: None)")
    pointer = job.alloc(GiB)
    lot.park(job.pid)
    other = lot.take_the_room()
    job.send("free", pointer)
    wait_until(lot.is_waiting)
    job.signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C cannot end safely" in job.stderr)
    other.exit()
    job.receive()
    assert box.job_bytes("parker") < 2 * GiB


def test_exit_handler_that_wakes_the_job_has_what_it_freed_before(lot):
    job = lot.start(limit="2GiB")
    job.execute(
        """
        import atexit
        def save():
            freed = driver().cuMemFree_v2(c_uint64(pointer))
            print(freed, driver().cuMemAlloc_v2(byref(c_uint64()), c_size_t(1 << 30)), file=sys.stderr)
        atexit.register(save)
        """,
        pointer=job.pointer,
    )
    lot.park(job.pid)
    job.exit()
    assert job.stderr.endswith("0 0\n")


@pytest.mark.slow
def test_fork_and_exit_need_no_room_and_sigterm_ends_a_wait(box, lot):
    job = lot.start()
    job.execute(
        """
        import atexit
        atexit.register(must, "cuCtxSynchronize")
        class Tensor:
            def __del__(self, free=driver().cuMemFree_v2, pointer=c_uint64(pointer), write=os.write):
                write(2, b"freed: %d" % free(pointer))
        sys.modules["holder"] = Tensor()
        """,
        pointer=job.pointer,
    )
    lot.park(job.pid)
    other = lot.take_the_room()
    child = job.child("fork", context=False)
    assert child.call("cuInit", 0) == child.call("cuCtxSynchronize") == NOT_INITIALIZED
    child.exit()
    job.exit()
    assert (job.process.wait(), box.machine.checkpoint_counts(job.pid).restores) == (0, 0)
    assert job.stderr.endswith("freed: 0")

    other.exit()
    wait_until(lambda: not raw.status(box)["jobs"])
    job = lot.start()
    lot.park(job.pid)
    lot.take_the_room()
    job.send("sync")
    wait_until(lot.is_waiting)
    job.signal(signal.SIGTERM)
    assert job.process.wait(30) == -signal.SIGTERM


@pytest.mark.slow
def test_busy_threads_are_parked_again_and_again_and_lose_nothing(box, lot):
    program = box.compile(Path(__file__).with_name("programs") / "busy.c", "-shared", "-fPIC")
    job = lot.start()
    job.evaluate("(busy := ctypes.CDLL(path)).begin()", path=str(program))
    while box.machine.checkpoint_counts(job.pid).restores < 15:
        lot.try_park()
    assert job.evaluate("busy.end()") == 0
    assert lot.is_intact(job)


def switches(pid):
    """How often the thread that watches has gone to sleep."""
    return sum(
        psutil.Process(int(task.name)).num_ctx_switches().voluntary
        for task in Path(f"/proc/{pid}/task").iterdir()
        if (task / "comm").read_text() == "gpuquota-watch\n"
    )


@pytest.mark.slow
def test_call_that_passed_the_slots_by_wakes_it_and_the_drivers_own_thread_does_not(box, lot):
    box.machine.set("driver_thread", True)
    job = lot.start()
    job.execute(
        """
        def read_directly(pointer, size):
            maps = [line.split() for line in open("/proc/self/maps")]
            base = min(int(words[0].split("-")[0], 16) for words in maps if words[-1] == path)
            data = ctypes.create_string_buffer(size)
            copy = ctypes.CFUNCTYPE(c_int, c_void_p, c_uint64, c_size_t)(base + offset)
            assert copy(data, pointer, size) == 0
            return data.raw
        """,
        path=str(path := real_path(box)),
        offset=next(
            int(line.split()[0], 16)
            for line in box.run("nm", "-D", path).stdout.splitlines()
            if line.endswith(" cuMemcpyDtoH_v2")
        ),
    )
    lot.park(job.pid)
    before = switches(job.pid)
    wait_until(lambda: switches(job.pid) >= before + 2, "it has looked for such calls")
    assert lot.state(job.pid) == "checkpointed"
    assert job.read_directly(job.pointer, len(lot.MARK)) == lot.MARK


@pytest.mark.slow
def test_borrowers_that_wait_for_each_other_are_parked_in_their_calls_and_both_finish(box, lot):
    jobs = [lot.start(request="2GiB", limit="14GiB", on_limit="wait", name=name) for name in "ab"]
    for job in jobs:
        job.alloc(6 * GiB)
    for job in jobs:
        job.send("try_alloc", 4 * GiB)
    while jobs:
        job = wait_until(lambda: next((job for job in jobs if job.answered()), None), "one is served")
        assert job.receive()[0] == 0 and lot.is_intact(job)
        job.exit()
        jobs.remove(job)
    assert box.machine.checkpoint_counts().restores >= 1
