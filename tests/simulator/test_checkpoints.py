"""A process that locks, checkpoints, restores and unlocks itself."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from support import GiB, MiB, wait_for_value, wait_until
from support.puppet import PuppetError

pytestmark = pytest.mark.simulated

CONTEXT = 256 * MiB
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, OPERATING_SYSTEM = 1, 2, 3, 304
ILLEGAL_STATE, NOT_READY, NOT_SUPPORTED = 401, 600, 801
RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)
STEPS = ("Lock", "Checkpoint", "Restore", "Unlock")
HOUR_MS = 3_600_000

CALLS = """
import threading

def step(name, *words):
    return call("cuCheckpointProcess" + name, os.getpid(), (c_uint * 16)(*words) if words else None)

def steps(*names):
    return [step(name) for name in names]

def ask(name="GetState"):
    answer = c_int(-1)
    must("cuCheckpointProcess" + name, os.getpid(), byref(answer))
    return answer.value

results = {}

def in_thread(expression):
    thread = threading.Thread(target=lambda: results.update({expression: eval(expression)}), daemon=True)
    thread.start()
    return thread.native_id
"""


@pytest.fixture
def start(box, client):
    """Starts a puppet with the calls above. `full` adds client.py, which is slow to load."""

    def started(full=False, **keywords):
        job = (client if full else box.puppet)(**keywords)
        job.execute(CALLS)
        return job

    return started


def anonymous_bytes(job):
    memory = psutil.Process(job.pid).memory_info()
    return memory.rss - memory.shared


def sleeps_in_driver(job, thread):
    """Whether the thread waits in a system call, with an address of the driver's code atop its stack."""
    folder = Path(f"/proc/{job.pid}")
    words = (folder / f"task/{thread}/syscall").read_text().split()
    if len(words) < 9:
        return False
    maps = [line.split() for line in (folder / "maps").read_text().splitlines()]
    code = [row[0].split("-") for row in maps if row[1] == "r-xp" and row[-1].endswith("libcuda.so.1")]
    stack = job.evaluate(f"list((c_uint64 * 8).from_address({words[7]}))")
    return any(int(low, 16) <= word < int(high, 16) for word in stack for low, high in code)


def test_each_step_needs_its_own_state(box, start):
    job = start(context=False)
    assert job.steps(*STEPS) == [NOT_INITIALIZED] * 4
    job.open_context()
    assert job.step("Lock", 0, 1) == INVALID_VALUE, "a reserved word"
    assert job.call("cuCheckpointProcessLock", os.getpid(), None) == NOT_SUPPORTED
    for right, wrong, state, word in [
        ("Lock", ["Checkpoint", "Restore", "Unlock"], LOCKED, "locked"),
        ("Checkpoint", ["Lock", "Restore"], CHECKPOINTED, "checkpointed"),
        ("Restore", ["Lock", "Checkpoint", "Unlock"], LOCKED, "locked"),
        ("Unlock", ["Lock", "Restore"], RUNNING, "running"),
    ]:
        assert job.steps(*wrong, right) == [ILLEGAL_STATE] * len(wrong) + [0]
        assert (job.ask(), box.machine.checkpoint_state(job.pid)) == (state, word)
    job.exit()
    assert box.machine.checkpoint_counts(job.pid)[:5] == (6, 3, 4, 3, 0)
    assert box.machine.checkpoint_counts(os.getpid())[:5] == (0,) * 5


@pytest.mark.machine(gpus=[16 * GiB, GiB], switches={"fresh_memory": "garbage"})
def test_everything_leaves_every_card_and_comes_back_the_same(box, start):
    job = start(full=True)
    job.open_context(1)
    far = job.alloc(4 * MiB)
    job.open_context(0)
    large, small, mapped = job.alloc(15 * GiB), job.alloc(100), job.map_all(job.create(2 * MiB), 2 * MiB)
    array, pinned = job.make_array(1024, 0), job.cu("cuMemAllocHost", 16)
    module = job.cu("cuModuleLoadData", b"code\0")
    places = {far: b"far", large + 14 * GiB: b"large", small: b"small", mapped + MiB: b"mapped"}
    for pointer, data in places.items():
        job.write(pointer, data)
    job.cu("cuMemcpyHtoA", array, 0, b"tile", 4)
    job.cu("cuMemsetD8Async", large, 7, 64 * MiB, 0)
    used, before = [box.used_bytes(0), box.used_bytes(1)], anonymous_bytes(job)

    for _ in range(2):
        assert job.steps("Lock", "Checkpoint") == [0, 0]
        assert [box.used_bytes(0), box.used_bytes(1)] == [0, 0]
        assert job.nvml_processes() == {}
        assert not [path for path in box.machine.folder.glob("cards/*/*") if path.stat().st_size]
        assert 60 * MiB < anonymous_bytes(job) - before < 90 * MiB
        job.poke(pinned, b"pin")
        assert job.steps("Restore", "Unlock") == [0, 0]
        assert [box.used_bytes(0), box.used_bytes(1)] == used
        assert anonymous_bytes(job) - before < 26 * MiB

    assert {pointer: job.read(pointer, len(data)) for pointer, data in places.items()} == places
    assert job.read(large + 64 * MiB - 1, 2) == b"\7\xa5"
    job.cu("cuMemcpyAtoH", pinned + 3, array, 0, 4)
    assert job.peek(pinned, 7) == b"pintile"
    job.cu("cuModuleGetFunction", module, b"kernel")
    assert job.nvml_processes() == {job.pid: used[0]}


