"""The buffer that users hold, and its exports to other libraries."""

import ctypes
import functools
import weakref
from importlib import resources
from typing import Any, Self

from gpuquota.clients.buffers import driver
from gpuquota.clients.buffers.heap import Block, Heap
from gpuquota.clients.buffers.shared import Wanted
from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.sizes import format_bytes

_DLPACK_CUDA = 2
_NO_SYNCHRONISATION = -1


class _Lease:
    """Held by the buffer and by each tensor made from it. The block is freed when the last lets go."""

    def __init__(self, heap: Heap, block: Block) -> None:
        self.block = block
        weakref.finalize(self, heap.free, block).atexit = False  # the process's end gives everything back


class Buffer:
    """Bytes on a GPU that the broker owns, charged to a job. Made by `Job.allocate`; not zeroed.

    One with a `name` is shared, and charged to the job's user instead.

    Other libraries see a vector of `uint8`, with no copy: `torch.from_dlpack(buffer).view(torch.float32)`.
    """

    def __init__(self, heap: Heap, uuid: str, wanted: int | Wanted, stream: Any) -> None:
        self._heap = heap
        self._stream = stream  # keeps alive a stream that its object owns
        self._handle = driver.stream_handle(stream)
        if isinstance(wanted, Wanted):
            block, use = heap.open_shared(uuid, wanted, self._handle)
            size_bytes = use.asked_bytes
        else:
            block, use, size_bytes = heap.allocate(uuid, wanted, self._handle), None, wanted
        self._use = use
        self.name = use.wanted.name if use else None
        self.is_creator = bool(use and not use.is_published)
        self._leases = [_Lease(heap, block)]  # a list, since of racing threads only one can pop it
        self.nbytes = size_bytes
        self.device = block.arena.device.ordinal  # as CUDA numbers them in this process

    @property
    def ptr(self) -> int:
        """The device address."""
        return self._lease().block.address

    @property
    def is_freed(self) -> bool:
        return not self._leases

    def publish(self) -> None:
        """Waits for this process's work on the GPU, and then lets other jobs attach. Twice is harmless."""
        block = self._lease().block
        if self._use is None:
            raise InvalidValue("only a buffer that was allocated with a name can be published")
        self._heap.publish(block, self._use)

    def free(self, stream: Any = None) -> None:
        """Frees it after the work now in `stream`, without waiting. With no stream, waits for all work.

        Tensors made through DLPack keep the memory until the last is gone. Freeing twice does nothing.
        """
        if self.is_freed or self._heap.is_inherited:
            return
        handle = driver.stream_handle(stream)
        try:
            events = None if handle is None else [self._mark(handle)]
            lease = self._leases.pop()
        except (IndexError, Error):
            if self.is_freed:  # by another thread
                return
            raise
        block, alive = lease.block, weakref.ref(lease)
        block.events = events
        del lease
        if alive() is None:
            self._heap.settle()  # the finalizer leaves it queued if the heap is busy
        else:
            block.events = None  # a tensor may yet use it, on any stream
            if self._use and not self._use.is_published:
                self._heap.abandon(self._use)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __repr__(self) -> str:
        where = "freed" if self.is_freed else f"on device {self.device}"
        name = f" {self.name!r}" if self.name else ""
        return f"<gpuquota.Buffer{name} of {format_bytes(self.nbytes)}, {where}>"

    def __reduce__(self) -> Any:
        raise TypeError("a gpuquota.Buffer cannot be copied or pickled: its address is this process's own")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.nbytes,),
            "typestr": "|u1",
            "strides": None,
            "data": (self.ptr, False),
            "stream": self._handle,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        lease = self._lease()
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a gpuquota.Buffer is exported only in place, on its own device")
        if stream != _NO_SYNCHRONISATION:
            self._hand_over(lease.block, driver.stream_handle(stream) or driver.LEGACY_STREAM)
        is_versioned = max_version is not None and max_version[0] >= 1
        return _make_capsule()(lease, lease.block.address, self.nbytes, self.device, is_versioned)

    def _lease(self) -> _Lease:
        if self._heap.is_inherited:
            raise Error("this buffer belongs to the parent process: CUDA memory does not survive a fork")
        try:
            return self._leases[0]
        except IndexError:
            raise InvalidValue("this buffer has been freed") from None

    def _mark(self, stream: int) -> driver.Event:
        block = self._lease().block
        with block.arena.device.entered(stream, block.context):
            if driver.is_capturing(stream):
                raise InvalidValue("a buffer cannot be freed on a stream that is being captured into a graph")
            return driver.Event(stream)

    def _hand_over(self, block: Block, consumer: int) -> None:
        """Orders the consumer's stream after the work in the buffer's own."""
        producer = self._handle or driver.LEGACY_STREAM
        if producer == consumer:
            return
        try:
            event = self._mark(producer)
        except driver.DriverError:  # its stream is no more
            block.arena.device.finish_work(block.context)
        else:
            with block.arena.device.entered(consumer, block.context):
                event.precede(consumer)


@functools.cache
def _make_capsule() -> Any:
    library = resources.files("gpuquota") / "lib" / "libgpuquota-dlpack.so"
    function = ctypes.PyDLL(str(library)).gpuquota_dlpack
    function.argtypes = (ctypes.py_object, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int)
    function.restype = ctypes.py_object
    return function
