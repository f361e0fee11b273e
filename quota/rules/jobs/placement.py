"""Which cards a job may have, and which of them suit it best."""

from collections.abc import Sequence
from itertools import accumulate

from gpuquota.quota import kinds
from gpuquota.quota.devices import ambiguity, find_card
from gpuquota.quota.errors import DeviceFull, InvalidValue
from gpuquota.quota.messages import Reserve
from gpuquota.quota.options import Options
from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Card, Job, Quota, Waiter
from gpuquota.quota.rules.state.tuning import NOISE_BYTES
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.text import printable, quoted


def candidates(ledger: Ledger, request: Reserve) -> tuple[list[Card], int]:
    """The cards to choose from, in the order in which the job would see them, and how many it wants."""
    if not ledger.cards:
        raise DeviceFull("this machine has no GPU that the broker can see. Check it with nvidia-smi")
    require_any(ledger, request.cards)
    cards = visible(ledger, request.visible, request.cards)
    where = limited_by(ledger, request.visible, cards)
    count = 1
    if request.devices:
        cards, where = _named(ledger, request, cards), "the devices named are"
        count = len(cards)
    count = count if request.gpus is None else request.gpus
    require(count, cards, where)
    return cards, count


def most_usable(job: Job, cards: list[Card]) -> int:
    """How many of them it could have together. The config's default asks for no more than that."""
    read = [card for card in cards if not card.problem or card.sampled_at == NEVER]
    fitting = [card for card in read if not room.misfit(job, job.options, card)]
    totals = accumulate(sorted(room.least_request_bytes(job.options, card) for card in fitting))
    return max(1, sum(not room.over_quota(job, total_bytes) for total_bytes in totals))


def require_any(ledger: Ledger, openable: Sequence[str] | None) -> None:
    if openable and any(openable) and not visible(ledger, None, openable):
        raise DeviceFull(
            "the broker has none of the GPUs that this process can open. Restart it where nvidia-smi lists "
            "them, outside any container or batch job that hides them"
        )


def limited_by(ledger: Ledger, variable: str | None, shown: list[Card]) -> str:
    """For a message that ends with how many cards there are to choose from."""
    if variable is not None:
        return "CUDA_VISIBLE_DEVICES leaves"
    if len(shown) == len(ledger.cards):
        return "this machine has"
    return f"of the broker's {len(ledger.cards)} this process can open"


def require(count: int, cards: list[Card], where: str) -> None:
    if count < 1:
        raise InvalidValue(f"a job needs at least 1 GPU, not {count}")
    if count > len(cards):
        raise DeviceFull(f"the job asks for {count} GPU{'s' * (count > 1)}, and {where} {len(cards)}")


def _named(ledger: Ledger, request: Reserve, shown: list[Card]) -> list[Card]:
    every, cards = visible(ledger, None), []
    for name in request.devices:
        card = find_card(every, name)
        if card is None:
            known = ", ".join(str(card.index) for card in every)
            cause = f"there is no GPU {quoted(name)}{ambiguity(every, name)}"
            raise InvalidValue(f"{cause}. Give a UUID, or one of: {known}")
        if card not in visible(ledger, None, request.cards):
            raise InvalidValue(
                f"this process cannot open GPU {card.index}: its container or device cgroup leaves that out. "
                "Name another, or none"
            )
        if card not in shown:
            leaves = f", which leaves {wording.gpus(shown)} as status numbers them" if shown else ""
            raise InvalidValue(
                f"GPU {card.index} is not in CUDA_VISIBLE_DEVICES{leaves}. Add it, or unset that"
            )
        if card in cards:
            raise InvalidValue(f"GPU {card.index} is named twice")
        cards.append(card)
    return cards


def possible(job: Job, options: Options, cards: list[Card], count: int) -> list[Card]:
    """Those that could ever serve the job. Raises if they are too few."""
    misfits = {card: room.misfit(job, options, card) for card in cards}
    fitting = [card for card in cards if not misfits[card]]
    if len(fitting) < count:
        largest_first = sorted(cards, key=lambda card: -card.capacity_bytes)
        raise next(error for card in largest_first if (error := misfits[card]))
    least_bytes = sum(sorted(room.least_request_bytes(options, card) for card in fitting)[:count])
    if error := room.over_quota(job, least_bytes):
        raise error
    return fitting


def require_fit(ledger: Ledger, job: Job, card: Card) -> None:
    """For the card that a process has chosen by itself."""
    try:
        possible(job, job.options, [card], 1)
    except DeviceFull as error:
        raise DeviceFull(". ".join([str(error), *_elsewhere(ledger, job, card, needs_room=False)])) from None


def require_fit_anywhere(ledger: Ledger, job: Job) -> None:
    """For an observer, which looks at every card and chooses none."""
    if not any(share.admitted for share in job.shares.values()):
        possible(job, job.options, visible(ledger, None), 1)


