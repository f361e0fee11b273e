"""The cards and the broker's plumbing, with the product's promises checked against what is really held."""

import itertools
import textwrap
from collections import Counter, deque

from gpuquota.quota import claims, kinds
from gpuquota.quota import messages as say
from gpuquota.quota.config import parse_config
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.invariants import CheckedRules
from gpuquota.quota.rules.recovery import Recovery
from support import GiB, MiB
from support.model.nvml import Nvml
from support.model.process import Process, Row, Runner

EPOCH = 1_700_000_000.0
GROUPS = {"user2": ("students",), "user3": ("students",)}


def config_of(text):
    text = textwrap.dedent(text)
    return parse_config((text if "headroom" in text else f'headroom = "0"\n{text}').encode())


class World:
    """With `prompt`, every message arrives before a call returns. Otherwise the caller delivers them."""

    def __init__(self, cards=(16 * GiB,), config="", context_bytes=256 * MiB, reserved_bytes=0, **options):
        self.sizes = {self.uuid(index): size for index, size in enumerate(cards)}
        self.config = config_of(config) if isinstance(config, str) else config
        self.context_bytes, self.reserved_bytes = context_bytes, reserved_bytes
        self.prompt, self.rules_class = options.get("prompt", True), options.get("rules", CheckedRules)
        self.recovers = options.get("recovers", False)  # as a broker does. Otherwise a fault fails the test
        self.reports = []  # of faults: the error, and the lines for the log
        self.nvml = options.get("nvml") or Nvml()
        self.guess_bytes = None  # what the broker has found a context to cost, where NVML has no figure
        traits = options.get("traits", {})  # by a card's index
        self.traits = {gpu: frozenset(traits.get(self.index(gpu), ())) for gpu in self.sizes}
        self.witnesses = []  # each is called with every event, its sender and its instructions
        self.seen = Counter()  # what has happened, to show that histories reach it
        self.nvml_hangs = self.holder_hangs = self.ignores_signals = False
        self.ordered_at = {}  # by member
        self.lags = False  # the card keeps a parked process's memory until time passes
        self.park_test, self.host_problem = ("passed", None), None
        self.tame = True  # nothing has happened that a guarantee cannot bind
        self.amnesia = False  # the store was lost
        self.now, self.changes, self.event_count, self.round_trips = 100.0, 0, 0, 0
        self.processes, self.store = [], {}
        self.buffers = {}  # every shared one that was made, by its number: GPU and size
        self.events, self.history, self.terminations, self.logs = [], [], [], []
        self._numbers = itertools.count(1000)
        self.restart()

    @property
    def figures(self):
        return self.nvml.has_figures

    @figures.setter
    def figures(self, given):
        self.nvml.process_bytes = "exact" if given else "unavailable"

    @staticmethod
    def uuid(index):
        return f"GPU-{index:04x}aaaa"

    @staticmethod
    def index(gpu):
        return int(gpu[4:8], 16)

    def new_identity(self):
        return on.Process(pid := next(self._numbers), 7 * pid)

    @staticmethod
    def account(user):
        """A claim's UID in place of a name is whoever comes through that claim's folder."""
        if user.startswith("claim"):
            return (uid := claims.user_id(user)), str(uid), ()
        return 0 if user == "root" else 1000 + int(user[4:]), user, GROUPS.get(user, ())

    # What tests do.

    def process(self, limit, user="user0", name="train", **variables):
        """A process with GPUQUOTA_LIMIT that has not used a GPU yet."""
        process = Process(self, user, limit=limit, job_limit=limit, job_name=name, **variables)
        process.variables = {
            "job": f"tree{process.identity.pid}",
            "job_pid": process.identity.pid,
        } | process.variables
        return process

    def job(self, limit, *blocks, index=0, **variables):
        process = self.process(limit, **variables)
        assert process.context(index) is True, process.heard
        for size in blocks:
            assert process.alloc(size, index) is True, process.heard
        return process

    def run(self, limit, user="user0", **fields):
        runner = Runner(self, user, limit=limit, **fields)
        runner.reconnect()
        self.flush()
        return runner

    def stranger(self, size, index=0, user="user5"):
        process = Process(self, user, role=None)
        process.overhead[self.uuid(index)] = size * self.take(self.uuid(index), size)
        self.tame = False
        return process

    def send(self, body, user="user0", child=None):
        """Returns the list that the replies will be in."""
        peer = user.peer if isinstance(user, Process) else on.Peer(on.Process(1, 1), *self.account(user))
        replies = []
        self.feed(on.Control(self.ticket(replies), peer, body, child))
        self.flush()
        return replies

    def ask(self, body, user="user0", child=None):
        replies = self.send(body, user, child)
        return replies[0] if replies else None

    def status(self, user="root"):
        replies = self.send(say.GetStatus(), user)
        if self.nvml_hangs:
            self.advance(1.01)
        return replies[0].status

    def only_job(self, name=None):
        (job,) = [job for job in self.status().jobs if name in (None, job.name)]
        return job

    def available(self, index=0):
        return self.status().gpus[index].available_bytes

    def kinds(self):
        return [event.kind for event in self.events]

    def configure(self, text):
        self.config, self.tame = config_of(text), False
        self.feed(on.Configure(self.config))
        self.flush()

    def start_holder(self, size, index=0, can_leave=True):
        self.holders[self.uuid(index)] = size
        self.changes += 1
        self.feed(on.BrokerUse(self.uuid(index), size, can_leave))

    def advance(self, seconds):
        """Time passes, with a Tick at each deadline and a sample at the end."""
        end = self.now + seconds
        # The rules wait only so long for a granted block to appear. After that it can hide dead memory.
        slow = any(isinstance(message, do.Allow) for p in self.processes if p.alive for message in p.inbox)
        self.tame &= not (seconds >= 1 and slow and any(p.pinned is True for p in self.processes))
        while (deadline := self.recovery.deadline) is not None and deadline <= end:
            self.now = max(self.now, deadline)
            self.feed(on.Tick())
            self.flush()
        self.now = max(self.now, end)
        for gate in (
            process.gate for process in self.processes if process.gate.lingers and self.lags is True
        ):
            gate.lingers, self.changes = False, self.changes + 1
        self.wanted_samples |= dict.fromkeys(self.sizes)
        self.flush()

    def restart(self, lose_store=False):
        """kill -9, and a new broker. Processes come back only when they `reconnect` or need it."""
        if lose_store:
            self.store, self.amnesia, self.tame = {}, True, False
        self.rows, self.shown, self.tickets, self.members, self.watched = {}, {}, {}, {}, set()
        self.ballast, self.holders, self.wanted_samples = {}, {}, {}
        self.held_buffers = set()
        self.claim_folders = set()  # those in which this broker listens
        self.looks = []  # each a `Weigh` or a `ProveRoom` that waits for NVML
        self.chores = deque()  # events on their way from the broker's threads and children
        for process in self.processes:
            process.cut_off()
        salt = f"salt{next(self._numbers)}"
        self.rules = self.rules_class(self.config, self, say.BrokerStatus(1, "0"), EPOCH, salt)
        self.recovery = Recovery(self.rules)
        self.is_restoring = True
        self.feed(on.HostFound(64 * GiB))
        for gpu, size in self.sizes.items():
            facts = self.index(gpu), "Model", size, self.reserved_bytes
            self.feed(on.CardFound(gpu, *facts, traits=self.traits[gpu]))
        self.is_restoring = False
        self.feed(on.Restore(dict(self.store)))
        for gpu in self.served:
            self.feed(self.look(gpu)[0])
        self.flush()

    def reconnect(self):
        for process in self.processes:
            process.reconnect()
        self.flush()

    # The cards.

    @property
    def served(self):
        """A look at any other card fails."""
        return [gpu for gpu in self.sizes if not kinds.refusal(self.traits[gpu])]

    def rivals(self, process, gpu):
        """Those whose contexts keep it off an exclusive card."""
        present = (p for p in self.processes if (p.alive or p.pinned) and p.identity != process.identity)
        return [p for p in present if p.contexts[gpu]] if kinds.EXCLUSIVE in self.traits[gpu] else []

    def used_bytes(self, gpu):
        present = [p for p in self.processes if p.alive or p.pinned]
        buffers = self.held_buffers | {use.buffer for p in present for use in p.uses.values()}
        shared_bytes = sum(size for at, size in map(self.buffers.get, buffers) if at == gpu)
        return sum(p.held(gpu) for p in present) + shared_bytes + self.broker_bytes(gpu)

    def broker_bytes(self, gpu):
        return self.holders.get(gpu, 0) + sum(size for (_, at), size in self.ballast.items() if at == gpu)

    def card_free_bytes(self, gpu):
        return self.sizes[gpu] - self.reserved_bytes - self.used_bytes(gpu)

    def take(self, gpu, size, granted=False):
        self.changes += 1
        lack_bytes = size - self.card_free_bytes(gpu)
        if granted and self.tame and lack_bytes > 0:
            doubtful_bytes = sum(
                p.overhead[gpu] - p.measured[gpu] for p in self.processes if p.alive or p.pinned
            )
            self.rules.require(lack_bytes <= doubtful_bytes, "what was granted is there to be had")
        return lack_bytes <= 0

    def look(self, gpu):
        seen, free_bytes = self.nvml.processes(self, gpu), self.card_free_bytes(gpu)
        pinned = {process.identity for process in self.processes if process.pinned}
        heirless = frozenset(dead.process for dead in self.rules.lingering(gpu, self.now)) - pinned
        sample = on.Sampled(gpu, self.now, free_bytes, seen, self.broker_bytes(gpu), heirless=heirless)
        return sample, self.changes

    def measure(self, process, gpu, overhead_bytes):
        if self.figures:
            return on.Measured(process.member, gpu, overhead_bytes)
        guess_bytes = self.guess_bytes and self.guess_bytes * process.contexts[gpu]
        return on.Measured(process.member, gpu, guess_bytes, estimated=bool(guess_bytes))

    def bury(self, process):
        self.changes += 1
        if process.identity in self.watched:
            self.chores.append(on.Died(process.identity))
        self.flush()

    # The pages.

    def read(self, member, gpu):
        row = self.rows[member, gpu]
        return on.Reading(row.used, row.peak, row.pooled, row.stranded, 0, row.cached)

    def take_back(self, member, gpu, at_most, pending):
        row = self.rows[member, gpu]
        row.granted = min(at_most, held := max(0, row.used - pending))
        return held

    # The wires.

    def ticket(self, asker):
        self.tickets[ticket := next(self._numbers)] = asker, getattr(asker, "link", 0)
        return ticket

    def moves(self):
        """Everything that could happen next, each as a function and its argument."""
        moves = [(self._do_chore, None)] if self.chores else []
        if not self.nvml_hangs:
            moves += [(self._begin_sample, gpu) for gpu in self.wanted_samples]
            moves += [(self._look_for, step) for step in self.looks]
        for process in self.processes:
            if process.gate.can_move:
                moves.append((process.gate.move, None))
            if process.outbox:
                moves.append((self._hear, process))
            if process.inbox and process.alive and not process.stopped:
                moves.append((self._tell, process))
        return moves

    def flush(self):
        while self.prompt and (moves := self.moves()):
            move, argument = moves[0]
            move(argument)

    def _begin_sample(self, gpu):
        del self.wanted_samples[gpu]
        self.chores.append(self.look(gpu) if gpu in self.served else self._refusal(gpu))

    def _refusal(self, gpu):
        return on.SampleFailed(gpu, kinds.refusal(self.traits[gpu]).meaning)

    def _do_chore(self, _):
        chore = self.chores.popleft()
        if isinstance(chore, tuple):
            chore, changes = chore
            chore.quiet = changes == self.changes
        self.feed(chore)

    def _look_for(self, step):
        self.looks.remove(step)
        gpus = {each.gpu for each in step.weights} if isinstance(step, do.Weigh) else dict(step.sizes)
        for gpu in sorted(gpus):
            self.feed(self.look(gpu)[0])
        if isinstance(step, do.ProveRoom):
            is_short = any(size > self.card_free_bytes(gpu) for gpu, size in step.sizes)
            self.feed(
                on.RoomProved(step.job, step.number, "the card has too little free" if is_short else None)
            )
            return
        known = [each for each in step.weights if self.figures and each.member in self.members]
        weights = [each._replace(size_bytes=self.members[each.member].held(each.gpu)) for each in known]
        self.feed(on.Weighed(step.job, step.number, weights, self.host_problem))

    def _tell(self, process):
        process.receive(process.inbox.popleft())

    def _hear(self, process):
        event = process.outbox.popleft()
        self.round_trips += 1
        if isinstance(event, on.Open):
            self.rows[event.member, event.gpu] = process.rows.get(event.gpu) or Row()
        self.feed(event, process)
        if isinstance(event, on.Open) and event.resumed:
            self.feed(self.measure(process, event.gpu, process.measured[event.gpu]))

    def feed(self, event, sender=None):
        self.event_count += 1
        self.now += 1e-6
        if isinstance(event, on.Disconnected):
            self.members.pop(event.member, None)
        batches = (
            self.recovery.handle(event, self.now) if self.recovers else [self.rules.handle(event, self.now)]
        )
        for instructions in batches:
            self._follow(event, sender, instructions)
        return instructions

    def _follow(self, event, sender, instructions):
        if sender and isinstance(event, on.Measured) and do.Allow(event.ticket) in instructions:
            sender.measured[event.gpu] = event.overhead_bytes or 0
        for witness in self.witnesses:
            witness(event, sender, instructions)
        for instruction in instructions:
            self._carry_out(instruction)

    def _carry_out(self, step):
        match step:
            case do.Store(key, None):
                self.store.pop(key, None)
            case do.Store():
                self.store[step.key] = step.value
            case do.Grant():
                self.rows[step.member, step.gpu].granted = step.granted_bytes
            case do.ShowShare():
                self.shown[step.job, step.gpu] = step
            case do.Forget():
                self.rows = {key: row for key, row in self.rows.items() if key[0] != step.member}
                self.members.pop(step.member, None)
            case do.ClosePage():
                self.shown = {key: share for key, share in self.shown.items() if key[0] != step.job}
            case do.Notice() | do.Trim() | do.Pressure() | do.Park():
                if isinstance(step, do.Park):
                    self.ordered_at[step.member] = self.now
                if step.member in self.members:
                    self.members[step.member].inbox.append(step)
            case do.Weigh() | do.ProveRoom():
                self.looks.append(step)
            case do.TestParking():
                self.chores += [
                    on.ParkingTested(step.gpu, "running"),
                    on.ParkingTested(step.gpu, *self.park_test),
                ]
            case do.EndParking():
                self.park_test = "failed", step.cause
            case do.Watch():
                self.watched.add(step.process)
                if not any(p.alive and p.identity == step.process for p in self.processes):
                    self.chores.append(on.Died(step.process))
            case do.Sample():
                self.wanted_samples[step.gpu] = None
            case do.Evict():
                self.holders.pop(step.gpu, None)
                self.changes += 1
                self.chores.append(on.BrokerUse(step.gpu, 0))
            case do.Ballast():
                self._move_ballast(step)
            case do.MakeBuffer() | do.HoldBuffer() | do.DropBuffer():
                self._move_buffer(step)
            case do.Terminate():
                self._terminate(step)
            case do.Publish():
                self.events.append(step.event)
            case do.Archive():
                self.history.append(step.record)
            case do.Report():
                self.reports.append((step.error, list(step.lines)))
            case do.OpenClaimFolder():
                self.claim_folders.add(step.claim)
            case do.CloseClaimFolder():
                self.claim_folders.discard(step.claim)
            case do.Log():
                self.logs.append(step.text)
            case _:
                self._answer(step)

    def _move_ballast(self, step):
        if not self.holder_hangs:
            before = self.ballast.pop((step.job, step.gpu), 0)
            room_bytes = 0 if kinds.EXCLUSIVE in self.traits[step.gpu] else self.card_free_bytes(step.gpu)
            size = self.ballast[step.job, step.gpu] = min(step.size_bytes, room_bytes)
            self.changes += size != before
            problem = "out of memory" if size < step.size_bytes else None
            self.chores.append(on.Held(step.job, step.gpu, size, problem))

    def _move_buffer(self, step):
        number = int(step.buffer.partition(".")[2])
        self.changes += 1
        if isinstance(step, do.DropBuffer):
            self.held_buffers.discard(number)
            self.chores += [on.BufferDropped(step.buffer)] * step.report
        elif isinstance(step, do.HoldBuffer):
            self.held_buffers.add(number)
        elif kinds.EXCLUSIVE in self.traits[step.gpu]:
            self.chores.append(on.BufferMade(step.buffer, "the card is exclusive"))
        elif self.holder_hangs or not self.take(step.gpu, step.size_bytes, granted=True):
            self.chores.append(on.BufferMade(step.buffer, "out of memory"))
        else:
            self.buffers[number] = step.gpu, step.size_bytes
            self.held_buffers.add(number)
            self.chores.append(on.BufferMade(step.buffer))

    def _terminate(self, step):
        self.terminations.append(step)
        prompt, self.prompt = self.prompt, False
        for p in self.processes:
            kin = {p.identity, *p.peer.ancestors} & set(step.processes)
            named = kin or (step.token and p.variables.get("job") == step.token)
            if named and p.peer.uid == step.uid and p.identity not in step.spare and not self.ignores_signals:
                p.kill()
        self.prompt = prompt

    def _answer(self, step):
        interim = isinstance(step, do.Respond) and isinstance(step.body, say.Waiting | say.Event)
        interim |= isinstance(step, do.Placing)
        asker, link = self.tickets[step.ticket]
        if not interim:
            self.rules.require(link is not None, "a request has one final answer")
            self.tickets[step.ticket] = asker, None
            if not isinstance(asker, Runner):
                del self.tickets[step.ticket]
        if isinstance(asker, list):
            asker.append(step.body)
        elif link in (asker.link, None) and asker.alive:
            self._check_answer(asker, step)
            asker.inbox.append(step)

    # The promises.

    def _check_answer(self, process, step):
        if isinstance(step, do.Welcome):
            self.members[step.member] = process
        request = process.calls[-1][1] if process.calls else None
        if isinstance(request, on.WantCredit):
            if isinstance(step, do.Allow):
                process.rows[request.gpu].asked = 0
                self.check_within_limit(process, request.gpu)
            elif isinstance(step, do.Deny):
                self._check_beyond_request(process, request.gpu, request.block_bytes * request.awaits)

    def _kin(self, process, gpu):
        return [
            p
            for p in self.processes
            if p.alive and p.job == process.job and gpu in p.rows and not p.gate.is_off
        ]

    def check_alone(self, process, rivals):
        self.seen["context refused by an exclusive card"] += 1
        others = [p.job_id for p in rivals if p.job and p.job != process.job and p.alive]
        self.rules.require(not (others and self.tame), f"an exclusive card has one job, not also {others}")

    def check_within_limit(self, process, gpu):
        """A process that a new broker has not heard from yet keeps the limit of the old one."""
        kin = self._kin(process, gpu)
        if self.figures and not self.amnesia and all((p.member, gpu) in self.rows for p in kin):
            used_bytes = sum(
                p.rows[gpu].used - p.rows[gpu].asked + min(p.measured[gpu], p.overhead[gpu]) for p in kin
            )
            contexts_bytes = sum(p.measured[gpu] for p in kin if p.role == "buffers")  # may be beside it
            within = used_bytes - contexts_bytes <= self.shown[process.job, gpu].limit_bytes
            self.rules.require(within, "no allocation takes a job past its limit")

    def _check_beyond_request(self, process, gpu, awaited_bytes):
        job = self.rules.ledger.jobs.get(process.job)
        share = job and job.shares[gpu]
        if share and share.admitted and all(account.has_row for account in share.active):
            wanted_bytes = sum(self.rows[a.member.key, gpu].used + a.fixed_bytes for a in share.active)
            wanted_bytes += sum(account.waking_bytes for account in share.accounts)
            wanted_bytes += awaited_bytes + sum(remains.size_bytes for remains in share.remains)
            self.rules.require(wanted_bytes > share.promised_bytes, "a job can always reach its request")

    def end(self):
        """Kills everything. All memory must come back, and nothing may be left but what outlives jobs."""
        self.prompt, self.nvml_hangs, self.holder_hangs = False, False, False
        for process in self.processes:
            process.kill()
        self.prompt = True
        self.flush()
        for buffer in self.status().buffers if self.rules.ledger.buffers else ():
            self.send(say.Remove(buffer.name, buffer.user), "root")
        for _ in range(3):
            self.advance(20)
        ledger = self.rules.ledger
        left = [ledger.jobs, ledger.members, ledger.watched, ledger.queue, ledger.by_token, self.rows]
        left += [ledger.parkable, ledger.tended]
        left += [
            [key for key in self.store if key.startswith(("job", "member", "buffer"))],
            any(self.ballast.values()),
        ]
        left.append(self.held_buffers)
        self.rules.require(self.rules.idle and not any(left), f"nothing is left: {left}")
        unanswered = [asker for asker, _ in self.tickets.values() if isinstance(asker, list)]
        self.rules.require(not unanswered, "every command is answered")
        self.rules.require(ledger.host_bytes == 0, "the host's memory is back")
        for card in ledger.cards.values():
            self.rules.require(card.claimed_bytes == card.unmanaged_bytes == 0, "all memory is back")
