"""What an allocation under `auto` must not wait for: the pool self-test, and NVML."""

import statistics
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.rig import Options
from gpuquota.simulator.machine import Machine
from support import GiB, MiB, wait_until
from support.box import Box
from support.puppet import Puppet

CONTEXT_BYTES = 256 * MiB
NVML_SECONDS = 0.1

# Real PyTorch, since `auto` pools nobody else's blocks. Each tensor is new to its cache.
TIMED = """
import time, torch
tensors = []

def tensor_ms(new_kernel=False):
    if new_kernel:
        get("cuModuleGetFunction", get("cuModuleLoadData", b"image"), b"kernel")
    began = time.perf_counter()
    tensors.append(torch.empty(64 << 20, dtype=torch.uint8, device="cuda"))
    return 1e3 * (time.perf_counter() - began)
"""


def _job(parent: Puppet) -> Puppet:
    job = parent.child("fork", context=False)  # importing PyTorch again would take seconds
    job.execute("torch.cuda.mem_get_info()")
    return job


def under_auto(options: Options) -> Iterator[Figure]:
    box = Box(Machine([16 * GiB], CONTEXT_BYTES), CONTEXT_BYTES, 16 * GiB)
    box.is_tested = False
    try:
        parent = box.puppet(limit=8 * GiB, context=False)
        parent.execute(TIMED)
        with box.machine.block("cuMemPoolImportPointer") as hang:
            box.serve()
            wait_until(lambda: hang.hits, "the self-test hangs")
            first_ms = []
            for _ in range(options.rounds):
                job = _job(parent)
                first_ms.append(job.tensor_ms())
                job.exit()
            if box.status()["gpus"][0]["self_test"] != "running":
                raise RuntimeError("the self-test has ended, so nothing could have waited for it")
        yield Figure("PyTorch's first tensor under `auto`, while the self-test hangs", first_ms, "ms", 10)

        wait_until(lambda: box.status()["gpus"][0]["self_test"] == "passed", "the self-test has passed")
        job = _job(parent)
        yield Figure("… once it has passed, with the holder's context to make", [job.tensor_ms()], "ms")
        plain_ms = [job.tensor_ms() for _ in range(options.rounds)]
        with box.machine.delay("nvmlDeviceGetComputeRunningProcesses", NVML_SECONDS):
            loaded_ms = [job.tensor_ms(new_kernel=True) for _ in range(options.rounds)]
        if box.machine.imported_bytes()[job.pid] != (1 + 2 * options.rounds) * 64 * MiB:
            raise RuntimeError("some tensors were not pooled")
        yield Figure("A tensor that needs a new slab", plain_ms, "ms")
        added_ms = [took_ms - statistics.median(plain_ms) for took_ms in loaded_ms]
        yield Figure("… added by a new kernel, where NVML takes 100 ms", added_ms, "ms", 1)
    finally:
        box.close()
