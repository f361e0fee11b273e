"""The one gateway to NVML. Every call here may block, so the control loop makes none itself.

What NVML cannot tell is `None`, never zero.
"""

import ctypes
import os
import struct
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

from gpuquota.quota.errors import Error

_MAX_PID = 1 << 22
_NOT_AVAILABLE = 2**64 - 1
_NO_LIMIT = 2**64 - 1
_RECORD_HEAD = struct.Struct("=I4xQ")  # pid and bytes, the same in every version of the record
_RECORD_SIZES = {"_v3": (24, 32, 40), "_v2": (24, 32, 40), "": (16, 24, 32)}
_RECORD_ROOM_BYTES = 64
_P2P_READ = 0  # some releases of pynvml define their constant as a tuple


class CardError(Error):
    """NVML failed for one card."""

    def __init__(self, message: str, *, lost: bool = False) -> None:
        super().__init__(message)
        self.lost = lost


@dataclass(frozen=True)
class CardReading:
    index: int
    uuid: str
    name: str
    total_bytes: int
    reserved_bytes: int
    free_bytes: int
    processes: dict[int, int | None] | None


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


def find_cards() -> list["Card"]:
    """The cards that answer. One that has fallen off the bus does not hide the others."""
    cards, faults = [], []
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise Error(f"the GPUs cannot be listed (NVML: {error}).\nCheck nvidia-smi.") from None
    for index in range(count):
        try:
            cards.append(Card(index))
        except pynvml.NVMLError as error:
            faults.append(f"GPU {index}: {error}")
    if not cards:
        detail = f" ({'; '.join(faults)})" if faults else ""
        raise Error(
            f"no GPU was found{detail}.\nCheck nvidia-smi, or try a simulated GPU: gpuquota sim -- COMMAND"
        )
    return cards


def has_mps_daemon() -> bool:
    """Whether a process that starts CUDA here would become a client of MPS."""
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    return os.path.exists(os.path.join(pipes, "control"))


def read_cards() -> list[CardReading]:
    """Reads every card once, with no broker."""
    start()
    return [card.read(every_kind=True) for card in find_cards()]


class Card:
    def __init__(self, index: int) -> None:
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.index = index
        self.uuid = str(pynvml.nvmlDeviceGetUUID(self._handle))
        self.name = str(pynvml.nvmlDeviceGetName(self._handle))
        self.total_bytes = int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).total)
        try:
            self.reserved_bytes = int(
                pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2).reserved
            )
        except pynvml.NVMLError:  # an old driver, which counts its reserve as used
            self.reserved_bytes = 0
        self._others: dict[int, int | None] = {}
        self.is_exclusive = self.has_mps_clients = False  # as of the last reading of every kind
        self._busy_since_microseconds = 0
        self._capacity = 64  # records; kept, or a long list would be asked for twice each time

    def free_bytes(self) -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).free)
        except pynvml.NVMLError as error:
            raise self._failure(error) from None

    def read(self, *, every_kind: bool = False) -> CardReading:
        """Graphics and MPS clients are slow to list, so they are refreshed only with `every_kind`."""
        before_bytes = self.free_bytes()
        processes = self._list("Compute")
        if every_kind:
            clients = self._list("MPSCompute") or {}
            self._others = (self._list("Graphics") or {}) | clients
            self.is_exclusive, self.has_mps_clients = self._is_exclusive(), bool(clients)
        if processes is not None:
            processes = self._others | processes
        # The list and the free size are separate calls: never report more free than went with the list.
        free_bytes = min(before_bytes, self.free_bytes())
        return CardReading(
            self.index, self.uuid, self.name, self.total_bytes, self.reserved_bytes, free_bytes, processes
        )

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

    def has_mig(self) -> bool:
        try:
            return bool(pynvml.nvmlDeviceGetMigMode(self._handle)[0])
        except pynvml.NVMLError:  # most cards cannot be split, and say "not supported"
            return False

    def unreachable(self, cards: list["Card"]) -> frozenset[str]:
        """Those whose memory it cannot read. Where NVML does not say, the job's driver will."""

        def is_refused(other: Card) -> bool:
            try:
                status = pynvml.nvmlDeviceGetP2PStatus(self._handle, other._handle, _P2P_READ)
            except pynvml.NVMLError:
                return False
            return bool(status != pynvml.NVML_P2P_STATUS_OK)

        return frozenset(other.uuid for other in cards if other is not self and is_refused(other))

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
            raise self._failure(error) from None

    def _is_exclusive(self) -> bool:
        try:
            return bool(pynvml.nvmlDeviceGetComputeMode(self._handle) != pynvml.NVML_COMPUTEMODE_DEFAULT)
        except pynvml.NVMLError:
            return False

    def _failure(self, error: Any) -> CardError:
        return CardError(f"GPU {self.index}: {error}", lost=error.value == pynvml.NVML_ERROR_GPU_IS_LOST)

    def _list(self, kind: str) -> dict[int, int | None] | None:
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


def parse_processes(raw: bytes, count: int, record_sizes: tuple[int, ...]) -> dict[int, int | None] | None:
    """Reads a zeroed buffer that the driver has filled, at the first record size that explains it all."""
    written_bytes = len(raw.rstrip(b"\0")) if count else 0
    for size in record_sizes:
        if written_bytes > count * size:
            continue
        records = [_RECORD_HEAD.unpack_from(raw, index * size) for index in range(count)]
        if all(0 < pid <= _MAX_PID and (used < 1 << 48 or used == _NOT_AVAILABLE) for pid, used in records):
            processes: dict[int, int | None] = {}
            for pid, used in records:
                # Some drivers say 0 for every process inside a container; no context is that small.
                known = used not in (0, _NOT_AVAILABLE)
                processes[pid] = (processes.get(pid) or 0) + used if known else processes.get(pid)
            return processes
    return None


def _percentages(sample: Any) -> tuple[int, ...]:
    return (sample.smUtil, sample.memUtil, sample.encUtil, sample.decUtil)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libnvidia-ml.so.1")
