"""This process's credit on one GPU, and the slabs that it buys."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from gpuquota.clients.buffers.driver import DriverOutOfMemory
from gpuquota.clients.buffers.link import Answer, Session
from gpuquota.quota import wire
from gpuquota.quota.errors import DeviceFull, Error, QuotaExceeded
from gpuquota.quota.sizes import format_bytes

_REPORT_SECONDS = 2.0  # the end of a job does not wait longer for a slow broker
_FIRST_ROOM_BYTES = 16 << 20

Made = TypeVar("Made")


class NoSlab(Exception):
    """This kind of slab cannot be had, and another may be."""


class Postponed(Exception):
    """The broker has answered that the charge is to wait: see `Account.await_credit`."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes


@dataclass(frozen=True)
class Receipt:
    """A slab's charge. One that this process made for itself has no tag."""

    size_bytes: int
    tag: int = 0  # our number for the request, by which a slab whose answer was lost can be returned
    slab: int = 0  # the broker's number for it


class Account:
    """Keeps the true totals, and copies them to the row that the current broker gave it.

    One thread at a time charges. Refunds also come from the thread that reads the broker's answers.
    """

    def __init__(self, uuid_bytes: bytes, creates_past_shim: bool) -> None:
        self._creates_past_shim = creates_past_shim
        self._gpu = uuid_bytes
        self._session: Session | None = None
        self._row = wire.Row()
        self._row_index = 0
        self._used_bytes = 0
        self._pooled_bytes = 0
        self.has_context = False  # one that the job pays for
        self._told_of_context: bool | None = False  # None: the broker has allowed one, and expects news
        self._has_ballast = False
        self._writing = threading.RLock()
        self._tags = itertools.count(1)
        self._owed: set[Receipt] = set()  # let go of, and no broker has confirmed it

    def open(self, session: Session) -> None:
        """Comes before each charge, so that no slab that was refunded is still on the card by then."""
        if session is not self._session:
            self._open_row(session)
        for receipt in list(self._owed):
            session.wait(self._return(receipt))
            self._owed.discard(receipt)
        if self._told_of_context != self.has_context:
            self._report_context(session)

    def is_behind(self, session: Session) -> bool:
        """Whether that session's broker may count more than this process holds."""
        is_told = self._told_of_context == self.has_context
        return bool(self._owed) or self._session not in (None, session) or not is_told

    def ask_for_context(self, block_bytes: int) -> None:
        """`made_context` must follow, or else `open`."""
        assert self._session is not None
        self._told_of_context = None
        answer = self._session.ask(wire.Kind.CONTEXT, **self._where())
        if not answer.is_ok:
            self._told_of_context = False
            raise _denial(answer, block_bytes)

    def made_context(self, block_bytes: int) -> None:
        """Raises if it does not fit."""
        assert self._session is not None
        self.has_context = True
        answer = self._session.ask(wire.Kind.MEASURE, count=1, flags=wire.Flag.CREATED, **self._where())
        self._told_of_context = True
        if not answer.is_ok:
            raise _denial(answer, block_bytes)

    @contextlib.contextmanager
    def charge(self, size_bytes: int, block_bytes: int, *, quiet: bool = False) -> Iterator[None]:
        """Charges for a slab, and refunds it if the body fails. With `quiet`, a denial is only NoSlab."""
        assert self._session is not None
        self._add(size_bytes)
        try:
            with self._writing:  # taking a lock just after releasing it is the fence that the page asks for
                is_short = self._used_bytes > self._row.granted
            if is_short:
                flags = wire.Flag.PATIENT | wire.Flag.QUIET * quiet
                wanted = {"size": self._used_bytes, "count": size_bytes, "flags": flags}
                answer = self._session.ask(wire.Kind.CREDIT, Answer.close, **wanted, **self._where())
                if answer.frame.flags & wire.Flag.PATIENT:
                    raise Postponed(size_bytes)
                if not answer.is_ok:
                    is_final = not quiet or answer.frame.kind == wire.Kind.REFUSED
                    raise _denial(answer, block_bytes) if is_final else NoSlab
            yield
        except BaseException:
            self._add(-size_bytes)
            raise
        self._row.peak = max(self._row.peak, self._used_bytes)

    def await_credit(self, session: Session, size_bytes: int, block_bytes: int) -> None:
        """Waits for a resize or for room. Other threads may charge meanwhile."""
        answer = session.ask_at_length(wire.Kind.AWAIT, count=size_bytes, **self._where())
        if not answer.is_ok:
            raise _denial(answer, block_bytes)

    @contextlib.contextmanager
    def in_room(self, make: Callable[[], Made]) -> Iterator[Made]:
        """Calls `make` until the job's own ballast is not in its way. That stays aside for the body."""
        room_bytes, has_more = 0, self._has_ballast
        try:
            while True:
                try:
                    made = make()
                    break
                except DriverOutOfMemory:
                    if not has_more:
                        raise
                room_bytes = 2 * room_bytes or _FIRST_ROOM_BYTES
                has_more = self._ask_for_room(room_bytes)
            yield made
        finally:
            if room_bytes:
                with contextlib.suppress(Error):  # then it ends with the link
                    self._ask_for_room(0)

    def _ask_for_room(self, size_bytes: int) -> bool:
        assert self._session is not None
        return self._session.ask(wire.Kind.ROOM, size=size_bytes, **self._where()).is_ok

    def buy(self, size_bytes: int, block_bytes: int, *, virtual: bool) -> tuple[Receipt, Answer]:
        """Charges for a slab of the broker's, and asks for it.

        Only for a virtual slab is a lack of credit final: a pooled one has that to fall back on.
        """
        session, tag = self._session, next(self._tags)
        assert session is not None

        def give_back_unseen(late: Answer) -> None:
            late.close()
            if late.is_ok:
                self._return(Receipt(size_bytes, tag, late.frame.slab))

        with self.charge(size_bytes, block_bytes, quiet=not virtual):
            wanted = {"size": size_bytes, "count": tag, "flags": wire.Flag.VMM * virtual}
            try:
                answer = session.ask(wire.Kind.SLAB, give_back_unseen, **wanted, **self._where())
            except BaseException:
                self._owed.add(Receipt(size_bytes, tag))  # the broker may have made it
                raise
            if not answer.is_ok:
                raise NoSlab
        self._add(0, size_bytes)
        return Receipt(size_bytes, tag, answer.frame.slab), answer

    def give_back(self, receipt: Receipt) -> Future[None]:
        """Done when the slab is refunded: on the broker's answer, or at once if the link is lost."""
        refunded: Future[None] = Future()

        def refund(_: object = None) -> None:
            self._add(-receipt.size_bytes, -receipt.size_bytes if receipt.tag else 0)
            refunded.set_result(None)

        if receipt.tag:
            self._return(receipt).add_done_callback(refund)
        else:
            refund()
        return refunded

    def report(self, stranded_bytes: int, idle_bytes: int) -> None:
        with self._writing:
            self._row.stranded, self._row.idle = stranded_bytes, idle_bytes

    def _report_context(self, session: Session) -> None:
        self._told_of_context = None
        with contextlib.suppress(TimeoutError):
            session.submit(wire.Kind.MEASURE, count=self.has_context, **self._where()).result(_REPORT_SECONDS)
            self._told_of_context = self.has_context

    def _open_row(self, session: Session) -> None:
        flags = wire.Flag.RESUMED if self._session else 0
        held: dict[str, Any] = {"size": self._used_bytes, "count": self.has_context}
        answer = session.ask(wire.Kind.OPEN, gpu=self._gpu, flags=flags, **held)
        if not answer.is_ok:
            raise Error(answer.cause)
        self._has_ballast = bool(answer.frame.flags & wire.Flag.BALLAST)
        with self._writing:
            old, self._row = self._row, session.page.rows[answer.frame.row]
            self._row.peak, self._row.stranded, self._row.idle = old.peak, old.stranded, old.idle
            self._session, self._row_index = session, answer.frame.row
            self._add(0)

    def _return(self, receipt: Receipt) -> Future[Answer]:
        def confirm(done: Future[Answer]) -> None:
            if not done.exception():
                self._owed.discard(receipt)

        assert self._session is not None
        self._owed.add(receipt)
        returned = self._session.submit(
            wire.Kind.RETURN, slab=receipt.slab, count=receipt.tag, **self._where()
        )
        returned.add_done_callback(confirm)
        return returned

    def _where(self) -> dict[str, Any]:
        return {"gpu": self._gpu, "row": self._row_index}

    def _add(self, used_bytes: int, pooled_bytes: int = 0) -> None:
        with self._writing:
            self._used_bytes += used_bytes
            self._pooled_bytes += pooled_bytes
            self._row.changes += 1
            self._row.used, self._row.pooled = self._used_bytes, self._pooled_bytes
            self._row.imported = (self._used_bytes - self._pooled_bytes) * self._creates_past_shim


def _denial(answer: Answer, block_bytes: int) -> Error:
    limit_bytes, used_bytes = answer.frame.size, answer.frame.count
    cause = answer.cause or (
        f"the job was refused {format_bytes(block_bytes)}: it uses {format_bytes(used_bytes)} "
        f"of its {format_bytes(limit_bytes)} limit"
    )
    if answer.frame.kind == wire.Kind.REFUSED:
        return Error(cause)
    if answer.frame.flags & wire.Flag.CARD_FULL:
        return DeviceFull(cause)
    return QuotaExceeded(cause, block_bytes, used_bytes, limit_bytes)
