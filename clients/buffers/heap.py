"""One job's buffers in this process.

A large buffer has a slab to itself, and small ones share. A slab goes back to the card as soon as it is
empty and the work that used it has finished.

One lock guards everything. The garbage collector may free a buffer in a thread that already holds it, or in
the thread that reads the broker's answers, so such frees are queued, and whoever next has the lock does them.
"""

import collections
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from gpuquota import pins
from gpuquota.clients import pressure
from gpuquota.clients.api.channel import Control
from gpuquota.clients.buffers.account import Account, NoSlab, Postponed, Receipt
from gpuquota.clients.buffers.driver import (
    CaptureUnderWay,
    Device,
    DriverError,
    DriverOutOfMemory,
    Event,
    Release,
)
from gpuquota.clients.buffers.link import Link, Session, is_reading_thread
from gpuquota.clients.buffers.shared import Use, Uses, Wanted
from gpuquota.clients.buffers.slab import Slab
from gpuquota.quota import wire
from gpuquota.quota.errors import DeviceFull, Error, QuotaExceeded
from gpuquota.quota.sizes import format_bytes

ALIGNMENT_BYTES = 512  # what cuMemAlloc gives in practice, and PyTorch counts on
_REFUND_SECONDS = 2.0  # a free does not wait longer for a slow broker
_CAPTURE_POLL_SECONDS = 0.05


@dataclass
class _Arena:
    """The slabs on one GPU."""

    device: Device
    account: Account
    slabs: list[Slab] = field(default_factory=list)
    shared: set[Slab] = field(default_factory=set)  # one block each, and not on the account
    visitors: int = 0  # threads that wait for a shared buffer, without the lock


@dataclass(eq=False)
class Block:
    arena: _Arena
    slab: Slab
    address: int
    size_bytes: int
    context: int
    events: list[Event] | None = None  # set by a free on a stream; else all work is waited for


class _Worker:
    """Runs chores in turn on a thread. `put` is safe in a finalizer."""

    def __init__(self, name: str) -> None:
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.put = self._chores.put
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def _work(self) -> None:
        while chore := self._chores.get():
            with contextlib.suppress(Error):  # the program's own next call will meet the same trouble
                chore()
            del chore


