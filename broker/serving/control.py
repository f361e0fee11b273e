"""The control socket: a ZeroMQ ROUTER for the command and the Python API (see `gpuquota.quota.messages`)."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import msgspec
import zmq

from gpuquota.broker.core.engine import Engine
from gpuquota.broker.host import faults, peers, processes
from gpuquota.broker.host.background import spawn
from gpuquota.broker.host.credentials import Credentials, credentials_of
from gpuquota.quota import messages, released
from gpuquota.quota.bounds import MAX_PENDING_PER_USER
from gpuquota.quota.rules import inputs, instructions

MAX_QUEUED_REPLIES = 1000  # for each connection
MAX_SUBSCRIBERS_PER_USER = MAX_PENDING_PER_USER

_MAX_FRAME_BYTES = 4 * messages.MAX_REQUEST_BYTES  # up to here a refusal; beyond, ZeroMQ hangs up
_MAX_UNREAD_BYTES_PER_USER = 16 << 20
_LEAST_REQUEST_BYTES = 4096  # what even the smallest costs us while it waits
_REQUESTS_PER_TURN = 16
_PROBE_ID = -1

_log = logging.getLogger(__name__)


class _Caller(NamedTuple):
    """The rules' ticket."""

    route: bytes
    request_id: int
    reads_unknown: bool = False


