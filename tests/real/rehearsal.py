"""Runs a command as `gpuquota sim` does, on a card that is as large and about as slow as an H100."""

import sys

from gpuquota.cli.commands.sim import run_on
from gpuquota.simulator.machine import Machine
from support import GiB, MiB

# None was measured here. Each is of one call, whatever its size.
DELAYS_SECONDS = {
    # From public reports: an RTX 3090 with driver 580, and for the list an RTX 4090.
    "cuMemPoolImportFromShareableHandle": 0.00005,
    "cuMemPoolSetAccess": 0.00002,
    "cuMemPoolImportPointer": 0.00125,  # of 1 GiB
    "cuMemImportFromShareableHandle": 0.0003,
    "nvmlDeviceGetComputeRunningProcesses": 0.0045,
    "nvmlDeviceGetMemoryInfo": 0.00001,
    # Estimates, meant to err on the slow side.
    "cuInit": 0.5,
    "cuDevicePrimaryCtxRetain": 0.5,
    "cuCtxCreate": 0.5,
    "cuCtxDestroy": 0.2,
    "nvmlInit*": 0.05,
    "nvmlDeviceGetProcessUtilization": 0.0045,
    "cuModuleLoad*": 0.01,
    "cuMemAlloc": 0.0003,
    "cuMemFree": 0.0003,
    "cuMemCreate": 0.0003,
    "cuMemPoolCreate": 0.002,
    "cuMemAllocFromPoolAsync": 0.005,
    "cuMemPoolExportToShareableHandle": 0.001,
    "cuMemPoolDestroy": 0.005,
}


def slow_machine() -> Machine:
    machine = Machine([80 * GiB], 520 * MiB, 454 * MiB, {"kernels": "skip", "checkpoint_time_percent": 100})
    for function, seconds in DELAYS_SECONDS.items():
        machine.delay(function, seconds)
    return machine


if __name__ == "__main__":
    try:
        sys.exit(run_on(slow_machine(), sys.argv[1:]))
    except ValueError as error:  # in GPUQUOTA_SIM_SET
        sys.exit(str(error))
