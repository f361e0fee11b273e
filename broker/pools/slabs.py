"""The slabs that one card's holder keeps: whose each is, and when it may be destroyed.

A slab is destroyed once its owner and every process that attached it have let go. When a holder ends,
its slabs live on in their importers, and go back to the card when those let go.
"""

import asyncio
import contextlib
import logging
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.link import Request
from gpuquota.broker.core.rows import Row
from gpuquota.broker.host.background import spawn
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.child import Child, HolderGone
from gpuquota.broker.pools.supervisor import Pools
from gpuquota.quota import wire
from gpuquota.quota.wire import Flag, Kind

LINGER_SECONDS = 30.0  # an empty holder's wait while a process that may want a slab is on the card
_LEAVE_SECONDS = 0.1
_VMM_UNIT_BYTES = 2 << 20

_log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Slab:
    id: int
    size_bytes: int
    vmm: bool
    uid: int
    holder: Child
    owner: Row | None
    tag: int  # what its owner called the request
    importers: list[Row] = field(default_factory=list)  # once for each attachment
    payer: Row | None = None  # the importer that is charged for it once the owner has let go


class Slabs:
    def __init__(self, pools: Pools, watch: CardWatch, rows: Mapping[str, Row]) -> None:
        self.pools = pools
        self._watch = watch
        self._rows = rows
        self._slabs: dict[int, _Slab] = {}
        self._of_row: dict[Row, set[_Slab]] = {}
        self._returning: weakref.WeakKeyDictionary[Row, asyncio.Lock] = weakref.WeakKeyDictionary()
        self._timer: asyncio.TimerHandle | None = None
        self._empty_since: float | None = None
        pools.on_holder_ended = self._holder_ended

    async def make(self, request: Request, row: Row) -> None:
        size_bytes, vmm = int(request.frame.size), bool(request.frame.flags & Flag.VMM)
        well_formed = size_bytes % (_VMM_UNIT_BYTES if vmm else wire.SLAB_UNIT_BYTES) == 0
        if not (size_bytes and well_formed and (vmm or size_bytes <= wire.MAX_SLAB_BYTES)):
            return request.refuse(
                f"the broker was asked for a slab of {size_bytes} bytes, which is no slab size"
            )
        tag = int(request.frame.count)
        if earlier := self._tagged(row, tag):  # the request has come again, so its answer was lost
            await self._let_go(earlier, row)
        if not (row.may_pool and self._is_paid(row, size_bytes)):
            request.reply(Kind.DENIED)
            return
        row.wants_slabs = True
        # The pool machinery's limit on size does not apply to cuMemCreate memory.
        tested_bytes = wire.SLAB_UNIT_BYTES if vmm else size_bytes
        holder = await self.pools.holder_for(tested_bytes, on_demand=request.link.pools_everything)
        if holder is None or not request.link.is_open or not self._is_paid(row, size_bytes):
            request.reply(Kind.DENIED)
            return self.contexts_changed()
        slab = _Slab(int.from_bytes(os.urandom(8)) or 1, size_bytes, vmm, row.member.uid, holder, row, tag)
        self._slabs[slab.id], self._empty_since = slab, None
        self._of_row.setdefault(row, set()).add(slab)
        row.slab_bytes += size_bytes
        if not await self._hand_over(request, slab, orders.Export(slab.id, size_bytes, vmm)):
            await self._let_go(slab, row)
            request.reply(Kind.DENIED)

    async def take_back(self, request: Request, row: Row) -> None:
        # In turn: one that comes again on a new connection is not done before the first is.
        async with self._returning.setdefault(row, asyncio.Lock()):
            slab = self._slabs.get(request.frame.slab) or self._tagged(row, request.frame.count)
            if slab and slab.owner is row:
                await self._let_go(slab, row)
        request.reply(Kind.OK)

    async def attach(self, request: Request, row: Row) -> None:
        slab = self._slabs.get(request.frame.slab)
        if slab and slab.uid == row.member.uid and slab.owner is not row and not row.member.gone:
            slab.importers.append(row)
            self._of_row.setdefault(row, set()).add(slab)
            if await self._hand_over(request, slab, orders.ExportAgain(slab.id)):
                return
            await self._let_go(slab, row)
        request.reply(Kind.DENIED)

    async def detach(self, request: Request, row: Row) -> None:
        slab = self._slabs.get(request.frame.slab)
        if slab and row in slab.importers:
            await self._let_go(slab, row)
        request.reply(Kind.OK)

    def row_ended(self, row: Row) -> None:
        for slab in list(self._of_row.get(row, ())):
            slab.importers = [importer for importer in slab.importers if importer is not row]
            spawn(self._let_go(slab, row))
        self.contexts_changed()

    def test_soon(self) -> None:
        self.pools.test_soon()
        self.contexts_changed()

    def contexts_changed(self) -> None:
        """The holder may have nothing left to stay for."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LEAVE_SECONDS, self._consider_leaving)

    def _tagged(self, row: Row, tag: int) -> _Slab | None:
        return next((s for s in self._of_row.get(row, ()) if tag and s.tag == tag and s.owner is row), None)

    def _is_paid(self, row: Row, size_bytes: int) -> bool:
        return not row.member.gone and row.slab_bytes + size_bytes <= min(row.used_bytes, row.granted_bytes)

    async def _hand_over(self, request: Request, slab: _Slab, order: orders.Order) -> bool:
        try:
            answer, fd = await slab.holder.ask(order)
        except HolderGone:
            return False
        if fd < 0:
            if not answer.out_of_memory:
                _log.warning("a slab on GPU %d could not be made: %s", self._watch.card.index, answer.error)
            return False
        try:
            flags, blob = Flag.VMM if slab.vmm else 0, tuple(answer.data)
            return request.reply(Kind.OK, fd=fd, slab=slab.id, size=slab.size_bytes, blob=blob, flags=flags)
        finally:
            os.close(fd)

    async def _let_go(self, slab: _Slab, row: Row) -> None:
        """Ends the row's ownership, or one of its attachments."""
        owned = slab.owner is row
        if owned:
            slab.owner = None
        elif row in slab.importers:
            slab.importers.remove(row)
        if row not in slab.importers and slab in self._of_row.get(row, ()):
            self._of_row[row].remove(slab)
            if not self._of_row[row]:
                del self._of_row[row]
        if slab.owner is None and not slab.importers and slab.id in self._slabs:
            del self._slabs[slab.id]
            with contextlib.suppress(HolderGone):
                answer, _ = await slab.holder.ask(orders.Destroy(slab.id))
                if answer.error:  # nothing else would give the memory back
                    slab.holder.kill(f"could not free a slab ({answer.error})")
                    await slab.holder.ask(orders.Destroy(slab.id))
            if row.member.gone:
                self._watch.look_soon()
            self.contexts_changed()
        if owned and not slab.holder.ended.done():
            row.slab_bytes -= slab.size_bytes
        self._charge_importer(slab)

    def _charge_importer(self, slab: _Slab) -> None:
        payer = slab.importers[0] if slab.importers and slab.owner is None else None
        if payer is not slab.payer:
            for row, size_bytes in ((payer, slab.size_bytes), (slab.payer, -slab.size_bytes)):
                if row is not None and not row.member.gone:
                    row.pinned_bytes += size_bytes
                    self._watch.report(row)
            slab.payer = payer

    def _holder_ended(self) -> None:
        self._empty_since = None
        for row in self._rows.values():
            row.slab_bytes = 0

    def _consider_leaving(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = None
        if any(slab.holder.is_alive for slab in self._slabs.values()):
            return
        self._empty_since = self._empty_since or loop.time()
        wanted = any(
            row.wants_slabs and row.member.has_shim and row.gauge.contexts and not row.member.gone
            for row in self._rows.values()
        )
        left_seconds = self._empty_since + LINGER_SECONDS - loop.time()
        if self.pools.is_preparing or (wanted and left_seconds > 0):
            self._timer = loop.call_later(
                1.0 if self.pools.is_preparing else left_seconds, self._consider_leaving
            )
        else:
            self.pools.end_holder()
