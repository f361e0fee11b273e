"""Seeded histories with crashes, lost stores, and late and lost messages.

PYTHONPATH=tests python -m support.model.chaos --events 1000000     many histories
PYTHONPATH=tests python -m support.model.chaos --seed 17            one, again
"""

import argparse
import itertools
import random

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.process import Runner
from support.model.sharer import Sharer
from support.model.world import World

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
]
MAX_PROCESSES = 14


class Chaos:
    """One random act at a time. `choose` picks from a list, so that Hypothesis can do the choosing."""

    def __init__(self, choose, prompt):
        self.choose = choose
        cards = choose([[16 * GiB], [16 * GiB] * 2, [16 * GiB, 8 * GiB, 24 * GiB]])
        self.world = World(cards, choose(CONFIGS), choose([256 * MiB, 414 * MiB]), prompt=prompt)
        self.wild = choose([False, True])  # with things that no guarantee can bind

    def _some(self, fits):
        found = [process for process in self.world.processes if fits(process)]
        return self.choose(found) if found else None

    def _ready(self):
        return self._some(
            lambda p: p.alive and p.role == "cuda" and p.variables and not (p.calls or p.stopped)
        )

    def _index(self, process):
        used = [self.world.index(gpu) for gpu, count in process.contexts.items() if count]
        return self.choose(used * 4 + list(range(len(self.world.sizes))))

    def _job_id(self):
        return self.choose([job.id for job in self.world.rules.ledger.jobs.values()] or ["1"])

    def start(self):
        world, choose = self.world, self.choose
        world.processes = [p for p in world.processes if p.alive or p.pinned]
        if len(world.processes) >= MAX_PROCESSES:
            return self.kill()
        common = {"user": choose(USERS), "name": choose(["train", "chat"]), "request": choose(REQUESTS)}
        common["spill"] = choose(SPILLS)
        how = choose(["variable", "variable", "run", "command", "command", "child", "child"])
        if how == "variable":
            variables = {"wait": choose([None, None, "0", "5s"]), "scope": choose([None, None, "process"])}
            process = world.process(choose(LIMITS), **common, **variables)
            process.context(self._index(process))
        elif how == "run":
            fields = {"gpus": choose([1, 1, 2]), "hold": choose([False, False, True])}
            world.run(choose(LIMITS), wait_seconds=choose([None, None, 0, 5]), **common, **fields)
        elif how == "command":
            if runner := self._some(lambda p: isinstance(p, Runner) and p.alive and p.admitted):
                runner.start().context(choose(runner.indexes))
        elif parent := self._ready():
            parent.child(**choose([{}, {}, {}, {"limit": "3GiB"}])).context(self._index(parent))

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
            if sum(p.alive for p in self.world.processes) < MAX_PROCESSES:
                Sharer(self.world, choose(USERS[1:3])).connect()
        elif sharer.uses and choose([False, True, True]):
            choose([sharer.publish, sharer.publish, sharer.let_go])(choose(list(sharer.uses)))
        elif choose([False] * 5 + [True]):
            self.world.send(say.Remove(name), sharer)
        else:
            size, attach = choose([(0, True), (GiB, True), (GiB, True), (choose(BLOCKS), False)])
            options = {"keep": choose([False, False, True]), "wait_seconds": choose([None, 0, 5])}
            sharer.want(name, size, attach, choose(range(len(self.world.sizes))), **options)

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
        body = choose([resize, resize, say.GetStatus(), say.Why(job), say.Reclaim(job), say.Stop(job, 1.0)])
        self.world.send(body, choose(["root", "root", *USERS]))

    def wait(self):
        self.world.advance(self.choose([0.01, 0.01, 0.3, 1.0, 3.0, 30.0]))

    def crash(self):
        self.world.restart(lose_store=self.wild and self.choose([False, False, True]))

    def surprise(self):
        world, choose = self.world, self.choose
        index = choose(range(len(world.sizes)))
        gpu = world.uuid(index)
        what = choose(["holder", "nvml"] + ["stranger", "config", "lost", "busy"] * self.wild)
        if what == "holder" and world.rules.spare_bytes(gpu) >= world.context_bytes <= world.card_free_bytes(
            gpu
        ):
            world.start_holder(world.context_bytes, index)
        elif what == "nvml":
            world.nvml_hangs = not world.nvml_hangs
        elif what == "stranger":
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
WEIGHTS |= {"share": 12}


def play(seed, acts=1500):
    """Plays one history to its end, and returns its world."""
    chance = random.Random(seed)
    chaos = Chaos(chance.choice, prompt=seed % 4 == 0)
    try:
        for name in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=acts):
            getattr(chaos, name)()
        chaos.world.end()
    except Exception as error:
        error.add_note(f"Replay with: PYTHONPATH=tests python -m support.model.chaos --seed {seed}")
        raise
    return chaos.world


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first history")
    parser.add_argument("--events", type=int, default=1, help="go on until the rules have handled so many")
    arguments = parser.parse_args()
    events = 0
    for seed in itertools.count(arguments.seed):
        events += play(seed).event_count
        if events >= arguments.events:
            return print(f"{events} events in seeds {arguments.seed} to {seed}: no invariant broken")


if __name__ == "__main__":
    main()
