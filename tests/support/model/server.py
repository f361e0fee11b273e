"""Processes that have memory which no shim reports."""

from support.model.process import Process, Runner
from support.model.sharer import Sharer


class Neighbour(Process):
    """Has no shim, so nothing that it does moves a row."""

    def __init__(self, world, user="user5", parent=None, beside=None):
        """With a `parent` it is in that one's job, and uncapped."""
        super().__init__(world, user, parent, None, beside)

    def has_context(self, gpu):
        return any(p.contexts[gpu] for p in self.world.processes if p.identity == self.identity)

    def grab(self, size, gpu):
        """Makes a context first. Returns whether the card had room."""
        context_bytes = 0 if self.has_context(gpu) else self.world.context_bytes
        is_shut = gpu not in self.world.served or self.world.rivals(self, gpu)
        if is_shut or context_bytes + size > self.world.card_free_bytes(gpu):
            return False
        self.contexts[gpu] += bool(context_bytes)
        self.overhead[gpu] += context_bytes
        self.blocks[gpu] += [size] if size else []
        self.world.seen["neighbour's block"] += 1
        return True


class Server(Runner):
    """`Client.reserve`. One pid has three parts: this owner, the `heap` of buffers, and the `program`.

    The program makes tensors of its own. With `own_limit` it is a job too, and otherwise unmanaged.
    """

    def __init__(self, world, user, own_limit=None, **fields):
        super().__init__(world, user, runs_command=False, **fields)
        self.heap = None
        if own_limit:
            self.program = world.process(own_limit, user, "own", beside=self)
        else:
            self.program = Neighbour(world, user, beside=self)

    def open_heap(self):
        self.heap = self.heap or Heap(self)
        return self.heap


class Heap(Sharer):
    def __init__(self, server):
        super().__init__(server.world, server.peer.user, beside=server)
        self.server, self.variables = server, server.environment()

    def _alloc(self, gpu, size, quiet):
        made = yield from super()._alloc(gpu, size, quiet)
        if made and gpu in self.world.holders:
            self.slabs[gpu].append(size)
            self.rows[gpu].pooled += size
        return made

    def free(self, size, index=0):
        gpu = self.world.uuid(index)
        if size in self.slabs[gpu]:
            self.slabs[gpu].remove(size)
            self.rows[gpu].pooled -= size
        super().free(size, index)
