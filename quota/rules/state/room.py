"""How much a job may have on a card. Nothing here changes anything."""

from collections.abc import Iterable

from gpuquota.quota import errors, kinds
from gpuquota.quota.options import Options
from gpuquota.quota.rules.state.model import Card, Job, Quota, Reservation, Share, Waiter
from gpuquota.quota.rules.state.tuning import (
    CONTEXT_GUESS_BYTES,
    HOST_OWN_USE_PARTS,
    RESTORE_MARGIN_BYTES,
    SMALLEST_MAX_REQUEST_BYTES,
)
from gpuquota.quota.sizes import MAX_BYTES
from gpuquota.quota.sizes import format_bytes as fmt


def takes_available(options: Options) -> bool:
    """Its request is whatever is available when it is admitted."""
    return (options.request or options.limit).is_max


def limit_bytes(options: Options, card: Card) -> int:
    for uuid, size_bytes in options.card_limits:
        if uuid == card.uuid:
            return size_bytes
    return options.limit.of(card.capacity_bytes)


def least_request_bytes(options: Options, card: Card) -> int:
    if takes_available(options):
        return min(limit_bytes(options, card), SMALLEST_MAX_REQUEST_BYTES)
    return options.request.of(card.capacity_bytes) if options.request else limit_bytes(options, card)


