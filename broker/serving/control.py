"""Serves the command and the Python API (see `gpuquota.quota.messages`)."""

import logging
import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import msgspec
import zmq

from gpuquota.broker.core.engine import Engine
from gpuquota.broker.host import faults, peers, processes
from gpuquota.broker.host.background import spawn
from gpuquota.broker.host.credentials import Credentials
from gpuquota.broker.serving.router import Route, Router
from gpuquota.quota import claims, messages, released
from gpuquota.quota.bounds import MAX_PENDING_PER_USER
from gpuquota.quota.rules import inputs, instructions

MAX_SUBSCRIBERS_PER_USER = MAX_PENDING_PER_USER

_MAX_SOCKETS = 4096  # three for the main folder, and three for each claim's
_MAX_UNREAD_BYTES_PER_USER = 16 << 20
_LEAST_REQUEST_BYTES = 4096  # what even the smallest costs us while it waits
_PROBE_ID = -1

_log = logging.getLogger(__name__)


class _Caller(NamedTuple):
    """The rules' ticket."""

    route: Route
    request_id: int
    reads_unknown: bool = False


class Control:
    def __init__(self, engine: Engine, catch_up: Callable[[], None]) -> None:
        self.gives_way: Callable[[Credentials], bool] = lambda caller: False  # to another broker
        self.warnings_for: Callable[[str], list[str]] = lambda job_id: []
        self._engine = engine
        self._catch_up = catch_up
        self._connections = peers.Connections()
        self._unread_bytes: Counter[int] = Counter()
        self._subscribers: defaultdict[int, dict[_Caller, bool]] = defaultdict(dict)  # has it fallen behind?
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._routers: dict[int | None, Router] = {}
        engine.on(instructions.Respond, lambda step: self._send(cast(_Caller, step.ticket), step.body))
        engine.on(instructions.Publish, lambda step: self._publish(step.event))

    @property
    def is_in_use(self) -> bool:
        return bool(self._connections)

    def listen(self, listener: socket.socket, as_uid: int | None = None) -> None:
        """With `as_uid`, whoever connects counts as that user."""
        if as_uid not in self._routers:
            self._routers[as_uid] = Router(self._context, self._connections, self._receive, as_uid)
        self._routers[as_uid].listen(listener)

    def stop(self, as_uid: int) -> None:
        if router := self._routers.pop(as_uid, None):
            router.close()

    def close(self) -> None:
        for router in self._routers.values():
            router.close()
        self._context.destroy(linger=100)

    def _receive(self, route: Route, frame: zmq.Frame) -> None:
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
        credentials = credentials.counted_as(caller.route.router.as_uid)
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
        if claims.is_user_id(who.uid) and isinstance(body, messages.Subscribe | messages.GetHistory):
            return claims.NOT_FROM_A_POD  # the rules judge the other requests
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
            self._unread_bytes -= Counter({who.uid: size_bytes})  # which leaves no zero behind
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
        return caller.route.send(messages.encode(messages.Reply(caller.request_id, told)))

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
