"""The kinds of process that the soak keeps on a card, and what each is promised."""

import itertools
import signal
import time
from pathlib import Path

import psutil

from support import GiB, MiB, wait_until

PAGE = 2 * MiB
CONTEXT = 256 * MiB
LIMIT = 768 * MiB
ROOM = LIMIT - CONTEXT
LARGER_LIMIT = 1280 * MiB
BORROWER_LIMIT = 10 * GiB
SPILL = 512 * MiB  # to the other card, and as much to the host
WEIGHTS = 384 * MiB
TENSORS = 256 * MiB
NEIGHBOUR = GiB
# All that a card's unmanaged processes and its holder can take, so that they break no guarantee.
HEADROOM = (CONTEXT + NEIGHBOUR) + 2 * (CONTEXT + TENSORS) + CONTEXT
PATIENCE_SECONDS = 120

_numbers = itertools.count()


class Tenant:
    """A job with the variable alone. `program` is its `soak_job.Program`."""

    limit_bytes = LIMIT  # the most that it can ever have
    guaranteed = "blocks"  # the stock with which it fills its request
    allocator = "direct"
    request_bytes = LIMIT
    deeds = ("has blocks",)  # what `doing` must have shown for the kind to have really run

    def __init__(self, box, card, seed):
        self.box, self.card = box, card
        self.name = f"{type(self).__name__.lower()}{next(_numbers)}"
        self.puppet = box.puppet(
            context=False,
            CUDA_VISIBLE_DEVICES=",".join(map(box.machine.uuid, self.visible())),
            PYTHONPATH=Path(__file__).parent,
            **self.settings(),
        )
        self.pid = self.puppet.pid
        self.puppet.execute("import soak_job; program = soak_job.Program(seed)", seed=seed)
        self.set_up()
        self.descriptors = self.program("descriptors")
        self.program("begin")

    def visible(self):
        return [self.card]

    def settings(self):
        return {"limit": self.limit_bytes, "name": self.name, "allocator": self.allocator}

    def set_up(self):
        self.program("use_blocks", ROOM, ROOM, True)

    def program(self, method, *arguments):
        return self.puppet.evaluate(f"program.{method}(*arguments)", arguments=arguments)

    def allowance_bytes(self):
        """The most that it may have beside its request."""
        return 0

    def on_card(self, card):
        machine = self.box.machine
        return sum(read(card).get(self.pid, 0) for read in (machine.process_bytes, machine.imported_bytes))

    def owes(self):
        """While it is paused: its bytes on its card by the name of the job that pays, or else None."""
        return {self.name: self.on_card(self.card)}

    def doing(self):
        """While it is paused: by its `deeds`, whether the cards show each."""
        return [self.on_card(self.card) > CONTEXT]

    def requests(self):
        """By job: what it has asked to be guaranteed."""
        return {self.name: self.request_bytes}

    def check_limit(self):
        """It is stopped meanwhile, as that takes several readings."""
        self.puppet.signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED, "", PATIENCE_SECONDS)
        home_bytes, guest_bytes = self.on_card(self.card), self.on_card(1 - self.card)
        stopped_at = time.monotonic()
        self.puppet.signal(signal.SIGCONT)
        if home_bytes > self.limit_bytes and self.program("was_in_small_call", stopped_at):
            print(f"{self.name} has {home_bytes >> 20} MiB during a call for a small block")
            home_bytes -= PAGE  # docs/backings.md: only the driver knows whether it needs one
        assert home_bytes <= self.limit_bytes, f"{self.name} has {home_bytes >> 20} MiB: {self.puppet.stderr}"
        assert guest_bytes <= SPILL * isinstance(self, Spiller), self.name

    def reach(self, request_bytes):
        """While it is paused. What it has spilled does not count, so the card is asked."""
        if (lack_bytes := request_bytes - self.in_use_bytes()) > 0:
            assert self.program("take", self.guaranteed, lack_bytes), f"{self.name}: {self.puppet.stderr}"
        assert (owed := self.owes())[self.name] >= request_bytes, owed

    def in_use_bytes(self):
        return self.owes()[self.name]

    def kill(self):
        self.puppet.kill()
        self.puppet.process.end()


class Pooled(Tenant):
    allocator = "pool"
    deeds = ("has slabs",)

    def doing(self):
        return [self.box.machine.imported_bytes(self.card).get(self.pid)]

    def set_up(self):
        self.program("use_blocks", 0, ROOM, True)  # what is stranded counts too

    def in_use_bytes(self):
        """The card also counts an empty slab, which goes back before the next block is made."""
        return CONTEXT + self.program("holdings")["blocks"]


