"""This process's connection to the broker for one job's buffers: the protocol of `quota.wire`.

A thread reads it. When the broker dies the thread finds the next one and tells it what the process holds,
so that buffers stay charged even if the program never calls again. It may also be only the connection that
has gone: the same broker then still has all that it was told, and may have acted on an unanswered request.
"""

import array
import contextlib
import ctypes
import itertools
import math
import mmap
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from gpuquota.clients.api.rendezvous import BrokerLost, Rendezvous, tell_user
from gpuquota.quota import wire
from gpuquota.quota.errors import BrokerUnavailable, Error

_FRAME_BYTES = ctypes.sizeof(wire.Frame)
_RETRY_SECONDS = 0.2
_LAST_TRIES = 3
# Credit may wait for a borrower to give back, and a slab for the holder's start and the self-test.
_SLOW_SECONDS = {wire.Kind.CONTEXT: 20, wire.Kind.CREDIT: 20, wire.Kind.SLAB: 60, wire.Kind.SHARE: 60}
_THREAD = threading.local()

Result = TypeVar("Result")


def is_reading_thread() -> bool:
    """Such a thread must not wait for an answer: it is the one that would read it."""
    return hasattr(_THREAD, "reads")


@dataclass
class Answer:
    frame: wire.Frame
    text: str
    fd: int | None  # the receiver's to close

    @property
    def is_ok(self) -> bool:
        return bool(self.frame.kind == wire.Kind.OK)

    @property
    def cause(self) -> str:
        return self.text.strip().removeprefix("gpuquota: ")

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class Session:
    """One connection to one broker. Its page and rows are not to be used with the next."""

    def __init__(
        self, rendezvous: Rendezvous, connection: socket.socket, hello: Mapping[str, str], timeout: float
    ) -> None:
        self._rendezvous = rendezvous
        self._connection = connection
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._waiting: dict[int, Future[Answer]] = {}
        self._at_length: set[object] = set()  # one for each thread in `ask_at_length`
        self.is_over = False
        text = "".join(f"{key}={value}\0" for key, value in hello.items()).encode(errors="replace")
        try:
            frame = self._frame(wire.Kind.HELLO, 0, flags=wire.Flag.BUFFERS, count=os.getpid())
            self._connection.send(frame + text)
            while (answer := self._receive()) and answer.frame.kind == wire.Kind.NOTICE:
                pass
        except TimeoutError:
            raise rendezvous.silence(timeout) from None
        except OSError:
            answer = None
        if answer is None:
            raise rendezvous.loss()
        with contextlib.closing(answer):
            if not answer.is_ok or answer.fd is None:
                raise Error(answer.cause or "the broker refused the connection")
            self.page = wire.Page.from_buffer(mmap.mmap(answer.fd, ctypes.sizeof(wire.Page)))
        self.job_key = answer.text
        connection.settimeout(None)

    def submit(self, kind: wire.Kind, **fields: Any) -> Future[Answer]:
        """The answer, or BrokerLost if the connection ends first."""
        request_id = next(self._ids) & 0xFFFFFFFF
        future = self._waiting[request_id] = Future()
        if not self.tell(kind, request_id, **fields) or self.is_over:
            self._abandon(request_id)
        return future

    def ask(
        self,
        kind: wire.Kind,
        on_late: Callable[[Answer], object] = Answer.close,
        extra_seconds: float = 0,
        **fields: Any,
    ) -> Answer:
        """Waits for the answer. If the caller gives up, `on_late` gets it when it comes."""
        return self.wait(self.submit(kind, **fields), on_late, _SLOW_SECONDS.get(kind, 0) + extra_seconds)

    def ask_at_length(self, kind: wire.Kind, **fields: Any) -> Answer:
        """The broker keeps the time, and what it says meanwhile goes to the user."""
        self._at_length.add(mark := object())
        try:
            return self.wait(self.submit(kind, **fields), extra_seconds=math.inf)
        except BaseException:
            self.end()  # hanging up ends the wait
            raise
        finally:
            self._at_length.remove(mark)

    def wait(
        self,
        future: Future[Answer],
        on_late: Callable[[Answer], object] = Answer.close,
        extra_seconds: float = 0,
    ) -> Answer:
        timeout = self._timeout + extra_seconds
        try:
            return future.result(None if timeout == math.inf else timeout)
        except BaseException as error:
            future.add_done_callback(lambda late: late.exception() or on_late(late.result()))
            if isinstance(error, TimeoutError):
                raise self._rendezvous.silence(timeout) from None
            raise
        finally:
            del future  # its exception holds this frame, and a cycle would keep the caller's buffer alive

    def tell(self, kind: wire.Kind, request_id: int = 0, text: str = "", fd: int = -1, **fields: Any) -> bool:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))] if fd >= 0 else []
        try:
            frame = self._frame(kind, request_id, **fields)
            self._connection.sendmsg(
                [frame, text.encode()], rights, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
            )
        except OSError:
            self.end()  # also if the broker has stopped reading: the next connection starts afresh
            return False
        return True

    def read(self, on_request: Callable[["Session", wire.Frame], object]) -> None:
        """Hands out answers, and the broker's own requests, until the connection ends."""
        with contextlib.suppress(OSError):
            while answer := self._receive():
                if answer.frame.kind in (wire.Kind.TRIM, wire.Kind.PRESSURE):
                    on_request(self, answer.frame)
                elif answer.frame.kind == wire.Kind.NOTICE:
                    if self._at_length:
                        tell_user(answer.text.rstrip())
                elif future := self._waiting.pop(answer.frame.id, None):
                    future.set_result(answer)
                    continue
                answer.close()
        self.is_over = True
        for request_id in list(self._waiting):
            self._abandon(request_id)

    def is_broken(self) -> bool:
        """Asks the kernel too: the reading thread may not have run since, though the broker has."""
        poller = select.poll()
        if (fd := self._connection.fileno()) >= 0:
            poller.register(fd, select.POLLHUP)
        return bool(poller.poll(0)) or self.is_over

    def end(self) -> None:
        self.is_over = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _abandon(self, request_id: int) -> None:
        if future := self._waiting.pop(request_id, None):
            future.set_exception(self._rendezvous.loss())

    def _receive(self) -> Answer | None:
        size = _FRAME_BYTES + wire.MAX_TEXT_BYTES
        data, fds, _, _ = socket.recv_fds(self._connection, size, 1)
        for fd in fds:
            os.set_inheritable(fd, False)  # a child that kept one would pin the slab
        if not data:
            return None
        frame = wire.Frame.from_buffer_copy(data.ljust(_FRAME_BYTES, b"\0"))
        return Answer(
            frame, data[_FRAME_BYTES:].decode(errors="replace").rstrip("\0"), fds[0] if fds else None
        )

    @staticmethod
    def _frame(kind: wire.Kind, request_id: int, gpu: bytes = b"", **fields: Any) -> bytes:
        return bytes(wire.Frame(version=wire.VERSION, kind=kind, id=request_id, gpu=tuple(gpu), **fields))


