"""Lets a modelled machine come to rest, and holds what `status` says against what is on the cards.

Of the broker's figures only a job's request is taken on trust, since that is the promise.
"""

from collections import Counter

from gpuquota.quota import kinds
from support import MiB
from support.model.process import WAITING, Process, Runner
from support.model.server import Neighbour

REST_SECONDS = (1, 1, 6, 1, 1)
UNMEASURED_CONTEXT_BYTES = 576 * MiB
MODULE_BYTES = 24 * MiB


def audit(world):
    prompt, world.prompt, world.nvml_hangs = world.prompt, True, False
    for process in world.processes:
        process.stopped = False
    world.reconnect()
    status = _status_at_rest(world)
    books = [Book(world, status, gpu) for gpu in world.served]
    _check_dead_are_gone(world, status)
    for book in books:
        book.check_charges()
    if not world.amnesia:  # a job that was forgotten has its request only once there is room
        for book in books:
            book.check_guarantees()
    world.prompt = prompt


def _status_at_rest(world):
    """Time, or the look that `status` asks for, may let a job in or have the idle policy stop one."""
    while True:
        changes = world.changes
        for seconds in REST_SECONDS:
            world.advance(seconds)
        status = world.status()
        if changes == world.changes:
            return status


def _check_dead_are_gone(world, status):
    living = {process.identity.pid for process in world.processes if process.alive}
    dead = [job.id for job in status.jobs if not living.issuperset(job.pids)]
    world.rules.require(not dead, f"no job has a dead process: {dead}")
    if not any(process.pinned for process in world.processes):
        empty = [job.id for job in status.jobs if not job.pids]
        owners = sum(isinstance(p, Runner) and p.alive and not p.released for p in world.processes)
        world.rules.require(len(empty) <= owners, f"a dead job goes: one of {empty} has no owner")


