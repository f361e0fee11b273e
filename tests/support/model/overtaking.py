"""Keeps its own count of who has gone ahead of whom, and holds the queue to the bound of docs/sharing.md.

It never reads the ledger. It listens to the requests, the answers and the events, and works out sizes from
what was asked. From `status` it takes only what the docs make an excuse: memory that is unmanaged or in kept
buffers, a card that cannot be used, and a wait for the job's own quota. Where it cannot tell whether a job
came later, or was its user's first, it does not count.
"""

import re
from dataclasses import dataclass, field

from gpuquota.quota import kinds
from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.sizes import parse_size
from support import GiB
from support.model.process import Runner, id_of

OVERTAKES = 16
DELAYS = 3
_HINT = re.compile(r"For more: gpuquota why (\d+)")


@dataclass
class Ask:
    """A request that has had no final answer, and so may have a place in the queue."""

    tree: str
    user: str
    gpus: list[str]
    count: int
    since: float
    tree_since: float  # it may have joined the place of an earlier process
    job: str | None = None
    is_told: bool = False  # that it waits, by the present broker
    overtakes: int = 0
    delays: int = 0  # once it is overdue
    later: dict = field(default_factory=dict)  # the requests that went ahead, by job and GPU

    def begin_again(self, now):
        self.since, self.is_told, self.overtakes, self.delays, self.later = now, False, 0, 0, {}