def unknown_card(ledger: Ledger, job: Job, uuid: str) -> DeviceFull:
    """A card that was lost before the broker started has not told it its UUID."""
    unread = [card for card in visible(ledger, None) if not (card.total_bytes or kinds.refusal(card.traits))]
    if not unread:
        return DeviceFull(
            f"the broker does not serve {printable(uuid)}. Restart it where nvidia-smi lists that, outside "
            "any container or batch job that hides it"
        )
    cause = (
        f"this process has chosen {printable(uuid)}, which is probably GPU {unread[0].index}. That cannot be "
        f"read ({unread[0].problem}). Check nvidia-smi, and restart the broker once the card is back"
    )
    return DeviceFull(". ".join([cause, *_elsewhere(ledger, job, unread[0], needs_room=False)]))


def advice(ledger: Ledger, waiter: Waiter) -> list[str]:
    """Lines for a job that waits, if its process's choice of card or the host's own use is the trouble."""
    job, card = waiter.job, waiter.obstacle
    if isinstance(card, Quota):
        return []
    lines = (
        [] if waiter.reserves or waiter.wakes else _elsewhere(ledger, job, waiter.cards[0], needs_room=True)
    )
    if card and (hosts_bytes := room.hosts_bytes(card)):
        left_bytes = room.ever_on_card(job, card) - hosts_bytes
        if room.least_request_bytes(job.options, card) > left_bytes:
            lines.append(
                f"The host's own use leaves only {fmt(max(0, left_bytes))} of GPU {card.index}, whatever "
                "other jobs do. End some programs, or ask for less, or for max."
            )
    return lines


def _elsewhere(ledger: Ledger, job: Job, chosen: Card, needs_room: bool) -> list[str]:
    if chosen.uuid in job.reserved_gpus:
        return []
    if job.reserved_gpus:  # it may stray from a default, and so may a shim that is older than `placing.py`
        own = wording.gpus([job.shares[uuid].card for uuid in job.reserved_gpus])
        return [
            f"It was given {own}. If the program sets CUDA_VISIBLE_DEVICES, that is the cause: let it be."
        ]
    healthy = [card for card in visible(ledger, None) if card is not chosen and not card.problem]
    others = [
        card
        for card in healthy
        if not room.misfit(job, job.options, card)
        if not needs_room or room.on_card(job, card) >= room.least_request_bytes(job.options, card)
    ]
    if not others or any(share.admitted for share in job.shares.values()):
        return []
    # Its processes say only how many cards they see. Those that are hidden, they may be unable to open.
    counts = [member.gpu_count for member in job.members if member.gpu_count]
    if counts and max(counts) <= len(healthy):
        return [
            f"It sees only {max(counts)} of the {len(ledger.cards)} GPUs. To be placed on any that it can "
            "open, start the job with GPUQUOTA_GPUS=1, and hide no card with CUDA_VISIBLE_DEVICES."
        ]
    card = max(others, key=lambda card: room.on_card(job, card))
    return [
        f"GPU {card.index} has {fmt(max(0, room.on_card(job, card)))} available. To be placed where there is "
        "room, start the job with GPUQUOTA_GPUS=1."
    ]


def best(job: Job, cards: list[Card], count: int, others_wait: bool) -> list[Card]:
    """Its own reservation first. Jobs on one card share its compute, so then the least busy.

    To pack is to take the tightest fit, and whole cards last. `max` takes the widest.
    """

    def rank(card: Card) -> tuple[bool, float, int]:
        room_bytes, elsewhere = room.on_card(job, card), room.reservation_of(job, card) is None
        if room.takes_available(job.options):
            return elsewhere, 0, -room_bytes
        fit_bytes = -room_bytes if job.options.limit.is_max else room_bytes
        if job.options.placement == "spread" and not others_wait:
            return elsewhere, _load(card), fit_bytes
        return elsewhere, fit_bytes == card.capacity_bytes, fit_bytes

    return sorted(cards, key=rank)[:count]


def _load(card: Card) -> float:
    """By limits, since a job with a small request will soon borrow."""
    jobs_bytes = sum(max(share.limit_bytes * share.admitted, share.claim_bytes) for share in card.shares)
    # Less than any context is the driver's own, and differs between idle cards.
    unmanaged_bytes = card.unmanaged_bytes * (card.unmanaged_bytes >= NOISE_BYTES)
    return (jobs_bytes + unmanaged_bytes + card.shared_bytes + card.reserved_bytes) / card.capacity_bytes


def visible(ledger: Ledger, variable: str | None, openable: Sequence[str] | None = None) -> list[Card]:
    """What CUDA_VISIBLE_DEVICES leaves of the cards that a process can open. Numbers are read as `status`'s.

    As in CUDA, it ends at the first entry that names no new card.
    """
    every = sorted(ledger.cards.values(), key=lambda card: card.index)
    every = [card for card in every if openable is None or card.uuid in openable]
    if variable is None:
        return every
    cards: list[Card] = []
    for name in variable.split(","):
        card = find_card(every, name)
        if card is None and name in (openable or ()):
            continue  # CUDA has it, and the broker does not
        if card is None or card in cards:
            break
        cards.append(card)
    return cards
