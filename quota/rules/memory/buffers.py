"""Shared buffers: one copy of something on a card, used by any of one user's jobs under a name.

A buffer is its user's and no job's: it counts once against the card and the user's quotas, whoever uses it.
It takes only memory that nobody has been promised. As its creator holds a GPU, it waits for room no longer
than a borrower does.

    being made ── filled by its creator ── published ── leaving

It leaves with its last *use*, one mapping in one process, unless it is kept. The broker *holds* it by a
descriptor. A new broker holds it again once a process that uses it has handed that back.
"""

from gpuquota.quota import errors
from gpuquota.quota.bounds import MAX_BUFFER_USES_PER_USER, MAX_BUFFERS_PER_USER
from gpuquota.quota.messages import Failure
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.memory import credit, pressure, returning, unstored
from gpuquota.quota.rules.state import entries, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, BufferDemand, Card, Job, Member, SharedBuffer, User
from gpuquota.quota.rules.state.tuning import BUFFER_UNIT_BYTES, FRESH_SAMPLE_SECONDS
from gpuquota.quota.sizes import MAX_BYTES, format_duration
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.values import parse_buffer_name


def handle(ledger: Ledger, event: on.BufferInput) -> None:
    ledger.unsettled = True
    match event:
        case on.BufferMade():
            _made(ledger, ledger.buffers[event.buffer], event.problem)
        case on.BufferDropped():
            buffer = ledger.buffers[event.buffer]
            buffer.dropped_at = ledger.now
            ledger.to_sample[buffer.card] = None
        case _:
            try:
                _request(ledger, event)
            except errors.Error as error:
                ledger.answers.append(do.Fail(event.ticket, Failure.of(error)))


def _request(ledger: Ledger, event: on.WantBuffer | on.HaveBuffer | on.LeaveBuffer) -> None:
    member, card = ledger.members.get(event.member), ledger.cards.get(event.gpu)
    if member is None or card is None or member.role != "buffers":
        raise errors.NoSuchJob("this process has reserved no job on that GPU")
    if isinstance(event, on.HaveBuffer):
        return _have(ledger, member, card, event)
    # A request that comes again was never answered, so its first use is not mapped.
    for demand in [
        demand for demand in ledger.buffer_demands if (demand.member, demand.asked.use) == (member, event.use)
    ]:
        _fail(ledger, demand, errors.Error("the request was withdrawn"))
    if event.use in member.uses:
        _let_go(ledger, member, event.use)
    if isinstance(event, on.LeaveBuffer):
        return ledger.answers.append(do.Allow(event.ticket))
    _check(ledger, member.job.user, event.name, event.size_bytes if event.create else 1)
    ledger.buffer_demands[BufferDemand(event, member, card, ledger.now)] = None


def _check(ledger: Ledger, user: User, name: str, size_bytes: int) -> None:
    parse_buffer_name(name)
    if not 0 < size_bytes <= MAX_BYTES:
        raise errors.InvalidValue(f"a buffer cannot have {size_bytes} bytes")
    waiting = sum(demand.member.job.user is user for demand in ledger.buffer_demands)
    if waiting + sum(len(buffer.uses) for buffer in user.buffers) >= MAX_BUFFER_USES_PER_USER:
        raise errors.NotPermitted(
            f"{user.name} uses or waits for buffers {MAX_BUFFER_USES_PER_USER} times, the most allowed"
        )


def find(user: User, card: Card, name: str) -> SharedBuffer | None:
    return next((b for b in user.buffers if b.is_listed and b.card is card and b.name == name), None)


# Waiting.


def serve_all(ledger: Ledger) -> None:
    for demand in list(ledger.buffer_demands):
        ledger.turn.serving = demand.member.job.key
        try:
            _serve(ledger, demand)
        except errors.Error as error:
            _fail(ledger, demand, error)


def turn_away(ledger: Ledger, job: Job, error: errors.Error) -> None:
    """A buffer that is being made is left to `BufferMade`."""
    for demand in list(ledger.buffer_demands):
        if demand.member.job is job and demand.asked.use not in demand.member.uses:
            _fail(ledger, demand, error)


