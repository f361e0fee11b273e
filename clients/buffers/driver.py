"""Every CUDA call that buffers make. Each leaves the caller's current context as it found it."""

import contextlib
import ctypes
import functools
import os
import threading
import uuid as uuids
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cuda

from gpuquota import pins
from gpuquota.clients import loading
from gpuquota.clients.buffers import contexts
from gpuquota.quota.errors import Error, InvalidValue

LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2
_FREE_TRIES = 3
_POOL_CALLS = threading.Lock()  # the driver has crashed when threads import and destroy pools at once

Release = Callable[[], bool]  # False if the driver still keeps the memory


class DriverError(Error):
    """The driver failed a call."""


class DriverOutOfMemory(DriverError):
    pass


class CaptureUnderWay(DriverError):
    def __init__(self) -> None:
        super().__init__("the GPU's work cannot be waited for while a stream is being captured into a graph")


def _forget_parents_lock() -> None:
    global _POOL_CALLS
    _POOL_CALLS = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_lock)


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        kind = DriverOutOfMemory if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _lets_go(function: Any, *arguments: object) -> bool:
    """For a call that gives something up. What the driver does not know is gone already."""
    gone = cuda.CUresult.CUDA_SUCCESS, cuda.CUresult.CUDA_ERROR_INVALID_VALUE
    return any(function(*arguments)[0] in gone for _ in range(_FREE_TRIES))


def stream_handle(stream: Any) -> int | None:
    """The driver's handle for a stream of cuda-python, cuda.core, PyTorch or CuPy, or for an integer."""
    if stream is None:
        return None
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        stream = (protocol() if callable(protocol) else protocol)[1]
    stream = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(stream, bool | float) or not hasattr(stream, "__int__") or not 0 <= int(stream) < 1 << 64:
        raise InvalidValue(f"{stream!r} is not a CUDA stream, nor the integer handle of one")
    return int(stream) or LEGACY_STREAM