class Book:
    """Whose each byte of one card is."""

    def __init__(self, world, status, gpu):
        self.world, self.gpu, self.require = world, gpu, world.rules.require
        (self.card,) = (card for card in status.gpus if card.uuid == gpu)
        self.shares = {job.id: share for job in status.jobs for share in job.gpus if share.uuid == gpu}
        self.parked = {job.id for job in status.jobs if job.state == "parked"}
        self.held, self.slack = Counter(), Counter()  # by job
        self.guest_bytes = self.unmanaged_bytes = self.stray_contexts = 0
        living = [process for process in world.processes if process.alive]
        for process in living:
            self._enter(process)
        buffers = world.held_buffers | {use.buffer for p in living for use in p.uses.values()}
        self.shared_bytes = sum(size for at, size in map(world.buffers.get, buffers) if at == gpu)
        self.jobs_bytes = world.used_bytes(gpu) - world.broker_bytes(gpu)
        owned_bytes = self.held.total() + self.guest_bytes + self.shared_bytes + self.unmanaged_bytes
        # The dead's and uncapped children's. Whose job pays for it cannot always be told.
        self.loose_bytes = self.jobs_bytes - owned_bytes
        if not world.figures:  # nor can what a forked child pins be told from a neighbour's growth
            self.loose_bytes += self.stray_contexts * UNMEASURED_CONTEXT_BYTES
            self.loose_bytes += self.unmanaged_bytes * any(process.pinned for process in world.processes)

    def _enter(self, process):
        world, gpu = self.world, self.gpu
        if process.gate.stage in ("parked", "lost"):  # what the card still has of it is loose
            return
        if not process.job and process.peer.ancestors:
            self.stray_contexts += process.contexts[gpu]
            return
        if not process.job:
            self.unmanaged_bytes += process.held(gpu)
            return
        # With no figure for the process, its modules count as unmanaged.
        seen_bytes = process.overhead[gpu] if world.figures else process.contexts[gpu] * world.context_bytes
        self.held[process.job_id] += sum(process.blocks[gpu]) + seen_bytes
        self.unmanaged_bytes += process.overhead[gpu] - seen_bytes
        self.guest_bytes += process.held(gpu) - sum(process.blocks[gpu]) - process.overhead[gpu]
        if not (world.figures or world.guess_bytes):
            self.slack[process.job_id] += process.contexts[gpu] * UNMEASURED_CONTEXT_BYTES

    def check_charges(self):
        card, slack_bytes = self.card, self.slack.total()
        used = Counter({job: share.used_bytes + share.allowance_bytes for job, share in self.shares.items()})
        figures = f"GPU {card.index}: jobs hold {dict(self.held)}, and are charged {dict(used)}"
        if not self.world.amnesia:  # what a process then says that it holds is believed only in part
            enough = all(used[job] >= size - self.slack[job] for job, size in self.held.items())
            self.require(enough, f"a job is charged all that it holds. {figures}")
        counted_bytes = used.total() + card.spilled_bytes + card.shared_bytes + card.unmanaged_bytes
        self.require(
            abs(counted_bytes - self.jobs_bytes) <= slack_bytes,
            f"each byte is charged once: {counted_bytes} for {self.jobs_bytes}. {figures}. {card}",
        )
        beyond_bytes = (used - self.held).total() + card.spilled_bytes - self.guest_bytes
        self.require(
            beyond_bytes <= self.loose_bytes + slack_bytes,
            f"a job pays for nobody else. {figures}, with {self.loose_bytes} loose. {card}",
        )

    def check_guarantees(self):
        """Every job that is on the card fills its request, all at once. Those with `--hold` go first."""
        world, gpu = self.world, self.gpu
        present = {
            p.job_id: p
            for p in world.processes
            if p.can_call
            and p.job
            and p.job_id not in self.parked
            and gpu in p.rows
            and (p.contexts[gpu] or p.blocks[gpu])
        }
        # A job that an uncapped process put on the card was never admitted, and has what room there is.
        short = {share.job.id for share in world.rules.ledger.short if share.card.uuid == gpu}
        for job in short & {event.job for event in world.events if event.kind == "uncapped"}:
            present.pop(job, None)
        runners = {p.final.job.id: p for p in world.processes if isinstance(p, Runner) and p.keeps(gpu)}
        started = {job: self._start(job, runners[job]) for job in runners if job not in present}
        present |= {job: command for job, command in started.items() if command and command.contexts[gpu]}
        holding = {job for job, runner in runners.items() if runner.request.hold}
        taken, can_hold = [], world.tame and kinds.EXCLUSIVE not in world.traits[gpu]
        if can_hold and (holders := [present.pop(job) for job in sorted(holding) if job in present]):
            glutton = Neighbour(world)
            glutton.overhead[gpu] = world.card_free_bytes(gpu)
            for process in holders:
                self._load_module(process)
                taken.append(self._fill(process))
            world.seen["request filled beside a neighbour that took all the rest"] += any(n for _, n in taken)
            glutton.kill()
        taken += [self._fill(process) for process in present.values()]
        for process, size in taken:
            if size and process.alive and process.gate.stage == "running":
                process.free(size, world.index(gpu))
        for command in filter(None, started.values()):
            command.kill()
        world.advance(0.01)

    def _start(self, job, runner):
        """A job that has been admitted and has not used the card yet is owed its request too."""
        world = self.world
        cost_bytes = world.context_bytes if world.figures or world.guess_bytes else UNMEASURED_CONTEXT_BYTES
        if job in self.parked or job not in self.shares or self._unused_bytes(job) < UNMEASURED_CONTEXT_BYTES:
            return None
        command = Process(world, runner.peer.user, runner, **runner.environment())
        if command.context(world.index(self.gpu)) is WAITING:
            world.advance(3)
        if self._check_served(command, "a context"):
            self.held[job] += world.context_bytes
            self.slack[job] += cost_bytes - world.context_bytes
        return command

    def _unused_bytes(self, job):
        promised_bytes = self.shares[job].request_bytes + self.shares[job].allowance_bytes
        return promised_bytes - self.held[job] - self.slack[job] - self.loose_bytes

    def _load_module(self, process):
        job, before_bytes = process.job_id, process.overhead[self.gpu]
        can_load = (
            self.world.figures and process.role == "cuda" and process.contexts[self.gpu] and process.can_call
        )
        if can_load and self._unused_bytes(job) >= MODULE_BYTES:
            process.load_module(MODULE_BYTES, self.world.index(self.gpu))
            self.held[job] += MODULE_BYTES
            is_loaded = process.overhead[self.gpu] == before_bytes + MODULE_BYTES
            self.require(is_loaded, f"the ballast of job {job} gives way to a module")

    def _fill(self, process):
        job, index = process.job_id, self.world.index(self.gpu)
        size = self._unused_bytes(job)
        if size <= 0 or not process.can_call:
            return process, 0
        process.denial = None
        if process.alloc(size, index) is WAITING:
            self.world.advance(3)
        return process, size * self._check_served(process, "its request")

    def _check_served(self, process, what):
        world, job = self.world, process.job_id
        is_denied = process.denial is not None or (process.alive and process.result is WAITING)
        self.require(not is_denied, f"job {job} is granted {what}: {process.denial}")
        made = process.result is True
        is_excused = (
            not (world.tame and process.alive) or self.slack.total() or world.rivals(process, self.gpu)
        )
        self.require(made or is_excused, f"job {job} finds {what} on GPU {self.card.index}")
        world.seen[f"job given {what}"] += made
        return made
