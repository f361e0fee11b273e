"""Holds parking to what the docs say, by what the modelled processes asked for and have done."""

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.sizes import parse_duration


class Parks:
    def __init__(self, world):
        self.world = world

    def __call__(self, event, sender, instructions):
        world = self.world
        for step in instructions:
            process = world.members.get(step.member) if isinstance(step, do.Park) else None
            if process and step.step == "checkpoint":
                self._check_safe(process)
            elif process and step.step == "lock":
                self._check_grounds(process)
            elif process and step.step == "restore":
                world.seen["restore under a later broker"] += process.gate.parked_under is not world.rules

    def _check_safe(self, process):
        process.gate.parked_under = self.world.rules
        kin = [p for p in self.world.processes if p.alive and p.job == process.job and p.connected]
        is_private = not any(p.uses or +p.spilled for p in kin if not p.calls)
        self.world.rules.require(is_private, "a job is parked only with memory that a checkpoint keeps")

    def _check_grounds(self, process):
        world, job = self.world, self.world.rules.ledger.jobs[process.job]
        attempt = job.parking.attempt
        if not attempt or attempt.cause.startswith("by "):
            return
        world.seen["park of a busy job" if attempt.is_forced else "park of an idle job"] += 1
        asked = process.variables.get("park_after")
        if not (attempt.is_forced or process.outbox or world.amnesia) and asked:
            called_at = process.gate.called_at
            is_idle = called_at is not None and world.now - called_at >= parse_duration(asked) - 1e-3
            world.rules.require(is_idle, f"job {job.id} is parked only once it has been idle for long enough")