def _serve(ledger: Ledger, demand: BufferDemand) -> None:
    asked, member = demand.asked, demand.member
    if asked.use in member.uses:
        return  # it is being made
    buffer = find(member.job.user, demand.card, asked.name)
    if buffer is None and asked.create:
        return _create(ledger, demand)
    if buffer and not asked.attach:
        raise errors.BufferExists(
            f"{_named(buffer)} exists already. Attach to it, or remove it with: gpuquota remove NAME"
        )
    if buffer and asked.create and asked.size_bytes != buffer.asked_bytes:
        raise errors.InvalidValue(
            f"{_named(buffer)} has {buffer.asked_bytes} bytes, not {asked.size_bytes}. Use another name, "
            "or remove it with: gpuquota remove NAME"
        )
    demand.short_since = None
    if buffer and buffer.is_held and not buffer.creator:
        buffer.kept |= asked.keep
        use(ledger, buffer, member, asked.use)
        return _hand_over(ledger, demand, buffer)
    if asked.wait_seconds is not None and not ledger.before(demand.since + asked.wait_seconds):
        raise errors.NoSuchBuffer(
            f'buffer "{asked.name}" could not be attached on GPU {demand.card.index} within '
            f"{format_duration(asked.wait_seconds)}: {_absence(demand, buffer)}"
        )


def _absence(demand: BufferDemand, buffer: SharedBuffer | None) -> str:
    if buffer and buffer.creator:
        return f"{wording.named(buffer.creator[0].job)} has not published it"
    if buffer:
        return "the broker has restarted, and no process that uses it has reconnected"
    user = demand.member.job.user
    if cards := [b.card for b in user.buffers if b.is_listed and b.name == demand.asked.name]:
        return f"it is on {wording.gpus(cards)}. Reserve the job there, with device={cards[0].index}"
    return f"no job of {user.name} has created it"


def _hand_over(ledger: Ledger, demand: BufferDemand, buffer: SharedBuffer) -> None:
    del ledger.buffer_demands[demand]
    facts = buffer.key, buffer.card.uuid, buffer.id, buffer.asked_bytes, buffer.size_bytes
    ledger.answers.append(do.HandOver(demand.asked.ticket, *facts, bool(buffer.creator)))


def _fail(ledger: Ledger, demand: BufferDemand, error: errors.Error) -> None:
    del ledger.buffer_demands[demand]
    ledger.answers.append(do.Fail(demand.asked.ticket, Failure.of(error)))


def _named(buffer: SharedBuffer) -> str:
    return f'buffer "{buffer.name}" on GPU {buffer.card.index}'


# Beginning.


