"""What CUDA says of the cards, for where NVML does not.

It is asked in a child, which runs this file with nothing of gpuquota and makes no context. So the broker
never starts CUDA, and the question takes nothing from an exclusive or a full card.
"""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from typing import Any, NamedTuple

_PATIENCE_SECONDS = 20
_INTEGRATED, _COMPUTE_MODE = 18, 20  # attributes of a device


class Device(NamedTuple):
    uuid: str
    name: str
    total_bytes: int
    is_integrated: bool
    compute_mode: int
    has_mig: bool


class Driver(NamedTuple):
    version: str
    devices: list[Device]  # in nvidia-smi's order


def ask() -> Driver | None:
    """None if CUDA does not work here either."""
    hidden = ("CUDA_VISIBLE_DEVICES", "LD_AUDIT")  # the caller may be in a job
    environ = {name: value for name, value in os.environ.items() if name not in hidden}
    try:
        done = subprocess.run(
            [sys.executable, "-IS", __file__],
            env=environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
        version, devices = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return Driver(version, [Device(*device) for device in devices])


def _answer() -> Driver:
    cuda = ctypes.CDLL("libcuda.so.1")

    def get(function: str, output: Any, *arguments: int) -> Any:
        if result := cuda[function](ctypes.byref(output), *arguments):
            sys.exit(f"{function} gave {result}")
        return output

    def number(function: str, *arguments: int) -> int:
        return int(get(function, ctypes.c_int(), *arguments).value)

    def describe(device: int) -> Device:
        # The first version names the card, and the second a MIG instance of it.
        functions = [name for name in ("cuDeviceGetUuid", "cuDeviceGetUuid_v2") if hasattr(cuda, name)]
        ids = [get(name, ctypes.create_string_buffer(16), device).raw for name in functions]
        return Device(
            f"GPU-{uuid.UUID(bytes=ids[0])}",
            get("cuDeviceGetName", ctypes.create_string_buffer(256), 256, device).value.decode(
                errors="replace"
            ),
            get("cuDeviceTotalMem_v2", ctypes.c_size_t(), device).value,
            bool(number("cuDeviceGetAttribute", _INTEGRATED, device)),
            number("cuDeviceGetAttribute", _COMPUTE_MODE, device),
            has_mig=ids[0] != ids[-1],
        )

    if result := cuda.cuInit(0):
        sys.exit(f"cuInit gave {result}")
    version = number("cuDriverGetVersion")
    devices = [describe(number("cuDeviceGet", ordinal)) for ordinal in range(number("cuDeviceGetCount"))]
    once_each = {device.uuid: device for device in devices}
    return Driver(f"CUDA {version // 1000}.{version % 1000 // 10}", list(once_each.values()))


if __name__ == "__main__":
    print(json.dumps(_answer()))
