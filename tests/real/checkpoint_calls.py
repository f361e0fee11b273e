"""What the probes of parking do inside a puppet. It only ever checkpoints its own process."""

import ctypes
import os
import struct
import threading
import time
from pathlib import Path

import psutil
import pynvml
from cuda.bindings import driver as cu
from pool_calls import EMPTY_KERNEL, checked

LOCK_TIMEOUT_MS = 5000
STACK_WORDS = 64
CALL_PATIENCE_SECONDS = 0.5

_driver = ctypes.CDLL("libcuda.so.1")
_kernels = []


def why_no_checkpoints():
    if not hasattr(_driver, "cuCheckpointProcessGetState"):
        return "this driver has no checkpoint calls, which came with R570"
    result = _driver.cuCheckpointProcessGetState(os.getpid(), ctypes.byref(ctypes.c_int()))
    return f"cuCheckpointProcessGetState gives {result}" if result else None


def step(name):
    """Lock, Checkpoint, Restore or Unlock. Each takes 64 bytes of options, and only Lock's are not zero."""
    options = (ctypes.c_uint32 * 16)(LOCK_TIMEOUT_MS if name == "Lock" else 0)
    began = time.perf_counter()
    result = _driver[f"cuCheckpointProcess{name}"](os.getpid(), options)
    return {"result": result, "ms": 1000 * (time.perf_counter() - began)}


def host_bytes():
    return psutil.Process().memory_info().rss


def nvml_free_bytes():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).free


def launch():
    if not _kernels:
        _kernels.append(
            checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(EMPTY_KERNEL)), b"nothing"))
        )
    return int(cu.cuLaunchKernel(_kernels[0], 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)[0])


def can_launch():
    """A simulated card may be set to run no kernels."""
    return launch() == 0 and int(cu.cuCtxSynchronize()[0]) == 0


def _is_seen_in_driver(thread):
    """By an address of the driver's code near the top of its stack. None if /proc does not tell."""
    try:
        words = Path(f"/proc/self/task/{thread.native_id}/syscall").read_text().split()
        if words == ["running"]:
            return False
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            stack = os.pread(memory.fileno(), 8 * STACK_WORDS, int(words[-2], 16))
    except OSError:
        return None
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "libcuda.so" in line]
    code = [range(*(int(end, 16) for end in each[0].split("-"))) for each in maps if "x" in each[1]]
    addresses = [int(words[-1], 16), *(word for (word,) in struct.iter_unpack("Q", stack))]
    return any(address in part for address in addresses for part in code)


def try_calls_under_lock(pointer):
    """Each in a thread of its own. `result` is absent for a call that outlasts the unlock too."""
    context, event = checked(cu.cuCtxGetCurrent()), checked(cu.cuEventCreate(0))
    calls = {
        "cuDriverGetVersion": lambda: cu.cuDriverGetVersion()[0],
        "cuDeviceGetCount": lambda: cu.cuDeviceGetCount()[0],
        "cuCtxGetCurrent": lambda: cu.cuCtxGetCurrent()[0],
        "cuMemGetInfo": lambda: cu.cuMemGetInfo()[0],
        "cuEventQuery": lambda: cu.cuEventQuery(event)[0],
        "cuMemAlloc": lambda: cu.cuMemAlloc(4096)[0],
        "cuMemcpyDtoH": lambda: cu.cuMemcpyDtoH(bytearray(4), pointer, 4)[0],
        "cuCtxSynchronize": lambda: cu.cuCtxSynchronize()[0],
    } | ({"cuLaunchKernel": launch} if can_launch() else {})
    found = {name: {} for name in calls}
    ready, go = threading.Barrier(len(calls) + 1), threading.Event()

    def make(name):
        cu.cuCtxSetCurrent(context)
        ready.wait()
        go.wait()
        found[name]["result"] = int(calls[name]())

    threads = {name: threading.Thread(target=make, args=(name,), daemon=True) for name in calls}
    for thread in threads.values():
        thread.start()
    ready.wait()
    if (lock := step("Lock"))["result"]:
        return {"Lock": lock}
    go.set()
    time.sleep(CALL_PATIENCE_SECONDS)
    for name, thread in threads.items():
        found[name]["blocks"] = thread.is_alive()
        found[name]["thread_is_found"] = _is_seen_in_driver(thread) if thread.is_alive() else None
    unlock = step("Unlock")
    for thread in threads.values():
        thread.join(2 * CALL_PATIENCE_SECONDS)
    return found | {"Unlock": unlock}


def private_pool():
    """The one that `cuMemAllocAsync` uses, which cannot be exported."""
    return int(checked(cu.cuDeviceGetDefaultMemPool(0)))
