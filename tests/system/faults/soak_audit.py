"""Pauses the soak's processes, and holds what `status` says against the simulated cards' own count."""

from collections import Counter

from support import GiB, wait_for_value
from system.faults.soak_tenants import (
    CONTEXT,
    HEADROOM,
    PAGE,
    PATIENCE_SECONDS,
    WEIGHTS,
    Borrower,
    Holding,
    Neighbour,
)

CARDS = (0, 1)
KINDS = ("unmanaged", "shared", "spilled")  # of memory that is in no job's use
# Runs in a puppet.
GLUTTON = """
def eat(size):
    pointers = []
    while size >= 2 << 20:
        result, pointer = try_alloc(size)
        pointers += [pointer] * (not result)
        size //= 2 if result else 1
    return pointers

def load_and_unload_module():
    must("cuModuleUnload", get("cuModuleLoadData", b"x"))
"""


def _charged_bytes(share):
    return share["used_bytes"] + share["allowance_bytes"]


class Audit:
    """No figure of the broker's is taken on trust but an allowance, which depends on the room there was."""

    def __init__(self, box, tenants, read_status, counts, patience_seconds=PATIENCE_SECONDS):
        self.box, self.tenants, self.read_status, self.counts = box, tenants, read_status, counts
        self.patience_seconds = patience_seconds

    def run(self):
        for tenant in self.tenants:
            tenant.program("pause")
            tenant.program("progress")
        self._check_charges()
        for neighbour in [tenant for tenant in self.tenants if isinstance(tenant, Neighbour)]:
            jobs = [tenant for tenant in self.tenants if tenant.card == neighbour.card and tenant.guaranteed]
            for holding in [tenant for tenant in jobs if isinstance(tenant, Holding)]:
                self._check_hold(holding, neighbour)
            self._check_guarantees(jobs, neighbour)
        for tenant in self.tenants:
            tenant.program("resume")

    def _check_charges(self):
        wait_for_value(self._discrepancies, {}, self.patience_seconds)

    def _discrepancies(self):
        """Each is what the cards hold, and what `status` says. A dead job that is still listed is one."""
        self._status = self.read_status()
        allowed = {job["name"]: job["gpus"][0]["allowance_bytes"] for job in self._status["jobs"]}
        self._requests = {}  # with the allowance
        for tenant in self.tenants:
            for name, size_bytes in tenant.requests().items():
                self._requests[name] = size_bytes + min(allowed.get(name, 0), tenant.allowance_bytes())
        true, told = self._true_figures(), self._told_figures()
        return {key: (true.get(key), told.get(key)) for key in true | told if true.get(key) != told.get(key)}

    def _true_figures(self):
        figures, claims = {(card, kind): 0 for card in CARDS for kind in KINDS}, Counter()
        for tenant in self.tenants:
            owed = tenant.owes()
            figures[tenant.card, "unmanaged"] += owed.pop(None, 0)
            figures[1 - tenant.card, "spilled"] += tenant.on_card(1 - tenant.card)
            if tenant.program("holdings").get("weights"):
                figures[tenant.card, "shared"] = WEIGHTS
            figures |= owed | {(name, "request"): size for name, size in tenant.requests().items()}
            claims[tenant.card] += sum(max(size, self._requests.get(name, 0)) for name, size in owed.items())
        for card in CARDS:
            taken_bytes = HEADROOM + claims[card] + sum(figures[card, kind] for kind in KINDS)
            figures[card, "available"] = max(0, self.box.machine.gpus[card] - taken_bytes)
            figures[card, "all"] = self.box.used_bytes(card)
        return figures

    def _told_figures(self):
        jobs, figures = self._status["jobs"], {}
        for job in jobs:
            figures[job["name"]] = sum(map(_charged_bytes, job["gpus"]))
            figures[job["name"], "request"] = job["gpus"][0]["request_bytes"]
        for card in CARDS:
            gpu = self._status["gpus"][card]
            parts = {(card, kind): gpu[f"{kind}_bytes"] for kind in KINDS}
            shares = [share for job in jobs for share in job["gpus"] if share["index"] == card]
            jobs_bytes = sum(_charged_bytes(share) + share["held_bytes"] for share in shares)
            figures |= parts | {(card, "all"): sum(parts.values()) + jobs_bytes + gpu["broker_bytes"]}
            figures[card, "available"] = gpu["available_bytes"]
        return figures

    def _check_hold(self, holding, neighbour):
        """A neighbour takes all that the card has free, and the job still gets its request."""
        request_bytes = self._requests[holding.name]

        def lack_bytes():
            (share,) = next(job["gpus"] for job in self.read_status()["jobs"] if job["name"] == holding.name)
            return request_bytes - share["held_bytes"] - holding.on_card(holding.card)

        holding.program("clear")
        wait_for_value(lack_bytes, 0, self.patience_seconds)
        for tenant in (holding, neighbour):
            tenant.puppet.execute(GLUTTON)
        pointers = neighbour.puppet.eat(32 * GiB)
        holding.puppet.load_and_unload_module()
        wait_for_value(lambda: holding.puppet.mem_info()[0], request_bytes - CONTEXT, self.patience_seconds)
        holding.reach(request_bytes)
        self.counts["hold on a full card"] += 1
        for pointer in pointers:
            neighbour.puppet.free(pointer)

    def _check_guarantees(self, jobs, neighbour):
        """A new job takes all that can be promised, and a neighbour the headroom. Then all fill up."""
        card = neighbour.card
        for tenant in jobs:
            if not isinstance(tenant, Borrower) or tenant.on_card(card) < self._requests[tenant.name]:
                tenant.program("clear", tenant.guaranteed)
        self._check_charges()
        available_bytes = self._status["gpus"][card]["available_bytes"] // PAGE * PAGE
        last = None
        if available_bytes > CONTEXT:
            settings = {"limit": available_bytes, "allocator": "direct", "wait": f"{self.patience_seconds}s"}
            last = self.box.puppet(CUDA_VISIBLE_DEVICES=self.box.machine.uuid(card), **settings)
            last.alloc(available_bytes - CONTEXT)
        # With none available, neighbours may have had some of the headroom already.
        pointer = last and neighbour.puppet.alloc(HEADROOM - CONTEXT)
        for tenant in jobs:
            tenant.reach(self._requests[tenant.name])
        if last:
            self.counts["guarantee with all promised"] += len(jobs)
            neighbour.puppet.free(pointer)
            last.kill()
