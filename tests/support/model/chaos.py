"""Seeded histories of every kind of job, with busy neighbours, crashes, and late and lost messages.

PYTHONPATH=tests python -m support.model.chaos --events 1000000     many histories
PYTHONPATH=tests python -m support.model.chaos --seed 17            one, again
"""

import argparse
import functools
import multiprocessing
import os
import random

from gpuquota.quota import kinds
from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.audit import audit
from support.model.census import Census
from support.model.fairness import TIME_LIMIT_SECONDS, Fairness, run_dry
from support.model.nvml import Nvml
from support.model.overtaking import Overtaking
from support.model.parks import Parks
from support.model.process import Runner
from support.model.server import Heap, Neighbour, Server
from support.model.sharer import Sharer
from support.model.world import World

COMMAND = "PYTHONPATH=tests python -m support.model.chaos"
USERS = ["user0", "user1", "user2", "user3"]
LIMITS = ["200MiB", "1GiB", "2GiB", "4GiB", "6GiB", "12GiB", "25%", "50%", "100%", "max"]
REQUESTS = [None, None, None, "512MiB", "1GiB", "10%", "max"]
BLOCKS = [2 * MiB, 100 * MiB, 512 * MiB, GiB, 3 * GiB]
SPILLS = [None, "peer:4GiB,host:4GiB", "peer:16GiB"]
CONFIGS = [
    "",
    '[spill]\nhost = "3GiB"',
    'headroom = "512MiB"',
    '[defaults]\nquota = "12GiB"\n[groups.students]\nquota = "14GiB"',
    '[reservations.chat]\nuser = "user1"\ndevice = 0\nrequest = "4GiB"',
    '[idle]\nafter = "20s"\naction = "stop"\nunmanaged = true',
    "[users.user2]\nhigh_until = 2100-01-01",
]
OPTIONS = {
    "priority": [None, None, None, "low", "high"],
    "on_limit": [None, None, "wait"],
    "placement": [None, None, "pack"],
    "time_limit": [None] * 7 + [f"{TIME_LIMIT_SECONDS}s"],
}
PARKING_CONFIGS = ['[idle]\nafter = "2s"\naction = "park"', 'headroom = "1GiB"\n[spill]\nhost = "60GiB"']
PARK_AFTER = [None, "0", "0", "2s", "1h"]
CHARGES = ["owner", "importer", "both", "nobody"]
FIGURES = [("exact", "caller")] * 4 + [("exact", "foreign")]
FIGURES += [("unavailable", "caller"), ("zero", "caller"), ("unlisted", "caller"), ("unavailable", "foreign")]
KINDS = [()] * 4 + [(kinds.EXCLUSIVE,), (kinds.MIG,), (kinds.INTEGRATED,)]  # of the second card
MAX_PROCESSES = 14
MAX_BATCH_JOBS = 6
ACTS_PER_AUDIT = 250