class Control:
    def __init__(self, engine: Engine, catch_up: Callable[[], None]) -> None:
        self.gives_way: Callable[[Credentials], bool] = lambda caller: False  # to another broker
        self.warnings_for: Callable[[str], list[str]] = lambda job_id: []
        self._engine = engine
        self._catch_up = catch_up
        self._loop = asyncio.get_running_loop()
        self._connections = peers.Connections()
        self._uid_by_fd: dict[int, int] = {}
        self._unread_bytes: Counter[int] = Counter()
        self._subscribers: defaultdict[int, dict[_Caller, bool]] = defaultdict(dict)  # has it fallen behind?
        self._drain_is_due = False
        self._names: set[str] = set()
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._router.setsockopt(zmq.MAXMSGSIZE, _MAX_FRAME_BYTES)
        self._router.setsockopt(zmq.SNDHWM, MAX_QUEUED_REPLIES)
        self._router.setsockopt(zmq.RCVHWM, 4)
        self._monitor = self._router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        for source in (self._router, self._monitor):
            self._loop.add_reader(source.fileno(), self._drain)
        engine.on(instructions.Respond, lambda step: self._send(cast(_Caller, step.ticket), step.body))
        engine.on(instructions.Publish, lambda step: self._publish(step.event))

    @property
    def is_in_use(self) -> bool:
        return bool(self._connections)

    def listen(self, listener: socket.socket) -> None:
        """An earlier socket is kept, since closing it would end the connections that came through it."""
        self._names.add(listener.getsockname())
        fd = listener.detach()
        self._router.setsockopt(zmq.USE_FD, fd)
        self._router.bind(f"ipc://@{fd}")  # only a label: ZeroMQ binds nothing when given a descriptor
        self._drain_soon()

    def close(self) -> None:
        for source in (self._router, self._monitor):
            self._loop.remove_reader(source.fileno())
        self._drain_is_due = True
        self._router.disable_monitor()
        self._context.destroy(linger=100)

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
            route, *frames = self._router.recv_multipart(copy=False)
            self._receive(route.bytes, frames[-1])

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
                uid = credentials_of(connection).uid
                if self._connections.add(uid):
                    self._uid_by_fd[fd] = uid
                else:
                    connection.shutdown(socket.SHUT_RDWR)

    def _receive(self, route: bytes, frame: zmq.Frame) -> None:
        request = messages.decode_request(frame.bytes)
        if isinstance(request, messages.Reply):
            self._send(_Caller(route, request.id), request.body)
            return
        caller = _Caller(route, request.id, request.reads_unknown)
        try:
            self._pass_on(caller, request, frame)
        except Exception as error:
            self._apologise(caller, faults.explain(error))

    def _apologise(self, caller: _Caller, cause: str) -> None:
        self._send(caller, messages.Failure("Error", cause))

    def _pass_on(self, caller: _Caller, request: messages.Request, frame: zmq.Frame) -> None:
        # The kernel's credentials, as ZeroMQ noted them when the connection was made.
        _host, uid, _gid, pid = str(frame.get("Peer-Address")).split(":")
        credentials = Credentials(int(pid), int(uid)).or_claimed(request.pid)
        size_bytes = max(len(frame), _LEAST_REQUEST_BYTES)
        if isinstance(request.body, messages.Reserve) and self.gives_way(credentials):
            return
        if refusal := self._refusal(credentials, request.body, size_bytes):
            self._send(caller, messages.Failure("NotPermitted", refusal))
        elif isinstance(request.body, messages.Subscribe):
            self._subscribers[credentials.uid][caller] = False
            self._send(caller, messages.Done())
        else:
            self._unread_bytes[credentials.uid] += size_bytes
            spawn(
                self._serve(caller, credentials, request.body, size_bytes), partial(self._apologise, caller)
            )

    def _refusal(self, who: Credentials, body: messages.RequestBody, size_bytes: int) -> str | None:
        if self._unread_bytes[who.uid] + size_bytes > _MAX_UNREAD_BYTES_PER_USER:
            return "you have sent requests faster than the broker answers them. Wait for the answers"
        if isinstance(body, messages.Reserve) and not who.pid:
            return peers.NOT_VISIBLE
        if isinstance(body, messages.Subscribe) and not self._has_room_for_subscriber(who.uid):
            return f"you have reached the limit of {MAX_SUBSCRIBERS_PER_USER} subscriptions to events"
        # What ends jobs must work at the limit, or there would be no way back under it.
        ends_jobs = isinstance(body, messages.Release | messages.Stop | messages.StopWaiting)
        return None if ends_jobs else self._connections.refusal(who.uid)

    async def _serve(
        self, caller: _Caller, who: Credentials, body: messages.RequestBody, size_bytes: int
    ) -> None:
        try:
            peer = await peers.identify(who, fully=False)
            if isinstance(body, messages.GetHistory):
                self._send(caller, await self._history(caller, peer, body))
                return
        finally:
            self._unread_bytes[who.uid] -= size_bytes
        self._catch_up()
        child = processes.child_of(peer.process, body.pid) if isinstance(body, messages.Started) else None
        self._engine.feed(inputs.Control(caller, peer, body, child))

    async def _history(
        self, caller: _Caller, peer: inputs.Peer, wanted: messages.GetHistory
    ) -> messages.History | messages.Failure:
        page = await self._engine.store.history(wanted)
        if isinstance(page, messages.Failure):
            return page
        # The first release's clients would take an unmanaged process for a job.
        page.jobs = [job for job in page.jobs if caller.reads_unknown or not job.unmanaged]
        if not self._engine.rules.config.is_admin(peer.uid, peer.user):
            for job in page.jobs:
                job.command = job.command if job.uid == peer.uid else None
        return page

    def _send(self, caller: _Caller, body: messages.ReplyBody) -> int:
        """Returns 0, or EAGAIN if the caller does not read, or EHOSTUNREACH if it has gone."""
        if isinstance(body, messages.Reserved) and caller.reads_unknown:  # else the job's shim is told
            body = msgspec.structs.replace(body, warnings=self.warnings_for(body.job.id))
        told = body if caller.reads_unknown else released.readable(body)
        if told is None:
            return 0
        data = messages.encode(messages.Reply(caller.request_id, told))
        self._drain_soon()
        try:
            self._router.send_multipart((caller.route, data), zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return int(error.errno or zmq.EHOSTUNREACH)
        return 0

    def _has_room_for_subscriber(self, uid: int) -> bool:
        subscribers = self._subscribers[uid]
        if len(subscribers) >= MAX_SUBSCRIBERS_PER_USER:
            # Only sending shows who has gone. Clients pass over a reply that they did not ask for.
            probed = {caller.route for caller in subscribers}
            gone = {
                r for r in probed if self._send(_Caller(r, _PROBE_ID), messages.Done()) == zmq.EHOSTUNREACH
            }
            for caller in [caller for caller in subscribers if caller.route in gone]:
                del subscribers[caller]
        return len(subscribers) < MAX_SUBSCRIBERS_PER_USER

    def _publish(self, event: messages.Event) -> None:
        whose = f" [job {event.job} of {event.user}]" if event.job else ""
        _log.info("%s%s: %s", event.kind, whose, event.message)
        farewell = messages.Failure("Error", "events were lost, because they were not read for too long")
        for subscribers in self._subscribers.values():
            for caller, is_behind in list(subscribers.items()):
                outcome = self._send(caller, farewell if is_behind else event)
                if outcome == zmq.EAGAIN:
                    subscribers[caller] = True
                elif outcome or is_behind:
                    del subscribers[caller]