class Borrower(Tenant):
    limit_bytes = BORROWER_LIMIT
    deeds = ("borrows",)

    def doing(self):
        return [self.on_card(self.card) > LIMIT]

    def settings(self):
        return super().settings() | {"request": LIMIT}

    def set_up(self):
        self.program("use_blocks", ROOM, BORROWER_LIMIT - CONTEXT)


class Spiller(Tenant):
    deeds = ("spills to a peer", "spills to the host")

    def doing(self):
        home_bytes, guest_bytes = self.on_card(self.card) - CONTEXT, self.on_card(1 - self.card)
        return [guest_bytes, self.program("holdings")["blocks"] > home_bytes + guest_bytes]

    def visible(self):
        return [self.card, 1 - self.card]

    def settings(self):
        return super().settings() | {"spill": f"peer:{SPILL}B,host:{SPILL}B"}

    def set_up(self):
        self.program("use_blocks", ROOM, ROOM + 2 * SPILL)


class Run(Tenant):
    flags = ()

    def settings(self):
        return {"run": ["--limit", f"{LIMIT}B", "--name", self.name, "--allocator", "direct", *self.flags]}

    def set_up(self):
        self.program("use_blocks", ROOM, ROOM)


class Holding(Run):
    flags = ("--hold",)


class Resized(Run):
    limit_bytes = LARGER_LIMIT

    def resize(self, limit_bytes, read_status):
        """There may be no room to grow, or no broker just now."""
        self.program("set_room", ROOM, LARGER_LIMIT - CONTEXT)
        done = self.box.gpuquota("resize", self.name, "--limit", f"{limit_bytes}B", check=False)
        (share,) = next(job["gpus"] for job in read_status()["jobs"] if job["name"] == self.name)
        assert share["limit_bytes"] == share["request_bytes"]
        assert done.returncode or share["limit_bytes"] == limit_bytes
        self.request_bytes = share["limit_bytes"]
        self.program("set_room", *[share["limit_bytes"] - CONTEXT] * 2)
        return not done.returncode


class Parkable(Tenant):
    """Where there is no room for all of them, they take turns."""

    limit_bytes = request_bytes = GiB

    def settings(self):
        return super().settings() | {"park_after": "0.2s"}

    def set_up(self):
        self.program("use_blocks", GiB - CONTEXT, GiB - CONTEXT)


class Neighbour(Tenant):
    limit_bytes = CONTEXT + NEIGHBOUR
    guaranteed = None

    def settings(self):
        return {}

    def set_up(self):
        self.program("use_unmanaged_blocks", NEIGHBOUR)
        self.box.machine.set_busy(self.pid)

    def requests(self):
        return {}

    def owes(self):
        return {None: self.on_card(self.card)}


class Server(Tenant):
    """Uses the Python API, which makes its context, and then has tensors of its own."""

    limit_bytes = CONTEXT + LIMIT + WEIGHTS + TENSORS
    guaranteed = "buffers"
    deeds = ("has buffers", "has the shared buffer")

    def doing(self):
        held = self.program("holdings")
        return [0 < held[kind] <= self.on_card(self.card) - CONTEXT for kind in ("buffers", "weights")]

    def settings(self):
        return {}

    def set_up(self):
        self.program("use_api", LIMIT, ROOM, WEIGHTS, self.name)
        self.program("use_unmanaged_blocks", TENSORS)

    def allowance_bytes(self):
        return CONTEXT * (type(self) is Server)

    def owes(self):
        held = self.program("holdings")
        own_bytes = self.on_card(self.card) - held["buffers"] - held["weights"]
        return self._split(held["buffers"], own_bytes)

    def _split(self, buffer_bytes, own_bytes):
        return {self.name: CONTEXT + buffer_bytes, None: own_bytes - CONTEXT}


class ServerWithContext(Server):
    def set_up(self):
        self.program("use_unmanaged_blocks", TENSORS)
        self.program("use_api", LIMIT, LIMIT, WEIGHTS, self.name)

    def _split(self, buffer_bytes, own_bytes):
        return {self.name: buffer_bytes, None: own_bytes}


class ServerWithLimit(Server):
    """Its context and tensors are a job of their own."""

    def settings(self):
        return {"limit": CONTEXT + TENSORS, "name": f"{self.name}-own", "allocator": "direct"}

    def set_up(self):
        self.program("use_blocks", TENSORS, TENSORS)
        self.program("use_api", LIMIT, LIMIT, WEIGHTS, self.name)

    def requests(self):
        return super().requests() | {f"{self.name}-own": CONTEXT + TENSORS}

    def _split(self, buffer_bytes, own_bytes):
        return {self.name: buffer_bytes, f"{self.name}-own": own_bytes}


KINDS = [Tenant, Pooled, Spiller, Holding, Resized, Server, ServerWithContext, ServerWithLimit]
KINDS += [Neighbour, Borrower]
