"""The SEQPACKET socket: connections, frames and descriptors. It never waits for a process."""

import array
import asyncio
import contextlib
import ctypes
import logging
import os
import socket
from collections.abc import Callable

from gpuquota.broker.core.rows import Member, Row
from gpuquota.broker.host import faults
from gpuquota.broker.host.credentials import Credentials, credentials_of
from gpuquota.broker.host.peers import Connections
from gpuquota.quota import wire
from gpuquota.quota.text import message

FRAME_BYTES = ctypes.sizeof(wire.Frame)
_ACCEPTS_PER_TURN = 32
_NO_DESCRIPTORS_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Request:
    """A frame that awaits its one answer. It is the rules' ticket too."""

    __slots__ = ("fd", "frame", "is_answered", "link", "pending_bytes", "row", "text")

    def __init__(self, link: "Link", frame: wire.Frame, text: bytes) -> None:
        self.link = link
        self.frame = frame
        self.text = text
        self.fd = -1  # one that came with it: closed once it has been passed on, unless it is taken
        self.row: Row | None = None
        self.pending_bytes = 0
        self.is_answered = False

    def reply(self, kind: wire.Kind, text: str = "", fd: int = -1, **fields: object) -> bool:
        """Returns whether it was sent. A process that has stopped reading must connect anew."""
        if self.is_answered:
            return False
        self.settle()
        sent = self.link.send(kind, text, fd, id=self.frame.id, gpu=self.frame.gpu, **fields)
        self.is_answered = True
        if not sent:
            self.link.close()
        return sent

    def refuse(self, *lines: str) -> None:
        self.reply(wire.Kind.REFUSED, message(*lines))

    def settle(self) -> None:
        self.link.unanswered.discard(self)
        if self.row is not None:
            self.row.pending_bytes -= self.pending_bytes
        self.pending_bytes = 0


class Link:
    """One connection."""

    def __init__(self, listener: "Listener", connection: socket.socket, credentials: Credentials) -> None:
        self.credentials = credentials
        self.member: Member | None = None
        self.greeted = False
        self.is_observer = False
        self.holds_buffers = False
        self.allocator = "direct"
        self.unanswered: set[Request] = set()
        self.is_open = True
        self._listener = listener
        self._socket = connection
        asyncio.get_running_loop().add_reader(connection.fileno(), self._read)

    @property
    def pools_everything(self) -> bool:
        """Whether it has asked for the broker's memory, where `auto` only takes it if it is to be had."""
        return self.holds_buffers or self.allocator == "pool"

    def send(self, kind: wire.Kind, text: str = "", fd: int = -1, **fields: object) -> bool:
        data = bytes(wire.Frame(version=wire.VERSION, kind=kind, **fields))
        data += text.encode(errors="replace")[: wire.MAX_TEXT_BYTES - 1]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))] if fd >= 0 else []
        try:
            self._socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
            for request in list(self.unanswered):
                request.settle()
            self._listener.connections.remove(self.credentials.uid)
            self._listener.on_close(self)

    def _read(self) -> None:
        """One frame a turn, so that a flood from one process leaves every other its turn."""
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, FRAME_BYTES + wire.MAX_TEXT_BYTES + 1, 1)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        request = Request(
            self, wire.Frame.from_buffer_copy(data.ljust(FRAME_BYTES, b"\0")), data[FRAME_BYTES:]
        )
        request.fd = fds.pop() if fds else -1
        try:
            self._pass_on(request, len(data))
        except Exception as error:
            request.refuse(faults.explain(error))
        finally:
            for fd in fds if request.fd < 0 else (*fds, request.fd):
                os.close(fd)

    def _pass_on(self, request: Request, size_bytes: int) -> None:
        frame = request.frame
        if not size_bytes:
            return self.close()
        if frame.version != wire.VERSION:
            request.refuse(
                f"this job speaks version {frame.version} of the shim's protocol, "
                f"and the broker version {wire.VERSION}.",
                "Install the same release of gpuquota for both.",
            )
        elif size_bytes < FRAME_BYTES:
            request.refuse(f"the broker got a message of {size_bytes} bytes, and the least is {FRAME_BYTES}")
        elif len(request.text) > wire.MAX_TEXT_BYTES:
            request.refuse(f"the job's GPUQUOTA_ variables are over the limit of {wire.MAX_TEXT_BYTES} bytes")
        else:
            return self._listener.on_request(request)
        self.close()


class Listener:
    def __init__(self, on_request: Callable[[Request], None], on_close: Callable[[Link], None]) -> None:
        self.on_request = on_request
        self.on_close = on_close
        self.connections = Connections()
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int | None, socket.socket] = {}

    def listen(self, listener: socket.socket, as_uid: int | None = None) -> None:
        """Takes the place of an earlier socket. With `as_uid`, whoever connects counts as that user."""
        self.stop(as_uid)
        self._sockets[as_uid] = listener
        self._resume(as_uid)

    def stop(self, as_uid: int | None) -> None:
        """The socket's connections stay."""
        if as_uid in self._sockets:
            self._accept(as_uid)
            with self._sockets.pop(as_uid) as listener:
                self._loop.remove_reader(listener.fileno())

    def _resume(self, as_uid: int | None) -> None:
        if listener := self._sockets.get(as_uid):
            self._loop.add_reader(listener.fileno(), self._accept, as_uid)

    def _accept(self, as_uid: int | None) -> None:
        listener = self._sockets[as_uid]
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection, _address = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                _log.warning("a new process has to wait: %s", error.strerror)
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(_NO_DESCRIPTORS_SECONDS, self._resume, as_uid)
                return
            with contextlib.ExitStack() as undo:
                undo.enter_context(connection).setblocking(False)
                credentials = credentials_of(connection).counted_as(as_uid)
                if self.connections.add(credentials.uid):
                    Link(self, connection, credentials)
                    undo.pop_all()
