"""A process that follows the shim's side of the protocol, and a client of the control socket.

Each call is a generator that yields requests and is sent their answers, so that the world decides
when, and whether, a message arrives. What a process holds is kept apart from what the rules think.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from support.model.gate import Gate

WAITING = "waiting"
FIRST_ROOM_BYTES = 16 << 20


def id_of(job_key):
    return job_key.rpartition("-")[2].partition(".")[0]


@dataclass
class Row:
    used: int = 0
    granted: int = 0
    peak: int = 0
    pooled: int = 0
    stranded: int = 0
    cached: int = 0
    asked: int = 0  # of used, not yet answered by the rules


class Process:
    def __init__(self, world, user, parent=None, role="cuda", beside=None, **variables):
        """`beside` is another part of the same process: see server.py."""
        self.world, self.role, self.variables = world, role, variables
        self.identity = beside.identity if beside else world.new_identity()
        ancestors = (parent.identity, *parent.peer.ancestors) if parent else ()
        command = ("/usr/bin/python", "train.py", "--token=secret")
        self.peer = on.Peer(self.identity, *world.account(user), command, ancestors)
        self.alive, self.stopped, self.pinned, self.busy = True, False, False, None
        self.blocks = defaultdict(list)
        self.slabs = defaultdict(list)  # of blocks: those that the holder made
        self.spilled = Counter()  # by GPU and place
        self.room_bytes = None  # of the latest place that denied a spill
        self.contexts, self.overhead = Counter(), Counter()
        self.measured = Counter()  # of overhead: what the rules have accepted
        self.rows = {}
        self.has_ballast = set()  # by GPU
        self.uses = {}  # of shared buffers: see sharer.py
        self.member = self.job = None
        self.placed = None  # the GPUs that it was told to see
        self.link = 0  # moves with each connection, so that answers on an old one are lost
        self.connected = False
        self.outbox, self.inbox = deque(), deque()
        self.calls = []  # [generator, its unanswered request]; the last one runs
        self._resuming = self.result = None
        self.heard, self.pressures = [], []
        self.on_pressure = None
        self.can_wait = True  # the first releases' shims cannot
        self.denial = None
        self.gate = Gate(self)
        world.processes.append(self)

    @property
    def job_id(self):
        return self.job and id_of(self.job)

    @property
    def asked_gpus(self):
        return self.variables.get("asked_gpus")

    @property
    def can_call(self):
        return self.alive and not self.calls and self.gate.stage == "running"

    def held(self, gpu):
        if self.gate.is_off:
            return 0
        guest_bytes = sum(size for (_, place), size in self.spilled.items() if place == gpu)
        return sum(self.blocks[gpu]) + self.overhead[gpu] + guest_bytes

    # What a test calls. Each gives the result, or WAITING; `result` has it later.

    def context(self, index=0):
        return self._call(self._context(self.world.uuid(index)))

    def place(self):
        """As a program with GPUQUOTA_GPUS begins: with a context on the first card that it is shown."""
        return self._call(self._place())

    def end_context(self, index=0):
        return self._call(self._end_context(self.world.uuid(index)))

    def load_module(self, size, index=0):
        return self._call(self._load_module(self.world.uuid(index), size))

    def alloc(self, size, index=0, quiet=False):
        return self._call(self._alloc(self.world.uuid(index), size, quiet))

    def spill(self, size, place, index=0):
        """`place` is a card's index, or HOST."""
        return self._call(self._spill(self._route(index, place), size))

    def unspill(self, size, place, index=0):
        self.spilled[route := self._route(index, place)] -= size
        return self._call(self._report_spill(route))

    def _route(self, index, place):
        return self.world.uuid(index), place if place == on.HOST else self.world.uuid(place)

    def open(self, index=0):
        return self._call(self._open(self.world.uuid(index)))

    def free(self, size, index=0):
        gpu = self.world.uuid(index)
        self.blocks[gpu].remove(size)
        self.rows[gpu].used -= size
        self.world.changes += 1

    def row(self, index=0):
        return self.rows[self.world.uuid(index)]

    def free_bytes(self, index=0):
        """The sum that the shim does for cuMemGetInfo."""
        gpu = self.world.uuid(index)
        share = self.world.shown[self.job, gpu]
        rows = [
            row for (member, at), row in self.world.rows.items() if at == gpu and self.job + "/" in member
        ]
        return max(0, share.reach_bytes - share.fixed_bytes - sum(min(r.used, r.granted) for r in rows))

    def child(self, **variables):
        return Process(self.world, self.peer.user, self, **self.variables | variables)

    def kill(self, pinned=False):
        for part in {self, *(p for p in self.world.processes if p.identity == self.identity)}:
            # Only the last user's death is followed up. What an earlier one's child pins may end unmanaged.
            self.world.tame &= not (pinned and part.uses)
            part.alive, part.pinned = False, pinned
            part.calls.clear()
            part.outbox.clear()
        self.world.bury(self)

    def hang_up(self):
        """Closes its descriptors, and comes back with its next request."""
        if self.connected:
            self.world.feed(on.Disconnected(self.member))
        elif self._is_placing:
            self.world.feed(on.Unplace(self.identity, self.calls.pop()[1].ticket))
        self.cut_off()

    # The protocol.

    @property
    def _is_placing(self):
        return bool(self.calls) and isinstance(self.calls[-1][1], on.Place)

    def is_answer_to_call(self, step):
        return bool(self.calls) and step.ticket == self.calls[0][1].ticket

    def cut_off(self):
        self.link += 1
        self.connected = False
        self.outbox.clear()
        self.inbox.clear()
        self.gate.cut_off()
        if self._is_placing:
            self.calls[-1][1] = replace(self.calls[-1][1], ticket=None)
            return
        self.calls = [call for call in self.calls if self.member and call is not self._resuming]
        self._resuming = None

    def reconnect(self):
        if self._is_placing and (request := self.calls[-1][1]).ticket is None:
            request.ticket = self.world.ticket(self)
            self.outbox.append(request)
        elif self.alive and self.member and not (self.connected or self._resuming):
            self._resuming = [self._resume(), None]
            self.calls.append(self._resuming)
            self._step(None)

    def _call(self, generator):
        assert not self.calls and self.gate.stage == "running"
        self.gate.note_call()
        self.result = WAITING
        self.calls.append([generator, None])
        self._step(None)
        self.world.flush()
        return self.result

    def go_on(self, call, answer):
        """With a call that the gate has held back. While it is reconnecting, the call is sent anew."""
        self.calls.insert(0, call)
        if self.connected and len(self.calls) == 1:
            self.gate.report()
            self._step(answer)

    def _step(self, answer):
        call = self.calls[-1]
        try:
            call[1] = call[0].send(answer)
        except StopIteration as stop:
            self.calls.pop()
            if not self.calls:
                self.result = stop.value
                return
        if self.member and not (self.connected or self._resuming):
            return self.reconnect()
        request = self.calls[-1][1]
        request.ticket = self.world.ticket(self)
        if isinstance(request, on.WantCredit) and not request.awaits:
            self.rows[request.gpu].asked = request.block_bytes
        if hasattr(request, "member"):
            request.member = self.member
        self.outbox.append(request)

    def receive(self, message):
        match message:
            case do.Notice() | do.Placing():
                self.heard.append(message.text)
            case do.Park():
                self.gate.receive(message)
            case do.Pressure() | do.Trim():
                if isinstance(message, do.Pressure):
                    self.pressures.append(message.size_bytes)
                if self.on_pressure and self.gate.stage == "running":
                    self.on_pressure()
                if isinstance(message, do.Trim):
                    self.outbox.append(on.Trimmed(self.member, message.gpu))
            case _:
                if isinstance(message, do.Deny | do.Refuse) and message.text:
                    self.heard.append(message.text)
                    self.denial = message
                if not self.gate.holds_back(message):
                    self._step(message)

    def _text(self, **entries):
        values = self.variables | entries
        return "".join(f"{key}={value}\0" for key, value in values.items() if value is not None).encode()

    def _place(self):
        answer = yield on.Place(None, self.peer, self._text(surveyed=1))
        if not isinstance(answer, do.Placed):
            return False
        self.placed = answer.shown
        return (yield from self._context((answer.shown or list(self.world.sizes))[0]))

    def _hello(self):
        text = self._text(resume=self.job) if self.job else self._text()
        answer = yield on.Hello(None, self.peer, text, self.role == "observer", self.role == "buffers")
        if isinstance(answer, do.Welcome):
            self.member, self.job, self.connected = answer.member, answer.job, True
            self.gate.is_open = answer.quiet_seconds is not None and self.can_wait
            self.gate.report()
        return self.connected

    def _resume(self):
        if not (yield from self._hello()):
            return
        for gpu in list(self.rows):
            held = sum(self.blocks[gpu]), self.contexts[gpu], self.gate.notes.get(gpu, 0)
            yield on.Open(None, self.member, gpu, True, *held)
        for route in list(self.spilled):
            yield from self._report_spill(route)

    def _report_spill(self, route):
        answer = yield on.WantSpill(None, self.member, *route, self.spilled[route], held=True)
        return isinstance(answer, do.Allow)

    def _spill(self, route, size):
        self.spilled[route] += 0
        answer = yield on.WantSpill(None, self.member, *route, self.spilled[route] + size)
        if not isinstance(answer, do.Allow):
            self.room_bytes = getattr(answer, "limit_bytes", None)
            return False
        if route[1] == on.HOST or self.world.take(route[1], size, granted=True):
            self.spilled[route] += size
            return True
        yield from self._report_spill(route)
        return False

    def _open(self, gpu):
        if not self.member and not (yield from self._hello()):
            return False
        if gpu not in self.rows:
            answer = yield on.Open(None, self.member, gpu)
            if isinstance(answer, do.Refuse):
                return False
            self.rows[gpu], self.pool = self.world.rows[self.member, gpu], answer.pool
            self.has_ballast |= {gpu} if answer.has_ballast else set()
        return True

    def _measure(self, gpu, created=False):
        event = self.world.measure(self, gpu, self.overhead[gpu])
        event.contexts, event.created = self.contexts[gpu], created
        answer = yield event
        return isinstance(answer, do.Allow)

    def _context(self, gpu):
        if not (yield from self._open(gpu)):
            return False
        if not isinstance((yield on.WantContext(None, self.member, gpu, self.can_wait)), do.Allow):
            return False
        made, room_bytes = False, 0
        if rivals := self.world.rivals(self, gpu):
            self.world.check_alone(self, rivals)
        else:
            made, room_bytes = yield from self._take_with_no_size(gpu, self.world.context_bytes)
        self.contexts[gpu] += made
        is_allowed = yield from self._measure(gpu, created=made)
        yield from self._give_up_room(gpu, room_bytes)
        if is_allowed:
            return made
        self.contexts[gpu] -= made
        self.overhead[gpu] -= made * self.world.context_bytes
        self.world.changes += 1
        yield from self._measure(gpu)
        return False

    def _end_context(self, gpu):
        for size in list(self.blocks[gpu]):
            self.free(size, self.world.index(gpu))
        self.contexts[gpu] = self.overhead[gpu] = 0
        self.world.changes += 1
        return (yield from self._measure(gpu))

    def _load_module(self, gpu, size):
        _, room_bytes = yield from self._take_with_no_size(gpu, size)
        is_allowed = yield from self._measure(gpu)
        yield from self._give_up_room(gpu, room_bytes)
        return is_allowed

    def _take_with_no_size(self, gpu, size):
        """Returns whether the card had it, and the room that the job's ballast was asked for."""
        room_bytes, has_more = 0, gpu in self.has_ballast
        while not (made := self.world.take(gpu, size)) and has_more:
            room_bytes = 2 * room_bytes or FIRST_ROOM_BYTES
            has_more = isinstance((yield on.WantRoom(None, self.member, gpu, room_bytes)), do.Allow)
        self.overhead[gpu] += made * size
        return made, room_bytes

    def _give_up_room(self, gpu, room_bytes):
        if room_bytes:
            yield on.WantRoom(None, self.member, gpu, 0)

    def _alloc(self, gpu, size, quiet):
        if not (yield from self._open(gpu)):
            return False
        row = self.rows[gpu]
        row.used += size
        self.world.changes += 1
        allowed, answer = row.used <= row.granted, None
        if allowed:
            self.world.check_within_limit(self, gpu)
        else:
            row.asked = size
            answer = yield on.WantCredit(None, self.member, gpu, row.used, size, quiet, self.can_wait)
            allowed = isinstance(answer, do.Allow)
        row.asked = 0
        if allowed and self.world.take(gpu, size, granted=True):
            self.blocks[gpu].append(size)
            row.peak = max(row.peak, row.used)
            return True
        row.used -= size
        self.world.changes += 1
        if getattr(answer, "is_to_wait", False):
            answer = yield on.WantCredit(None, self.member, gpu, 0, size, can_wait=True, awaits=True)
            return isinstance(answer, do.Allow) and (yield from self._alloc(gpu, size, quiet))
        return False


