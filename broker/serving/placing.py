"""Serves `PLACE`, which has a connection to itself, since it comes before the process joins its job."""

from collections.abc import Awaitable, Callable
from typing import cast

from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.link import Link, Request
from gpuquota.broker.host.background import spawn
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.wire import Flag, Kind

# Who sent a request, and its text with the broker's pids. None once it has been refused.
Identify = Callable[[Request], Awaitable[tuple[inputs.Peer, bytes] | None]]


class Placing:
    def __init__(self, engine: Engine, identify: Identify) -> None:
        self._engine = engine
        self._identify = identify
        self._asked: dict[Link, inputs.Unplace] = {}
        engine.on(instructions.Placing, _tell)
        engine.on(instructions.Placed, _answer)

    def receive(self, request: Request) -> None:
        spawn(self._place(request), request.refuse)

    def closed(self, link: Link) -> None:
        if (event := self._asked.pop(link, None)) and not cast(Request, event.asked).is_answered:
            self._engine.feed(event)

    async def _place(self, request: Request) -> None:
        if sender := await self._identify(request):
            peer, text = sender
            self._asked[request.link] = inputs.Unplace(peer.process, request)
            self._engine.feed(inputs.Place(request, peer, text))


def _tell(step: instructions.Placing) -> None:
    cast(Request, step.ticket).link.send(Kind.NOTICE, step.text)


def _answer(step: instructions.Placed) -> None:
    text = f"{','.join(step.given)} {','.join(step.shown)}" if step.given else ""
    flags = (Flag.SURVEY if step.needs_survey else 0) | (Flag.NUMBERS if step.as_numbers else 0)
    flags |= Flag.TRANSLATED if step.is_translation else 0
    cast(Request, step.ticket).reply(Kind.OK, text, flags=flags)
