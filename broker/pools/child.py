"""The broker's end of a holder: starts it, gives it one order at a time, and kills it if it hangs."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import msgspec

from gpuquota.broker.cards.observer import OwnUse
from gpuquota.broker.host import processes
from gpuquota.broker.host.background import finishes, in_thread
from gpuquota.broker.pools import orders

START_SECONDS = 30.0
ORDER_SECONDS = 3.0
_DYING_SECONDS = 2.0


class HolderGone(Exception):
    pass


class Child:
    def __init__(self, gpu: str, own: OwnUse, on_end: Callable[["Child"], None], program: str) -> None:
        """Raises OSError if the process cannot be started. `on_end` runs before anyone can see `ended`."""
        self.is_alive = True
        self.fault: str | None = None  # how it ended, unless on purpose
        self.has_hung = False
        self._own = own
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._answer: asyncio.Future[tuple[bytes, int]] | None = None
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(self._channel)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", program],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # The second keeps setproctitle from overwriting /proc/PID/environ.
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "SPT_NOENV": "1"},
                start_new_session=True,  # Ctrl-C is for the broker, and the self-test's children go with it
            )
            undo.pop_all()
        self.pid = self._process.pid
        self.ended: asyncio.Future[None] = self._loop.create_future()  # it has let go of the card
        own.groups.add(self.pid)
        self._channel.setblocking(False)
        self._loop.add_reader(self._channel.fileno(), self._read)

    async def ask(self, order: orders.Order, seconds: float = ORDER_SECONDS) -> tuple[orders.Answer, int]:
        """The answer, and a descriptor for the caller to close, or -1. Raises HolderGone."""
        moves = not isinstance(order, orders.Prepare)  # a look at the card is spoiled by any other
        self._own.changing += moves
        try:
            async with self._turn:
                data, fd = await self._exchange(order, seconds)
            if not data:
                await finishes(self.ended, 0 if self.has_hung else _DYING_SECONDS)
                raise self.gone()
            return msgspec.msgpack.decode(data, type=orders.Answer), fd
        finally:
            self._own.changing -= moves
            self._own.changes += moves

    def gone(self) -> HolderGone:
        return HolderGone(self.fault or "was ended")

    def kill(self, fault: str | None = None) -> None:
        if not self.is_alive:
            return
        self.is_alive, self.fault = False, fault
        self._own.changing += 1
        self._loop.remove_reader(self._channel.fileno())
        self._channel.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # not reaped yet, so the id is still its own
        if self._answer and not self._answer.done():
            self._answer.set_result((b"", -1))
        in_thread(self._wait).add_done_callback(self._reaped)

    async def _exchange(self, order: orders.Order, seconds: float) -> tuple[bytes, int]:
        if not self.is_alive:
            return b"", -1
        answer: asyncio.Future[tuple[bytes, int]] = self._loop.create_future()
        self._answer = answer
        try:
            orders.send(self._channel, order)
        except OSError:
            self.kill("died")
        if not await finishes(answer, seconds):
            self.has_hung = True
            self.kill(f"did not answer within {seconds:g}s")
        return answer.result()

    def _read(self) -> None:
        data, fd = orders.receive(self._channel)
        if data and self._answer and not self._answer.done():
            self._answer.set_result((data, fd))
        else:
            self.kill("died")

    def _wait(self) -> None:
        self._process.wait()
        pause_seconds = 0.002
        while processes.is_group_alive(self.pid):  # a self-test's children hold its memory
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, 1.0)

    def _reaped(self, _status: object) -> None:
        self._own.groups.discard(self.pid)
        self._own.changing -= 1
        self._own.changes += 1
        self.ended.set_result(None)
        self._on_end(self)
