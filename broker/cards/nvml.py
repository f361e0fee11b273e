"""The one gateway to NVML. Every call here may block, so the control loop makes none itself.

What NVML cannot tell is `None`, never zero.
"""

import ctypes
import struct
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import pynvml

from gpuquota.quota.errors import Error

_MAX_PID = 1 << 22
_NOT_AVAILABLE = 2**64 - 1
_NO_LIMIT = 2**64 - 1
_RECORD_HEAD = struct.Struct("=I4xQ")  # pid and bytes, the same in every version of the record
_RECORD_SIZES = {"_v3": (24, 32, 40), "_v2": (24, 32, 40), "": (16, 24, 32)}
_RECORD_ROOM_BYTES = 64
_P2P_READ = 0  # some releases of pynvml define their constant as a tuple


Figures = dict[int, int | None]  # what each process has, by pid


class CardError(Error):
    """One card cannot be read, or cannot be served."""

    def __init__(self, message: str, *, denied: bool = False) -> None:
        super().__init__(message)
        self.denied = denied


@dataclass(frozen=True)
class CardReading:
    index: int
    uuid: str
    name: str
    total_bytes: int
    reserved_bytes: int
    free_bytes: int
    processes: Figures | None
    traits: frozenset[str] = frozenset()
    drawing: frozenset[int] = frozenset()  # the processes that have no CUDA context
    problem: str | None = None  # only from `card.read_cards`. Nothing is free then


def start() -> str:
    """Loads NVML and returns the driver's version."""
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            cause = "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)"
        elif error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            cause = "no GPU was found: the NVIDIA driver is not loaded"
        else:
            cause = f"the NVIDIA driver does not answer (NVML: {error})"
        raise Error(f"{cause}.\nCheck nvidia-smi, or try a simulated GPU: gpuquota sim -- COMMAND") from None


def count() -> int:
    try:
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        raise Error(f"the GPUs cannot be listed (NVML: {error}).\nCheck nvidia-smi.") from None


