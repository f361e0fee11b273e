"""Serves jobs' processes: turns their frames into events, and the rules' answers into frames."""

import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import cast, get_args

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.link import Link, Listener, Request
from gpuquota.broker.core.page import PageFull
from gpuquota.broker.core.rows import Member, Members, Row
from gpuquota.broker.host import faults, peers, processes
from gpuquota.broker.host.background import spawn
from gpuquota.broker.host.credentials import Credentials
from gpuquota.broker.pools import shared
from gpuquota.broker.pools.slabs import Slabs
from gpuquota.broker.serving.placing import Placing
from gpuquota.quota import wire
from gpuquota.quota.bounds import MAX_DEMANDS_PER_MEMBER
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.text import message, printable
from gpuquota.quota.wire import Flag, Kind

_MAX_CONTEXTS = 1 << 16
_MAX_REASON_BYTES = 400
_STAGES: dict[int, inputs.Stage] = {wire.Stage[name.upper()]: name for name in get_args(inputs.Stage)}


def _uuid_bytes(gpu: str) -> bytes:
    return uuid.UUID(gpu.removeprefix("GPU-")).bytes


def _entry(hello: bytes, key: bytes) -> bytes:
    entries = (entry.partition(b"=") for entry in hello.split(b"\0"))
    return next((value for name, _, value in entries if name == key), b"")


def _with_our_pids(hello: bytes, peer: inputs.Peer) -> bytes:
    """The root of a job in a container names itself by its pid there."""
    claimed = _entry(hello, b"job_pid").strip()
    entries = [entry for entry in hello.split(b"\0") if entry and not entry.startswith(b"job_pid=")]
    is_pid = claimed.isdigit() and len(claimed) < 10
    if is_pid and (pid := processes.translate_pid(int(claimed), (peer.process, *peer.ancestors))):
        entries.append(b"job_pid=%d" % pid)
    return b"".join(entry + b"\0" for entry in entries)


def _has(request: Request, flag: Flag) -> bool:
    return bool(request.frame.flags & flag.value)


