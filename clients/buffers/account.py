"""This process's credit on one GPU, and the slabs that it buys."""

import contextlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from gpuquota.clients.buffers.link import Answer, Session
from gpuquota.quota import wire
from gpuquota.quota.errors import DeviceFull, Error, QuotaExceeded
from gpuquota.quota.sizes import format_bytes


@dataclass(frozen=True)
class Ticket:
    """A slab, as the broker that made it knows it."""

    session: Session
    slab: int
    size_bytes: int


class Account:
    """Keeps the true totals, and copies them to the row that the current broker gave it.

    One thread at a time charges. Refunds also come from the thread that reads the broker's answers.
    """

    def __init__(self, uuid_bytes: bytes) -> None:
        self.may_pool = False
        self._gpu = uuid_bytes
        self._session: Session | None = None
        self._row = wire.Row()
        self._used_bytes = 0
        self._writing = threading.RLock()

    def open(self, session: Session) -> None:
        if session is self._session:
            return
        flags = wire.Flag.RESUMED if self._session else 0
        answer = session.ask(wire.Kind.OPEN, gpu=self._gpu, flags=flags, size=self._used_bytes)
        if not answer.is_ok:
            raise Error(answer.cause)
        with self._writing:
            old, self._row = self._row, session.page.rows[answer.frame.row]
            self._row.peak, self._row.stranded, self._row.idle = old.peak, old.stranded, old.idle
            self._session, self._row_index = session, answer.frame.row
            self.may_pool = bool(answer.frame.flags & wire.Flag.POOL)
            self._add(0)

    def buy(self, size_bytes: int, block_bytes: int, *, virtual: bool) -> tuple[Ticket, Answer] | None:
        """Charges for a slab and asks for it. None if the broker has no such slab to give.

        Only for a virtual slab is a lack of credit final, and raised: a pooled one has that to fall back on.
        """
        session = self._session
        assert session is not None
        where = {"gpu": self._gpu, "row": self._row_index}

        def give_back_unseen(late: Answer) -> None:
            late.close()
            if late.is_ok:
                session.submit(wire.Kind.RETURN, slab=late.frame.slab, **where)

        with contextlib.ExitStack() as undo:
            self._add(size_bytes)
            undo.callback(self._add, -size_bytes)
            with self._writing:  # taking a lock just after releasing it is the fence that the page asks for
                is_short = self._used_bytes > self._row.granted
            if is_short:
                flags = 0 if virtual else wire.Flag.QUIET
                wanted = {"size": self._used_bytes, "count": size_bytes, "flags": flags}
                credit = session.ask(wire.Kind.CREDIT, Answer.close, **wanted, **where)
                if not credit.is_ok:
                    if virtual or credit.frame.kind == wire.Kind.REFUSED:
                        raise _denial(credit, block_bytes)
                    return None
            flags = wire.Flag.VMM if virtual else 0
            answer = session.ask(wire.Kind.SLAB, give_back_unseen, size=size_bytes, flags=flags, **where)
            if not answer.is_ok:
                return None
            undo.pop_all()
        self._row.peak = max(self._row.peak, self._used_bytes)
        return Ticket(session, answer.frame.slab, size_bytes), answer

    def give_back(self, ticket: Ticket) -> Future[None]:
        """Done when the slab is refunded. A broker that has died took its holder's reference with it."""
        refunded: Future[None] = Future()

        def refund(_: object) -> None:
            self._add(-ticket.size_bytes)
            refunded.set_result(None)

        returned = ticket.session.submit(
            wire.Kind.RETURN, gpu=self._gpu, row=self._row_index, slab=ticket.slab
        )
        returned.add_done_callback(refund)
        return refunded

    def report(self, stranded_bytes: int, idle_bytes: int) -> None:
        with self._writing:
            self._row.stranded, self._row.idle = stranded_bytes, idle_bytes

    def _add(self, size_bytes: int) -> None:
        with self._writing:
            self._used_bytes += size_bytes
            self._row.changes += 1
            self._row.used = self._row.pooled = self._used_bytes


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