class Chaos:
    """One random act at a time. `choose` picks from a list, so that Hypothesis can do the choosing."""

    def __init__(self, choose, prompt, parks=False):
        self.choose = choose
        cards = choose([[16 * GiB], [16 * GiB] * 2, [16 * GiB, 8 * GiB, 24 * GiB]])
        nvml, context_bytes = Nvml(choose(CHARGES), *choose(FIGURES)), choose([256 * MiB, 414 * MiB])
        traits = {1: choose(KINDS)}
        self.world = World(
            cards,
            choose(CONFIGS + PARKING_CONFIGS * 6 * parks),
            context_bytes,
            prompt=prompt,
            nvml=nvml,
            traits=traits,
        )
        self.world.witnesses += [Overtaking(self.world), Census(self.world), Fairness(self.world)]
        self.world.guess_bytes = choose([context_bytes] * 3 + [None])
        self.wild = choose([False, True])  # with things that no guarantee can bind
        self.forgetful = self.wild and choose([False, True])
        self.batch_jobs = []
        self.parks = parks
        if parks:
            self.world.lags = choose([False, True])
            self.world.witnesses.append(Parks(self.world))

    def _some(self, fits):
        found = [process for process in self.world.processes if fits(process)]
        return self.choose(found) if found else None

    def _ready(self):
        return self._some(lambda p: p.can_call and p.role == "cuda" and p.variables and not p.stopped)

    def _index(self, process):
        used = [self.world.index(gpu) for gpu, count in process.contexts.items() if count]
        return self.choose(used * 4 + [self.world.index(gpu) for gpu in process.placed or self.world.sizes])

    def _job_id(self):
        return self.choose([job.id for job in self.world.rules.ledger.jobs.values()] or ["1"])

    def _is_crowded(self):
        world = self.world
        world.processes = [p for p in world.processes if p.alive or p.pinned]
        return len({p.identity for p in world.processes if p not in self.batch_jobs}) >= MAX_PROCESSES

    def _options(self):
        options = OPTIONS | ({"park_after": PARK_AFTER} if self.parks else {})
        return {name: text for name, texts in options.items() if (text := self.choose(texts))}

    def _submit(self, limit, user, **fields):
        """As a user's runner does. The answer to `Book` takes no time."""
        booked = self.world.ask(say.Book(say.Reserve("token", "submitted", limit=limit)), user)
        if isinstance(booked, say.Booked):
            submitted_at = self.world.rules.epoch + self.world.now - self.choose([0, 100])
            self.world.run(limit, user, id=str(booked.first_id), submitted_at=submitted_at, **fields)

    def start(self):
        world, choose = self.world, self.choose
        if self._is_crowded():
            return self.kill()
        common = {"user": choose(USERS), "name": choose(["train", "chat"]), "request": choose(REQUESTS)}
        common["spill"] = choose(SPILLS)
        how = choose(["variable", "variable", "placed", "run", "submit", *["command", "child"] * 2])
        if how == "variable":
            variables = {"wait": choose([None, None, "0", "5s"]), "scope": choose([None, None, "process"])}
            process = world.process(choose(LIMITS), **common, **variables, **self._options())
            process.can_wait = choose([True] * 5 + [False])
            process.context(self._index(process))
        elif how == "placed":
            world.process(
                choose(LIMITS),
                asked_gpus=choose([1, 1, 2]),
                wait=choose([None, None, "5s"]),
                **common,
                **self._options(),
            ).place()
        elif how == "run":
            fields = {"gpus": choose([1, 1, 2]), "hold": choose([False, False, True])}
            fields |= {"options": self._options(), "gives_back": choose([False, False, True])}
            world.run(choose(LIMITS), wait_seconds=choose([None, None, 0, 5]), **common, **fields)
        elif how == "submit":
            self._submit(choose(LIMITS), options=self._options(), **common)
        elif how == "command":
            if runner := self._some(lambda p: isinstance(p, Runner) and p.alive and p.admitted):
                runner.start().context(choose(runner.indexes))
        elif parent := self._ready():
            child = parent.child(**choose([{}, {}, {}, {"limit": "3GiB"}]))
            if child.asked_gpus:
                child.place()
            else:
                child.context(self._index(parent))

    def borrow(self):
        """Jobs with small requests, which give back when they are asked and then want it again."""
        choose = self.choose
        if (process := self._ready()) and choose([False, True, True, True]):
            index = self._index(process)
            blocks = process.blocks[self.world.uuid(index)]
            process.on_pressure = lambda: blocks and not process.calls and process.free(blocks[-1], index)
            process.alloc(choose([GiB, 3 * GiB, 5 * GiB]), index)
        elif not self._is_crowded():
            fields = {"user": choose(USERS), "request": "1GiB"}
            process = self.world.process(choose(["8GiB", "max"]), **fields, **self._options())
            process.context(choose([0, self._index(process)]))

    def rush(self):
        """Jobs that may wait, of which no two can both reach their limits."""
        for _ in range(3):
            options = self._options() | {"on_limit": "wait", "time_limit": None}
            self.world.process("14GiB", self.choose(USERS), request="1GiB", **options).context()

    def allocate(self):
        if process := self._ready():
            process.alloc(self.choose(BLOCKS), self._index(process), quiet=self.choose([False, False, True]))

    def free(self):
        if process := self._ready():
            index = self._index(process)
            if blocks := process.blocks[self.world.uuid(index)]:
                process.free(self.choose(blocks), index)

    def spill(self):
        if (process := self._ready()) and process.rows:
            gpu, place = self.choose(list(process.rows)), self.choose([on.HOST, *self.world.sizes])
            where = place if place == on.HOST else self.world.index(place), self.world.index(gpu)
            if process.spilled[gpu, place] and self.choose([False, True]):
                process.unspill(process.spilled[gpu, place], *where)
            else:
                process.spill(self.choose(BLOCKS), *where)

    def change_context(self):
        if process := self._ready():
            index = self._index(process)
            if not process.contexts[self.world.uuid(index)] or self.choose([False, True]):
                process.context(index)
            elif self.wild and self.choose([False, True]):
                self.world.tame = False
                process.load_module(self.choose(BLOCKS[:3]), index)
            else:
                process.end_context(index)

    def share(self):
        choose = self.choose
        sharer = self._some(lambda p: isinstance(p, Sharer) and p.alive and not (p.calls or p.stopped))
        name = choose(["weights", "index"])
        if sharer is None:
            if not self._is_crowded():
                Sharer(self.world, choose(USERS[1:3])).connect()
        elif sharer.uses and choose([False, True, True]):
            choose([sharer.publish, sharer.publish, sharer.let_go])(choose(list(sharer.uses)))
        elif choose([False] * 5 + [True]):
            self.world.send(say.Remove(name), sharer)
        else:
            size, attach = choose([(0, True), (GiB, True), (GiB, True), (choose(BLOCKS), False)])
            options = {"keep": choose([False, False, True]), "wait_seconds": choose([None, 0, 5])}
            has_job = isinstance(sharer, Heap) and sharer.server.admitted
            indexes = sharer.server.indexes if has_job else range(len(self.world.sizes))
            sharer.want(name, size, attach, choose(indexes), **options)

    def serve(self):
        """A step of a program that uses the Python API. `share` and `neighbour` have its other steps."""
        world, choose = self.world, self.choose
        server = self._some(lambda p: isinstance(p, Server) and p.alive)
        if server is None or choose([False] * 15 + [True]):
            if not self._is_crowded():
                fields = {"limit": choose(LIMITS[:5]), "request": choose(REQUESTS[:5]), "name": "server"}
                hold, own_limit = choose([False, False, True]), choose([None, None, "1GiB"])
                fields["options"] = self._options()
                Server(world, choose(USERS[1:3]), own_limit, hold=hold, **fields).reconnect()
                world.flush()
        elif server.admitted and not (server.heap and server.heap.calls):
            self._use_buffers(server, choose(server.indexes))

    def _use_buffers(self, server, index):
        gpu, program, heap = self.world.uuid(index), server.program, server.open_heap()
        if not (program.contexts[gpu] or heap.contexts[gpu]):
            if isinstance(program, Neighbour):
                heap.context(index)
            elif program.can_call:
                program.context(index)
        elif heap.contexts[gpu] and not program.held(gpu) and self.choose([False] * 9 + [True]):
            heap.end_context(index)
        elif heap.blocks[gpu] and self.choose([False, True]):
            heap.free(self.choose(heap.blocks[gpu]), index)
        else:
            heap.alloc(self.choose(BLOCKS), index)

    def neighbour(self):
        world, choose = self.world, self.choose
        neighbour = self._some(lambda p: isinstance(p, Neighbour) and p.alive)
        if neighbour is None or choose([False] * 15 + [True]):
            parent = self.wild and choose([False, True]) and self._ready()
            user = parent.peer.user if parent else "user5"
            neighbour = None if self._is_crowded() else Neighbour(world, user, parent)
        if neighbour:
            gpu = world.uuid(self._index(neighbour))
            if neighbour.blocks[gpu] and choose([False, True]):
                neighbour.blocks[gpu].remove(choose(neighbour.blocks[gpu]))
            else:
                self._grab(neighbour, choose(BLOCKS), gpu)

    def _grab(self, neighbour, size, gpu):
        """A guarantee holds against a neighbour that takes what is spare and is seen in time."""
        world = self.world
        if self.wild:
            world.tame &= not neighbour.grab(size, gpu)
        elif kinds.EXCLUSIVE in world.traits[gpu]:
            return
        elif size + world.context_bytes <= world.rules.spare_bytes(gpu) and neighbour.grab(size, gpu):
            world.feed(world.look(gpu)[0])
            world.flush()

    def batch(self):
        """Short jobs that come and go, and so overtake those that wait."""
        choose = self.choose
        jobs = self.batch_jobs = [job for job in self.batch_jobs if job.alive]
        if len(jobs) < MAX_BATCH_JOBS:
            limit = choose(["512MiB", "1GiB", "2GiB", "4GiB"])
            user, level = choose(["user2", "user3", "user4"]), choose(["low", "normal", "normal", "high"])
            level = level if self.wild else "normal"  # a low job overtakes nobody
            jobs.append(self.world.run(limit, user, name="batch", options={"priority": level}))
        else:
            job = choose([job for job in jobs if job.final] or jobs)
            job.release()
            job.kill()
        self.deliver()

    def doze(self):
        """Jobs that may be parked fall quiet, and are used again."""
        choose = self.choose
        process = self._some(lambda p: p.alive and p.gate.is_open and not (p.calls or p.stopped))
        if process is None or choose([False] * 19 + [True]):
            self._start_dozer()
        elif choose([False] * 7 + [True]):
            self.world.send(choose([say.Park, say.Park, say.Wake])(process.job_id), "root")
        elif choose([False] * 99 + [True]):
            process.gate.obstacle = choose(["", "it has managed memory"])
            process.gate.fails_in = choose([None, *["locking", "leaving", "returning"] * self.wild])
        else:
            choose([process.gate.rest, process.gate.rest, process.gate.launch])()

    def _start_dozer(self):
        world, choose = self.world, self.choose
        options = self._options() | {"park_after": choose(PARK_AFTER[1:4]), "time_limit": None}
        options = {name: text for name, text in options.items() if text}
        limit, user, request = choose(["6GiB", "12GiB"]), choose(USERS), choose([None, None, "2GiB"])
        runner = self._some(lambda p: isinstance(p, Runner) and p.alive and p.admitted and not p.released)
        parent, how = (
            self._some(lambda p: p.alive and p.gate.is_open),
            choose(["variable", "run", "command", "child"]),
        )
        if self._is_crowded():
            self.kill()
        elif how == "run":
            world.run(limit, user, request=request, gpus=choose([1, 1, 2]), options=options)
        elif how == "command" and runner:
            runner.start().context(choose(runner.indexes))
        elif how == "child" and parent:
            parent.child().context(self._index(parent))
        else:
            world.process(limit, user, request=request, **options).context()

    def kill(self):
        if process := self._some(lambda p: p.alive or p.pinned):
            if isinstance(process, Runner) and process.alive and self.choose([False, True]):
                process.release()
            process.kill(pinned=process.alive and self.choose([False, False, False, True, "listed"]))

    def disturb(self):
        if process := self._some(lambda p: p.alive and p.role):
            self.choose([process.hang_up, lambda: setattr(process, "stopped", not process.stopped)])()

    def reconnect(self):
        if process := self._some(lambda p: p.alive and not (p.connected or p.stopped)):
            process.reconnect()

    def command(self):
        job, choose = self._job_id(), self.choose
        resize = say.Resize(job, choose([None, *LIMITS]), choose(REQUESTS))
        bodies = [resize, resize, say.GetStatus(), say.Why(job), say.Reclaim(job), say.Stop(job, 1.0)]
        body = choose([*bodies, say.Prioritize(job, choose(["low", "normal", "high"])), say.StopWaiting(job)])
        self.world.send(body, choose(["root", "root", *USERS]))

    def wait(self):
        self.world.advance(self.choose([0.01, 0.01, 0.3, 1.0, 3.0, 30.0]))

    def crash(self):
        self.world.restart(lose_store=self.forgetful and self.choose([False, False, True]))

    def surprise(self):
        world, choose = self.world, self.choose
        index = choose(range(len(world.sizes)))
        gpu = world.uuid(index)
        what = choose(["holder", "nvml"] + ["stranger", "config", "lost", "busy"] * self.wild)
        room_bytes = min(world.rules.spare_bytes(gpu), world.card_free_bytes(gpu))
        if (
            what == "holder"
            and room_bytes >= world.context_bytes
            and not kinds.why_no_pools(world.traits[gpu])
        ):
            world.start_holder(world.context_bytes, index)
        elif what == "nvml":
            world.nvml_hangs = not world.nvml_hangs
        elif what == "stranger" and not world.traits[gpu]:
            world.stranger(choose(BLOCKS), index)
        elif what == "config":
            world.configure(choose(CONFIGS))
        elif what == "lost":
            world.feed(on.SampleFailed(gpu, "GPU is lost"))
        elif what == "busy":
            for process in world.processes:
                process.busy = choose([None, False, False, True])

    def deliver(self):
        for _ in range(self.choose([1, 3, 10])):
            if moves := self.world.moves():
                move, argument = self.choose(moves)
                move(argument)


