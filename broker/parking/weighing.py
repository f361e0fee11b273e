"""Carries out `Weigh`: what NVML says that a locked job has, and whether the host can take it."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from functools import partial

from gpuquota.broker.cards.watch import CardWatch
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.rows import Member, Members
from gpuquota.broker.host.background import finishes, in_thread, spawn
from gpuquota.broker.parking import host
from gpuquota.quota.rules import inputs, instructions

_HOST_SECONDS = 3.0


class Weighing:
    def __init__(self, engine: Engine, members: Members, watches: Mapping[str, CardWatch]) -> None:
        self._engine = engine
        self._members = members
        self._watches = watches
        self._turn = asyncio.Lock()
        self._passed: dict[Member, int] = {}  # two jobs in one cgroup must not both count on its room
        engine.on(instructions.Weigh, lambda step: spawn(self._weigh(step), partial(self._answer, step, [])))

    async def _weigh(self, step: instructions.Weigh) -> None:
        gpus = list({weight.gpu for weight in step.weights})
        looks = await asyncio.gather(*(self._watches[gpu].look() for gpu in gpus))
        readings = dict(zip(gpus, looks, strict=True))
        weights, images = [], Counter[Member]()
        for weight in step.weights:
            member, reading = self._members.by_key.get(weight.member), readings[weight.gpu]
            if reading is None:
                return self._answer(step, [], f"GPU {self._watches[weight.gpu].card.index} cannot be read")
            if member is None or member.gone:
                return self._answer(step, [], "one of its processes has just ended")
            if figure_bytes := (reading.processes or {}).get(member.process.pid):
                weights.append(weight._replace(size_bytes=figure_bytes))
            images[member] += max(weight.size_bytes, figure_bytes or 0)
        async with self._turn:
            self._answer(step, weights, await self._host_problem(step, images))

    async def _host_problem(self, step: instructions.Weigh, images: Mapping[Member, int]) -> str | None:
        self._passed = {
            member: size_bytes
            for member, size_bytes in self._passed.items()
            if member.stage in ("locked", "leaving") and member.job != step.job and not member.gone
        }
        coming_bytes = max(step.coming_bytes, sum(self._passed.values()))
        asking = in_thread(partial(host.problem, _by_pid(images), _by_pid(self._passed), coming_bytes))
        if not await finishes(asking, _HOST_SECONDS):
            return f"its memory limits could not be read within {_HOST_SECONDS:g}s"
        if asking.result() is None:
            self._passed.update(images)
        return asking.result()

    def _answer(self, step: instructions.Weigh, weights: list[inputs.Weight], problem: str | None) -> None:
        self._engine.feed(inputs.Weighed(step.job, step.number, weights, problem))


def _by_pid(images: Mapping[Member, int]) -> host.Images:
    return {member.process.pid: size_bytes for member, size_bytes in images.items()}
