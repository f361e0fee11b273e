"""The control socket of one folder: a ZeroMQ ROUTER, with its connections counted."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, cast

import zmq

from gpuquota.broker.host.credentials import credentials_of
from gpuquota.broker.host.peers import Connections
from gpuquota.quota.messages import MAX_REQUEST_BYTES

MAX_QUEUED_REPLIES = 1000  # for each connection

_MAX_FRAME_BYTES = 4 * MAX_REQUEST_BYTES  # up to here a refusal; beyond, ZeroMQ hangs up
_REQUESTS_PER_TURN = 16


class Route(NamedTuple):
    """One connection."""

    router: "Router"
    identity: bytes

    def send(self, data: bytes) -> int:
        """Returns 0, or EAGAIN if the other end does not read, or EHOSTUNREACH if it has gone."""
        return self.router.send(self.identity, data)


class Router:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        connections: Connections,
        on_frame: Callable[[Route, zmq.Frame], None],
        as_uid: int | None,
    ) -> None:
        self.as_uid = as_uid
        self._connections = connections
        self._on_frame = on_frame
        self._loop = asyncio.get_running_loop()
        self._uid_by_fd: dict[int, int] = {}
        self._drain_is_due = False
        self._names: set[str] = set()
        self._router = context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._router.setsockopt(zmq.MAXMSGSIZE, _MAX_FRAME_BYTES)
        self._router.setsockopt(zmq.SNDHWM, MAX_QUEUED_REPLIES)
        self._router.setsockopt(zmq.RCVHWM, 4)
        # The default name is made of a descriptor, which a router that is still closing may have had.
        self._monitor = self._router.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED, f"inproc://{os.urandom(8).hex()}"
        )
        for source in (self._router, self._monitor):
            self._loop.add_reader(source.fileno(), self._drain)

    def listen(self, listener: socket.socket) -> None:
        """An earlier socket is kept, since closing it would end the connections that came through it."""
        self._names.add(listener.getsockname())
        fd = listener.detach()
        self._router.setsockopt(zmq.USE_FD, fd)
        self._router.bind(f"ipc://@{fd}")  # only a label: ZeroMQ binds nothing when given a descriptor
        self._drain_soon()

    def send(self, identity: bytes, data: bytes) -> int:
        if self._router.closed:
            return int(zmq.EHOSTUNREACH)
        self._drain_soon()
        try:
            self._router.send_multipart((identity, data), zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return int(error.errno or zmq.EHOSTUNREACH)
        return 0

    def close(self) -> None:
        self._router.disable_monitor()
        for source in (self._router, self._monitor):
            self._loop.remove_reader(source.fileno())
            source.close(linger=100)
        for uid in self._uid_by_fd.values():
            self._connections.remove(uid)

    def _drain_soon(self) -> None:
        """ZeroMQ's descriptor signals only edges, and any call on the socket may swallow one."""
        if not self._drain_is_due:
            self._drain_is_due = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        if self._router.closed:
            return
        self._drain_is_due = False
        while cast(int, self._monitor.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            event = self._monitor.recv_multipart()[0]
            self._count(int.from_bytes(event[:2], sys.byteorder), int.from_bytes(event[2:], sys.byteorder))
        for _ in range(_REQUESTS_PER_TURN):
            if not cast(int, self._router.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                return
            self._drain_soon()
            identity, *frames = self._router.recv_multipart(copy=False)
            self._on_frame(Route(self, identity.bytes), frames[-1])

    def _count(self, event: int, fd: int) -> None:
        if (earlier_uid := self._uid_by_fd.pop(fd, None)) is not None:
            self._connections.remove(earlier_uid)
        if event != zmq.EVENT_ACCEPTED:
            return
        # The number may be another file's by now. A copy stays what it is, so it can be checked.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, copy := os.dup(fd))
            connection = socket.socket(fileno=copy)
            stack.callback(connection.detach)
            if connection.getsockname() in self._names:
                uid = credentials_of(connection).counted_as(self.as_uid).uid
                if self._connections.add(uid):
                    self._uid_by_fd[fd] = uid
                else:
                    connection.shutdown(socket.SHUT_RDWR)
