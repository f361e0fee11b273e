"""A subscription to the broker's events, which outlives the broker."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Self

from gpuquota.clients.api.channel import RETRY_SECONDS, Alarm, Channel, Control, Interrupted
from gpuquota.clients.api.rendezvous import BrokerLost, Silence
from gpuquota.quota import messages


class Events:
    """An iterator over all that happens from the moment it is made. Made by `Client.events`.

    It ends when it is closed, from any thread, or after `timeout` seconds with no event. When the broker
    dies it waits for the next, and what happens before it has found that one is missed.
    """

    def __init__(
        self, control: Control, timeout: float | None = None, on_gap: Callable[[str], object] | None = None
    ) -> None:
        self._timeout = math.inf if timeout is None else timeout
        self._on_gap = on_gap or (lambda _: None)
        # Watching is no reason to bring back a broker that has left.
        self._control = Control(control.rendezvous, start=False, timeout=control.timeout)
        self._channel: Channel | None = control.begin(messages.Subscribe(), messages.Done)[0]
        self._pid = os.getpid()
        self._closed = Alarm()
        self._reading = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> messages.Event:
        self._leave_parent()
        deadline = time.monotonic() + self._timeout
        with self._reading:
            while not self._closed.is_set():
                try:
                    channel = self._channel or self._subscribe_again()
                    reply = channel.receive(channel.last_id, deadline - time.monotonic(), self._closed)
                    if isinstance(reply, messages.Event):
                        return reply
                except (Interrupted, Silence):
                    break
                except BrokerLost:
                    if self._channel is not None:
                        self._disconnect()
                        self._on_gap("the broker has gone away. Waiting for the next one")
                    if time.monotonic() >= deadline:
                        break
                    self._closed.wait(RETRY_SECONDS)
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._leave_parent()
        self._closed.set()
        with self._reading:
            self._disconnect()

    def _subscribe_again(self) -> Channel:
        channel = self._control.open()
        channel.send(messages.Subscribe())
        self._channel = channel
        self._on_gap("following the new broker")
        return channel

    def _disconnect(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _leave_parent(self) -> None:
        """A forked child gets a subscription of its own, and leaves the parent's alone."""
        if self._pid != os.getpid():
            was_closed = self._closed.is_set()
            self._pid, self._closed, self._reading = os.getpid(), Alarm(), threading.RLock()
            self._disconnect()
            if was_closed:
                self._closed.set()
