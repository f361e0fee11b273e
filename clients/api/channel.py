"""Requests to the broker over its control socket.

Every conversation has a ZeroMQ context and socket of its own. That costs about a millisecond, and leaves
nothing for threads to share or for a forked child to inherit.
"""

import contextlib
import math
import os
import select
import time
import weakref
from collections.abc import Callable
from typing import Self, TypeVar

import zmq

from gpuquota import ulimits
from gpuquota.clients.api.rendezvous import BrokerLost, Rendezvous, Silence
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, Error
from gpuquota.quota.folder import CONTROL_SOCKET_NAME
from gpuquota.quota.text import quoted

RETRY_SECONDS = 0.1
DEFAULT_TIMEOUT_SECONDS = 10.0
_MAX_POLL_SECONDS = 3600  # ZeroMQ takes milliseconds in a C int
_GONE = "gpuquota: the broker has gone away. Waiting for the next one"
_DESCRIPTORS, _THREADS = 12, 2  # what ZeroMQ takes for one conversation

Answer = TypeVar("Answer", bound=messages.ReplyBody)


class Interrupted(Exception):
    """Another thread wants this one to stop waiting."""


class Alarm:
    """A `threading.Event` that can also end a `Channel.receive`."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        self._is_set = False
        weakref.finalize(self, os.close, self.fd).atexit = False

    def set(self) -> None:
        self._is_set = True
        os.eventfd_write(self.fd, 1)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        return bool(poller.poll(seconds * 1000))


class Channel:
    """One connection to one broker, for one thread at a time. It never reconnects."""

    def __init__(self, rendezvous: Rendezvous, *, start: bool, timeout: float) -> None:
        self._rendezvous = rendezvous
        self.last_id = 0
        # ZeroMQ connects to nothing without complaint, so the other socket says whether anyone is there.
        rendezvous.connect(start=start, timeout=timeout).close()
        ulimits.require(_DESCRIPTORS, _THREADS)
        with contextlib.ExitStack() as undo:
            address = undo.enter_context(rendezvous.address(CONTROL_SOCKET_NAME))
            context = zmq.Context()
            undo.callback(context.destroy, linger=0)
            self._socket = context.socket(zmq.DEALER)
            self._socket.setsockopt(zmq.RECONNECT_IVL, -1)
            # Now, not at the close: if the broker dies with a request unsent, that would wait for ever.
            self._socket.setsockopt(zmq.LINGER, 0)
            self._ended = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
            undo.callback(self._socket.disable_monitor)
            self._socket.connect(f"ipc://{address}")
            self._close = weakref.finalize(self, _close_if_ours, undo.pop_all(), os.getpid())
            self._close.atexit = False  # another thread may be using it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def send(self, body: messages.RequestBody) -> int:
        """Returns the request's id, which is also `last_id`."""
        self.last_id += 1
        try:
            request = messages.Request(self.last_id, body, pid=os.getpid(), reads_unknown=True)
            self._socket.send(messages.encode(request), zmq.NOBLOCK)
        except zmq.Again:
            raise self._rendezvous.loss() from None
        return self.last_id

    def receive(
        self, request_id: int, timeout: float, alarm: Alarm | None = None
    ) -> messages.ReplyBody | messages.Unknown:
        """The next reply to that request. A `Failure` is raised, and so is `Interrupted` for `alarm`."""
        wake_fd = None if alarm is None else alarm.fd
        poller = zmq.Poller()
        for source in (self._socket, self._ended, wake_fd):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        deadline = time.monotonic() + timeout
        while True:
            seconds = max(0.0, min(deadline - time.monotonic(), _MAX_POLL_SECONDS))
            ready = dict(poller.poll(math.ceil(seconds * 1000)))
            if wake_fd in ready:
                raise Interrupted
            if self._socket in ready:
                reply = messages.decode_reply(self._socket.recv())
                if reply.id not in (request_id, 0):  # 0: the broker could not read the request
                    continue
                if isinstance(reply.body, messages.Failure):
                    raise reply.body.exception()
                return reply.body
            if self._ended in ready:
                raise self._rendezvous.loss()
            if seconds == 0:
                raise self._rendezvous.silence(timeout)

    def next_reply(self, timeout: float, *wake_fds: int) -> messages.Reply | messages.LaterReply | None:
        """To any request, as it came. None after `timeout`, or once one of `wake_fds` can be read."""
        poller = zmq.Poller()
        for source in (self._socket, self._ended, *wake_fds):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(math.ceil(max(0.0, min(timeout, _MAX_POLL_SECONDS)) * 1000)))
        if self._socket in ready:
            return messages.decode_reply(self._socket.recv())
        if self._ended in ready:
            raise self._rendezvous.loss()
        return None

    def call(self, body: messages.RequestBody, answer: type[Answer], timeout: float) -> Answer:
        request_id = self.send(body)
        reply = self.receive(request_id, timeout)
        while isinstance(unknown := reply, messages.Unknown):
            try:
                reply = self.receive(request_id, timeout)
            except Silence:
                raise BrokerUnavailable(
                    f"the broker answered only {quoted(unknown.type)}, which this release does not know. "
                    "Install the broker's release of gpuquota"
                ) from None
        if not isinstance(reply, answer):
            raise BrokerUnavailable(f"the broker answered {type(reply).__name__}, not {answer.__name__}")
        return reply


