"""Counts what the rules have really done in a history. A check that nothing reaches proves nothing."""

from gpuquota.quota import kinds
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do


class Census:
    def __init__(self, world):
        self.world = world

    def __call__(self, event, sender, instructions):
        self.world.seen.update(filter(None, (self._name(event, sender, step) for step in instructions)))

    def _name(self, event, sender, step):
        match event, step:
            case _, do.Publish(event=news):
                if news.kind == "admitted":
                    traits = self.world.traits[news.uuid]
                    self.world.rules.require(not kinds.refusal(traits), "no job gets a card that is refused")
                    return " ".join(["admitted", *sorted(traits)])
                return news.kind
            case _, do.HandOver():
                return "buffer made" if step.created else "buffer attached"
            case _, do.Placed() if step.shown:
                return "placed"
            case _, do.Ballast() if step.size_bytes:
                return "ballast"
            case on.WantSpill(held=False), do.Allow(event.ticket):
                return "spill to the host" if event.place == on.HOST else "spill to a peer"
            case on.Measured(created=True), do.Allow(event.ticket) if sender.role == "buffers":
                return "API's context"
            case on.WantCredit(), do.Allow(event.ticket) if sender.role == "buffers":
                return "API's buffer"
        return None
