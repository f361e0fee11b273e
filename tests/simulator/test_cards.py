"""What a card holds, for whom, and when it comes back."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support import GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated
CONTEXT = 256 * MiB


def stored_bytes(machine):
    return sum(path.stat().st_blocks * 512 for path in (machine.folder / "cards").rglob("*"))


@pytest.mark.machine(gpus=[80 * GiB], reserved_bytes=GiB)
def test_processes_fill_one_card_exactly_at_no_cost_to_the_host(box, client):
    first, second = client(), client()
    block = first.cu("cuMemAlloc", 70 * GiB)
    first.cu("cuMemsetD8", block, 0, 70 * GiB)
    first.put(block + 69 * GiB, b"far")
    assert first.fetch(block + 69 * GiB - 1, 5) == b"\0far\0"
    assert second.cu("cuMemGetInfo") == (9 * GiB - 2 * CONTEXT, 79 * GiB)
    assert second.result("cuMemAlloc", 9 * GiB - 2 * CONTEXT + 1) == "OUT_OF_MEMORY"
    second.cu("cuMemAlloc", 9 * GiB - 2 * CONTEXT)
    assert box.machine.process_bytes() == {first.pid: 70 * GiB + CONTEXT, second.pid: 9 * GiB - CONTEXT}
    assert stored_bytes(box.machine) < MiB

    first.kill()
    wait_for_value(box.used_bytes, 9 * GiB - CONTEXT)
    assert box.machine.peak_bytes() == 79 * GiB
    second.exit()
    wait_for_value(box.used_bytes, 0)
    assert sorted(os.listdir(box.machine.folder / "cards")) == ["state", "trace"]


def test_blocks_take_whole_pages_and_small_ones_share_them(box, client):
    job = client()
    large = job.cu("cuMemAlloc", 3 * MiB)
    assert (large % (2 * MiB), box.used_bytes()) == (0, CONTEXT + 4 * MiB)
    halves = [job.cu("cuMemAlloc", MiB) for _ in range(3)]
    assert box.used_bytes() == CONTEXT + 8 * MiB
    job.cu("cuMemFree", halves[0])
    assert box.used_bytes() == CONTEXT + 8 * MiB
    job.cu("cuMemFree", halves[1])
    assert box.used_bytes() == CONTEXT + 6 * MiB

    assert job.cu("cuMemGetAddressRange", large + 5) == (large, 3 * MiB)
    assert job.attempt("put", large + 3 * MiB - 1, b"ab") == "INVALID_VALUE"
    for wrong in (halves[0], large + 512, 4096):
        assert job.result("cuMemFree", wrong) == "INVALID_VALUE"
    assert job.result("cuMemAlloc", 0) == "INVALID_VALUE"
    assert job.result("cuMemAlloc", 2**64 - 1) == "OUT_OF_MEMORY"


def test_forked_child_cannot_use_cuda_but_pins_its_dead_parents_memory(box):
    parent = box.puppet()
    parent.alloc(GiB)
    child, spawned = parent.child("fork", context=False), parent.child("spawn", context=False)
    assert child.try_open() == 3
    parent.kill()
    assert box.machine.process_bytes() == {parent.pid: GiB + CONTEXT}
    child.kill()
    wait_for_value(box.used_bytes, 0)
    assert spawned.alive()


def test_memory_outlives_descriptors_and_the_first_thread_but_not_exec(box):
    job = box.start(
        *(shutil.which("python", path=box.env()["PATH"]), "-c"),
        "import ctypes, os, signal, threading\n"
        "cuda, context = ctypes.CDLL('libcuda.so.1'), ctypes.c_void_p()\n"
        "first = threading.Thread(target=cuda.cuInit, args=[0]); first.start(); first.join()\n"
        "os.closerange(3, 4096)\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "print(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), flush=True)\n"
        "signal.sigwait([signal.SIGUSR1])\n"
        "os.execvp('sleep', ['sleep', '600'])",
    )
    wait_for_value(lambda: job.stdout_text, "0\n")
    assert box.used_bytes() == CONTEXT
    job.send_signal(signal.SIGUSR1)
    wait_for_value(box.used_bytes, 0)
    assert job.poll() is None


def test_context_end_frees_all_that_belongs_to_it(box, client):
    job = client()
    second = job.cu("cuCtxCreate", None, 0, 0)
    block = job.cu("cuMemAlloc", 10 * MiB)
    job.cu("cuMemAlloc", 100)
    job.cu("cuMemAllocManaged", 20 * MiB, 1)
    assert job.cu("cuMemAllocPitch", 1000, 4096, 4)[1] == 1024
    job.make_array(1024, 2048)
    job.make_array(1024, 1024, levels=2)
    job.cu("cuModuleLoadData", b"code")
    job.set_limit("STACK_SIZE", 2048)
    job.cu("cuMemAllocAsync", MiB, 0)
    job.create(2 * MiB)
    owned = (10 + 2 + 20 + 4 + 8 + 6 + 8 + 128) * MiB
    assert box.used_bytes() == 2 * CONTEXT + owned + 34 * MiB
    job.cu("cuCtxDestroy", second)
    assert box.used_bytes() == CONTEXT + 34 * MiB
    assert job.result("cuMemFree", block) == "INVALID_VALUE"

    job.cu("cuDevicePrimaryCtxReset", 0)
    assert job.result("cuMemAlloc", MiB) == "CONTEXT_IS_DESTROYED"
    job.cu("cuDevicePrimaryCtxRelease", 0)
    assert job.result("cuDevicePrimaryCtxRelease", 0) == "INVALID_CONTEXT"
    green = job.make_green_context()
    assert box.used_bytes() == CONTEXT + 38 * MiB
    job.cu("cuGreenCtxDestroy", green)
    assert box.used_bytes() == 34 * MiB


@pytest.mark.machine(
    switches={"function_bytes": 2 * MiB, "launch_stack_bytes": 3072, "fresh_memory": "garbage"}
)
def test_code_costs_memory_when_first_used_and_never_runs(box, client):
    job = client()
    library = job.cu("cuLibraryLoadData", b"code", None, None, 0, None, None, 0)
    kernel = job.cu("cuLibraryGetKernel", library, b"add")
    assert box.used_bytes() == CONTEXT
    assert job.attempt("launch", kernel) == "NO_BINARY_FOR_GPU"
    assert "runs no kernels" in job.stderr
    assert box.used_bytes() == CONTEXT + (8 + 2 + 256) * MiB
    box.machine.set("kernels", "skip")
    job.launch(kernel)
    job.cu("cuLibraryUnload", library)
    assert box.used_bytes() == CONTEXT + 256 * MiB

    block = job.cu("cuMemAlloc", 4 * MiB)
    job.put(block + 1, b"\0")
    assert job.fetch(block, 3) == b"\xa5\0\xa5"
    assert job.result("cuDestroyExternalMemory", 0) == "NOT_SUPPORTED"
    assert "cuDestroyExternalMemory is not simulated" in job.stderr


@pytest.mark.machine(gpus=[GiB] * 3)
def test_visible_devices_choose_and_order_the_cards(box, client):
    uuids = [box.machine.uuid(n) for n in range(3)]

    def seen(value):
        found = client(context=False, CUDA_VISIBLE_DEVICES=value).visible_uuids()
        return [[uuid[4:].replace("-", "") for uuid in uuids].index(uuid) for uuid in found]

    assert seen(f"2,{uuids[0][:16]},7,1") == [2, 0]
    box.machine.set("cuda_order", "reversed")
    assert seen(None) == [2, 1, 0]
    assert [box.puppet(context=False, CUDA_VISIBLE_DEVICES=v).try_open() for v in ("", "0,0")] == [100, 101]


def test_cards_are_shared_across_users(box, client):
    box.share()
    owner, other = client(user="user0"), client(user="user1")
    block = owner.cu("cuMemAlloc", 4 * MiB)
    owner.put(block, b"mine")
    opened = other.ipc_open(owner.ipc_handle(block))
    other.put(opened + 4, b"+yours")
    assert owner.fetch(block, 10) == b"mine+yours"
    owner.kill()
    wait_for_value(other.nvml_processes, {other.pid: CONTEXT + 4 * MiB})


def test_processes_that_are_both_pid_1_are_told_apart(box):
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("pid namespaces cannot be made here")
    program = box.compile(Path(__file__).with_name("churn.c"))
    wrappers = [box.start(*unshare, program, "hold", size) for size in (GiB, 2 * GiB)]
    wait_for_value(box.used_bytes, 3 * GiB + 2 * CONTEXT)
    pids = [int(Path(f"/proc/{w.pid}/task/{w.pid}/children").read_text()) for w in wrappers]
    assert box.machine.process_bytes() == {pids[0]: GiB + CONTEXT, pids[1]: 2 * GiB + CONTEXT}
    wrappers[0].end()
    wait_for_value(box.machine.process_bytes, {pids[1]: 2 * GiB + CONTEXT})


@pytest.mark.machine(gpus=[48 * MiB], context_bytes=0)
@pytest.mark.parametrize("fast", [False, True])
def test_stopping_and_killing_racers_blocks_nobody_and_leaks_nothing(box, fast):
    box.machine.set("fast", fast)
    program = box.compile(Path(__file__).with_name("churn.c"))
    for round_number in range(3):
        victims = [box.start(program, "churn", -1) for _ in range(3)]
        wait_until(lambda: all(victim.stdout_text for victim in victims))  # noqa: B023
        for victim in victims:
            victim.send_signal(signal.SIGSTOP)
        box.run(program, "churn", 100 + round_number)
        for victim in victims:
            assert victim.poll() is None, victim.stderr_text
            victim.end()
        assert box.used_bytes() == 0
    assert fast or 32 * MiB < box.machine.peak_bytes() <= 48 * MiB


@pytest.mark.slow
@pytest.mark.machine(context_bytes=2 * MiB)
def test_over_a_thousand_processes_share_a_card(box):
    crowd = box.start(box.compile(Path(__file__).with_name("churn.c")), "crowd", 1100)
    wait_for_value(box.used_bytes, 1100 * 4 * MiB, timeout_seconds=120)
    assert len(box.machine.process_bytes()) == 1100
    crowd.end()
    wait_for_value(box.used_bytes, 0)


def test_function_has_attributes_and_an_occupancy(client):
    job = client()
    function = job.cu("cuModuleGetFunction", job.cu("cuModuleLoadData", b"any image"), b"any")
    shared = "MAX_DYNAMIC_SHARED_SIZE_BYTES"
    assert job.function_attribute(function, shared) == 48 << 10
    assert job.function_attribute(function, shared, 164 << 10) == "INVALID_VALUE"
    assert job.function_attribute(function, shared, 100 << 10) == "SUCCESS"
    assert job.function_attribute(function, shared) == 100 << 10
    assert job.function_attribute(function, "NUM_REGS", 8) == "INVALID_VALUE"
    kernel = job.cu(
        "cuLibraryGetKernel", job.cu("cuLibraryLoadData", b"any", None, None, 0, None, None, 0), b"any"
    )
    job.set_kernel_attribute(kernel, shared, 64 << 10)
    assert job.function_attribute(job.cu("cuKernelGetFunction", kernel), shared) == 64 << 10
    # A multiprocessor has 2,048 threads, 164 KiB and 32 blocks.
    for threads, shared_bytes, blocks in [(256, 0, 8), (256, 40 << 10, 4), (1, 0, 32), (2048, 0, 0)]:
        assert (
            job.cu("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes) == blocks
        )


@pytest.mark.machine(gpus=[GiB, GiB])
def test_each_card_has_a_device_file_that_only_the_machine_sees(box):
    source = """
        import os
        names = ["nvidiactl", "nvidia1", "nvidia2", "null", "nul"]
        print(*(os.path.exists(f"/dev/{name}") for name in names))
    """
    before = sorted(Path("/dev").glob("nvidia*"))
    assert box.python(source).stdout == "True True False True False\n"
    assert sorted(Path("/dev").glob("nvidia*")) == before