@pytest.mark.machine(context_bytes=16 * MiB, switches={"checkpoint_image": "full", "fast": True})
def test_a_full_image_is_as_large_as_what_the_card_held(box, start):
    job = start()
    block = job.alloc(48 * MiB)
    before = anonymous_bytes(job)
    assert job.steps("Lock", "Checkpoint") == [0, 0]
    assert (box.used_bytes(), box.machine.checkpoint_counts().image_bytes) == (0, 64 * MiB)
    assert anonymous_bytes(job) - before > 60 * MiB
    assert job.steps("Restore", "Unlock") == [0, 0]
    job.free(block)
    assert (box.used_bytes(), box.machine.checkpoint_counts().image_bytes) == (16 * MiB, 0)


@pytest.mark.machine(switches={"driver_thread": True})
def test_calls_sleep_in_the_driver_until_the_unlock(box, start):
    job = start()
    threads = {thread.id for thread in psutil.Process(job.pid).threads()}
    assert threads == {job.pid, job.ask("GetRestoreThreadId")}
    wait_until(lambda: sleeps_in_driver(job, max(threads - {job.pid})), "the driver's thread sleeps")
    assert job.step("Lock") == 0
    calls = [
        "try_open()",
        "out('cuCtxGetCurrent')[0]",
        "call('cuMemFree_v2', 0)",
        "out('cuDeviceGetCount')[0]",
    ]
    sleepers = [job.in_thread(call) for call in calls]
    wait_until(lambda: all(sleeps_in_driver(job, thread) for thread in sleepers), "the callers sleep")
    assert job.steps("Checkpoint", "Restore") == [0, 0]
    assert job.out("cuDriverGetVersion")[0] == 0
    assert job.evaluate("results") == {}
    assert job.step("Unlock") == 0
    wait_for_value(lambda: job.evaluate("results"), dict.fromkeys(calls, 0))


def test_lock_times_out_while_a_call_or_work_is_unfinished(box, start):
    job = start()
    with box.machine.block("cuDeviceGetCount") as held:
        job.in_thread("out('cuDeviceGetCount')")
        wait_for_value(lambda: held.hits, 1)
        assert (job.step("Lock", 20), job.ask()) == (NOT_READY, RUNNING)
    job.execute("""
        go = threading.Event()
        function = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: go.wait() and None)
        must("cuLaunchHostFunc", 0, function, 0)
    """)
    assert (job.step("Lock", 20), job.ask()) == (NOT_READY, RUNNING)
    job.mem_info()
    job.in_thread("step('Lock')")
    job.execute("go.set()")
    wait_for_value(job.ask, LOCKED)


def test_busy_threads_keep_their_bytes_through_many_checkpoints(box, start):
    job = start()
    job.execute("""
        def churn(byte):
            open_context()
            while "stop" not in results:
                block = alloc(2 << 20)
                must("cuMemsetD8Async", block, byte, 4096, 0)
                assert read(block, 4096) == bytes([byte]) * 4096
                free(block)
                rounds[byte] += 1
            return "right"
        rounds = [0] * 4
    """)
    calls = [f"churn({byte})" for byte in (1, 2, 3)]
    for call in calls:
        job.in_thread(call)
    wait_until(lambda: job.evaluate("all(rounds[1:])"), "all threads work")
    for _ in range(50):
        assert job.steps("Lock", "Checkpoint") == [0, 0]
        assert box.used_bytes() == 0
        assert job.steps("Restore", "Unlock") == [0, 0]
    job.execute("results['stop'] = 'right'")
    wait_for_value(lambda: job.evaluate("results"), dict.fromkeys([*calls, "stop"], "right"))
    assert box.used_bytes() == CONTEXT


