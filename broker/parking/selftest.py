"""Parking's self-test: a throwaway process is parked through the shim, and woken by an ordinary call.

That process is no job, so its shim finds this file's few lines of broker, on a socket of their own.
"""

import contextlib
import ctypes
import importlib.resources
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable

from gpuquota import sockets
from gpuquota.broker.cards.card import Card, find_cards
from gpuquota.broker.core.page import Page
from gpuquota.broker.parking import subject
from gpuquota.broker.pools.orders import Verdict
from gpuquota.quota import wire
from gpuquota.quota.errors import Error
from gpuquota.quota.rules.instructions import ShowShare
from gpuquota.quota.text import printable
from gpuquota.quota.wire import Flag, Kind, Stage, Step

START_SECONDS = 60.0
STEP_SECONDS = 20.0
LEAVE_SECONDS = 10.0
_PAUSE_SECONDS = 0.02
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 3, 0.2
_FRAME_BYTES = ctypes.sizeof(wire.Frame)
_LIMIT_BYTES = 1 << 40
_QUIET_MS = 3_600_000
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Failed(Exception):
    pass


class Declined(Failed):
    """By the shim, with no fault of the driver's."""


class NoVerdict(Exception):
    pass


class Subject:
    """The process, and all the broker that it gets."""

    def __init__(self, gpu: str, size_bytes: int, cleanup: contextlib.ExitStack) -> None:
        self.line: str | None = None  # the last that it printed
        self.report: wire.Frame | None = None  # its last PARKING
        self._text = ""
        self._gpu = gpu
        self._orders = 0
        self._link: socket.socket | None = None
        self._page = Page()
        self._page.set_share(ShowShare("", gpu, _LIMIT_BYTES, 0, _LIMIT_BYTES, 0))
        self._folder = tempfile.TemporaryDirectory(prefix="gpuquota-parking-")
        cleanup.enter_context(self._folder)
        self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        with sockets.address(self._folder.name, wire.SOCKET_NAME) as address:
            self._listener.bind(address)
        self._listener.listen()
        self.process = subprocess.Popen(
            [sys.executable, "-IS", subject.__file__, str(size_bytes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=_environment(self._folder.name),
        )
        cleanup.callback(self.process.kill)

    def await_(self, is_done: Callable[[], object], when: str, seconds: float = STEP_SECONDS) -> bool:
        """Serves it meanwhile. False if the time runs out."""
        assert self.process.stdout
        end = time.monotonic() + seconds
        while not is_done():
            if time.monotonic() >= end:
                return False
            sources = [self.process.stdout.fileno(), (self._link or self._listener).fileno()]
            ready = select.select(sources, [], [], _PAUSE_SECONDS)[0]
            if sources[1] in ready:
                self._serve(when)
            elif ready and (line := self.process.stdout.readline()):
                self.line = printable(line.decode(errors="replace").strip())
            elif ready:
                self._ended(when)
        return True

    def step(self, step: Step, stage: Stage) -> None:
        self.order(step)
        when, passing = f"at the {step.name.lower()}", (Stage.LOCKING, Stage.LEAVING, Stage.RETURNING)
        if not self.await_(
            lambda: self.report and self.report.slab == self._orders and self.report.count not in passing,
            when,
        ):
            raise Failed(f"the test's process hung {when}, for {STEP_SECONDS:g}s")
        if self.report and self.report.count != stage:
            raise Declined(self._text or f"the test's process was refused {when}")

    def order(self, step: Step, size_bytes: int = 0) -> None:
        self._orders += 1
        gpu = tuple(uuid.UUID(self._gpu.removeprefix("GPU-")).bytes)
        self._send(Kind.PARK, count=step, slab=self._orders, gpu=gpu, size=size_bytes)

    def read_back(self) -> None:
        assert self.process.stdin
        self.line = None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")

    def _serve(self, when: str) -> None:
        if self._link is None:
            self._link = self._listener.accept()[0]
            return self._folder.cleanup()  # now, so that a kill leaves no file
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._link.recv(_FRAME_BYTES + wire.MAX_TEXT_BYTES)
        if not data:
            return self._ended(when)
        frame = wire.Frame.from_buffer_copy(data)
        if frame.kind == Kind.PARKING:
            self.report, self._text = frame, printable(data[_FRAME_BYTES:].decode(errors="replace"))
            if frame.flags & Flag.FAILED:
                raise Failed(self._text)
        elif frame.kind == Kind.HELLO:
            self._send(Kind.OK, self._page.fd, id=frame.id, flags=Flag.PARKS, count=_QUIET_MS)
        elif frame.kind == Kind.OPEN:
            index, row = self._page.add_row(self._gpu)
            row.granted = _LIMIT_BYTES
            self._send(Kind.OK, id=frame.id, gpu=frame.gpu, row=index)
        else:
            self._send(Kind.OK, id=frame.id, gpu=frame.gpu)

    def _send(self, kind: Kind, *fds: int, **fields: object) -> None:
        assert self._link
        with contextlib.suppress(ConnectionError):  # reading will tell how it ended
            socket.send_fds(self._link, [bytes(wire.Frame(version=wire.VERSION, kind=kind, **fields))], fds)

    def _ended(self, when: str) -> None:
        try:
            status = self.process.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failed(f"the test's process hung up {when}, and did not end") from None
        if -status in _FROM_OUTSIDE:
            raise NoVerdict(f"the test's process was killed {when}")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise Failed(f"the test's process crashed {when} ({how})")


def _environment(folder: str) -> dict[str, str]:
    module = importlib.resources.files("gpuquota") / "lib" / "libgpuquota-audit.so"
    dropped = {*wire.HELLO_NAMES, "GPUQUOTA_PYTHON"}  # without the second, the shim can start no broker
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        "LD_AUDIT": str(module),
        "GPUQUOTA_DIR": folder,
        "GPUQUOTA_LIMIT": f"{_LIMIT_BYTES}B",
        "GPUQUOTA_PARK_AFTER": f"{_QUIET_MS // 1000}s",
    }


def _test(card: Card, size_bytes: int, cleanup: contextlib.ExitStack) -> None:
    free_bytes = card.read().free_bytes
    tested = Subject(card.uuid, size_bytes, cleanup)
    tested.await_(lambda: tested.line, "as it started", START_SECONDS)
    if tested.line != "written":
        raise NoVerdict(f"the test's process could not start: {tested.line or 'it hung'}")
    if not tested.await_(lambda: tested.report, "as it started"):
        raise NoVerdict("the test's process did not get the shim")
    _lock(tested)
    before, pid = card.read(), tested.process.pid
    figure_bytes = (before.processes or {}).get(pid)
    image_bytes = figure_bytes or max(size_bytes, free_bytes - before.free_bytes)
    tested.order(Step.NOTE, image_bytes)
    tested.step(Step.CHECKPOINT, Stage.PARKED)

    def has_left() -> bool:
        now = card.read()
        if figure_bytes:
            return now.processes is not None and not now.processes.get(pid)
        return now.free_bytes >= before.free_bytes + size_bytes

    if not tested.await_(has_left, "while it was parked", LEAVE_SECONDS):
        # With no figure for the process, a neighbour's growth looks the same.
        raise (Failed if figure_bytes else NoVerdict)("the memory of a parked process stayed on the card")
    _wake(tested, lambda: card.read().free_bytes >= image_bytes)


def _lock(tested: Subject) -> None:
    """The shim may be busy with a chore of its own, which must not count against the driver."""
    for _ in range(_LOCK_TRIES - 1):
        with contextlib.suppress(Declined):
            return tested.step(Step.LOCK, Stage.LOCKED)
        time.sleep(_LOCK_PAUSE_SECONDS)
    tested.step(Step.LOCK, Stage.LOCKED)


def _wake(tested: Subject, has_room: Callable[[], bool]) -> None:
    tested.read_back()
    tested.await_(lambda: tested.line or (tested.report and tested.report.flags & Flag.WANTED), "at its call")
    if not (tested.report and tested.report.flags & Flag.WANTED):
        raise Failed("a call of a parked process did not ask for it to be woken")
    no_room = NoVerdict("another process took the test's room")
    if not has_room():
        raise no_room
    try:
        tested.step(Step.RESTORE, Stage.LOCKED)
    except Failed:
        if has_room():
            raise
        raise no_room from None
    tested.step(Step.UNLOCK, Stage.RUNNING)
    tested.await_(lambda: tested.line, "after it was woken")
    if tested.line != "same":
        raise Failed(f"after the test's process was woken, {tested.line or 'it hung'}")


def run(gpu: str, size_bytes: int) -> Verdict:
    """One that is not `certain` is no verdict."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        with contextlib.ExitStack() as cleanup:
            _test(next(card for card in find_cards()[1] if card.uuid == gpu), size_bytes, cleanup)
    except Failed as failure:
        return Verdict(str(failure))
    except NoVerdict as reason:
        return Verdict(str(reason), certain=False)
    except (Error, OSError, StopIteration) as error:
        return Verdict(f"the test could not run: {error}", certain=False)
    return Verdict()