class Link:
    """The current session. `on_resume` is called, on a thread of its own, with each one after the first."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        hello: Mapping[str, str],
        timeout: float,
        on_request: Callable[[Session, wire.Frame], object],
        on_resume: Callable[[Session], object],
    ) -> None:
        self._rendezvous = rendezvous
        self._hello = dict(hello)
        self._timeout = timeout
        self._on_request = on_request
        self._on_resume = on_resume
        self._session: Session | None = None
        self._connecting = threading.Lock()
        self._closed = threading.Event()

    @property
    def current(self) -> Session | None:
        """The latest session, which may be over."""
        return self._session

    def session(self, start: bool = True) -> Session:
        """Raises BrokerLost if no broker is there just now."""
        with self._connecting:
            if self._closed.is_set():
                raise Error("the job has been closed")
            if self._session is None or self._session.is_over:
                return self._connect(start)
            return self._session

    def persist(self, attempt: Callable[[Session], Result], patience_seconds: float) -> Result:
        """Tries `attempt` on each broker in turn, until one has been missing for too long."""
        deadline = None
        while True:
            try:
                return attempt(self.session())
            except BrokerLost as error:
                if deadline is None and not self._rendezvous.is_own():
                    tell_user(f"gpuquota: an allocation waits for the broker: {error}")
                deadline = deadline or time.monotonic() + patience_seconds
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_SECONDS / 4)

    def close(self) -> None:
        self._closed.set()
        with self._connecting:
            if self._session is not None:
                self._session.end()

    def resume_once(self) -> None:
        """After `close`, for a broker that has not heard everything. It waits for none that has gone."""
        for _ in range(_LAST_TRIES):
            with contextlib.suppress(BrokerLost, OSError):
                with self._connecting:
                    session = self._connect(start=False)
                try:
                    self._on_resume(session)
                finally:
                    session.end()
                return

    def close_in_child(self) -> None:
        """After a fork: our copy of the socket would hide the parent's death from the broker."""
        if self._session is not None:
            self._session.close()

    def _connect(self, start: bool) -> Session:
        connection = self._rendezvous.connect(start=start, timeout=self._timeout)
        try:
            session = self._session = Session(self._rendezvous, connection, self._hello, self._timeout)
        except BaseException:
            connection.close()
            raise
        self._hello["resume"] = session.job_key
        threading.Thread(target=self._serve, args=(session,), name="gpuquota-link", daemon=True).start()
        return session

    def _serve(self, session: Session) -> None:
        _THREAD.reads = True
        session.read(self._on_request)
        session.close()
        while not self._closed.wait(_RETRY_SECONDS):
            try:
                self._on_resume(self.session(start=False))
            except (BrokerUnavailable, OSError):
                continue
            except Error:
                pass  # refused: the next allocation will say why
            return