@pytest.mark.machine(gpus=[2 * GiB], switches={"checkpoint_lag_ms": HOUR_MS})
def test_a_checkpointed_process_shows_until_the_lag_is_over(box, start):
    job, neighbour = start(), start(full=True)
    job.alloc(GiB)
    assert job.steps("Lock", "Checkpoint") == [0, 0]
    assert neighbour.nvml_processes() == {job.pid: CONTEXT + GiB, neighbour.pid: CONTEXT}
    assert neighbour.nvml("GetMemoryInfo")["free"] == neighbour.mem_info()[0] == 512 * MiB
    neighbour.free(neighbour.alloc(GiB))
    box.machine.set("lag_holds_memory", True)
    assert neighbour.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert neighbour.nvml("GetMemoryInfo")["free"] == 512 * MiB
    box.machine.set("checkpoint_lag_ms", 0)
    assert neighbour.nvml_processes() == {neighbour.pid: CONTEXT}
    assert neighbour.nvml("GetMemoryInfo")["free"] == 2 * GiB - CONTEXT


@pytest.mark.machine(switches={"checkpoint_time_percent": 10})
def test_transfers_take_their_share_of_the_reported_times(box, start):
    job = start()
    job.alloc(3 * GiB - CONTEXT)
    began = time.monotonic()
    assert job.steps(*STEPS) == [0] * 4
    counts = box.machine.checkpoint_counts(job.pid)
    assert counts.checkpoint_seconds > 0.137
    assert counts.restore_seconds > 0.079
    assert counts.checkpoint_seconds + counts.restore_seconds < time.monotonic() - began


@pytest.mark.machine(gpus=[2 * GiB])
@pytest.mark.parametrize(("spare", "result"), [(32 * MiB, 0), (30 * MiB, OUT_OF_MEMORY)])
def test_a_neighbour_that_takes_the_room_during_a_restore_loses_the_process(box, start, spare, result):
    job, neighbour = start(), start()
    job.alloc(GiB - CONTEXT)
    assert job.steps("Lock", "Checkpoint") == [0, 0]
    with box.machine.block("cuCheckpointProcessRestore", midway=True) as held:
        job.send("step", "Restore")
        wait_for_value(lambda: held.hits, 1)
        assert box.machine.process_bytes()[job.pid] == GiB // 2
        block = neighbour.alloc(GiB - CONTEXT - spare)
    assert job.receive() == result
    assert box.machine.checkpoint_counts().restores_without_room == bool(result)
    if result:
        neighbour.free(block)
        assert job.steps("Restore", "Restore", "Unlock") == [
            OPERATING_SYSTEM,
            OPERATING_SYSTEM,
            ILLEGAL_STATE,
        ]
        assert (job.ask(), box.used_bytes()) == (FAILED, CONTEXT)
    else:
        assert (box.machine.peak_bytes(), box.used_bytes()) == (2 * GiB, 2 * GiB - spare)


@pytest.mark.machine(switches={"exclusive": True})
def test_an_exclusive_card_is_free_meanwhile_and_refuses_a_restore_beside_another(box, start):
    job = start()
    assert job.steps("Lock", "Checkpoint") == [0, 0]
    start()
    assert (job.step("Restore"), job.ask()) == (46, FAILED)


def test_shared_memory_is_checkpointed_and_never_restored(box, start, hand_over):
    exporter, importer = start(full=True), start(full=True)
    descriptor = hand_over(exporter, exporter.export_handle(exporter.create(2 * MiB)), importer)
    importer.import_handle(descriptor)
    importer.close(descriptor)
    for job, left in [(importer, CONTEXT + 2 * MiB), (exporter, 0)]:
        assert job.steps("Lock", "Checkpoint", "Restore", "Restore") == [
            0,
            0,
            INVALID_VALUE,
            OPERATING_SYSTEM,
        ]
        assert (job.ask(), box.used_bytes()) == (FAILED, left)


def test_a_refused_checkpoint_leaves_the_process_locked_unless_a_switch_fails_it(box, start):
    job = start(full=True)
    managed = job.cu("cuMemAllocManaged", MiB, 1)
    assert job.steps("Lock", "Checkpoint", "Unlock") == [0, NOT_SUPPORTED, 0]
    job.free(managed)
    block = job.alloc(2 * MiB)
    job.ipc_handle(block)
    assert job.steps("Lock", "Checkpoint", "Unlock") == [0, OPERATING_SYSTEM, 0]
    job.free(block)
    assert job.steps(*STEPS) == [0] * 4
    box.machine.set("mig", True)
    assert job.steps("Lock", "Checkpoint", "Unlock") == [0, OUT_OF_MEMORY, 0]
    box.machine.set("refused_checkpoint", "failed")
    assert job.steps("Lock", "Checkpoint", "Unlock") == [0, OUT_OF_MEMORY, ILLEGAL_STATE]


