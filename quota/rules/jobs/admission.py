"""The queue.

Waiting jobs are considered by standing, then the user with the least recent use first, and each user's jobs
by priority and then by arrival. The first that does not fit *guards* the cards or the quota that it needs.
A later job may fill a gap there if the two would fit side by side, so that it cannot delay the guard.
A few that it does not outrank may do so anyway (MAX_PASSES). A job that too many have overtaken is *overdue*
(MAX_OVERTAKES): it goes first, and guards even what another guards already. Both counts only grow, so nobody
starves but a `low` job. That takes nothing that another waits for, and guards only against its like.

Ahead of all these come a job for which others are being parked, and then parked jobs that want to wake.
"""

import functools
import heapq
from collections import Counter
from collections.abc import Iterator, Mapping

from gpuquota.quota import errors
from gpuquota.quota.messages import Waiting
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs import lifecycle, placement
from gpuquota.quota.rules.memory import credit, demands, hold, patience, pressure, returning, victims
from gpuquota.quota.rules.state import entries, parked, priority, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Quota, User, Waiter
from gpuquota.quota.rules.state.tuning import (
    ANNOUNCE_AGAIN_SECONDS,
    BACKFILL_DEPTH,
    FRESH_SAMPLE_SECONDS,
    GIVE_BACK_SECONDS,
    MAX_OVERTAKES,
    MAX_PASSES,
    QUIET_WAIT_SECONDS,
    QUIET_WAKE_SECONDS,
)
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.sizes import format_duration
from gpuquota.quota.text import message

Guards = dict[Card | Quota, list[Waiter]]  # the first that does not fit, then any that are overdue


def run(ledger: Ledger) -> None:
    if ledger.queue:
        credit.collect_borrowed(ledger)
    _make_up(ledger)
    guards: Guards = {}
    blocked: dict[User, list[Waiter]] = {}
    wanted = functools.cache(lambda: _wanted_by_others(ledger))  # `low` jobs come after all who change it
    for waiter in in_order(ledger):
        ledger.turn.serving = waiter.job.key
        ahead, waiter.cleared = blocked.setdefault(waiter.job.user, []), ()
        if len(ahead) >= BACKFILL_DEPTH and waiter.announced_at is not None:
            _waits(ledger, waiter, room_is_coming=False)  # or one user's long line would slow every event
            continue
        must_yield = _is_low(waiter) and not _is_within_reservation(waiter)
        _consider(ledger, waiter, guards, wanted() if must_yield else {})
        if waiter in ledger.queue:
            ahead.append(waiter)
    scarce: list[Card | Quota] = [*ledger.cards.values(), *ledger.quotas.values()]
    for resource in scarce:
        first = next((guard for guard in guards.get(resource, ()) if _contests(guard, resource)), None)
        if resource.guard is not first:
            resource.guard = first
        if resource.contested != bool(first):
            resource.contested = not resource.contested
            ledger.moved |= dict.fromkeys(ledger.cards.values())


def _contests(guard: Waiter, resource: Card | Quota) -> bool:
    """One that fits, and is only kept out so that others can borrow, must not stop their borrowing."""
    fits = bool(guard.kept_out) and room.asked_of(resource, guard) <= room.spare_in(resource, guard.job)
    return not (fits or _is_low(guard))


def in_order(ledger: Ledger) -> Iterator[Waiter]:
    """Each user's turn is decided when it comes, so it counts what they were admitted to just before."""
    lines: dict[User, list[Waiter]] = {}
    urgent, first_of_low = [], []
    for waiter in sorted(ledger.queue, key=lambda waiter: (not waiter.cleared, waiter.since)):
        is_early = waiter.wakes or waiter.cleared
        if _is_overdue(waiter) or _is_within_reservation(waiter) or (is_early and not _is_low(waiter)):
            urgent.append(waiter)
        elif is_early:
            first_of_low.append(waiter)
        else:
            lines.setdefault(waiter.job.user, []).append(waiter)
    yield from urgent
    for line in lines.values():
        line.sort(key=lambda waiter: -priority.level(waiter.job))

    def turn(user: User, place: int) -> tuple[int, float, float, int, int]:
        waiter = lines[user][place]
        use_bytes = ledger.average_bytes(user) + user.claimed_bytes + user.unmanaged_bytes
        return -priority.standing(ledger, waiter.job), use_bytes, waiter.since, user.uid, place

    turns = sorted(turn(user, 0) for user in lines)
    while turns:
        *_, uid, place = heapq.heappop(turns)
        user = ledger.users[uid]
        while first_of_low and _is_low(lines[user][place]):
            yield first_of_low.pop(0)
        yield lines[user][place]
        if place + 1 < len(lines[user]):
            heapq.heappush(turns, turn(user, place + 1))
    yield from first_of_low


