"""The driver calls of holders and the self-test. The control loop never imports this."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cuda

from gpuquota import pins

_FD = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_PINNED = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
_ON_DEVICE = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_READ_WRITE = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_BLOB_BYTES = 64


class DriverError(Exception):
    def __init__(self, message: str, *, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        status, *values = function(*arguments)
    except (RuntimeError, OSError, ValueError) as error:  # no such library, function or status
        raise DriverError(f"{function.__name__}: {error}") from None
    if status != cuda.CUresult.CUDA_SUCCESS:
        out_of_memory = status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise DriverError(f"{function.__name__} gave {status.name}", out_of_memory=out_of_memory)
    return values[0] if values else None


def _export(function: Callable[..., Any], handle: Any) -> int:
    """Marked here, so that it is never unmarked in a job that forks."""
    return pins.mark(int(call(function, handle, _FD, 0)))


class Memory:
    """Device memory, and the steps that give it back."""

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()
        self.pointer = 0
        self.blob = b""
        self.fd = -1  # whoever sends it closes it: every open copy pins the memory
        self.export: Callable[[], int] = lambda: -1  # makes another descriptor


class Device:
    """The only GPU that this process sees."""

    def __init__(self) -> None:
        call(cuda.cuInit, 0)
        self._device = call(cuda.cuDeviceGet, 0)
        self._stream: Any = None

    def open_context(self) -> None:
        call(cuda.cuCtxSetCurrent, call(cuda.cuDevicePrimaryCtxRetain, self._device))
        self._stream = call(cuda.cuStreamCreate, 0)

    def export_slab(self, size_bytes: int) -> Memory:
        """A pool of its own for each slab: an exported pool never shrinks, and its fd reaches all of it."""
        properties = cuda.CUmemPoolProps()
        properties.allocType = _PINNED
        properties.handleTypes = _FD
        properties.location.type = _ON_DEVICE
        properties.location.id = int(self._device)
        properties.maxSize = size_bytes  # the default takes twice the card's size in addresses
        memory = Memory()
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as on_failure:
            pool = call(cuda.cuMemPoolCreate, properties)
            undo.callback(call, cuda.cuMemPoolDestroy, pool)
            # No pointer can be exported before its pool has been.
            memory.export = lambda: _export(cuda.cuMemPoolExportToShareableHandle, pool)
            memory.fd = memory.export()
            on_failure.callback(os.close, memory.fd)
            memory.pointer = int(call(cuda.cuMemAllocFromPoolAsync, size_bytes, pool, self._stream))
            undo.callback(self._free, memory.pointer)
            self._zero(memory.pointer, size_bytes)
            exported = call(cuda.cuMemPoolExportPointer, memory.pointer)
            memory.blob = ctypes.string_at(exported.getPtr(), _BLOB_BYTES)
            on_failure.pop_all()
            memory.undo = undo.pop_all()
        return memory

    def import_slab(self, fd: int, blob: bytes) -> Memory:
        memory = Memory()
        with contextlib.ExitStack() as undo:
            with pins.importing(fd):
                pool = call(cuda.cuMemPoolImportFromShareableHandle, fd, _FD, 0)
            undo.callback(call, cuda.cuMemPoolDestroy, pool)
            call(cuda.cuMemPoolSetAccess, pool, [self._access()], 1)
            exported = cuda.CUmemPoolPtrExportData()
            ctypes.memmove(exported.getPtr(), blob, _BLOB_BYTES)
            memory.pointer = int(call(cuda.cuMemPoolImportPointer, pool, exported))
            undo.callback(call, cuda.cuMemFree, memory.pointer)
            memory.undo = undo.pop_all()
        return memory

    def create_handle(self, size_bytes: int, *, exported: bool, zeroed: bool = False) -> Memory:
        """cuMemCreate memory. It needs a context only to be zeroed."""
        properties = cuda.CUmemAllocationProp()
        properties.type = _PINNED
        properties.location.type = _ON_DEVICE
        properties.location.id = int(self._device)
        if exported:
            properties.requestedHandleTypes = _FD
        memory = Memory()
        with contextlib.ExitStack() as undo:
            handle = call(cuda.cuMemCreate, size_bytes, properties, 0)
            undo.callback(call, cuda.cuMemRelease, handle)
            if zeroed:
                self._zero_handle(handle, size_bytes)
            if exported:
                memory.export = lambda: _export(cuda.cuMemExportToShareableHandle, handle)
                memory.fd = memory.export()
            memory.undo = undo.pop_all()
        return memory

    def write(self, pointer: int, data: bytes) -> None:
        call(cuda.cuMemcpyHtoD, pointer, data, len(data))
        call(cuda.cuCtxSynchronize)

    def read(self, pointer: int, size_bytes: int) -> bytes:
        data = bytearray(size_bytes)
        call(cuda.cuMemcpyDtoH, data, pointer, size_bytes)
        return bytes(data)

    def _access(self) -> Any:
        access = cuda.CUmemAccessDesc()
        access.location.type = _ON_DEVICE
        access.location.id = int(self._device)
        access.flags = _READ_WRITE
        return access

    def _zero(self, pointer: int, size_bytes: int) -> None:
        """The driver does not promise to clear another job's bytes, and an importer cannot wait on us."""
        call(cuda.cuMemsetD8Async, pointer, 0, size_bytes, self._stream)
        call(cuda.cuStreamSynchronize, self._stream)

    def _zero_handle(self, handle: Any, size_bytes: int) -> None:
        with contextlib.ExitStack() as undo:
            pointer = call(cuda.cuMemAddressReserve, size_bytes, 0, 0, 0)
            undo.callback(call, cuda.cuMemAddressFree, pointer, size_bytes)
            call(cuda.cuMemMap, pointer, size_bytes, 0, handle, 0)
            undo.callback(call, cuda.cuMemUnmap, pointer, size_bytes)
            call(cuda.cuMemSetAccess, pointer, size_bytes, [self._access()], 1)
            self._zero(int(pointer), size_bytes)

    def _free(self, pointer: int) -> None:
        call(cuda.cuMemFreeAsync, pointer, self._stream)
        call(cuda.cuStreamSynchronize, self._stream)