class Shims:
    def __init__(
        self, engine: Engine, members: Members, watches: Mapping[str, CardWatch], slabs: Mapping[str, Slabs]
    ) -> None:
        self.listener = Listener(self._receive, self._closed)
        self.on_welcome: list[Callable[[Member], None]] = []
        self.gives_way: Callable[[Credentials], bool] = lambda caller: False  # to another broker
        self.leaves_for_cards: Callable[[Credentials, set[str]], bool] = lambda caller, cards: False
        self.watcher = processes.Watcher(self._died)
        self._engine = engine
        self._members = members
        self._watches = watches
        self._slabs = slabs
        self._gpus = {_uuid_bytes(gpu): gpu for gpu, watch in watches.items() if watch.card.has_uuid}
        self._links: dict[str, list[Link]] = {}
        self._greeting: dict[Request, inputs.Process] = {}
        self._resumed: set[Row] = set()  # with contexts, and yet to ask this broker for credit
        self._placing = Placing(engine, self._identify)
        for watch in watches.values():
            watch.on_replaced = self._replaced
        engine.on(instructions.Watch, lambda step: self.watcher.watch(step.process))
        engine.on(instructions.Grant, members.grant)
        engine.on(instructions.ShowShare, members.show_share)
        engine.on(instructions.Forget, self._forget)
        engine.on(instructions.ClosePage, members.close_page)
        engine.on(instructions.Welcome, self._welcome)
        engine.on(instructions.Opened, self._opened)
        engine.on(instructions.Allow, self._allow)
        engine.on(instructions.Deny, self._deny)
        engine.on(instructions.Refuse, lambda step: cast(Request, step.ticket).reply(Kind.REFUSED, step.text))
        engine.on(instructions.Notice, lambda step: self.tell(step.member, Kind.NOTICE, text=step.text))
        engine.on(instructions.Park, self._park)
        engine.on(instructions.Trim, lambda step: self.tell(step.member, Kind.TRIM, step.gpu))
        engine.on(
            instructions.Pressure,
            lambda step: self.tell(step.member, Kind.PRESSURE, step.gpu, step.size_bytes),
        )

    def tell(
        self, member: str, kind: Kind, gpu: str | None = None, size_bytes: int = 0, text: str = ""
    ) -> None:
        """A message that nobody asked for. It is dropped if the process does not read."""
        address = tuple(_uuid_bytes(gpu)) if gpu else ()
        if link := self._link_to(member):
            link.send(kind, text, gpu=address, size=size_bytes, flags=Flag.PATIENT * (kind == Kind.PRESSURE))

    def _link_to(self, member: str) -> Link | None:
        return next((link for link in reversed(self._links.get(member, ())) if not link.is_observer), None)

    # Requests.

    def _receive(self, request: Request) -> None:
        link, frame = request.link, request.frame
        self.watcher.catch_up()
        if not link.is_open:
            return
        if frame.kind == Kind.HELLO and not link.greeted:
            link.greeted = True
            spawn(self._greet(request), request.refuse)
        elif frame.kind == Kind.PLACE and not link.greeted:
            link.greeted = True
            self._placing.receive(request)
        elif frame.kind == Kind.ASIDE and not link.greeted:
            cards = set(request.text.decode(errors="replace").split(","))
            leaves = self.leaves_for_cards(link.credentials.or_claimed(frame.count), cards)
            request.reply(Kind.OK if leaves else Kind.DENIED)
        elif link.member is None:
            request.refuse("the broker was sent a request before it had answered HELLO")
        elif frame.kind == Kind.PARKING:
            self._parking(request, link.member)
        elif len(link.unanswered) >= MAX_DEMANDS_PER_MEMBER:
            request.refuse(f"this process is at its limit of {MAX_DEMANDS_PER_MEMBER} unanswered requests")
        elif (gpu := self._gpus.get(bytes(frame.gpu))) is None:
            self._refuse_card(request, link.member, f"GPU-{uuid.UUID(bytes=bytes(frame.gpu))}")
        elif frame.kind == Kind.TRIMMED:
            self._engine.feed(inputs.Trimmed(link.member.key, gpu))
        elif frame.kind == Kind.RELIEVING:
            self._engine.feed(inputs.Relieving(link.member.key, gpu, bool(frame.count)))
        elif frame.kind in (Kind.SHARE, Kind.MAPPED, Kind.UNSHARE):
            link.unanswered.add(request)
            link.member.buffer_requests += 1
            self._engine.feed(shared.event_of(request, link.member.key, gpu))
        else:
            link.unanswered.add(request)
            request.row = link.member.rows.get(gpu)
            if frame.kind == Kind.OPEN:
                self._open(request, link.member, gpu)
            elif request.row is None:
                request.refuse("the broker was sent a request for a GPU that this process has not opened")
            else:
                self._serve(request, request.row)

    def _refuse_card(self, request: Request, member: Member, gpu: str) -> None:
        is_any_unnamed = len(self._gpus) < len(self._watches)
        if request.frame.kind == Kind.OPEN and is_any_unnamed and gpu not in self._watches:
            return self._engine.feed(inputs.Open(request, member.key, gpu))  # the rules know what ails that
        request.refuse(
            f"the broker does not manage {gpu}: it could not open that card when it started.",
            "Restart it where nvidia-smi lists it, outside any container or batch job that hides it.",
        )

    def _serve(self, request: Request, row: Row) -> None:
        frame, key, slabs = request.frame, row.member.key, self._slabs[row.gpu]
        can_wait = _has(request, Flag.PATIENT)
        match frame.kind:
            case Kind.CREDIT:
                request.pending_bytes = frame.count
                row.pending_bytes += frame.count
                quiet = _has(request, Flag.QUIET)
                want = inputs.WantCredit(request, key, row.gpu, frame.size, frame.count, quiet, can_wait)
                self._want(request, row, want)
            case Kind.AWAIT:
                want = inputs.WantCredit(request, key, row.gpu, 0, frame.count, can_wait=True, awaits=True)
                self._want(request, row, want)
            case Kind.CONTEXT if slabs.pools.may_hide_a_context:
                event = inputs.WantContext(request, key, row.gpu, can_wait)
                spawn(self._feed_after(slabs.pools.step_aside(), event), request.refuse)
            case Kind.CONTEXT:
                self._engine.feed(inputs.WantContext(request, key, row.gpu, can_wait))
            case Kind.MEASURE:
                contexts = min(frame.count, _MAX_CONTEXTS)
                self._watches[row.gpu].measure(row, contexts, request, _has(request, Flag.CREATED))
                slabs.contexts_changed()
            case Kind.SPILL:
                peer = bytes(frame.blob[:16])
                place = self._gpus.get(peer, "") if any(peer) else inputs.HOST
                held = _has(request, Flag.RESUMED)
                self._engine.feed(inputs.WantSpill(request, key, row.gpu, place, frame.size, held))
            case Kind.ROOM:
                self._engine.feed(inputs.WantRoom(request, key, row.gpu, frame.size))
            case Kind.SLAB:
                spawn(slabs.make(request, row), request.refuse)
            case Kind.RETURN:
                spawn(slabs.take_back(request, row), request.refuse)
            case Kind.ATTACH:
                spawn(slabs.attach(request, row), request.refuse)
            case Kind.DETACH:
                spawn(slabs.detach(request, row), request.refuse)
            case _:
                request.refuse(f"the broker knows no request of kind {frame.kind}")

    def _want(self, request: Request, row: Row, want: inputs.WantCredit) -> None:
        if row not in self._resumed:
            return self._engine.feed(want)
        # If the store did not have its contexts, they are charged only once they are measured.
        self._resumed.discard(row)
        spawn(self._feed_after(self._watches[row.gpu].look_until_measured(row), want), request.refuse)

    async def _identify(self, request: Request) -> tuple[inputs.Peer, bytes] | None:
        link = request.link
        refusal = self.listener.connections.refusal(link.credentials.uid)
        link.credentials = link.credentials.or_claimed(request.frame.count)
        if not _has(request, Flag.OBSERVER) and self.gives_way(link.credentials):
            return None
        if refusal or not link.credentials.pid:
            request.refuse(refusal or peers.NOT_VISIBLE)
            link.close()
            return None
        peer = await peers.identify(link.credentials, fully=True)
        self.watcher.catch_up()
        return (peer, _with_our_pids(request.text, peer)) if link.is_open else None

    async def _greet(self, request: Request) -> None:
        if not (sender := await self._identify(request)):
            return
        link, (peer, text) = request.link, sender
        link.is_observer, buffers = _has(request, Flag.OBSERVER), _has(request, Flag.BUFFERS)
        link.holds_buffers = buffers
        if not (link.is_observer or buffers or _entry(request.text, b"resume")):
            # One program says this only once, so the process has become another.
            for member in list(self._members.by_process.get(peer.process, ())):
                if member.has_shim:
                    self._replaced(member)
        self._greeting[request] = peer.process
        try:
            self._engine.feed(inputs.Hello(request, peer, text, link.is_observer, buffers))
        finally:
            del self._greeting[request]

    def _open(self, request: Request, member: Member, gpu: str) -> None:
        frame, resumed = request.frame, _has(request, Flag.RESUMED)
        used_bytes, contexts = (frame.size, min(frame.count, _MAX_CONTEXTS)) if resumed else (0, 0)
        try:
            if request.row is None:
                request.row = self._members.add_row(member, gpu, used_bytes)
            elif resumed:
                request.row.cells.used = used_bytes
        except PageFull:
            return request.refuse(f"this job is at its limit of {wire.MAX_ROWS} processes times GPUs")
        event = inputs.Open(request, member.key, gpu, resumed, used_bytes, contexts, frame.slab * resumed)
        if self._engine.rules.is_away(member.key):
            self._watches[gpu].moved(request.row)
        if request.link.allocator == "pool" and not (resumed or request.link.is_observer):
            # A job that insists on pools is refused where they do not work, so that must be known first.
            spawn(self._feed_after(self._slabs[gpu].pools.await_verdict(), event), request.refuse)
        else:
            self._engine.feed(event)

    async def _feed_after(
        self, wait: Awaitable[object], event: inputs.Open | inputs.WantContext | inputs.WantCredit
    ) -> None:
        await wait
        if cast(Request, event.ticket).link.is_open:
            self._engine.feed(event)

    # Parking.

    def _parking(self, request: Request, member: Member) -> None:
        frame, link = request.frame, request.link
        if (stage := _STAGES.get(frame.count)) is None or link.is_observer or link.holds_buffers:
            return
        quiet_seconds = frame.size / 1000 if _has(request, Flag.QUIET) else None
        text = printable(request.text[:_MAX_REASON_BYTES].decode(errors="replace"))
        flags = _has(request, Flag.WANTED), _has(request, Flag.FAILED)
        earlier, member.stage = member.stage, stage
        if stage != earlier and not {stage, earlier} <= {"running", "locking", "locked"}:
            self._moved(member)
        gpu_count = min(frame.row, wire.MAX_GPUS)
        self._engine.feed(
            inputs.Parking(member.key, stage, frame.slab, quiet_seconds, *flags, text, gpu_count)
        )

    def _park(self, step: instructions.Park) -> None:
        """A process with no connection says how it stands when it has one again."""
        if (link := self._link_to(step.member)) is None or link.member is None:
            return
        if step.step in ("checkpoint", "restore"):
            self._moved(link.member)
        address, number = tuple(_uuid_bytes(step.gpu)) if step.gpu else (), wire.Step[step.step.upper()]
        size = time.time_ns() // 1_000_000 if step.step == "restore" else step.size_bytes
        if not link.send(Kind.PARK, count=number, slab=step.number, gpu=address, size=size):
            link.close()

    def _moved(self, member: Member) -> None:
        member.moved_at = time.monotonic()
        for row in member.rows.values():
            self._watches[row.gpu].moved(row)

    # Answers.

    def _welcome(self, step: instructions.Welcome) -> None:
        request = cast(Request, step.ticket)
        link = request.link
        try:
            member = self._members.join(step.member, step.job, self._greeting[request], link.credentials.uid)
        except Exception as error:
            if isinstance(error, OSError):
                request.refuse(f"the broker cannot take on another job: {error.strerror}")
            else:
                request.refuse(faults.explain(error))
            return self._engine.feed(inputs.Disconnected(step.member))
        link.member, link.allocator, member.gone = member, step.allocator, False
        member.own_pid = request.frame.count
        member.has_shim |= not (link.is_observer or link.holds_buffers)
        member.connections += 1
        self._links.setdefault(member.key, []).append(link)
        for callback in self.on_welcome:
            callback(member)
        seconds = step.wait_seconds
        wait_ms = wire.FOREVER if seconds is None else min(round(seconds * 1000), wire.FOREVER)
        parks = 0 if step.quiet_seconds is None else Flag.PARKS
        quiet_ms = round(min((step.quiet_seconds or 0) * 1000, wire.FOREVER))
        request.reply(Kind.OK, step.resume, member.page.fd, size=wait_ms, count=quiet_ms, flags=parks)

    def _opened(self, step: instructions.Opened) -> None:
        request = cast(Request, step.ticket)
        row = request.row
        assert row is not None
        row.may_pool |= step.pool
        if _has(request, Flag.RESUMED):
            row.gauge.resume(self._engine.rules.least_context_bytes(row.gpu))
            self._watches[row.gpu].measure(row, min(request.frame.count, _MAX_CONTEXTS), None)
            if request.frame.count:
                self._resumed.add(row)
        # A shim that cannot tell who its caller is does not know the second flag, and so pools nothing.
        pool = Flag.POOL if request.link.pools_everything else Flag.POOL_PYTORCH
        flags = (pool if step.pool else 0) | (Flag.SPILL_PEER if step.spills_to_peers else 0)
        flags |= Flag.SPILL_HOST if step.spills_to_host else 0
        flags |= Flag.BALLAST if step.has_ballast else 0
        request.reply(Kind.OK, row=row.index, flags=flags)

    def _allow(self, step: instructions.Allow) -> None:
        request = cast(Request, step.ticket)
        if request.frame.kind == Kind.CONTEXT and request.row and request.link.is_open:
            self._watches[request.row.gpu].context_allowed(request.row)
        request.reply(Kind.OK)
        # Only now: a self-test's contexts could be taken for part of this one.
        has_context = request.frame.kind == Kind.MEASURE and _has(request, Flag.CREATED)
        if has_context and (row := request.row) and row.member.has_shim:
            slabs = self._slabs[row.gpu]
            if request.link.allocator != "direct" or slabs.pools.is_owed_a_test:
                slabs.test_soon()

    def _deny(self, step: instructions.Deny) -> None:
        flags = Flag.CARD_FULL * step.card_full | Flag.PATIENT * step.is_to_wait
        request = cast(Request, step.ticket)
        request.reply(Kind.DENIED, step.text, size=step.limit_bytes, count=step.used_bytes, flags=flags)

    def warn(self, member: Member, text: str) -> None:
        self.tell(member.key, Kind.NOTICE, text=message(f"warning: {text}"))

    # Endings.

    def _closed(self, link: Link) -> None:
        if (member := link.member) is None:
            return self._placing.closed(link)
        self._links[member.key].remove(link)
        member.connections -= 1
        if not member.connections:
            del self._links[member.key]
            if not member.gone:
                self._engine.feed(inputs.Disconnected(member.key))
                self.watcher.expect_end(member.process)
                for gpu in member.rows:
                    self._watches[gpu].measure_again()

    def _died(self, process: inputs.Process, signal: int | None) -> None:
        for member in list(self._members.by_process.get(process, ())):
            self._end(member)
        self._engine.feed(inputs.Died(process, signal))

    def _replaced(self, member: Member) -> None:
        if not member.gone:
            self._end(member)
            self._engine.feed(inputs.Disconnected(member.key, replaced=True))

    def _forget(self, step: instructions.Forget) -> None:
        if member := self._members.by_key.get(step.member):
            self._end(member)
        self._members.forget(step)

    def _end(self, member: Member) -> None:
        if member.gone:
            return
        member.gone = True
        for link in list(self._links.get(member.key, ())):
            link.close()  # a forked child may hold its other end
        for row in member.rows.values():
            self._resumed.discard(row)
            self._slabs[row.gpu].row_ended(row)
            self._watches[row.gpu].row_ended(row)