def _is_overdue(waiter: Waiter) -> bool:
    return waiter.overtakes >= MAX_OVERTAKES and not _is_low(waiter)


def _is_low(waiter: Waiter) -> bool:
    return priority.is_low(waiter.job)


def _wanted_by_others(ledger: Ledger) -> Counter[Card | Quota]:
    """What `low` jobs must leave alone. A job guards only its likeliest card, but would take any."""
    wanted: Counter[Card | Quota] = Counter()
    for other in ledger.queue:
        if not _is_low(other) and not isinstance(other.obstacle, Quota):
            needs = {card: _need_bytes(other.job, card) for card in other.cards}
            needs = {card: size for card, size in needs.items() if size <= _unaided_bytes(other.job, card)}
            wanted.update(needs)
            wanted.update(dict.fromkeys(other.job.quotas, max(needs.values(), default=0) * other.count))
    return wanted


def _kept_for_borrowers(ledger: Ledger, waiter: Waiter, cards: list[Card]) -> set[Card | Quota]:
    job, causes = waiter.job, {}
    if cards and not _is_within_reservation(waiter):
        needs: dict[Card | Quota, int] = {card: _need_bytes(job, card) for card in cards}
        needs |= dict.fromkeys(job.quotas, min(needs.values()) * waiter.count)
        causes = {
            place: cause
            for place, need_bytes in needs.items()
            if (cause := patience.keeps_out(ledger, waiter, place, need_bytes))
        }
    has_others = sum(card not in causes for card in cards) >= waiter.count and not causes.keys() & job.quotas
    if (cause := "" if has_others else next(iter(causes.values()), "")) != waiter.kept_out:
        waiter.kept_out = cause
    return set(causes)


def _is_within_reservation(waiter: Waiter) -> bool:
    """The name alone would let any number of jobs jump the queue."""
    job = waiter.job
    reservations = ((card, room.reservation_of(job, card)) for card in waiter.cards if card.reservations)
    return any(
        reservation and _need_bytes(job, card) <= reservation.unused_bytes
        for card, reservation in reservations
    )


def refuse(ledger: Ledger, waiter: Waiter, error: errors.Error, *advice: str) -> None:
    job = waiter.job
    lifecycle.dequeue(ledger, waiter)
    if waiter.reserves:
        lifecycle.turn_away(ledger, job, error)
    elif not waiter.wakes:  # which will queue again
        share = job.shares[waiter.cards[0].uuid]
        lines = (f"{error}.", *advice)
        demands.note_denial(ledger, share, lines, share.request_bytes)
        card_full = not isinstance(error, errors.QuotaExceeded)
        for demand in list(share.demands):
            denial = do.Deny(demand.ticket, message(*lines), share.limit_bytes, 0, card_full)
            demands.remove(ledger, demand, denial)
        ledger.unsaved |= {account.member: None for account in share.active}
        share.active.clear()
    lifecycle.tidy(ledger, job)


def _make_up(ledger: Ledger) -> None:
    """Jobs that ran before the store was lost get their requests back ahead of the queue."""
    for share in list(ledger.short):
        spare_bytes = min(room.on_card(share.job, share.card), room.in_quotas(share.job))
        promised_bytes = min(share.request_bytes, share.claim_bytes + spare_bytes)
        if promised_bytes > share.promised_bytes:
            share.promised_bytes = promised_bytes
            ledger.unsaved[share.job] = None
            credit.collect(ledger, share)
            ledger.recount(share)


