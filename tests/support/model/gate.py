"""The side of parking that a modelled process and its driver have. Each step ends when the world says."""

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.wire import RESTORE_FRESH_MS

FRESH_SECONDS = RESTORE_FRESH_MS / 1000
STAGES = {
    "lock": ("running", "locking"),
    "checkpoint": ("locked", "leaving"),
    "restore": ("parked", "returning"),
}


class Gate:
    def __init__(self, process):
        self.process, self.world = process, process.world
        self.stage, self.order, self.notes = "running", 0, {}
        self.is_open = False  # its broker has said that the job may be parked
        self.is_wanted, self.called_at = False, None
        self.obstacle = ""
        self.held_call = self.held_answer = None
        self.fails_in = self.hangs_in = None  # a stage
        self.lingers = False  # the card still has its memory
        self.parked_under = None  # the rules that ordered it
        self.parks = self.restores = self.launches = 0

    @property
    def is_off(self):
        return self.stage in ("parked", "returning", "lost") and not self.lingers

    @property
    def can_move(self):
        is_in_step = self.stage in ("locking", "leaving", "returning") and self.stage != self.hangs_in
        return is_in_step and self.process.alive and not self.process.stopped

    @property
    def _is_in_a_call(self):
        return any(not getattr(request, "awaits", False) for _, request in self.process.calls)

    def holds_back(self, answer):
        """The answer to a call that waited for room, which must come back through the gate."""
        calls = self.process.calls
        if self.stage == "running" or not getattr(calls[-1][1], "awaits", False):
            return False
        self.held_call, self.held_answer = calls.pop(), answer
        self.note_call()
        return True

    def size_bytes(self, gpu):
        return sum(self.process.blocks[gpu]) + self.process.overhead[gpu]

    def launch(self):
        """A call that needs no memory. Returns whether it has gone through."""
        before = self.launches
        self.note_call()
        self.world.flush()
        return self.launches > before

    def note_call(self):
        was = self.is_wanted, self.called_at
        self.is_wanted, self.called_at = self.stage not in ("running", "lost"), None
        self.launches += self.stage == "running"
        if was != (self.is_wanted, None):
            self.report()

    def rest(self):
        """It makes no call from now on. One that was waiting has had Ctrl-C."""
        self.is_wanted, self.called_at, self.held_call = False, self.world.now, None
        self.report()
        self.world.flush()

    def report(self, failure=""):
        if self.process.connected and (self.is_open or self.stage != "running" or self.order):
            quiet_seconds = None if self.called_at is None else self.world.now - self.called_at
            facts = self.is_wanted, bool(failure), failure or self.obstacle, len(self.notes)
            self.process.outbox.append(
                on.Parking(self.process.member, self.stage, self.order, quiet_seconds, *facts)
            )

    def cut_off(self):
        self.order = 0
        if self.stage in ("locking", "locked"):
            self._unlock()

    def receive(self, order):
        if order.step == "note":
            self.notes[order.gpu] = order.size_bytes
            return
        self.order = order.number
        if (
            order.step == "restore"
            and self.world.now > self.world.ordered_at[self.process.member] + FRESH_SECONDS
        ):
            return self.report()
        before, after = STAGES.get(order.step, (None, None))
        if order.step == "unlock" and self.stage in ("locking", "locked"):
            self._unlock()
        elif self.stage == before and not (order.step == "lock" and (self.obstacle or self._is_in_a_call)):
            self.stage = after
        self.report()

    def move(self, _=None):
        failure = "the driver gave an error" if self.fails_in == self.stage else ""
        has_returned = self.stage == "returning"
        if self.stage == "leaving" and not failure:
            self.stage, self.lingers, self.parks = "parked", self.world.lags, self.parks + 1
        elif has_returned:
            self.restores += 1
            self.world.rules.require(self.restores == self.parks, "a process is restored once")
            sizes = {gpu: self.size_bytes(gpu) for gpu in self.process.rows}
            self.lingers = False
            if not all(self.world.take(gpu, size) for gpu, size in sizes.items() if size):
                self.world.rules.require(not self.world.tame, "a restore finds its room")
                failure = "the driver found no room"
            self.stage, self.notes = "lost" if failure else "locked", {}
            self.is_wanted &= not failure
        else:
            self.stage, self.notes = "running" if failure and self.stage == "locking" else "locked", {}
        self.world.changes += 1
        if self.stage == "running" or (self.stage == "locked" and not self.process.connected):
            self._unlock()
        self.report(failure)
        if has_returned and self.stage != "lost" and self.process.connected:  # as the broker looks again
            for gpu in filter(self.process.contexts.get, self.process.rows):
                self.process.outbox.append(self.world.measure(self.process, gpu, self.process.measured[gpu]))

    def _unlock(self):
        self.launches += self.is_wanted
        self.stage, self.is_wanted, self.called_at, self.notes = "running", False, None, {}
        if call := self.held_call:
            self.held_call = None
            self.process.go_on(call, self.held_answer)
