"""What must be true of the ledger after every event. Checking takes time, so the broker does not."""

from collections import Counter, deque
from collections.abc import Iterator

from gpuquota.quota import claims
from gpuquota.quota.rules import replay
from gpuquota.quota.rules.inputs import HOST, Input, Open, Restore, Tick, WantSpill
from gpuquota.quota.rules.instructions import Instruction, MakeBuffer, Park, Store
from gpuquota.quota.rules.machine import Rules
from gpuquota.quota.rules.memory import credit, pauses
from gpuquota.quota.rules.records import saving
from gpuquota.quota.rules.state import parked, priority, room
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Card, Job, Share
from gpuquota.quota.rules.state.phases import Phase
from gpuquota.quota.rules.state.turn import Turn

HISTORY_EVENTS = 60

Facts = Iterator[tuple[bool, str]]


class BrokenInvariant(AssertionError):
    """The message ends with the events that led to it."""


class CheckedRules(Rules):
    history: deque[tuple[float, Input, list[Instruction]]] | None = None
    store: dict[str, bytes] | None = None  # as the instructions so far have left it

    def handle(self, event: Input, now: float) -> list[Instruction]:
        before = {share: share.claim_bytes for share in self.ledger.shares()}
        host_bytes = self.ledger.host_bytes + self.ledger.parked_bytes
        instructions = super().handle(event, now)
        self.history = self.history or deque(maxlen=HISTORY_EVENTS)
        self.history.append((now, event, instructions))
        for holds, what in _facts(self.ledger):
            self.require(holds, what)
        self._check_store(event, instructions)
        if not isinstance(event, Restore | Open):  # those find memory that is taken already
            for share in self.ledger.shares():
                if share.claim_bytes == share.promised_bytes > before.get(share, 0):
                    spare_bytes = room.on_card(share.job, share.card) + share.card.evictable_bytes
                    self.require(min(spare_bytes, room.in_quotas(share.job)) >= 0, "a new promise is covered")
        if isinstance(event, WantSpill) and not event.held:
            self._check_host(host_bytes)
            for share in self.ledger.shares():
                if share.is_guest and share.claim_bytes > before.get(share, 0):
                    spare_bytes = min(share.card.available_bytes, room.in_quotas(share.job))
                    self.require(spare_bytes >= 0, "a guest takes nothing that is promised")
        if isinstance(event, Tick) and not self.ledger.resting:
            self.require(not pauses.deadlocked(self.ledger), "someone who does not wait can end each wait")
        for step in instructions:
            if isinstance(step, MakeBuffer):
                buffer = self.ledger.buffers[step.buffer]
                spare_bytes = min([buffer.card.available_bytes, *(b.available_bytes for b in buffer.quotas)])
                self.require(spare_bytes >= 0, "a new buffer takes nothing that is promised")
            elif isinstance(step, Park) and step.step == "checkpoint":
                self._check_host(host_bytes)
            elif isinstance(step, Park) and step.step == "restore":
                shares = [
                    each.share for each in self.ledger.members[step.member].accounts.values() if each.image
                ]
                has_room = all(each.admitted and room.on_card(each.job, each.card) >= 0 for each in shares)
                self.require(has_room, "a job is restored only into room that is its own")
        return instructions

    def _check_host(self, before_bytes: int) -> None:
        used_bytes = self.ledger.host_bytes + self.ledger.parked_bytes
        self.require(
            used_bytes <= max(before_bytes, self.ledger.host_budget_bytes), "the host's budget holds"
        )

    def _check_store(self, event: Input, instructions: list[Instruction]) -> None:
        store = self.store = dict(event.records) if isinstance(event, Restore) else self.store or {}
        for step in instructions:
            if isinstance(step, Store) and step.value is None:
                store.pop(step.key, None)
            elif isinstance(step, Store) and step.value:
                store[step.key] = step.value
        fresh = saving.save_all(self.ledger)
        for key in store.keys() | fresh.keys():
            kind, _, name = key.partition("/")
            is_away = kind == "card" and name not in self.ledger.cards  # kept for when it is back
            if store.get(key) != fresh.get(key) and not is_away:
                self.require(False, f"the store has a fresh save: {store.get(key)!r} is {fresh.get(key)!r}")

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            steps = (
                f"{now:10.3f} {event}" + "".join(f"\n{'':13}{step}" for step in instructions)
                for now, event, instructions in self.history or ()
            )
            raise BrokenInvariant("\n".join((f"it is not so that {what}. History:", *steps)))


def play(ledger: Ledger, turns: list[Turn]) -> Iterator[str]:
    """Handles a report's events again, and yields each with its instructions."""
    rules = CheckedRules(ledger.config, ledger.rows, ledger.broker, ledger.epoch, ledger.salt)
    rules.ledger, rules.store = ledger, saving.save_all(ledger)
    for turn in turns:
        yield f"{turn.now:10.3f} {turn.event}"
        ledger.rows, rules.epoch = replay.Heard(ledger, turn), turn.epoch
        yield from (f"{'':13}{step}" for step in rules.handle(turn.event, turn.now))