class Overtaking:
    def __init__(self, world):
        self.world, self.asks = world, {}  # by process
        self.born, self.users, self.owners, self.resized = {}, {}, {}, set()  # by job

    def __call__(self, event, sender, instructions):
        self._hear(event, sender)
        admitted = {}
        for step in instructions:
            if isinstance(step, do.Store) and step.key.startswith("job/"):
                self.born.setdefault(id_of(step.key), self.world.now)
            elif isinstance(step, do.Publish):
                self._note(step.event, admitted)
        for step in instructions:
            self._overhear(step)
        for events in admitted.values():
            self._admitted(events, admitted)

    def _hear(self, event, sender):
        match event:
            case on.Control(body=say.Reserve() as body):
                self._begin(sender, body.token, list(self.world.sizes), body.gpus or 1)
            case on.Place():
                self._begin(sender, sender.variables["job"], list(self.world.sizes), sender.asked_gpus)
            case on.WantContext() | on.WantCredit():
                self._begin(sender, sender.variables["job"], [event.gpu], 1)
            case on.Control(body=say.Release()):
                self._end(lambda p: isinstance(p, Runner) and p.identity == event.peer.process)
            case on.Died() | on.Unplace():
                self._end(lambda p: p.identity == event.process)
            case on.Disconnected():
                self._end(lambda p: p.member == event.member)
            case on.Restore() if not event.records:
                self.__init__(self.world)
            case on.Restore():
                for ask in self.asks.values():
                    ask.is_told = False

    def _begin(self, process, tree, gpus, count):
        now = self.world.now
        tree_since = min((ask.tree_since for ask in self.asks.values() if ask.tree == tree), default=now)
        self.asks.setdefault(process, Ask(tree, process.peer.user, gpus, count, now, tree_since))

    def _end(self, is_over):
        self.asks = {process: ask for process, ask in self.asks.items() if not is_over(process)}

    def _note(self, event, admitted):
        if event.kind == "admitted":
            admitted.setdefault(event.job, []).append(event)
            self.users[event.job] = event.user
        if event.kind == "resized":
            self.resized.add(event.job)
        if event.kind == "denied":  # one that cannot hear it has no place until it asks again
            self._end(lambda p: self.asks[p].job == event.job and not p.connected)
        for ask in self.asks.values():
            if event.kind in ("admitted", "denied", "ended") and ask.job == event.job:
                ask.begin_again(self.world.now)
            if event.kind in ("resized", "ended"):
                ask.later = {key: size for key, size in ask.later.items() if key[0] != event.job}

    def _overhear(self, step):
        body = step.body if isinstance(step, do.Respond) else step
        if isinstance(step, do.Notice):
            process, link = self.world.members.get(step.member), None
        else:
            process, link = self.world.tickets.get(getattr(step, "ticket", None), (None, None))
        if (
            isinstance(process, list)
            or not (ask := self.asks.get(process))
            or link not in (None, process.link)
        ):
            return
        if isinstance(body, say.Waiting | do.Notice | do.Placing):
            if hint := _HINT.search(body.message if isinstance(body, say.Waiting) else body.text):
                if ask.job not in (None, hint[1]):
                    ask.begin_again(self.world.now)
                ask.job, ask.is_told = hint[1], True
        elif isinstance(body, say.Reserved | say.Failure) or process.is_answer_to_call(step):
            del self.asks[process]
            if isinstance(body, say.Reserved):
                self.owners[body.job.id] = process

    def _admitted(self, events, admitted):
        job, sizes = events[0].job, {event.uuid: event.size_bytes for event in events}
        is_reserved = all(
            0 < size <= self._reservations(gpu).get((events[0].user, events[0].name), 0)
            for gpu, size in sizes.items()
        )
        low = [each for each in self.world.rules.status().jobs if each.priority == "low"]
        for process, ask in self.asks.items():
            if self.born[job] <= ask.since or ask.job in admitted:
                continue
            if any(each.user == ask.user and ask.job in (None, each.id) for each in low):
                continue  # it may wait for ever
            if not is_reserved:
                ask.later |= {(job, gpu): size for gpu, size in sizes.items()}
            is_overdue = ask.overtakes >= OVERTAKES and ask.job
            if is_overdue and not is_reserved and self._delays(job, sizes, process, ask):
                ask.delays += 1
                self.world.seen["delay of an overdue job"] += 1
                whom = f"job {job} is one too many for job {ask.job}"
                self.world.rules.require(ask.delays <= DELAYS, f"overtaking is bounded: {whom}")
            if self._is_first(ask) and any(gpu in ask.gpus for gpu in sizes):
                ask.overtakes += 1
                self.world.seen["overdue job"] += ask.overtakes == OVERTAKES

    def _is_first(self, ask):
        others = (other for other in self.asks.values() if other is not ask and other.user == ask.user)
        return all(other.tree_since > ask.since for other in others)

    def _delays(self, job, gpus, process, ask):
        """Whether the jobs that came later would keep it out, though all the earlier ones had ended."""
        status = self.world.rules.status()
        shown = next((each for each in status.jobs if each.id == ask.job), None)
        if ask.job in self.resized or not (shown and shown.state == "waiting"):
            return False
        running = {key: size for key, size in ask.later.items() if key[0] == job or self._runs(*key)}
        needs, spare = {}, {}
        for card in (card for card in status.gpus if card.uuid in ask.gpus and not card.problem):
            limit_bytes, need_bytes = self._sizes(process, card.uuid)
            kept = (each.size_bytes for each in status.buffers if each.kept and each.uuid == card.uuid)
            spare_bytes = self._empty_bytes(shown, card.uuid) - card.unmanaged_bytes - sum(kept) - need_bytes
            if spare_bytes >= 0 and need_bytes <= limit_bytes <= self._capacity_bytes(card.uuid):
                needs[card.uuid] = need_bytes
                spare[card.uuid] = 0 if kinds.EXCLUSIVE in self.world.traits[card.uuid] else spare_bytes
        if len(needs) < ask.count:
            return False
        if " quota in use" not in shown.reason:
            for gpu in (gpu for gpu in needs if gpu in gpus):
                if sum(size for (_, at), size in running.items() if at == gpu) > spare[gpu]:
                    return True
        need_bytes, quotas = sum(sorted(needs.values())[: ask.count]), self._quotas(ask.user)
        return any(
            sum(size for (other, _), size in running.items() if quota in self._quotas(self.users[other]))
            > quotas[quota] - need_bytes
            for quota in quotas.keys() & self._quotas(self.users[job]).keys()
        )

    def _runs(self, job, gpu):
        if owner := self.owners.get(job):
            return owner.alive and not owner.released
        return any(p.alive and p.job_id == job and p.contexts[gpu] for p in self.world.processes)

    def _sizes(self, process, gpu):
        """Its limit, and the least request with which it would start."""
        if isinstance(process, Runner):
            limit, request = process.request.limit, process.request.request
        else:
            limit, request = process.variables["limit"], process.variables.get("request")
        capacity_bytes, request = self._capacity_bytes(gpu), parse_size(request or limit)
        limit_bytes = parse_size(limit).of(capacity_bytes)
        return limit_bytes, min(limit_bytes, GiB) if request.is_max else request.of(capacity_bytes)

    def _capacity_bytes(self, gpu):
        return self.world.sizes[gpu] - self.world.reserved_bytes - self.world.config.headroom_bytes

    def _reservations(self, gpu):
        here = (each for each in self.world.config.reservations if each.device == str(self.world.index(gpu)))
        return {(each.user, each.name): each.request.of(self._capacity_bytes(gpu)) for each in here}

    def _empty_bytes(self, job, gpu):
        others = [size for whose, size in self._reservations(gpu).items() if whose != (job.user, job.name)]
        is_closed = others and kinds.EXCLUSIVE in self.world.traits[gpu]
        return 0 if is_closed else self._capacity_bytes(gpu) - sum(others)

    def _quotas(self, user):
        config, (_, _, groups) = self.world.config, self.world.account(user)
        sizes = {user: config.user_quota_bytes.get(user, config.default_quota_bytes)}
        sizes |= {group: config.group_quota_bytes.get(group) for group in groups}
        return {name: size for name, size in sizes.items() if size is not None}
