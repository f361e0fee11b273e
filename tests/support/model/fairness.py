"""Holds priorities, placement and time limits to what the docs say, and lets a machine run dry.

It goes by `status` and the events, and by what the modelled processes asked for.
"""

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from support import GiB
from support.model.process import Runner

TIME_LIMIT_SECONDS = 40


def borrows(job):
    return "waiting to borrow" in (job.reason or "")


class Fairness:
    def __init__(self, world):
        self.world, self.require = world, lambda *fact: world.rules.require(*fact)
        self.started = {}  # by job
        self.waiting = set()  # after the event before

    def __call__(self, event, sender, instructions):
        world = self.world
        news = [step.event for step in instructions if isinstance(step, do.Publish)]
        if news:
            status = world.rules.status()
            jobs = {job.id: job for job in status.jobs}
            admitted = [each for each in news if each.kind == "admitted"]
            for each in news:
                if each.kind == "admitted" and each.job in jobs:
                    self.started.setdefault(each.job, world.now)
                    self._check_low(jobs[each.job], each.uuid, status)
                    if len(admitted) == 1:
                        self._check_spread(jobs[each.job], each.uuid, status)
                elif each.kind == "stopping" and "time limit" in each.message and not world.amnesia:
                    world.seen["time limit"] += 1
                    seconds = world.now - self.started.get(each.job, 0)
                    self.require(seconds >= TIME_LIMIT_SECONDS - 1e-3, "a job has all of its time")
                elif each.kind == "waiting":
                    world.seen["call that waits to borrow"] += "to borrow " in each.message
                    world.seen["call that waits for a resize"] += "for a resize" in each.message
        world.seen["refusal of the youngest"] += any(
            "youngest" in getattr(s, "text", "") for s in instructions
        )
        self.waiting = {waiter.job.id for waiter in world.rules.ledger.queue}
        if isinstance(event, on.Tick) and not world.amnesia:
            self._check_times()

    def _check_low(self, job, gpu, status):
        if job.priority != "low" or self.world.config.reservations:
            return
        self.world.seen["low job admitted"] += 1
        (card,) = (card for card in status.gpus if card.uuid == gpu)
        for other in status.jobs:
            if other.priority == "low" or not other.reason:
                continue
            # Where something that is no job may be in its way, or its own quota, it keeps nobody out.
            is_excused = card.unmanaged_bytes or card.shared_bytes or "quota" in other.reason
            queues = other.state == "waiting" and not is_excused and other.id in self.waiting
            wants = any(
                share.uuid == gpu and share.limit_bytes <= card.capacity_bytes
                for share in other.gpus
                if queues and not share.used_bytes and f"GPU {card.index} has" in other.reason
            )
            wants |= borrows(other) and f" on GPU {card.index}: " in other.reason
            self.require(not wants, f"low job {job.id} delays nobody, not job {other.id}")

    def _check_spread(self, job, gpu, status):
        runners = (p for p in self.world.processes if isinstance(p, Runner) and p.alive and not p.final)
        asked = [p.request for p in runners if (p.peer.user, p.request.name) == (job.user, job.name)]
        is_plain = len(asked) == 1 and "max" not in (asked[0].limit, asked[0].request)
        if not is_plain or asked[0].options.get("placement") == "pack" or self.waiting - {job.id}:
            return
        if self.world.config.reservations or job.pids != [] or job.age_seconds > 1:
            return
        (card,) = (card for card in status.gpus if card.uuid == gpu)
        present = {share.uuid for other in status.jobs if other is not job for share in other.gpus}
        empty = [
            other
            for other in status.gpus
            if other.available_bytes == other.capacity_bytes == card.capacity_bytes
            if other.uuid not in present and not other.traits
        ]
        others = (share for other in status.jobs if other is not job for share in other.gpus)
        is_shared = any(share.uuid == gpu and share.used_bytes for share in others)
        self.world.seen["job placed beside an empty card"] += bool(empty)
        self.require(not (is_shared and empty), f"job {job.id} is spread to a card that is idle")

    def _check_times(self):
        for job in self.world.rules.ledger.jobs.values():
            if job.options.time_limit and job.members and not job.stopped_by:
                seconds = self.world.now - self.started.get(job.id, self.world.now)
                self.require(seconds <= TIME_LIMIT_SECONDS + 1, f"job {job.id} is stopped at its time limit")


def run_dry(world):
    """Lets every job end that is not waiting for memory, again and again. Nobody may be left."""
    world.prompt, world.nvml_hangs, world.holder_hangs = True, False, False
    for process in world.processes:
        process.stopped = False
        if process.pinned:
            process.kill()
    world.reconnect()
    grown = set()
    while living := [process for process in world.processes if process.alive]:
        _grow(world, [process for process in living if process not in grown], grown)
        status = world.status()
        for buffer in status.buffers:
            world.send(say.Remove(buffer.name, buffer.user), "root")
        if not (free := _free_to_end(living, status)):
            world.advance(20)
            status = world.status()
            free = _free_to_end(living, status)
            reasons = [(job.id, job.reason) for job in status.jobs]
            world.rules.require(free, f"there is no deadlock: {reasons}")
        for process in free:
            process.kill()
        world.advance(3)


def _grow(world, processes, grown):
    """Those that may wait take turns at taking more, which is how they come to a deadlock."""
    patient = [p for p in processes if p.role == "cuda" and p.variables.get("on_limit") == "wait"]
    for process in patient * 4:
        gpus = [gpu for gpu, count in process.contexts.items() if count]
        if gpus and process.can_call:
            grown.add(process)
            process.alloc(3 * GiB, world.index(gpus[0]))
            world.advance(2.1)


def _free_to_end(living, status):
    """A process with two jobs may wait in the queue for what it holds itself, and is then left out."""
    paused = {job.id for job in status.jobs if borrows(job)}
    parked = {job.id for job in status.jobs if job.state == "parked"}
    queued = {job.id for job in status.jobs if job.state == "waiting"}
    paused |= {p.job_id for p in living if p.gate.is_wanted or (p.calls and p.job_id in parked)}
    stuck = {p.identity for p in living if _job_id(p) in paused}
    for process in living:
        is_alone = sum(other.identity == process.identity for other in living) == 1
        asks = not process.final if isinstance(process, Runner) else process.calls and not process.job
        if is_alone and (asks or (process.calls and process.job_id in queued)):
            stuck.add(process.identity)
    return [process for process in living if process.identity not in stuck or not process.alive]


def _job_id(process):
    return process.final.job.id if isinstance(process, Runner) and process.admitted else process.job_id