def _facts(ledger: Ledger) -> Facts:
    for card in ledger.cards.values():
        yield from _card_facts(card)
    for job in ledger.jobs.values():
        yield from _job_facts(ledger, job)
    for quota in ledger.quotas.values():
        total_bytes = sum(share.claim_bytes for share in ledger.shares_of(quota))
        total_bytes += sum(buffer.size_bytes for buffer in ledger.buffers.values() if quota in buffer.quotas)
        yield quota.claimed_bytes == total_bytes, "a quota's use is its jobs' claims and its buffers"
    for user in ledger.users.values():
        total_bytes = sum(job.claimed_bytes for job in user.jobs) + sum(b.size_bytes for b in user.buffers)
        yield user.claimed_bytes == total_bytes, "a user's use adds up"
        yield user.member_count == sum(len(job.members) for job in user.jobs), "a user's processes add up"
        yield bool(user.jobs) or not claims.is_user_id(user.uid), "a claim's user goes with its job"
    yield ledger.host_bytes == sum(job.host_bytes for job in ledger.jobs.values()), "the host's use adds up"
    yield from _buffer_facts(ledger)
    yield from _pause_facts(ledger)
    yield all(waiter in waiter.job.waiters for waiter in ledger.queue), "the queue has no strays"
    listed = (*ledger.borrowers, *ledger.short, *ledger.demanding, *ledger.holding)
    yield all(share.job.key in ledger.jobs for share in listed), "an ended job is in no list"
    waits = ledger.commands or any(share.admitted for share in ledger.demanding)
    yield not waits or ledger.deadline is not None, "every short wait has a deadline"


def _pause_facts(ledger: Ledger) -> Facts:
    paused = {demand for share in ledger.demanding for demand in share.demands if demand.is_paused}
    yield paused == set(ledger.paused), "the calls that wait are on one list"
    yield all(demand.can_wait for demand in paused), "only a process that knows how is made to wait"
    first = {share for share in ledger.shares() if share.goes_first}
    yield first <= set(ledger.going_first), "the jobs that go first are on one list"
    yield not first or ledger.deadline is not None, "no job goes first for ever"
    for demand in paused:
        job = demand.account.share.job
        is_said = demand.announced_at is not None and demand.was_at_limit
        yield not is_said or job.options.on_limit == "wait", "only a job that asked to waits at its limit"
    for card in ledger.cards.values():
        yield card.contested == bool(card.guard), "a contested card has its guard"
        yield not (card.guard and priority.is_low(card.guard.job)), "nobody gives back for a low job"


def _buffer_facts(ledger: Ledger) -> Facts:
    names = [
        (buffer.user, buffer.card, buffer.name) for buffer in ledger.buffers.values() if buffer.is_listed
    ]
    yield len(names) == len(set(names)), "a name leads to one buffer"
    uses = [(*use, buffer) for buffer in ledger.buffers.values() for use in buffer.uses]
    known = {(member, *use) for member in ledger.members.values() for use in member.uses.items()}
    yield set(uses) == known, "a buffer's uses are its living members'"
    yield all(member.job.user is buffer.user for member, _, buffer in uses), "a buffer has one user"
    yield (
        all(demand.member.connected for demand in ledger.buffer_demands),
        "whoever waits for a buffer can be told",
    )
    for buffer in ledger.buffers.values():
        yield buffer.is_wanted != buffer.is_leaving, "a buffer leaves when nobody wants it, and only then"
        yield not buffer.creator or buffer.creator in buffer.uses, "an unpublished buffer has its creator"


def _card_facts(card: Card) -> Facts:
    yield card.shared_bytes == sum(buffer.size_bytes for buffer in card.buffers), "a buffer counts once"
    yield card.claimed_bytes == sum(share.claim_bytes for share in card.shares), "a card's claims add up"
    yield card.unmanaged_bytes >= card.unlisted_bytes >= 0, "unmanaged memory is not negative"
    yield len(card.remains) == sum(len(share.remains) for share in card.shares), "the dead are on one list"
    for reservation in card.reservations.values():
        total_bytes = sum(share.claim_bytes for share in card.shares if share.reservation is reservation)
        yield reservation.claimed_bytes == total_bytes, "a reservation's use is its jobs' claims"
    for share in card.shares:
        yield from _share_facts(share)