class Device:
    """What NVML says of one card. `card.py` decides what that makes it."""

    def __init__(self, name: int | str) -> None:
        """By index or by UUID. Raises CardError."""
        find = (
            pynvml.nvmlDeviceGetHandleByIndex if isinstance(name, int) else pynvml.nvmlDeviceGetHandleByUUID
        )
        try:
            self._handle = find(name)
            self.uuid = str(pynvml.nvmlDeviceGetUUID(self._handle))
            self.name = str(pynvml.nvmlDeviceGetName(self._handle))
        except pynvml.NVMLError as error:
            raise _failure(error) from None
        self._busy_since_microseconds = 0
        self._capacity = 64  # records; kept, or a long list would be asked for twice each time

    def memory(self) -> tuple[int, int] | None:
        """Its total and free bytes. Raises CardError."""
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
                return None
            raise _failure(error) from None
        return (int(memory.total), int(memory.free)) if 0 < memory.total < _NOT_AVAILABLE else None

    def reserved_bytes(self) -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2).reserved)
        except pynvml.NVMLError:  # an old driver, which counts its reserve as used
            return 0

    def compute_mode(self) -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetComputeMode(self._handle))
        except pynvml.NVMLError:
            return None

    def has_mig(self) -> bool | None:
        """Raises CardError if it may not be asked."""
        try:
            return bool(pynvml.nvmlDeviceGetMigMode(self._handle)[0])
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                raise _failure(error) from None
            # Most cards cannot be split.
            return False if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else None

    def is_numa_node(self) -> bool:
        function = getattr(_library(), "nvmlDeviceGetNumaNodeId", None)
        if function is None:  # the first drivers for such cards
            return "GH200" in self.name
        node = ctypes.c_int()
        return bool(function(self._handle, ctypes.byref(node)) == pynvml.NVML_SUCCESS and node.value >= 0)

    def utilization(self) -> int | None:
        """The percentage of about the last second in which anything ran on the card."""
        try:
            percent = int(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)
        except pynvml.NVMLError:
            return None
        return percent if percent <= 100 else None

    def is_busy(self) -> bool | None:
        """Whether anything has run on the card in about the last second."""
        try:
            return bool(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)
        except pynvml.NVMLError:
            return None

    def busy_pids(self) -> frozenset[int] | None:
        """Who has worked on the card since the last call."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, self._busy_since_microseconds)
        except pynvml.NVMLError as error:
            # Idle processes are left out, and an empty list is reported as one of these two.
            empty = error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)
            return frozenset() if empty else None
        # Some drivers pad the list with garbage.
        sound = [s for s in samples if 0 < s.pid <= _MAX_PID and max(_percentages(s)) <= 100]
        self._busy_since_microseconds = max([self._busy_since_microseconds, *(s.timeStamp for s in sound)])
        return frozenset(s.pid for s in sound if any(_percentages(s)))

    def cannot_reach(self, other: "Device") -> bool:
        """Where NVML does not say, the job's driver will."""
        try:
            status = pynvml.nvmlDeviceGetP2PStatus(self._handle, other._handle, _P2P_READ)
        except pynvml.NVMLError:
            return False
        return bool(status != pynvml.NVML_P2P_STATUS_OK)

    def can_limit_cgroups(self, any_cgroup: str) -> bool:
        if not hasattr(pynvml, "nvmlDeviceGetMemoryLimits_v1"):
            return False
        limits = pynvml.c_nvmlGetMemoryLimits_v1_t()
        limits.nameSpace = any_cgroup.encode()
        try:
            pynvml.nvmlDeviceGetMemoryLimits_v1(self._handle, limits)
        except pynvml.NVMLError as error:
            return error.value not in (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return True

    def limit_cgroup(self, path: str, limit_bytes: int | None) -> None:
        """Sets the driver's own hard limit for a cgroup, or clears it."""
        limits = pynvml.c_nvmlSetMemoryLimits_v1_t()
        limits.nameSpace = path.encode()
        limits.softLimit = 0
        limits.hardLimit = _NO_LIMIT if limit_bytes is None else limit_bytes
        try:
            pynvml.nvmlDeviceSetMemoryLimits_v1(self._handle, limits)
        except pynvml.NVMLError as error:
            raise _failure(error) from None

    def processes(self, kind: Literal["Compute", "Graphics", "MPSCompute"]) -> Figures | None:
        # pynvml assumes the record's size, which one driver series changed under the same name.
        for suffix, record_sizes in _RECORD_SIZES.items():
            function = getattr(_library(), f"nvmlDeviceGet{kind}RunningProcesses{suffix}", None)
            if function is None:
                continue
            capacity = self._capacity
            for _ in range(4):
                count = ctypes.c_uint(capacity)
                buffer = ctypes.create_string_buffer(capacity * _RECORD_ROOM_BYTES)
                status = function(self._handle, ctypes.byref(count), buffer)
                if status == pynvml.NVML_SUCCESS and count.value <= capacity:
                    return parse_processes(buffer.raw, count.value, record_sizes)
                if status != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
                    break
                capacity = self._capacity = min(2 * max(capacity, count.value), 1 << 16)
            return None
        return None


def parse_processes(raw: bytes, count: int, record_sizes: tuple[int, ...]) -> Figures | None:
    """Reads a zeroed buffer that the driver has filled, at the first record size that explains it all."""
    written_bytes = len(raw.rstrip(b"\0")) if count else 0
    for size in record_sizes:
        if written_bytes > count * size:
            continue
        records = [_RECORD_HEAD.unpack_from(raw, index * size) for index in range(count)]
        if all(0 < pid <= _MAX_PID and (used < 1 << 48 or used == _NOT_AVAILABLE) for pid, used in records):
            processes: Figures = {}
            for pid, used in records:
                # Some drivers say 0 for every process inside a container; no context is that small.
                known = used not in (0, _NOT_AVAILABLE)
                processes[pid] = (processes.get(pid) or 0) + used if known else processes.get(pid)
            return processes
    return None


def _failure(error: Any) -> CardError:
    return CardError(str(error), denied=error.value == pynvml.NVML_ERROR_NO_PERMISSION)


def _percentages(sample: Any) -> tuple[int, ...]:
    return (sample.smUtil, sample.memUtil, sample.encUtil, sample.decUtil)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libnvidia-ml.so.1")