WEIGHTS = {"start": 10, "allocate": 30, "free": 12, "change_context": 5, "kill": 5, "disturb": 2}
WEIGHTS |= {"reconnect": 8, "command": 5, "wait": 6, "crash": 1, "surprise": 3, "deliver": 60, "spill": 12}
WEIGHTS |= {"share": 12, "serve": 20, "neighbour": 8, "batch": 1, "borrow": 5}
# One mix of acts seldom keeps a job waiting until 16 have overtaken it, or a server alive for long.
MIXES = [{}, {"batch": 150, "kill": 1, "reconnect": 20}, {"serve": 60, "neighbour": 30, "start": 5}]
MIXES += [{"borrow": 60, "start": 4, "serve": 4, "spill": 2}, {"borrow": 30, "batch": 30}]


# With so few other jobs, most waits can be ended by parking.
PARKING_MIXES = [{"doze": 60, "wait": 12, "spill": 2, "serve": 4, "share": 3, "deliver": 120}]
CALM = dict.fromkeys(["start", "spill", "serve", "share", "batch", "neighbour"], 0) | {
    "doze": 150,
    "reconnect": 30,
}
PARKING_MIXES += [PARKING_MIXES[0] | CALM, PARKING_MIXES[0] | CALM | {"borrow": 0}]