@pytest.mark.parametrize(
    ("switch", "switches", "source"),
    [
        ("pools", {}, "get('cuMemAllocAsync', 4096, 0)"),
        ("mappings", {}, "get('cuMemCreate', 2 << 20, (c_int * 8)(1, 0, 3), 0)"),
        ("mappings", {}, "peer = get('cuDevicePrimaryCtxRetain', 1); must('cuCtxEnablePeerAccess', peer, 0)"),
        (
            "mappings",
            {},
            "size = 2 << 20; at = get('cuMemAddressReserve', size, 0, 0, 0)\n"
            "must('cuMemMap', at, size, 0, get('cuMemCreate', size, (c_int * 8)(1, 0, 1), 0), 0)\n"
            "must('cuMemSetAccess', at, size, (c_int * 3)(1, 1, 3), 1)",
        ),
        ("layers", {"mps": True}, ""),
        ("layers", {"loader": "at_init"}, ""),
    ],
    ids=["pool", "host mapping", "peer access", "peer mapping", "MPS", "thin loader"],
)
@pytest.mark.machine(gpus=[GiB, GiB])
def test_what_is_unknown_is_lost_unless_a_switch_says_otherwise(box, start, switch, switches, source):
    for name, value in switches.items():
        box.machine.set(name, value)
    job, name = start(), f"checkpoint_{switch}"
    job.execute(source)
    default = box.machine.switches[name]
    box.machine.set(name, "survives")
    assert job.steps(*STEPS) == [0] * 4
    box.machine.set(name, "refused")
    assert job.steps("Lock", "Checkpoint", "Unlock") == [0, NOT_SUPPORTED, 0]
    box.machine.set(name, default)
    assert job.steps("Lock", "Checkpoint", "Restore") == [0, 0, INVALID_VALUE]


@pytest.mark.parametrize("done", range(4), ids=STEPS)
def test_each_step_can_fail_hang_and_crash_in_one_process(box, start, done):
    job, other = start(), start()
    name, function = STEPS[done], f"cuCheckpointProcess{STEPS[done]}"
    assert job.steps(*STEPS[:done]) == [0] * done
    state = job.ask()
    with box.machine.fail(function, 999, pid=job.pid):
        assert other.steps(*STEPS) == [0] * 4
        assert (job.step(name), job.ask()) == (999, state)
    with box.machine.block(function) as held:
        job.in_thread(f"step({name!r})")
        wait_for_value(lambda: held.hits, 1)
        assert job.ask() == state
        box.machine.crash(function, after=True)
    assert job.process.wait() == -signal.SIGSEGV
    assert box.machine.process_bytes() == {other.pid: CONTEXT}


@pytest.mark.parametrize("done", [1, 2], ids=STEPS[1:3])
def test_a_fault_in_the_middle_of_a_transfer_loses_the_process(box, start, done):
    failed, crashed = start(), start()
    function = f"cuCheckpointProcess{STEPS[done]}"
    box.machine.fail(function, 999, midway=True, pid=failed.pid)
    box.machine.crash(function, midway=True, pid=crashed.pid)
    assert (failed.steps(*STEPS[: done + 1])[-1], failed.ask()) == (999, FAILED)
    with pytest.raises(PuppetError):
        crashed.steps(*STEPS)
    failed.exit()
    wait_for_value(box.used_bytes, 0)
    with pytest.raises(ValueError, match="midway is for"):
        box.machine.block("cuCheckpointProcessLock", midway=True)


@pytest.mark.parametrize(("done", "held"), [(1, CONTEXT), (2, 0)], ids=["locked", "checkpointed"])
@pytest.mark.parametrize("end", ["exit", "kill"])
def test_forking_and_ending_leave_nothing_on_the_card(box, start, done, held, end):
    job = start()
    assert job.steps(*STEPS[:done]) == [0] * done
    child = job.child("fork", context=False)
    assert [child.try_alloc(MiB)[0], child.step("Restore")] == [NOT_INITIALIZED] * 2
    getattr(job, end)()
    assert box.used_bytes() == held, "as ever, a forked child keeps what is on the card"
    child.exit()
    wait_for_value(box.used_bytes, 0)
    start()
    assert box.used_bytes() == CONTEXT, "the next process has the same account"


@pytest.mark.parametrize(("driver", "found"), [("current", True), ("no_checkpoint", False)])
def test_a_driver_may_lack_the_calls(box, driver, found):
    box.machine.set("driver", driver)
    job = box.puppet()
    job.execute("""
        def resolves(name, version):
            function = c_void_p()
            must("cuGetProcAddress_v2", name.encode(), byref(function), version, 0, None)
            return bool(function)
    """)
    for step in (*STEPS, "GetState", "GetRestoreThreadId"):
        name = f"cuCheckpointProcess{step}"
        assert job.evaluate(f"hasattr(driver(), {name!r})") == job.resolves(name, 12080) == found
        assert not job.resolves(name, 12070)
