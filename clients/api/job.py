"""A job that a program has reserved through the Python API."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from gpuquota.clients.api.channel import RETRY_SECONDS, Control
from gpuquota.clients.api.reservation import Reservation
from gpuquota.clients.api.terms import size_text
from gpuquota.clients.api.usage import Usage
from gpuquota.quota import messages
from gpuquota.quota.errors import Error, InvalidValue, NoSuchJob
from gpuquota.quota.sizes import parse_bytes
from gpuquota.quota.values import parse_buffer_name, parse_seconds

if TYPE_CHECKING:
    from gpuquota.clients.buffers.buffer import Buffer
    from gpuquota.clients.buffers.heap import Heap
    from gpuquota.clients.buffers.shared import Wanted

_ATTACH_SECONDS = 600.0  # time enough to load a large model


class Job:
    """A share of one or more GPUs, kept until `close` or the end of the process. Made by `Client.reserve`.

    Its limit covers the buffers from `allocate` and every process that is started with `env`. It does not
    cover what this process allocates in other ways: `gpuquota.limit` does. If the process has no context,
    the first buffer makes one. That is the job's: beside the limit if there is room, and else within it.
    """

    def __init__(self, control: Control, reservation: Reservation) -> None:
        self.name = reservation.job.name
        self.gpus = tuple(reservation.uuids)
        self._control = control
        self._reservation = reservation
        self._pid = os.getpid()
        self._heaps: dict[int, Heap] = {}  # by pid, since a forked child needs its own
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._lock = threading.RLock()
        self.is_closed = False
        reservation.keep(on_pressure=_relieve)

    @property
    def id(self) -> str:
        """As `status` shows it. Only a broker that has lost its store gives the job another."""
        return self._reservation.job.id

    @property
    def env(self) -> dict[str, str]:
        """This process's environment, changed so that any program started with it is part of the job."""
        self._check_open()
        return self._reservation.environment(os.environ)

    def allocate(
        self,
        size: str | int,
        stream: Any = None,
        *,
        gpu: int = 0,
        name: str | None = None,
        keep: bool = False,
    ) -> "Buffer":
        """A buffer on `gpus[gpu]`, ready for work on `stream`, or with no stream for any work.

        Raises QuotaExceeded past the job's limit, and DeviceFull if it cannot borrow past its request.

        With a `name` it is shared: fill it and call its `publish`, and the user's other jobs can `attach`.
        It then counts against the user's quota and the card, and no job's limit. It lives until the last of
        them lets go, or with `keep` until `Client.remove`. Raises BufferExists if the name is taken.
        """
        from gpuquota.clients.buffers.shared import Wanted

        size_bytes = parse_bytes(size)
        if name is not None:
            return self._buffer(gpu, Wanted(parse_buffer_name(name), size_bytes, keep=bool(keep)), stream)
        if keep:
            raise InvalidValue("only a buffer with a name can be kept")
        return self._buffer(gpu, size_bytes, stream)

    def attach(self, name: str, *, timeout: float | str | None = _ATTACH_SECONDS, gpu: int = 0) -> "Buffer":
        """The user's shared buffer of that name on `gpus[gpu]`, once its creator has published it.

        Raises NoSuchBuffer after `timeout` (None is never), or at once if its creator goes first.
        """
        from gpuquota.clients.buffers.shared import Wanted

        return self._buffer(gpu, Wanted(parse_buffer_name(name), 0, True, False, _seconds(timeout)), None)

    def share(
        self,
        name: str,
        size: str | int,
        fill: "Callable[[Buffer], object]",
        *,
        keep: bool = False,
        timeout: float | str | None = _ATTACH_SECONDS,
        gpu: int = 0,
    ) -> "Buffer":
        """Attaches, or if there is no such buffer, allocates it, calls `fill(buffer)` and publishes it.

        Of jobs that call it at once, one fills it. If that one dies or its `fill` raises, the next does.
        """
        from gpuquota.clients.buffers.shared import Wanted

        if not callable(fill):
            raise InvalidValue(f"fill must be a function that takes the buffer, not {type(fill).__name__}")
        wanted = Wanted(parse_buffer_name(name), parse_bytes(size), True, bool(keep), _seconds(timeout))
        buffer = self._buffer(gpu, wanted, None)
        if buffer.is_creator:
            try:
                fill(buffer)
                buffer.publish()
            except BaseException:
                buffer.free()
                raise
        return buffer

    def usage(self) -> Usage:
        deadline = time.monotonic() + self._control.timeout
        while True:
            self._check_open()
            try:
                job = self._control.call(messages.GetUsage(self._reservation.token), messages.JobReply).job
                if job.gpus:
                    return Usage.of(job)
            except NoSuchJob:
                pass
            # A broker that has lost its store knows the job again once the reservation has claimed it.
            if not self._reservation.is_kept or time.monotonic() >= deadline:
                raise NoSuchJob(f'job "{self.name}" has ended: it was stopped, or the broker has lost it')
            time.sleep(RETRY_SECONDS)

    def resize(self, limit: str | int | None = None, request: str | int | None = None) -> Usage:
        """As `Client.resize`, for this job."""
        wanted = resize_request(self.usage().id or self.id, limit, request)
        return Usage.of(self._control.call(wanted, messages.JobReply).job)

    def close(self) -> None:
        """Frees the buffers and lets go of the share. In a forked child, only the child's buffers.

        Children that still run, and tensors that still use a buffer, stay charged until they are gone.
        """
        self._leave_parent()
        with self._lock:
            self.is_closed = True
            buffers, heap = list(self._buffers), self._heaps.pop(self._pid, None)
        try:
            for buffer in buffers:
                buffer.free()
            if heap is not None:
                heap.close()
        finally:
            self._reservation.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gpuquota.Job {self.id} {self.name!r}{', closed' if self.is_closed else ''}>"

    def _buffer(self, gpu: int, wanted: "int | Wanted", stream: Any) -> "Buffer":
        from gpuquota.clients.buffers.buffer import Buffer  # with cuda-python, which is slow to import

        if type(gpu) is not int or not 0 <= gpu < len(self.gpus):
            raise InvalidValue(f"gpu={gpu!r} is no position among the job's {len(self.gpus)} GPUs")
        buffer = Buffer(self._heap(), self.gpus[gpu], wanted, stream)
        with self._lock:
            if not self.is_closed:
                self._buffers.add(buffer)
                return buffer
        buffer.free()
        raise self._closed_error()

    def _heap(self) -> "Heap":
        from gpuquota.clients.buffers.heap import Heap

        self._leave_parent()
        with self._lock:
            self._check_open()
            if self._pid not in self._heaps:
                wait_seconds = self._reservation.wait_seconds
                patience = math.inf if wait_seconds is None else max(wait_seconds, self._control.timeout)
                self._heaps[self._pid] = Heap(self._control, self._reservation.hello(), patience)
            return self._heaps[self._pid]

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():
            self._lock = threading.RLock()  # a thread of the parent may have held it
            self._pid = os.getpid()

    def _check_open(self) -> None:
        if self.is_closed:
            raise self._closed_error()

    def _closed_error(self) -> Error:
        return Error(f'job "{self.name}" has been closed')


def resize_request(job: str, limit: str | int | None, request: str | int | None) -> messages.Resize:
    if limit is None and request is None:
        raise InvalidValue("there is nothing to change: give a limit, a request or both")
    return messages.Resize(job, size_text(limit), size_text(request))


def _seconds(timeout: float | str | None) -> float:
    return math.inf if timeout is None else parse_seconds(timeout)


def _relieve(_: messages.Event) -> None:
    from gpuquota.clients import pressure

    pressure.relieve_soon()