def play(seed, acts=1500, audits=True, parks=False):
    """Plays one history to its end, and returns its world."""
    chance, weights = random.Random(seed), WEIGHTS | MIXES[seed % len(MIXES)]
    chaos = Chaos(chance.choice, seed % 4 == 0, parks)
    weights |= PARKING_MIXES[seed % len(PARKING_MIXES)] if parks else {}
    try:
        for count, name in enumerate(chance.choices(list(weights), list(weights.values()), k=acts), 1):
            getattr(chaos, name)()
            if audits and count % ACTS_PER_AUDIT == 0:
                audit(chaos.world)
        if audits:
            chaos.rush()
            run_dry(chaos.world)
        chaos.world.end()
    except Exception as error:
        error.add_note(f"{chaos.world.nvml}. Replay with: {COMMAND} --seed {seed}{' --parks' * parks}")
        raise
    return chaos.world


def _count_events(seed, parks):
    return play(seed, parks=parks).event_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first history")
    parser.add_argument("--events", type=int, default=1, help="go on until the rules have handled so many")
    parser.add_argument(
        "--processes", type=int, default=len(os.sched_getaffinity(0)), help="so many at a time"
    )
    parser.add_argument("--parks", action="store_true", help="with jobs that may be parked")
    arguments = parser.parse_args()
    seeds, events = range(arguments.seed, arguments.seed + arguments.events), 0
    with multiprocessing.Pool(min(len(seeds), arguments.processes)) as pool:
        counts = pool.imap(functools.partial(_count_events, parks=arguments.parks), seeds)
        for seed, count in zip(seeds, counts, strict=False):
            events += count
            if events >= arguments.events:
                return print(f"{events} events in seeds {arguments.seed} to {seed}: nothing found")


if __name__ == "__main__":
    main()
