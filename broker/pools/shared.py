"""Shared buffers: cuMemCreate memory, which unlike a pool's can be imported at any size.

A holder of their own makes them. It needs no context, so it costs the card nothing and never has to make
way for a job. The broker keeps each buffer's descriptor, so the holder's death loses nothing.
"""

import asyncio
import os
from collections.abc import Mapping
from typing import cast

import msgspec

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.link import Request
from gpuquota.broker.host.background import finishes, spawn
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.child import ORDER_SECONDS, START_SECONDS, Child, HolderGone
from gpuquota.broker.pools.restarter import Restarter, Words
from gpuquota.quota import wire
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.wire import Flag, Kind

_WORDS = Words(
    warning="the holder of shared buffers on GPU {gpu} {fault}. They keep their data",
    not_started="no process could be started to make it ({})",
    gone="the process that makes it {}",
)


def event_of(request: Request, member: str, gpu: str) -> inputs.BufferInput:
    frame, flags = request.frame, request.frame.flags
    if frame.kind == Kind.UNSHARE:
        return inputs.LeaveBuffer(request, member, gpu, frame.slab)
    name, keep = request.text.decode(errors="surrogateescape"), bool(flags & Flag.KEEP)
    common = request, member, gpu, frame.slab, name, frame.size
    if frame.kind == Kind.MAPPED:
        published, abandoned = not flags & Flag.CREATED, bool(flags & Flag.ABANDONED)
        return inputs.HaveBuffer(*common, frame.count, published, abandoned, keep, request.fd >= 0)
    wait_seconds = None if frame.count == wire.FOREVER else frame.count / 1000
    return inputs.WantBuffer(*common, bool(flags & Flag.CREATE), bool(flags & Flag.JOIN), keep, wait_seconds)


def serve(engine: Engine, watches: Mapping[str, CardWatch]) -> None:
    cards = {gpu: _Buffers(engine, watch) for gpu, watch in watches.items()}
    engine.on(instructions.MakeBuffer, lambda step: cards[step.gpu].make(step))
    engine.on(instructions.HoldBuffer, lambda step: cards[step.gpu].hold(step))
    engine.on(instructions.DropBuffer, lambda step: cards[step.gpu].drop(step))
    engine.on(instructions.HandOver, lambda step: cards[step.gpu].hand_over(step))
    engine.on(instructions.Fail, _fail)


def _fail(step: instructions.Fail) -> None:
    cast(Request, step.ticket).reply(Kind.DENIED, msgspec.json.encode(step.failure).decode())


class _Buffers:
    def __init__(self, engine: Engine, watch: CardWatch) -> None:
        self._engine = engine
        self._watch = watch
        self._holder = Restarter(watch, _WORDS, self._ended)
        self._turn = asyncio.Lock()
        self._descriptors: dict[str, int] = {}
        self._in_holder = watch.own.buffers

    def make(self, step: instructions.MakeBuffer) -> None:
        spawn(
            self._make(step.buffer, step.size_bytes),
            lambda cause: self._engine.feed(inputs.BufferMade(step.buffer, cause)),
        )

    def hold(self, step: instructions.HoldBuffer) -> None:
        request = cast(Request, step.ticket)
        self._descriptors[step.buffer], request.fd = request.fd, -1
        self._watch.measure_again()

    def hand_over(self, step: instructions.HandOver) -> None:
        request = cast(Request, step.ticket)
        fd, flags = self._descriptors[step.buffer], Flag.CREATED * step.created
        request.reply(Kind.OK, fd=fd, flags=flags, slab=step.id, count=step.asked_bytes, size=step.size_bytes)

    def drop(self, step: instructions.DropBuffer) -> None:
        if not step.report:  # the rules have forgotten it already, so its key may be used again
            self._close(step.buffer)
        spawn(self._drop(step))

    async def _make(self, key: str, size_bytes: int) -> None:
        async with self._turn:
            problem = None
            try:
                await self._holder.outlast_dying(ORDER_SECONDS)
                answer, fd = await self._holder.running().ask(orders.Share(key, size_bytes), START_SECONDS)
                if fd < 0:
                    problem = answer.error or "the broker has too many open files"
                else:
                    self._descriptors[key] = fd
                    self._in_holder.add(key)
            except (HolderGone, OSError) as error:
                problem = self._holder.explain(error)
            self._engine.feed(inputs.BufferMade(key, problem))

    async def _drop(self, step: instructions.DropBuffer) -> None:
        async with self._turn:
            if step.report:  # only now, as it may have been in the making
                self._close(step.buffer)
            self._in_holder.discard(step.buffer)
            child = self._holder.child
            if child is not None and not (self._in_holder and await self._frees(child, step.buffer)):
                child.kill()
                await finishes(child.ended, ORDER_SECONDS)
            if step.report:
                self._engine.feed(inputs.BufferDropped(step.buffer))
            self._watch.look_soon()

    @staticmethod
    async def _frees(child: Child, key: str) -> bool:
        try:
            return not (await child.ask(orders.Unshare(key)))[0].error
        except HolderGone:
            return False

    def _close(self, key: str) -> None:
        if key in self._descriptors:
            os.close(self._descriptors.pop(key))

    def _ended(self, _: Child) -> None:
        self._in_holder.clear()
        self._watch.measure_again()