def _job_facts(ledger: Ledger, job: Job) -> Facts:
    admitted = [uuid for uuid, share in job.shares.items() if share.admitted]
    yield job.claimed_bytes == sum(share.claim_bytes for share in job.all_shares), "a job's claims add up"
    yield from _phase_facts(job)
    yield from _spill_facts(job)
    may_lapse = not job.reserved and len(job.reserved_gpus) == 1  # see `idle._judge_promise`
    has_all = set(job.reserved_gpus) <= set(admitted)
    yield not job.kept or has_all or may_lapse or job.is_parked, "a reserved job has all its GPUs"
    waits = any(not waiter.wakes for waiter in job.waiters)
    yield not (admitted and waits) or ledger.deadline is not None, "a job with a GPU waits for no other"
    yield from _parking_facts(ledger, job)
    yield all(member.process in ledger.watched for member in job.members), "every member is watched"
    alive = job.members or job.owner or job.root or job.claimed_bytes
    yield bool(alive), "a job with nothing left has ended"
    yield bool(job.pod) == claims.is_user_id(job.user.uid), "a claim's user has no job but the claim's"
    yield not job.pod or bool(job.owner) != bool(job.branch), "only the job that has a claim has its token"


def _parking_facts(ledger: Ledger, job: Job) -> Facts:
    yield (job in ledger.parkable) == bool(job.parking), "the jobs that may be parked are on one list"
    is_stopped = any(member.stage not in ("running", "lost") for member in job.members)
    yield job in ledger.tended or not (is_stopped or job.is_parked), "no job is left stopped and forgotten"
    accounts = [account for member in job.members for account in member.accounts.values()]
    yield (
        all(each.member.is_away for each in accounts if each.image),
        "only a process that is away has an image",
    )
    is_waking = bool(job.parking and job.parking.waking)
    yield (
        is_waking or not any(each.waking_bytes for each in accounts),
        "room is kept only for a job that wakes",
    )
    is_wanted = any(member.standing and member.standing.is_wanted for member in job.members)
    rests = ledger.resting or (job.parking and job.parking.rests_until > NEVER)
    if is_wanted and parked.to_wake(job) and not (rests or parked.is_in_a_step(job)):
        yield is_waking or bool(job.waiters), "a parked job that is wanted is on its way"


def _phase_facts(job: Job) -> Facts:
    """`phases.after` has allowed each change. These show that none was forgotten."""
    yield job.phase not in (Phase.NEW, Phase.ENDED), "a job in the ledger has begun and has not ended"
    waits = job.phase in (Phase.WAITING, Phase.ORPHAN_WAITING)
    yield waits == bool(job.waiters), "a job waits while it is in the queue, and only then"
    is_empty = not (job.members or job.owner or job.root)
    drains = job.phase is Phase.DRAINING
    yield job.phase is Phase.ORPHANED or drains == is_empty, "a job drains when nobody is left, and only then"


def _spill_facts(job: Job) -> Facts:
    places: Counter[str] = Counter()
    for member in job.members:
        for (_, place), size_bytes in member.spilled.items():
            places[place] += size_bytes
    counted = {uuid: sum(a.counted_bytes for a in share.active) for uuid, share in job.guests.items()}
    yield places == Counter(counted | {HOST: job.host_bytes}), "what is spilled is counted where it went"
    tiers = job.options.spill
    peer_bytes = sum(share.charged_bytes for share in job.guests.values())
    yield peer_bytes <= tiers.peer_bytes and job.host_bytes <= tiers.host_bytes, "a spill is within its caps"


def _share_facts(share: Share) -> Facts:
    live_bytes = sum(each.counted_bytes + each.fixed_bytes + each.waking_bytes for each in share.accounts)
    dead_bytes = sum(remains.size_bytes for remains in share.remains)
    yield share.charged_bytes == live_bytes + dead_bytes, "a share's charges add up"
    yield share.claim_bytes == max(share.promised_bytes, share.charged_bytes), "a claim covers its promise"
    yield share.promised_bytes <= share.request_bytes <= share.limit_bytes, "a promise is within the limit"
    has_credit = share.promised_bytes or (live_bytes and not share.is_guest)
    yield share.admitted or not has_credit, "only an admitted job has credit"
    yield not share.accounts or share.shown is None or _is_shown(share), "the page shows the job's standing"
    waiting = any(share.card in waiter.cards for waiter in share.job.waiters)
    waiting |= share in parked.to_wake(share.job)
    yield share.admitted or waiting or not share.demands, "a demand has a place in the queue"
    excess_bytes = share.charged_bytes - room.ceiling_bytes(share)
    for account in share.accounts:
        yield 0 <= account.granted_bytes <= account.counted_bytes, "all credit is counted"
        has_left = account.charge_bytes == account.waking_bytes
        yield account in share.active or has_left, "a process that has left is not charged"
        if account.has_row:
            yield account.written == account.row_figures, "a row has its grant"
            frozen = account.granted_bytes <= max(0, account.counted_bytes - excess_bytes)
            yield frozen, "a job that holds too much can take no more"


def _is_shown(share: Share) -> bool:
    assert share.shown
    limit_bytes, _, fixed_bytes, _ = credit.page_figures(share)  # with many borrowers, reach may lag
    return (share.shown[0], share.shown[2]) == (limit_bytes, fixed_bytes)