class Event:
    """Marks the work that a stream has been given so far. Made with the stream's context current."""

    def __init__(self, stream: int) -> None:
        self._pid = 0
        flags = cuda.CUevent_flags
        self._event = _call(cuda.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
        self._pid = os.getpid()
        _call(cuda.cuEventRecord, self._event, stream)

    def __del__(self, getpid: Callable[[], int] = os.getpid, destroy: Any = cuda.cuEventDestroy) -> None:
        if self._pid == getpid():
            destroy(self._event)

    def is_done(self) -> bool:
        """Also true after an error: the context is then gone or broken, and runs nothing more."""
        return bool(cuda.cuEventQuery(self._event)[0] != cuda.CUresult.CUDA_ERROR_NOT_READY)

    def wait(self) -> None:
        with _beside_capture():
            cuda.cuEventSynchronize(self._event)

    def precede(self, stream: int | None) -> None:
        """Holds back `stream` until the marked work is done. With no stream, holds back the caller."""
        # A stream that is being captured cannot depend on work outside its graph.
        if stream is None or is_capturing(stream) or cuda.cuStreamWaitEvent(stream, self._event, 0)[0]:
            self.wait()


def is_capturing(stream: int) -> bool:
    status, capture = cuda.cuStreamIsCapturing(stream)
    return bool(not status and capture != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


@contextlib.contextmanager
def _beside_capture() -> Iterator[None]:
    """Lets this thread make calls that would otherwise invalidate a graph that is being captured."""
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, mode = cuda.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        if not status:
            cuda.cuThreadExchangeStreamCaptureMode(mode)


def _hold_off_captures(undo: contextlib.ExitStack) -> None:
    """Only a shim sees every capture begin."""
    if hold_off := _of_shim("gpuquota_hold_off_captures"):
        hold_off.restype = ctypes.c_bool
        if not hold_off():
            raise CaptureUnderWay
        undo.callback(_of_shim("gpuquota_allow_captures"))


def _finish_context() -> Any:
    """Waits for the current context. The driver tells of a capture only if its stream is a blocking one."""
    if cuda.cuStreamIsCapturing(LEGACY_STREAM)[0] == cuda.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        raise CaptureUnderWay
    with _beside_capture():
        return cuda.cuCtxSynchronize()[0]


class Device:
    """One GPU, as this process sees it. The primary context is retained only if the caller has none."""

    def __init__(self, uuid: str) -> None:
        try:
            _call(cuda.cuInit, 0)
        except (DriverError, RuntimeError, OSError) as error:
            raise DriverError(f"CUDA cannot start in this process: {error}") from None
        self.uuid_bytes = uuids.UUID(uuid.partition("-")[2]).bytes
        for ordinal in range(_call(cuda.cuDeviceGetCount)):
            self._device = _call(cuda.cuDeviceGet, ordinal)
            if bytes(_call(cuda.cuDeviceGetUuid, self._device).bytes) == self.uuid_bytes:
                self.ordinal: int = ordinal
                break
        else:
            raise DriverError(f"the job is on {uuid}, which CUDA_VISIBLE_DEVICES hides from this process")
        self._create_past_shim = _shims_creator()
        self._primary: int | None = None
        self._retaining = threading.RLock()
        self._access = cuda.CUmemAccessDesc()
        self._access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._access.location.id = self.ordinal
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._properties = cuda.CUmemAllocationProp()
        self._properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location = self._access.location

    def close(self) -> None:
        with self._retaining:
            if self._primary is not None:
                self._primary = None
                _lets_go(cuda.cuDevicePrimaryCtxRelease, self._device)
                contexts.let_go(self.uuid_bytes, self)

    @property
    def creates_past_shim(self) -> bool:
        return self._create_past_shim is not None

    @property
    def pays_for_context(self) -> bool:
        return contexts.pays(self.uuid_bytes, self)

    def lacks_context(self, stream: int | None) -> bool:
        """Whether `entered` would make one that only the job of these buffers can pay for."""
        if self._primary is not None or (stream is not None and stream > _PER_THREAD_STREAM):
            return False
        if (current := self._current()) and self._push_if_ours(current):
            cuda.cuCtxPopCurrent()
            return False
        return contexts.would_be_ours(_is_primary_active(self._device))

    @contextlib.contextmanager
    def entered(self, stream: int | None = None, fallback: int | None = None) -> Iterator[int]:
        """Makes a context current: the stream's, else the caller's or `fallback`, else the primary one."""
        if stream is not None and stream > _PER_THREAD_STREAM:
            context = int(_call(cuda.cuStreamGetCtx, stream))
            _call(cuda.cuCtxPushCurrent, context)
        else:
            usable = (c for c in (self._current(), fallback) if c and self._push_if_ours(c))
            if not (context := next(usable, 0)):
                context = self.retain_primary()
                _call(cuda.cuCtxPushCurrent, context)
        try:
            with _beside_capture():
                yield context
        finally:
            cuda.cuCtxPopCurrent()

    def finish_work(self, context: int, *, must_succeed: bool = False) -> None:
        """Waits for every context that may have used memory which was allocated in `context`.

        That would invalidate a capture in any of them, whatever the mode, so then it raises CaptureUnderWay.
        """
        used = {context, self._current()}
        with contextlib.ExitStack() as undo:
            _hold_off_captures(undo)
            for ordinal in range(_call(cuda.cuDeviceGetCount)):  # another GPU may be copying from it
                if _is_primary_active(device := _call(cuda.cuDeviceGet, ordinal)):
                    used.add(int(_call(cuda.cuDevicePrimaryCtxRetain, device)))
                    undo.callback(_lets_go, cuda.cuDevicePrimaryCtxRelease, device)
            for each in used:
                if each and not cuda.cuCtxPushCurrent(each)[0]:
                    # A kernel's failure is otherwise for the program's own next call to find.
                    try:
                        is_ours, status = self._is_current_ours(), _finish_context()
                    finally:
                        cuda.cuCtxPopCurrent()
                    if status and is_ours and must_succeed:
                        raise DriverError(f"the work on the GPU failed with {status.name}")

    def granularity_bytes(self) -> int:
        minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(_call(cuda.cuMemGetAllocationGranularity, self._properties, minimum))

    def import_pooled(self, fd: int, blob: bytes) -> tuple[int, Release]:
        """Maps the one allocation of a pool. Returns its address, and what lets go of it."""
        export = cuda.CUmemPoolPtrExportData()
        ctypes.memmove(export.getPtr(), blob, len(blob))  # not every cuda-python exposes its field
        with _POOL_CALLS, contextlib.ExitStack() as undo:
            with pins.importing(fd):
                pool = _call(cuda.cuMemPoolImportFromShareableHandle, fd, _by_descriptor(), 0)
                undo.callback(_lets_go, cuda.cuMemPoolDestroy, pool)
            _call(cuda.cuMemPoolSetAccess, pool, [self._access], 1)
            address = int(_call(cuda.cuMemPoolImportPointer, pool, export))
            undo.pop_all()

        def release() -> bool:
            with _POOL_CALLS:
                return _lets_go(cuda.cuMemFree, address) and _lets_go(cuda.cuMemPoolDestroy, pool)

        return address, release

    def import_virtual(self, fd: int, size_bytes: int) -> tuple[int, Release]:
        """The same for a cuMemCreate handle."""
        with pins.importing(fd):
            handle = _call(cuda.cuMemImportFromShareableHandle, fd, _by_descriptor())
        return self._map(handle, size_bytes)

    def create_virtual(self, size_bytes: int) -> tuple[int, Release]:
        """The same for new memory. Unlike that of cuMemAlloc, it does not end with the current context."""
        if create := self._create_past_shim:
            return self._map(_call(create, size_bytes, self._properties), size_bytes)
        return self._map(_call(cuda.cuMemCreate, size_bytes, self._properties, 0), size_bytes)

    @staticmethod
    def zero(address: int, size_bytes: int) -> None:
        """On a stream of its own, so that it waits for none of the program's work."""
        stream = _call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        try:
            _call(cuda.cuMemsetD8Async, address, 0, size_bytes, stream)
            _call(cuda.cuStreamSynchronize, stream)
        finally:
            cuda.cuStreamDestroy(stream)

    def _map(self, handle: Any, size_bytes: int) -> tuple[int, Release]:
        try:
            with contextlib.ExitStack() as undo:
                address = int(_call(cuda.cuMemAddressReserve, size_bytes, 0, 0, 0))
                undo.callback(cuda.cuMemAddressFree, address, size_bytes)
                _call(cuda.cuMemMap, address, size_bytes, 0, handle, 0)
                undo.callback(_lets_go, cuda.cuMemUnmap, address, size_bytes)
                _call(cuda.cuMemSetAccess, address, size_bytes, [self._access], 1)
                undo.pop_all()
        finally:
            is_released = _lets_go(cuda.cuMemRelease, handle)  # the mapping holds the memory

        def release() -> bool:
            if not _lets_go(cuda.cuMemUnmap, address, size_bytes):
                return False
            cuda.cuMemAddressFree(address, size_bytes)
            return is_released or _lets_go(cuda.cuMemRelease, handle)

        return address, release

    def retain_primary(self) -> int:
        with self._retaining:
            if self._primary is None:
                is_ours = contexts.would_be_ours(_is_primary_active(self._device))
                self._primary = int(_call(cuda.cuDevicePrimaryCtxRetain, self._device))
                contexts.keep(self.uuid_bytes, self, is_ours)
            return self._primary

    @staticmethod
    def _current() -> int:
        status, context = cuda.cuCtxGetCurrent()
        return 0 if status else int(context)

    def _push_if_ours(self, context: int) -> bool:
        """Not if it is on another GPU, or has been destroyed."""
        if cuda.cuCtxPushCurrent(context)[0]:
            return False
        if self._is_current_ours():
            return True
        cuda.cuCtxPopCurrent()
        return False

    def _is_current_ours(self) -> bool:
        status, device = cuda.cuCtxGetDevice()
        return bool(not status and int(device) == int(self._device))


def _is_primary_active(device: Any) -> bool:
    status, _, is_active = cuda.cuDevicePrimaryCtxGetState(device)
    return bool(not status and is_active)


@functools.cache
def _of_shim(name: str) -> Any:
    """One of the shim's functions, or None. The first release's shim has none. For use after `cuInit`."""
    try:
        return ctypes.CDLL("libgpuquota-cuda.so", os.RTLD_NOLOAD)[name] if loading.has_shim() else None
    except (OSError, AttributeError):
        return None


def _shims_creator() -> Callable[[int, Any], tuple[Any, Any]] | None:
    """A cuMemCreate that the process's own job does not pay for."""
    create = _of_shim("gpuquota_create_for_buffers")

    def cuMemCreate(size_bytes: int, properties: Any) -> tuple[Any, Any]:
        handle = ctypes.c_uint64()
        status = create(
            ctypes.byref(handle), ctypes.c_size_t(size_bytes), ctypes.c_void_p(properties.getPtr())
        )
        return cuda.CUresult(status), cuda.CUmemGenericAllocationHandle(handle.value)

    return cuMemCreate if create else None


def _by_descriptor() -> Any:
    return cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