class Heap:
    def __init__(self, control: Control, hello: Mapping[str, str], patience_seconds: float) -> None:
        """`patience_seconds` is how long an allocation waits for a broker that has gone."""
        self._patience_seconds = patience_seconds
        self._is_direct = hello.get("allocator") == "direct"
        self._pid = os.getpid()
        self._arenas: dict[str, _Arena] = {}
        self._lock = threading.Lock()
        self._freed: collections.deque[Block] = collections.deque()
        self._is_closing = False
        self._awaits_capture = False
        self._link = Link(control.rendezvous, hello, control.timeout, self._on_request, self._resume)
        self._uses = Uses(self._link, patience_seconds)
        self._janitor = _Worker("gpuquota-janitor")
        self._waiter = _Worker("gpuquota-waiter")  # apart, since a stream's work may take hours
        _HEAPS.add(self)

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def allocate(self, uuid: str, size_bytes: int, stream: int | None) -> Block:
        """A block that is ready for work on `stream`, or with none, for any work."""
        taken_bytes = _round_up(size_bytes, ALIGNMENT_BYTES)
        while True:
            try:
                with self._locked():
                    arena = self._arena(uuid, stream, size_bytes)
                    with arena.device.entered(stream) as context:
                        slab, address, events = self._place(arena, taken_bytes, size_bytes, context)
                        self._report(arena)
                break
            except Postponed as postponed:
                wait = partial(self._await_credit, arena, postponed.size_bytes, size_bytes)
            self._link.persist(wait, self._patience_seconds)
        try:
            with arena.device.entered(stream, context):
                for event in events:
                    event.precede(stream)
        except BaseException:
            self.free(Block(arena, slab, address, taken_bytes, context, events))
            raise
        return Block(arena, slab, address, taken_bytes, context)

    def _await_credit(self, arena: _Arena, size_bytes: int, asked_bytes: int, session: Session) -> None:
        """Without the lock, since a buffer that is freed meanwhile may be what makes the room."""
        with self._lock:
            arena.account.open(session)
        arena.account.await_credit(session, size_bytes, asked_bytes)

    def open_shared(self, uuid: str, wanted: Wanted, stream: int | None) -> tuple[Block, Use]:
        """A new one is zeroed here, as its holder has no context."""
        with self._locked():
            arena = self._arena(uuid, stream, wanted.size_bytes or 1)
            arena.visitors += 1
        try:
            with arena.device.entered(stream) as context, contextlib.ExitStack() as undo:
                use = self._uses.begin(arena.device.uuid_bytes, wanted)
                undo.callback(self._uses.end, use)
                address, unmap = arena.device.import_virtual(use.fd, use.size_bytes)
                undo.callback(unmap)
                if not use.is_published:
                    arena.device.zero(address, use.size_bytes)
                undo.pop_all()
            slab = Slab(address, Receipt(use.size_bytes), context, partial(self._release_shared, unmap, use))
            slab.take(use.size_bytes)
            with self._lock:
                arena.shared.add(slab)
            return Block(arena, slab, address, use.size_bytes, context), use
        finally:
            with self._locked():
                arena.visitors -= 1

    def publish(self, block: Block, use: Use) -> None:
        block.arena.device.finish_work(block.context, must_succeed=True)
        self._uses.publish(use)

    def abandon(self, use: Use) -> None:
        self._uses.abandon(use)

    def free(self, block: Block) -> None:
        """Safe in a finalizer. The refund is made before it returns, unless the heap is busy."""
        if self.is_inherited:
            return
        self._freed.append(block)
        if is_reading_thread() or self._lock.locked():
            self._janitor.put(self.settle)
        else:
            self.settle()

    def settle(self) -> None:
        """Gives back all that can be given back without waiting for a stream."""
        with self._locked():
            pass

    def close(self) -> None:
        """Ends the connection, now or when the last block that a tensor still uses has been freed."""
        self._is_closing = True
        with self._locked():
            for arena in self._arenas.values():
                self._drain(arena)

    def _release_shared(self, unmap: Release, use: Use) -> bool:
        if is_gone := unmap():
            self._uses.end(use)
        return is_gone

    def _arena(self, uuid: str, stream: int | None, asked_bytes: int) -> _Arena:
        """With a context for `stream`."""
        if uuid not in self._arenas:
            device = Device(uuid)
            self._arenas[uuid] = _Arena(device, Account(device.uuid_bytes, device.creates_past_shim))
        arena = self._arenas[uuid]
        if arena.device.lacks_context(stream):
            self._link.persist(partial(self._make_context, arena, asked_bytes), self._patience_seconds)
        return arena

    @staticmethod
    def _make_context(arena: _Arena, asked_bytes: int, session: Session) -> None:
        account, device = arena.account, arena.device
        account.open(session)
        account.ask_for_context(asked_bytes)
        try:
            with account.in_room(device.retain_primary):
                if device.pays_for_context:
                    account.made_context(asked_bytes)
                else:  # another thread has made it meanwhile
                    account.open(session)
        except BaseException:
            device.close()
            account.has_context = False
            with contextlib.suppress(Error):  # then the next broker is told
                account.open(session)
            raise

    def _note_contexts(self) -> None:
        """For one that has ended, or that another job of this process has left to this one."""
        for arena in self._arenas.values():
            if arena.account.has_context != arena.device.pays_for_context:
                arena.account.has_context = arena.device.pays_for_context
                with contextlib.suppress(Error):
                    arena.account.open(self._link.session(start=False))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            self._collect()
            try:
                yield
            finally:
                if self._is_closing and not any(
                    a.slabs or a.shared or a.visitors for a in self._arenas.values()
                ):
                    self._shut_down()

    def _collect(self) -> None:
        failed = []
        while self._freed:
            block = self._freed.popleft()
            try:
                self._take_back(block)
            except DriverError as error:
                failed.append(block)  # work may still use it, so it waits for the next try
                if isinstance(error, CaptureUnderWay) and not self._awaits_capture:
                    self._awaits_capture = True
                    self._janitor.put(self._settle_after_capture)
        self._freed.extend(failed)
        self._note_contexts()
        for arena in self._arenas.values():
            self._drain(arena, wait=False)

    def _take_back(self, block: Block) -> None:
        if block.events is None:
            block.arena.device.finish_work(block.context)
        with block.arena.device.entered(None, block.context):
            block.slab.give(block.address, block.size_bytes, block.events or [])
            if block.slab.is_empty and (events := block.slab.unfinished()):
                self._waiter.put(partial(self._settle_after, events))

    def _settle_after(self, events: list[Event]) -> None:
        for event in events:
            event.wait()
        self.settle()

    def _settle_after_capture(self) -> None:
        time.sleep(_CAPTURE_POLL_SECONDS)  # nothing tells of its end
        self._awaits_capture = False
        self.settle()

    def _drain(self, arena: _Arena, wait: bool = True) -> bool:
        """Gives back the empty slabs; with `wait`, also those that work still uses. True if any went."""
        refunds = []
        for slab in [slab for slab in (*arena.slabs, *arena.shared) if slab.is_empty]:
            with arena.device.entered(None, slab.context):
                events = slab.unfinished()
                if events and not wait:
                    continue
                for event in events:
                    event.wait()
                if slab in arena.shared:
                    arena.shared.remove(slab)
                    slab.release()
                    continue
                arena.slabs.remove(slab)
                if not slab.release():
                    continue  # the card still holds it, so it stays charged until the process ends
            refunds.append(arena.account.give_back(slab.receipt))
        self._report(arena)
        with contextlib.suppress(TimeoutError):
            for refund in refunds:
                refund.result(_REFUND_SECONDS)
        return bool(refunds)

    def _place(
        self, arena: _Arena, taken_bytes: int, asked_bytes: int, context: int
    ) -> tuple[Slab, int, list[Event]]:
        def first_fit(slabs: list[Slab]) -> tuple[Slab, int, list[Event]] | None:
            return next(((slab, *found) for slab in slabs if (found := slab.take(taken_bytes))), None)

        # A small buffer in the tail of a large slab would keep all of it from the card.
        unit = wire.SLAB_UNIT_BYTES
        alike = [s for s in arena.slabs if _round_up(s.size_bytes, unit) == _round_up(taken_bytes, unit)]
        if found := first_fit(alike):
            return found
        grow = partial(self._grow, arena, taken_bytes, asked_bytes, context)
        while True:
            try:
                found = first_fit([self._link.persist(grow, self._patience_seconds)])
            except (QuotaExceeded, DeviceFull, Postponed):
                found = first_fit(arena.slabs)
                if not found and not self._drain(arena):
                    raise
            if found:
                return found

    def _grow(
        self, arena: _Arena, taken_bytes: int, asked_bytes: int, context: int, session: Session
    ) -> Slab:
        """A slab from a pool if one fits, else from the broker's cuMemCreate, which is finer, else ours."""
        arena.account.open(session)
        pooled_bytes = _round_up(taken_bytes, wire.SLAB_UNIT_BYTES)
        fine_bytes = _round_up(taken_bytes, arena.device.granularity_bytes())
        sources = [] if self._is_direct else [partial(self._import, arena, fine_bytes, virtual=True)]
        if sources and pooled_bytes <= wire.MAX_SLAB_BYTES and pins.have_room():
            sources.insert(0, partial(self._import, arena, pooled_bytes, virtual=False))
        for source in sources:
            with contextlib.suppress(NoSlab, DriverError):
                receipt, address, release = source(asked_bytes)
                break
        else:
            # A holder starts only in spare room, and a job must reach its request without one.
            receipt, address, release = self._create(arena, fine_bytes, asked_bytes)
        arena.slabs.append(Slab(address, receipt, context, release))
        return arena.slabs[-1]

    @staticmethod
    def _import(
        arena: _Arena, size_bytes: int, asked_bytes: int, virtual: bool
    ) -> tuple[Receipt, int, Release]:
        receipt, answer = arena.account.buy(size_bytes, asked_bytes, virtual=virtual)
        try:
            with contextlib.closing(answer):
                if answer.fd is None:  # this process has too many open files
                    raise NoSlab
                if virtual:
                    return receipt, *arena.device.import_virtual(answer.fd, size_bytes)
                return receipt, *arena.device.import_pooled(answer.fd, bytes(answer.frame.blob))
        except BaseException:
            with contextlib.suppress(TimeoutError):
                arena.account.give_back(receipt).result(_REFUND_SECONDS)
            raise

    @staticmethod
    def _create(arena: _Arena, size_bytes: int, asked_bytes: int) -> tuple[Receipt, int, Release]:
        try:
            create = partial(arena.device.create_virtual, size_bytes)
            with arena.account.charge(size_bytes, asked_bytes), arena.account.in_room(create) as made:
                return Receipt(size_bytes), *made
        except DriverOutOfMemory:
            raise DeviceFull(
                f"the job may have {format_bytes(asked_bytes)} more, but the driver refused it. "
                "See what else uses the card with: gpuquota status"
            ) from None

    @staticmethod
    def _report(arena: _Arena) -> None:
        stranded_bytes = sum(slab.free_bytes for slab in arena.slabs if not slab.is_empty)
        arena.account.report(stranded_bytes, sum(slab.size_bytes for slab in arena.slabs if slab.is_empty))

    def _on_request(self, session: Session, frame: wire.Frame) -> None:
        self._janitor.put(self.settle)
        if frame.kind == wire.Kind.TRIM:
            self._janitor.put(partial(session.tell, wire.Kind.TRIMMED, frame.id, gpu=bytes(frame.gpu)))
        elif frame.flags & wire.Flag.PATIENT and pressure.has_callbacks():
            session.tell(wire.Kind.RELIEVING, gpu=bytes(frame.gpu), count=True)

    def _resume(self, session: Session) -> None:
        self._uses.resume(session)
        with self._lock:
            for arena in self._arenas.values():
                arena.account.open(session)

    def _shut_down(self) -> None:
        for arena in self._arenas.values():
            arena.device.close()
        self._note_contexts()
        for heap in list(_HEAPS):
            if heap is not self and not heap.is_inherited:
                heap._janitor.put(heap.settle)
        session = self._link.current
        is_behind = session is not None and (
            session.is_broken()
            or self._uses.is_behind
            or any(arena.account.is_behind(session) for arena in self._arenas.values())
        )
        self._link.close()
        if is_behind:  # the broker would keep the job, and what it last heard of, until the process ends
            self._janitor.put(self._link.resume_once)
        self._janitor.put(None)
        self._waiter.put(None)


_HEAPS: "weakref.WeakSet[Heap]" = weakref.WeakSet()


def _disown_all() -> None:
    for heap in _HEAPS:
        heap._link.close_in_child()
        heap._uses.close_in_child()
    pins.drop_in_child()


os.register_at_fork(after_in_child=_disown_all)


def _round_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