def _consider(ledger: Ledger, waiter: Waiter, guards: Guards, wanted: Mapping[Card | Quota, int]) -> None:
    job = waiter.job
    try:
        cards = (
            waiter.cards if waiter.wakes else placement.possible(job, job.options, waiter.cards, waiter.count)
        )
    except errors.Error as error:  # the config has changed, or the job was resized
        refuse(ledger, waiter, error)
        return
    unread = any(card.sampled_at < waiter.since for card in cards)
    if unread and ledger.before(waiter.since + FRESH_SAMPLE_SECONDS):
        return
    if waiter.wakes:
        if parked.draining(job):
            _waits(ledger, waiter, room_is_coming=True)
            return
        for card in cards:  # a process that stayed on the card may have all the credit
            credit.collect(ledger, job.shares[card.uuid])
        waiter.is_stuck = victims.are_too_few(
            ledger, waiter, {card: _need_bytes(job, card) for card in cards}
        )

    cards = [card for card in cards if not card.problem]
    fitting = [card for card in cards if _lack_bytes(job, card) <= 0]
    kept = _kept_for_borrowers(ledger, waiter, fitting or cards)
    open_to_it = [
        card
        for card in fitting
        if card not in wanted and card not in kept and _may_pass(ledger, waiter, card, guards.get(card, []))
    ]
    enough = len(open_to_it) >= waiter.count
    if enough:
        others_wait = any(other is not waiter and isinstance(other.obstacle, Card) for other in ledger.queue)
        chosen = placement.best(job, open_to_it, waiter.count, others_wait)
        if any(_need_bytes(job, card) > room.in_quotas(job) // waiter.count for card in chosen):
            # A percentage is fewer bytes on a smaller card.
            chosen = sorted(open_to_it, key=lambda card: _need_bytes(job, card))[: waiter.count]
    else:
        chosen = sorted(cards, key=lambda card: (card in guards, _lack_bytes(job, card)))[: waiter.count]
    need_bytes = sum(_need_bytes(job, card) for card in chosen)
    if ledger.parkable and not any(quota in kept or quota in wanted for quota in job.quotas):
        _clear(ledger, waiter, [card for card in cards if card not in wanted and card not in kept], guards)

    for quota in job.quotas:
        guard = guards[quota][0] if quota in guards else None
        is_closed = quota in kept or any(_bars(ledger, each, waiter) for each in guards.get(quota, []))
        if need_bytes + wanted.get(quota, 0) > quota.available_bytes or is_closed:
            waiter.obstacle, waiter.behind = quota, guard
            returning_bytes = 0 if guard else returning.to_quota(ledger, quota).total_bytes
            is_coming = need_bytes <= quota.available_bytes + returning_bytes and not guard
            # As with a card, keeping others out gains nothing against unmanaged memory.
            if _waits(ledger, waiter, is_coming) and need_bytes <= quota.size_bytes - quota.unmanaged_bytes:
                # Never its cards: they would stand idle for as long as its own user's jobs run.
                for each in job.quotas if _is_overdue(waiter) else [quota]:
                    _guard(guards, each, waiter)
            return _guard_cleared(guards, waiter)
    if enough:
        _admit(ledger, waiter, [card for card in waiter.cards if card in chosen], guards)
    else:
        _wait_for_cards(ledger, waiter, cards, chosen, guards)
        _guard_cleared(guards, waiter)


def _clear(ledger: Ledger, waiter: Waiter, cards: list[Card], guards: Guards) -> None:
    """Has jobs parked for it, if that lets it in and delays nobody ahead of it."""
    job = waiter.job

    def ahead(resource: Card | Quota) -> list[Waiter]:
        return [guard for guard in guards.get(resource, ()) if not _ignores(waiter, guard)]

    cards = [card for card in cards if not any(_may_delay(waiter, card, guard) for guard in ahead(card))]
    if len(cards) < waiter.count or any(map(ahead, job.quotas)):
        return
    # To ask a borrower costs less than to park anyone, but a job that wakes has a caller waiting.
    backs = ((returning.to_card(ledger, card), _lack_bytes(job, card)) for card in cards)
    may_ask = not (waiter.wakes or _is_low(waiter)) and waiter.count <= sum(
        bool(back.borrowers) and 0 < lack_bytes <= back.total_bytes for back, lack_bytes in backs
    )
    if not (may_ask and ledger.before(waiter.since + GIVE_BACK_SECONDS)):
        waiter.cleared = victims.clear(ledger, waiter, {card: _need_bytes(job, card) for card in cards})


def _guard_cleared(guards: Guards, waiter: Waiter) -> None:
    resources: list[Card | Quota] = [*waiter.cleared, *waiter.job.quotas]
    for resource in resources if waiter.cleared else ():
        if waiter not in guards.setdefault(resource, []):
            guards[resource].append(waiter)


def _wait_for_cards(
    ledger: Ledger, waiter: Waiter, cards: list[Card], nearest: list[Card], guards: Guards
) -> None:
    job = waiter.job
    closed = [card for card in nearest if card in guards or _lack_bytes(job, card) > 0]
    waiter.obstacle = [*closed, *(card for card in waiter.cards if card.problem), *nearest][0]
    waiter.behind = guards[waiter.obstacle][0] if waiter.obstacle in guards else None
    soon = [
        card
        for card in cards
        if card not in guards and _lack_bytes(job, card) <= returning.to_card(ledger, card).total_bytes
    ]
    if not _waits(ledger, waiter, len(soon) >= waiter.count):
        return
    # Where unmanaged memory is in the way, keeping other jobs out would gain it nothing.
    hopeful = [card for card in cards if _need_bytes(job, card) <= _unaided_bytes(job, card)]
    if len(hopeful) < waiter.count:
        return
    hopeful.sort(
        key=lambda card: (
            card not in waiter.cleared,
            card in guards,
            card not in soon,
            _lack_bytes(job, card),
        )
    )
    for card in hopeful if _is_overdue(waiter) else hopeful[: waiter.count]:
        if card not in guards and 0 < _lack_bytes(job, card) <= card.evictable_bytes:
            pressure.evict(ledger, card)
        _guard(guards, card, waiter)
    if _is_overdue(waiter):  # or its quota could be spent each time that a card is free
        for quota in job.quotas:
            _guard(guards, quota, waiter)


def _guard(guards: Guards, resource: Card | Quota, waiter: Waiter) -> None:
    if resource not in guards or _is_overdue(waiter):
        guards.setdefault(resource, []).append(waiter)


def _waits(ledger: Ledger, waiter: Waiter, room_is_coming: bool) -> bool:
    """Announces the wait, or ends it if its time is up."""
    job = waiter.job
    room_is_coming &= not _is_low(waiter)  # nobody is asked to give back for it
    # Two jobs that each held one GPU and waited for the other's would wait for ever.
    holds = [share.card for share in job.shares.values() if share.admitted]
    wait_seconds = 0.0 if holds or _waits_for_itself(waiter) else waiter.wait_seconds
    # Servers that share a card would otherwise tell of a wait at every request.
    may_swap = waiter.wakes and any(
        share.claim_bytes and share.job.parking for card in waiter.cards for share in card.shares
    )
    room_is_coming |= may_swap or bool(waiter.cleared)
    if wait_seconds is not None and not (waiter.wakes or waiter.cleared):
        patience_seconds = wait_seconds
        if room_is_coming:
            coming_seconds = pressure.patience_seconds(ledger, [*waiter.cards, *job.quotas], waiter.since)
            patience_seconds = max(wait_seconds, coming_seconds)
        if not ledger.before(waiter.since + patience_seconds):
            _give_up(ledger, waiter, holds, wait_seconds)
            return False

    if waiter.announced_at is None:
        for share in ledger.borrowers:
            pressure.renew(share, waiter.since)
        quiet_seconds = QUIET_WAKE_SECONDS if may_swap else QUIET_WAIT_SECONDS
        if room_is_coming and ledger.before(waiter.since + quiet_seconds):
            return True
        ledger.publish("waiting", job, f"{wording.named(job)} is {wording.waiting(waiter)}")
    if waiter.announced_at is None or not ledger.before(waiter.announced_at + ANNOUNCE_AGAIN_SECONDS):
        announce(ledger, waiter)
    return True


def _waits_for_itself(waiter: Waiter) -> bool:
    """It needs an exclusive card that its own process has, and would keep for as long as it waited."""
    job = waiter.job
    others = [card for card in waiter.cards if not room.is_taken_by_own_process(card, job)]
    if len(others) == len(waiter.cards):
        return False
    return sum(not room.misfit(job, job.options, card) for card in others) < waiter.count


def announce(ledger: Ledger, waiter: Waiter) -> None:
    job = waiter.job
    waiter.announced_at = ledger.now
    cause, advice = f"{wording.named(job)} is {wording.waiting(waiter)}.", placement.advice(ledger, waiter)
    text = message(cause, *advice, f"For more: gpuquota why {job.id}")
    if waiter.wakes:
        ledger.answers += parked.to_those_who_wait(job, text)
    elif not waiter.reserves:
        askers = {demand.account.member.key: None for demand in job.shares[waiter.cards[0].uuid].demands}
        ledger.answers += [do.Notice(key, text) for key in list(askers)[:1]]
    else:
        ledger.tell_owner(job, Waiting(text))
        ledger.answers += [do.Placing(asking.ticket, text) for asking in job.askings[:1]]


def _give_up(ledger: Ledger, waiter: Waiter, holds: list[Card], wait_seconds: float) -> None:
    job, quota = waiter.job, waiter.obstacle
    after = f" within {format_duration(wait_seconds)}" if wait_seconds else ""
    text = f"{wording.named(job)} could not have {wording.wanted(waiter)}{after}: {wording.obstacle(waiter)}"
    if _waits_for_itself(waiter):
        text += (
            ". An exclusive card takes one job, and this process is in that one too, so it would wait for "
            "itself. Give the process no limit of its own, or share the card: sudo nvidia-smi -c DEFAULT"
        )
        return refuse(ledger, waiter, errors.DeviceFull(text))
    error: errors.Error = errors.DeviceFull(text)
    if isinstance(quota, Quota):
        request_bytes = waiter.count * room.least_request_bytes(job.options, waiter.cards[0])
        error = errors.QuotaExceeded(
            text, request_bytes, quota.size_bytes - quota.available_bytes, quota.size_bytes
        )
    advice = "Ask for less, or wait longer with GPUQUOTA_WAIT."
    if holds:
        advice = (
            f"It holds {wording.gpus(holds)}, so it cannot wait for another. "
            f"Ask for all at once with: gpuquota run --gpus {len(holds) + 1}"
        )
    refuse(ledger, waiter, error, *(placement.advice(ledger, waiter) or [advice]))


def _admit(ledger: Ledger, waiter: Waiter, cards: list[Card], guards: Guards) -> None:
    job = waiter.job
    passed = {guard for quota in job.quotas for guard in guards.get(quota, [])}
    passed |= {guard for card in cards for guard in guards.get(card, []) if _may_delay(waiter, card, guard)}
    for guard in (guard for guard in passed if not _is_same_sweep(guard, waiter)):
        guard.passes += 1
        ledger.unsaved[guard.job] = None
    _count_overtakes(ledger, waiter, cards)

    lifecycle.dequeue(ledger, waiter)
    quota_spare_bytes = (room.in_quotas(job) - sum(_need_bytes(job, card) for card in cards)) // len(cards)
    for card in cards:
        need_bytes = _need_bytes(job, card)
        # `max` takes no more than it must from a card that another job waits for.
        spare_bytes = need_bytes if card in guards else room.on_card(job, card)
        share = entries.share_of(ledger, job, card)
        spare_bytes = min(spare_bytes, need_bytes + quota_spare_bytes)
        most_bytes = share.claim_bytes + spare_bytes  # below the request only for a job that wakes
        entries.set_sizes(ledger, share, spare_bytes)
        lifecycle.admit(ledger, share, min(share.request_bytes, most_bytes))
        for demand in share.demands:
            demand.since = ledger.now
        if waiter.wakes:
            lifecycle.admit_images(ledger, share)
            continue
        if job.options.hold and waiter.reserves:
            hold.begin(ledger, share)
        text = (
            f"{wording.named(job)} is admitted to GPU {card.index}, with a request of "
            f"{fmt(share.request_bytes)} and a limit of {fmt(share.limit_bytes)}"
        )
        ledger.publish("admitted", job, text, card, share.request_bytes)
    if waiter.reserves:
        lifecycle.keep(job, cards)
        ledger.reserving[job] = None


def _is_same_sweep(guard: Waiter, waiter: Waiter) -> bool:
    """A sweep ends soonest if its jobs pass each other freely, until one is overdue."""
    are_submitted = guard.job.is_submitted and waiter.job.is_submitted
    return are_submitted and guard.job.user is waiter.job.user and not _is_overdue(guard)


def _count_overtakes(ledger: Ledger, admitted: Waiter, cards: list[Card]) -> None:
    """Only for each user's first job for those cards: a long line would all be overdue at once."""
    firsts: dict[User, Waiter] = {}
    for waiter in sorted(ledger.queue, key=lambda waiter: waiter.since):
        if not _is_low(waiter) and any(card in waiter.cards for card in cards):
            firsts.setdefault(waiter.job.user, waiter)
    for waiter in firsts.values():
        if waiter.since < admitted.since:
            waiter.overtakes += 1
            ledger.unsaved[waiter.job] = None


def _need_bytes(job: Job, card: Card) -> int:
    """By how much its claim would grow. It may have one already, for its dead."""
    share = job.shares.get(card.uuid)
    return max(0, room.least_bytes(job, card) - (share.claim_bytes if share else 0))


def _lack_bytes(job: Job, card: Card) -> int:
    return _need_bytes(job, card) - room.on_card(job, card)


def _unaided_bytes(job: Job, card: Card) -> int:
    """What it could be promised once the broker's other jobs have ended."""
    kept_bytes = sum(buffer.size_bytes for buffer in card.buffers if buffer.kept and buffer.is_listed)
    return room.ever_on_card(job, card) - card.unmanaged_bytes - kept_bytes


def _may_pass(ledger: Ledger, waiter: Waiter, card: Card, guards: list[Waiter]) -> bool:
    return not any(_bars(ledger, guard, waiter) and _may_delay(waiter, card, guard) for guard in guards)


def _ignores(waiter: Waiter, guard: Waiter) -> bool:
    if _is_low(guard) != _is_low(waiter):
        return _is_low(guard)  # it came first only by its reservation
    # One that wakes can be parked again, so it takes nothing from a job that waits for another to end.
    return waiter.wakes and not guard.cleared and (guard.is_stuck or not guard.wakes)


def _bars(ledger: Ledger, guard: Waiter, waiter: Waiter) -> bool:
    if _ignores(waiter, guard):
        return False
    if guard.cleared or (guard.wakes and not waiter.wakes):
        return True
    is_outranked = priority.outranks(ledger, guard.job, waiter.job) and not _is_overdue(waiter)
    return is_outranked or guard.passes >= MAX_PASSES


def _may_delay(waiter: Waiter, card: Card, guard: Waiter) -> bool:
    """Whether it could still be in the guard's way when the jobs from before the guard have ended."""
    if card.is_exclusive or card in guard.cleared:
        return True
    need_bytes = _need_bytes(waiter.job, card)
    reservation = room.reservation_of(waiter.job, card)
    if reservation and need_bytes <= reservation.unused_bytes:
        return False
    later_bytes = sum(
        max(share.claim_bytes, share.limit_bytes * patience.is_patient(share.job))
        for share in card.shares
        if share.admitted_at is not None and share.admitted_at >= guard.since
    )
    if patience.is_patient(waiter.job):  # what it waits to borrow is served before the queue
        need_bytes = room.limit_bytes(waiter.job.options, card)
    return later_bytes + need_bytes + _need_bytes(guard.job, card) > _unaided_bytes(guard.job, card)