def is_too_new(body: type[messages.RequestBody], error: Error) -> bool:
    """Whether `error` is how a broker of an earlier release refuses a request that it does not know."""
    return "malformed" in str(error) and f"'{body.__struct_config__.tag}'" in str(error)


def _close_if_ours(undo: contextlib.ExitStack, pid: int) -> None:
    if pid == os.getpid():  # ZeroMQ's threads are not in a forked child, which would wait for them for ever
        undo.close()


class Control:
    """Reaches whichever broker serves a folder. Any thread or forked child may use it.

    With no broker there, it fails at once; but once it has met one, it waits `timeout` for the next.
    """

    def __init__(
        self, rendezvous: Rendezvous, *, start: bool = True, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        self.rendezvous = rendezvous
        self.start = start
        self.timeout = timeout
        self.has_met_broker = False

    def open(self) -> Channel:
        channel = Channel(self.rendezvous, start=self.start, timeout=self.timeout)
        self.has_met_broker = True
        return channel

    def call(self, body: messages.RequestBody, answer: type[Answer], extra_seconds: float = 0) -> Answer:
        """`extra_seconds` is how long the request itself may take."""
        channel, reply = self.begin(body, answer, extra_seconds)
        channel.close()
        return reply

    def begin(
        self, body: messages.RequestBody, answer: type[Answer], extra_seconds: float = 0
    ) -> tuple[Channel, Answer]:
        """As `call`, but leaves the channel open for later replies."""
        deadline = math.inf
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    channel = undo.enter_context(self.open())
                    reply = channel.call(body, answer, self.timeout + extra_seconds)
                    undo.pop_all()
                    return channel, reply
            except BrokerLost:
                deadline = min(deadline, time.monotonic() + self.timeout)
                if not self.has_met_broker or time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_SECONDS)

    def see_through(
        self, body: messages.RequestBody, answer: type[Answer], on_wait: Callable[[str], object]
    ) -> Answer:
        """As `call`, for a request that takes any time and may be sent twice. `on_wait` gets each `Waiting`.

        Once a broker has had the request, it waits for the next one for ever.
        """
        told = None
        has_asked = False
        while True:
            try:
                if not has_asked:  # fails as any call does, if there is no broker
                    self.call(messages.GetStatus(), messages.StatusReply)
                with self.open() as channel:
                    request_id, has_asked = channel.send(body), True
                    while not isinstance(reply := self._next(channel, request_id), answer):
                        if isinstance(reply, messages.Waiting) and reply.message != told:
                            on_wait(told := reply.message)
                    return reply
            except BrokerLost:
                if not has_asked:
                    raise
                if told != _GONE:
                    on_wait(told := _GONE)
            time.sleep(RETRY_SECONDS)

    def _next(self, channel: Channel, request_id: int) -> messages.ReplyBody | messages.Unknown:
        while True:
            try:
                return channel.receive(request_id, self.timeout)
            except Silence:
                self.call(messages.GetStatus(), messages.StatusReply)  # a hung broker fails this too
