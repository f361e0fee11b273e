"""This process's uses of shared buffers, for one job.

Each keeps the buffer's descriptor, so that a new broker can be given it and share the buffer again.
"""

import contextlib
import math
import os
import secrets
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuquota.clients.buffers.link import Answer, Link, Session
from gpuquota.quota import wire
from gpuquota.quota.errors import BrokerUnavailable, Error
from gpuquota.quota.messages import Failure
from gpuquota.quota.wire import Flag, Kind

_LEAVE_SECONDS = 2.0  # a free does not wait longer for a slow broker


@dataclass(frozen=True)
class Wanted:
    """With a size and `attach` both, whichever applies."""

    name: str
    size_bytes: int = 0  # above zero, it may be created
    attach: bool = False
    keep: bool = False
    timeout_seconds: float = math.inf  # for its creator to publish it


@dataclass(eq=False)
class Use:
    number: int
    gpu: bytes
    wanted: Wanted
    buffer: int
    asked_bytes: int
    size_bytes: int  # to be mapped
    fd: int
    is_published: bool
    is_abandoned: bool = False


class Uses:
    def __init__(self, link: Link, patience_seconds: float) -> None:
        self._link = link
        self._patience_seconds = patience_seconds
        self._uses: dict[int, Use] = {}
        self._leaving: dict[int, bytes] = {}  # ended, and no broker has confirmed it
        self._lock = threading.RLock()  # the broker hears of a use in the order in which it changes

    @property
    def is_behind(self) -> bool:
        """Whether the broker may count a use that has ended."""
        return bool(self._leaving)

    def begin(self, gpu: bytes, wanted: Wanted) -> Use:
        deadline = time.monotonic() + wanted.timeout_seconds
        flags = Flag.CREATE * bool(wanted.size_bytes) | Flag.JOIN * wanted.attach | Flag.KEEP * wanted.keep
        fields: dict[str, Any] = {"gpu": gpu, "size": wanted.size_bytes, "flags": flags, "text": wanted.name}

        def ask(session: Session) -> tuple[Session, int, wire.Frame, int]:
            self._leave_again(session)
            # New for each try: a buffer that was made for the last one has that number until it is freed.
            number, seconds = secrets.randbits(64), max(0.0, deadline - time.monotonic())
            count = wire.FOREVER if seconds == math.inf else math.ceil(seconds * 1000)
            try:
                answer = _checked(
                    session.ask(Kind.SHARE, extra_seconds=seconds, slab=number, count=count, **fields)
                )
                if answer.fd is None:
                    raise Error(
                        f'buffer "{wanted.name}" cannot be opened: this process has too many open files'
                    )
            except BaseException:
                self._leave(session, number, gpu)
                raise
            return session, number, answer.frame, answer.fd

        session, number, frame, fd = self._link.persist(ask, self._patience_seconds)
        is_published = not frame.flags & Flag.CREATED
        use = Use(number, gpu, wanted, frame.slab, frame.count, frame.size, fd, is_published)
        with self._lock:
            self._uses[number] = use
        if session.is_over:  # and the next may have begun without it
            with contextlib.suppress(Error):
                self.resume(self._link.session(start=False))
        return use

    def publish(self, use: Use) -> None:
        def tell(session: Session) -> Answer:
            return session.wait(self._report(session, use))

        use.is_published = True
        _checked(self._link.persist(tell, self._patience_seconds))

    def abandon(self, use: Use) -> None:
        """For an unpublished one that stays mapped: nobody should wait for it."""
        use.is_abandoned = True
        if session := self._link.current:
            with contextlib.suppress(Error):
                self._report(session, use)

    def end(self, use: Use) -> None:
        """For one that is no longer mapped."""
        with self._lock:
            del self._uses[use.number]
            os.close(use.fd)
            assert self._link.current is not None
            left = self._leave(self._link.current, use.number, use.gpu)
        with contextlib.suppress(TimeoutError):
            if not left.exception(_LEAVE_SECONDS):
                self._leaving.pop(use.number, None)  # the future's callback may not have run yet

    def resume(self, session: Session) -> None:
        with self._lock:
            self._leave_again(session)
            for use in list(self._uses.values()):
                with contextlib.suppress(Error):
                    session.wait(self._report(session, use))  # one at a time, as the socket holds few

    def close_in_child(self) -> None:
        """After a fork: our copies of the descriptors would keep the buffers on the card."""
        while self._uses:
            with contextlib.suppress(OSError):
                os.close(self._uses.popitem()[1].fd)

    def _report(self, session: Session, use: Use) -> Future[Answer]:
        flags = Flag.CREATED * (not use.is_published) | Flag.KEEP * use.wanted.keep
        flags |= Flag.ABANDONED * use.is_abandoned
        fields = {"gpu": use.gpu, "slab": use.number, "count": use.buffer, "size": use.asked_bytes}
        with self._lock:
            if use.number not in self._uses:
                raise Error(f'buffer "{use.wanted.name}" has been freed')
            return session.submit(Kind.MAPPED, text=use.wanted.name, fd=use.fd, flags=flags, **fields)

    def _leave_again(self, session: Session) -> None:
        for number, gpu in list(self._leaving.items()):
            session.wait(self._leave(session, number, gpu))

    def _leave(self, session: Session, number: int, gpu: bytes) -> Future[Answer]:
        self._leaving[number] = gpu
        left = session.submit(Kind.UNSHARE, gpu=gpu, slab=number)
        left.add_done_callback(lambda done: done.exception() or self._leaving.pop(number, None))
        return left


def _checked(answer: Answer) -> Answer:
    if answer.is_ok:
        return answer
    if answer.frame.kind == Kind.REFUSED:
        raise Error(answer.cause)
    try:
        failure = msgspec.json.decode(answer.text, type=Failure)
    except msgspec.DecodeError as error:
        raise BrokerUnavailable(f"the broker's reply cannot be read: {error}") from None
    raise failure.exception()