def _draft(
    ledger: Ledger, member: Member, card: Card, number: int, asked: on.WantBuffer | on.HaveBuffer
) -> SharedBuffer:
    job, user = member.job, member.job.user
    if len(user.buffers) >= MAX_BUFFERS_PER_USER:
        raise errors.NotPermitted(
            f"{user.name} has {MAX_BUFFERS_PER_USER} shared buffers, the most allowed. "
            "Put several things in one, or remove some"
        )
    size_bytes = -(-asked.size_bytes // BUFFER_UNIT_BYTES) * BUFFER_UNIT_BYTES
    buffer = SharedBuffer(
        number, asked.name, user, job.groups, card, asked.size_bytes, size_bytes, asked.keep
    )
    if buffer.key in ledger.buffers:
        raise errors.Error(f"{_named(buffer)} is being freed")
    buffer.quotas = entries.quotas_of(ledger, buffer)
    return buffer


def _create(ledger: Ledger, demand: BufferDemand) -> None:
    card = demand.card
    buffer = _draft(ledger, demand.member, card, demand.asked.use, demand.asked)
    if demand.short_since is None:
        demand.short_since = ledger.now
        ledger.to_sample[card] = None  # an unmanaged process may have come since the last
    if card.sampled_at < demand.short_since and ledger.before(demand.short_since + FRESH_SAMPLE_SECONDS):
        return
    credit.collect_borrowed(ledger)
    if error := _shortage(demand, buffer):
        may_pass = card.problem or _room_may_return(ledger, demand, buffer)  # the next sample may succeed
        seconds = pressure.patience_seconds(ledger, [card], demand.short_since)
        if may_pass and ledger.before(demand.short_since + seconds):
            return
        raise error
    buffer.creator = demand.member, demand.asked.use
    enter(ledger, buffer)
    use(ledger, buffer, *buffer.creator)
    ledger.actions.append(do.MakeBuffer(buffer.key, card.uuid, buffer.size_bytes))


def _shortage(demand: BufferDemand, buffer: SharedBuffer) -> errors.Error | None:
    card, job = buffer.card, demand.member.job
    start = f"{_named(buffer)} cannot have {fmt(buffer.size_bytes)}"
    advice = "It counts beside the requests of the jobs that use it, so leave it out of those"
    for quota in buffer.quotas:
        if quota.contested or quota.available_bytes < buffer.size_bytes:
            waited_for = ", and a job waits for it" * quota.contested
            text = f"{start}: {wording.quota_use(quota)}{waited_for}. {advice}"
            return errors.QuotaExceeded(text, buffer.size_bytes, quota.claimed_bytes, quota.size_bytes)
    if card.contested:
        return errors.DeviceFull(f"{start}: another job waits for this GPU")
    if card.problem or card.available_bytes < buffer.size_bytes:
        return errors.DeviceFull(f"{start}: {wording.card_use(card, job)}. {advice}")
    return None


def _room_may_return(ledger: Ledger, demand: BufferDemand, buffer: SharedBuffer) -> bool:
    """Asks for what can be had back on the card: the holder's room, and what is borrowed."""
    card = buffer.card
    lack_bytes = buffer.size_bytes - card.available_bytes
    back = returning.to_card(ledger, card)
    if lack_bytes <= 0:
        to_quotas = (returning.to_quota(ledger, quota) for quota in buffer.quotas)
        return any(each.leaving_bytes for each in (back, *to_quotas))
    if lack_bytes > back.total_bytes:
        return False
    pressure.evict(ledger, card)
    cause = f"{wording.named_with_user(demand.member.job)} needs room for a shared buffer"
    pressure.ask_enough(ledger, card, back.borrowers, lack_bytes - back.holder_bytes, cause, demand.since)
    return True


def _made(ledger: Ledger, buffer: SharedBuffer, problem: str | None) -> None:
    if not buffer.creator:
        return  # who asked for it has gone, and it is about to be dropped
    (demand,) = (
        demand for demand in ledger.buffer_demands if (demand.member, demand.asked.use) == buffer.creator
    )
    if problem:
        _fail(ledger, demand, errors.DeviceFull(f"{_named(buffer)} could not be made: {problem}"))
        return _let_go(ledger, *buffer.creator)
    buffer.made_at, buffer.is_held = ledger.now, True
    ledger.unsaved[buffer] = None
    _hand_over(ledger, demand, buffer)


def _have(ledger: Ledger, member: Member, card: Card, event: on.HaveBuffer) -> None:
    buffer = member.uses.get(event.use) or _adopt(ledger, member, card, event)
    if buffer.made_at is None:
        raise errors.Error(f"{_named(buffer)} has not been made yet")
    buffer.kept |= event.keep  # after a lost store, the process that asked for that need not come first
    if event.published:
        buffer.creator = None
    elif event.abandoned and buffer.creator:
        _abandon(ledger, buffer, f"{wording.named(member.job)} let go of it")
    if event.has_descriptor and not buffer.is_held:
        buffer.is_held = True
        ledger.actions.append(do.HoldBuffer(event.ticket, buffer.key, buffer.card.uuid))
    ledger.unsaved[buffer] = None
    ledger.answers.append(do.Allow(event.ticket))


def _adopt(ledger: Ledger, member: Member, card: Card, event: on.HaveBuffer) -> SharedBuffer:
    """A use that is not known means that the store was lost."""
    user = member.job.user
    _check(ledger, user, event.name, event.size_bytes)
    if any((demand.member, demand.asked.use) == (member, event.use) for demand in ledger.buffer_demands):
        raise errors.Error("this use of a buffer has not been answered yet")
    buffer = next(
        (b for b in user.buffers if b.id == event.buffer and b.made_at is not None and b.is_wanted), None
    )
    if buffer is None:
        buffer = _draft(ledger, member, card, event.buffer, event)
        spare_bytes = min([card.available_bytes, *(quota.available_bytes for quota in buffer.quotas)])
        if not unstored.believe(ledger, card, buffer.size_bytes, spare_bytes, in_part=False):
            raise errors.DeviceFull(f"the broker has lost {_named(buffer)}, and has no room to count it")
        buffer.made_at, buffer.creator = NEVER, (member, event.use)
        buffer.is_listed = find(user, card, event.name) is None
        enter(ledger, buffer)
    use(ledger, buffer, member, event.use)
    return buffer


def enter(ledger: Ledger, buffer: SharedBuffer) -> None:
    ledger.buffers[buffer.key] = buffer
    buffer.user.buffers[buffer] = buffer.card.buffers[buffer] = None
    ledger.charge_buffer(buffer, buffer.size_bytes)


def use(ledger: Ledger, buffer: SharedBuffer, member: Member, number: int) -> None:
    member.uses[number] = buffer
    buffer.uses[member, number] = ledger.unsaved[buffer] = None


# Ending.


def withdraw(ledger: Ledger, member: Member) -> None:
    """Its process can hear no answer."""
    for demand in [demand for demand in ledger.buffer_demands if demand.member is member]:
        del ledger.buffer_demands[demand]
        if demand.asked.use in member.uses:
            _let_go(ledger, member, demand.asked.use)


def forget(ledger: Ledger, member: Member) -> None:
    """For one that has ended."""
    withdraw(ledger, member)
    for number in list(member.uses):
        _let_go(ledger, member, number, died=True)


def remove(ledger: Ledger, buffer: SharedBuffer) -> None:
    """Frees its name at once, and its memory after its last use."""
    buffer.is_listed = False
    ledger.unsaved[buffer] = None
    ledger.unsettled = True
    if not buffer.uses:
        _drop(ledger, buffer)


def _let_go(ledger: Ledger, member: Member, number: int, died: bool = False) -> None:
    buffer = member.uses.pop(number)
    del buffer.uses[member, number]
    ledger.unsaved[buffer] = None
    ledger.unsettled = True
    if buffer.creator == (member, number):
        _abandon(ledger, buffer, f"{wording.named(member.job)} {'died' if died else 'let go of it'}")
    if buffer.is_wanted:
        return
    if not died:
        return _drop(ledger, buffer)
    # A forked child may pin it, so it goes on as the dead process's memory until the card has it back.
    ledger.actions.append(do.DropBuffer(buffer.key, buffer.card.uuid, report=False))
    _delete(ledger, buffer)
    share = entries.share_of(ledger, member.job, buffer.card)
    ledger.bury(share, member.process, buffer.size_bytes)
    share.charged_bytes += buffer.size_bytes
    ledger.recount(share)


def _abandon(ledger: Ledger, buffer: SharedBuffer, cause: str) -> None:
    """Those who only attach are told. Of those who could also create it, the first now will."""
    error = errors.NoSuchBuffer(f"{_named(buffer)} was never published: {cause} first")
    for demand in [demand for demand in ledger.buffer_demands if not demand.asked.create]:
        if find(demand.member.job.user, demand.card, demand.asked.name) is buffer:
            _fail(ledger, demand, error)
    buffer.creator, buffer.is_listed = None, False


def _drop(ledger: Ledger, buffer: SharedBuffer) -> None:
    buffer.is_listed, buffer.is_leaving = False, True
    ledger.actions.append(do.DropBuffer(buffer.key, buffer.card.uuid, report=True))


def _delete(ledger: Ledger, buffer: SharedBuffer) -> None:
    del ledger.buffers[buffer.key], buffer.user.buffers[buffer], buffer.card.buffers[buffer]
    ledger.charge_buffer(buffer, -buffer.size_bytes)


def refund_dropped(ledger: Ledger, card: Card) -> None:
    """Comes with a sample, and only with one that cannot have seen them."""
    for buffer in list(card.buffers):
        if buffer.dropped_at is not None and buffer.dropped_at <= card.sampled_at:
            _delete(ledger, buffer)


def settled_bytes(card: Card) -> int:
    """Of the card's shared buffers, what was there all through the latest sample."""
    return sum(
        buffer.size_bytes
        for buffer in card.buffers
        if buffer.made_at is not None and buffer.made_at <= card.sampled_at and not buffer.is_leaving
    )


def mapped_sizes(ledger: Ledger, process: on.Process, card: Card) -> dict[str, int]:
    """The buffers that a process uses there, which NVML may or may not add to its figure."""
    members = (who for who in ledger.watched.get(process, ()) if isinstance(who, Member))
    return {b.key: b.size_bytes for member in members for b in member.uses.values() if b.card is card}