def least_bytes(job: Job, card: Card) -> int:
    """The claim with which it could be admitted: its request, or all that it has to bring back."""
    request_bytes = least_request_bytes(job.options, card)
    if not (job.parking and (share := job.shares.get(card.uuid))):
        return request_bytes
    if job.is_parked:
        if takes_available(job.options):  # what that came to before
            request_bytes = min(share.request_bytes, card.capacity_bytes - card.unmanaged_bytes)
        # A config that has changed since must not strand it.
        parts = (quota.size_bytes // max(1, len(job.reserved_gpus)) for quota in job.quotas)
        request_bytes = min(request_bytes, ever_on_card(job, card), *parts)
    sizes = [account.image.size_bytes for account in share.accounts if account.image and account.is_off]
    if not sizes:
        return request_bytes
    return max(request_bytes, share.charged_bytes + sum(sizes) + margin_bytes(card, len(sizes)))


def margin_bytes(card: Card, process_count: int) -> int:
    """The part of a restore's margin that the headroom does not cover."""
    return max(0, process_count * RESTORE_MARGIN_BYTES - max(0, card.headroom_bytes - card.broker_bytes))


def request_is_above_limit(options: Options, cards: Iterable[Card]) -> bool:
    served = (card for card in cards if not unserved(card))
    return any(least_request_bytes(options, card) > limit_bytes(options, card) for card in served)


def unserved(card: Card) -> errors.Error | None:
    """Why no job should wait for the card. One that could be read before may be again."""
    if trait := kinds.refusal(card.traits):
        advice = trait.advice.format(index=card.index)
        return errors.DeviceFull(f"GPU {card.index} cannot be used: {trait.meaning}. {advice}")
    if not card.total_bytes:
        return errors.DeviceFull(f"GPU {card.index} cannot be read ({card.problem}). Check nvidia-smi")
    return None


def is_taken(card: Card, job: Job | None = None) -> bool:
    """Whether it is exclusive, and another has it or is about to. A job's own process is no other."""
    if not card.is_exclusive:
        return False
    jobs = [share.job for share in _occupants(card)]
    if job in jobs:
        return False
    own = job.processes if job else ()
    return bool(jobs or card.broker_bytes) or any(
        process.seen.computes and not any(map(process.seen.may_be, own))
        for process in card.unmanaged.values()
    )


def is_taken_by_own_process(card: Card, job: Job) -> bool:
    """Whether it is exclusive, and another job has it only for the sake of one of this job's processes.

    Not where both have the same owner: a launcher's jobs take their turns.
    """
    if not is_taken(card, job):
        return False
    own, owner = job.processes, job.owner and job.owner.process
    return any(
        share.admitted
        and own & share.job.processes
        and all(account.member.process in own for account in share.active)
        and not (share.job.owner and share.job.owner.process == owner)
        for share in _occupants(card)
    )


def _occupants(card: Card) -> list[Share]:
    return [share for share in card.shares if (share.admitted or share.claim_bytes) and not share.is_guest]


def hosts_bytes(card: Card) -> int:
    """What ordinary programs have of a card whose memory is the host's."""
    return card.unlisted_bytes if kinds.INTEGRATED in card.traits else 0


def reservation_of(job: Job, card: Card) -> Reservation | None:
    return card.reservations.get((job.user.name, job.name))


def on_card(job: Job, card: Card) -> int:
    """By how much the job's claim could grow, for all that the card cares."""
    if is_taken(card, job):
        return 0
    reservation = reservation_of(job, card)
    return card.available_bytes + (reservation.unused_bytes if reservation else 0)


def in_quotas(job: Job) -> int:
    return min((quota.available_bytes for quota in job.quotas), default=MAX_BYTES)


def spare_in(resource: Card | Quota, job: Job) -> int:
    return resource.available_bytes if isinstance(resource, Quota) else on_card(job, resource)


def asked_of(resource: Card | Quota, waiter: Waiter) -> int:
    if isinstance(resource, Card):
        return least_bytes(waiter.job, resource)
    return sum(sorted(asked_of(card, waiter) for card in waiter.cards if not unserved(card))[: waiter.count])


def ever_on_card(job: Job, card: Card) -> int:
    """What the job could be promised if nothing else ran."""
    return _beside_reservations(card, reservation_of(job, card))


def claimable_bytes(card: Card) -> int:
    """What a Kubernetes claim could be promised, also after a reboot, when no context has been measured."""
    if card.problem:
        return 0
    measured_bytes = card.headroom_for(CONTEXT_GUESS_BYTES) - card.headroom_bytes
    host_bytes = card.total_bytes // HOST_OWN_USE_PARTS if kinds.INTEGRATED in card.traits else 0
    return max(0, _beside_reservations(card, None) - measured_bytes - host_bytes)


def _beside_reservations(card: Card, own: Reservation | None) -> int:
    if card.is_exclusive and card.reservations and not own:
        return 0
    return card.capacity_bytes - sum(
        reservation.size_bytes for reservation in card.reservations.values() if reservation is not own
    )


def may_borrow(share: Share, goes_first: bool = False) -> bool:
    """Not while someone waits for the same memory, nor while more is promised than there is."""
    card, yields = share.card, not (goes_first or share.goes_first)
    # Who waits for an exclusive card needs the job to end, whatever it has borrowed.
    if (
        card.contested and yields and not card.is_exclusive
    ) or card.available_bytes + card.evictable_bytes < 0:
        return False
    return not any((quota.contested and yields) or quota.available_bytes < 0 for quota in share.job.quotas)


def ceiling_bytes(share: Share) -> int:
    """What it may hold now without being asked to give back."""
    return share.limit_bytes if share.admitted and may_borrow(share) else share.promised_bytes


def reach_bytes(share: Share) -> int:
    """What it could really get to: the total behind the free memory that it is told."""
    if not share.admitted and misfit(share.job, share.job.options, share.card):
        return 0
    floor_bytes = share.promised_bytes if share.admitted else share.request_bytes
    if floor_bytes == share.limit_bytes or not may_borrow(share):
        return floor_bytes
    more_bytes = min(on_card(share.job, share.card) + share.card.evictable_bytes, in_quotas(share.job))
    return max(floor_bytes, min(share.limit_bytes, share.claim_bytes + more_bytes))


def misfit(job: Job, options: Options, card: Card) -> errors.Error | None:
    """Why these options can never be served on this card."""
    is_there = card.uuid in job.shares and job.shares[card.uuid].admitted
    if not is_there and (error := unserved(card)):
        return error
    limit, request = limit_bytes(options, card), least_request_bytes(options, card)
    if request > limit:
        return errors.InvalidValue(
            f"the request of {fmt(request)} is above the limit of {fmt(limit)}. Lower it, or raise the limit"
        )
    if not 0 < limit <= card.capacity_bytes:
        kept = fmt(card.total_bytes - card.capacity_bytes)
        return errors.DeviceFull(
            f"a limit of {options.limit} can never fit: GPU {card.index} has "
            f"{fmt(card.capacity_bytes)} to give ({fmt(card.total_bytes)}, less {kept} for the driver and "
            "headroom). Ask for less, or for max"
        )
    if request > (ever_bytes := ever_on_card(job, card)):
        return errors.DeviceFull(
            f"a request of {fmt(request)} can never fit: reservations for other jobs leave "
            f"{fmt(max(0, ever_bytes))} of GPU {card.index}. Ask for less"
        )
    lasting_bytes = min(hosts_bytes(card), card.total_bytes // HOST_OWN_USE_PARTS)
    if not is_there and request > ever_bytes - lasting_bytes:
        return errors.DeviceFull(
            f"a request of {fmt(request)} can never fit: the memory of GPU {card.index} is the host's, whose "
            f"own use leaves {fmt(max(0, ever_bytes - hosts_bytes(card)))}. Ask for less, or for max"
        )
    return None


def over_quota(job: Job, total_bytes: int) -> errors.Error | None:
    """Why requests that add up to this can never be served."""
    for quota in job.quotas:
        if total_bytes > quota.size_bytes:
            return errors.QuotaExceeded(
                f"a request of {fmt(total_bytes)} can never fit: {quota.label} has a quota of "
                f"{fmt(quota.size_bytes)}. Ask for less, or ask an admin for more",
                *(total_bytes, quota.claimed_bytes, quota.size_bytes),
            )
    return None