class Runner(Process):
    """`gpuquota run`."""

    def __init__(self, world, user, **fields):
        super().__init__(world, user)
        self.request = say.Reserve(
            **{"token": f"token{self.identity.pid}", "name": "run", "runs_command": True} | fields
        )
        self.replies = []
        self.released = False

    @property
    def final(self):
        finals = [reply for reply in self.replies if isinstance(reply, say.Reserved | say.Failure)]
        return finals[-1] if finals else None

    @property
    def admitted(self):
        return isinstance(self.final, say.Reserved)

    @property
    def indexes(self):
        """Those that it reserved. A later broker's answer also has any that the job has gone on to use."""
        first = next(reply for reply in self.replies if isinstance(reply, say.Reserved))
        return [gpu.index for gpu in first.job.gpus]

    def keeps(self, gpu):
        is_kept = self.alive and self.admitted and not self.released
        return is_kept and self.world.index(gpu) in self.indexes

    def reconnect(self):
        if self.alive and not (self.connected or self.released or isinstance(self.final, say.Failure)):
            self.connected = True
            self.outbox.append(on.Control(self.world.ticket(self), self.peer, self.request))

    def hang_up(self):
        self.cut_off()

    def receive(self, message):
        self.replies.append(message.body)

    def environment(self):
        asked, limit = self.request, self.final.limit
        names = {"job": asked.token, "job_name": asked.name, "job_pid": self.identity.pid}
        names |= {"wait": asked.wait_seconds and f"{asked.wait_seconds}s"} | asked.options
        return names | {"limit": limit, "job_limit": limit, "request": asked.request, "spill": asked.spill}

    def start(self, **variables):
        command = Process(self.world, self.peer.user, self, **self.environment() | variables)
        if self.request.runs_command:
            self.world.ask(say.Started(self.request.token, command.identity.pid), self, command.identity)
        return command

    def release(self, exit_status=0):
        self.released = True
        self.outbox.clear()
        return self.world.ask(say.Release(self.request.token, exit_status), self)
