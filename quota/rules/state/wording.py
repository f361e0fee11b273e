"""What the rules say about a denial or a wait: what happened, the numbers, and what to do."""

from gpuquota.quota import claims, kinds
from gpuquota.quota.rules.state import room
from gpuquota.quota.rules.state.model import Account, Card, Demand, Job, Quota, Share, Waiter
from gpuquota.quota.sizes import GIB, spell_bytes
from gpuquota.quota.sizes import format_bytes as fmt


def named(job: Job) -> str:
    return f'job "{job.name}"'


def named_with_user(job: Job) -> str:
    return f"{named(job)} ({job.user.name})"


def handle(job: Job) -> str:
    """How to name the job in a command that someone will paste into a shell."""
    plain = job.name[0].isalpha() and all(c.isascii() and (c.isalnum() or c in "-_.") for c in job.name)
    return job.name if plain and job.user.names.get(job.name) == 1 else job.id


def gpus(cards: list[Card]) -> str:
    return ("GPU " if len(cards) == 1 else "GPUs ") + ", ".join(str(card.index) for card in cards)


def holdings(share: Share, asker: Account | None = None) -> str:
    """What the share's use consists of, by the latest readings."""
    own = [account for account in share.active if asker in (None, account)]
    others = [account for account in share.active if asker not in (None, account)]
    uncapped = [account for account in share.active if account.member.role == "uncapped"]
    own, others = ([account for account in each if account not in uncapped] for each in (own, others))
    context = "context (estimated)" if any(account.estimated for account in own) else "context"
    parts = {
        context: sum(account.stated_fixed_bytes for account in own),
        "blocks": sum(account.reading.used - account.reading.stranded for account in own),
        "unused parts of slabs": sum(account.reading.stranded for account in own),
        "its other processes": sum(account.reading.used + account.stated_fixed_bytes for account in others),
        "uncapped processes": sum(account.overhead_bytes for account in uncapped),
        "ended processes": sum(remains.size_bytes for remains in share.remains),
    }
    return ", ".join(f"{label} {fmt(size_bytes)}" for label, size_bytes in parts.items() if size_bytes)


def denial(
    account: Account, what: str, used_bytes: int, wanted_bytes: int, cause: str | None
) -> tuple[str, ...]:
    """Lines for a call that would take the job to `wanted_bytes`. With no `cause`, the limit is it."""
    share = account.share
    job, card = share.job, share.card
    detail = holdings(share, account)
    first = (
        f"{named(job)} was refused {what} on GPU {card.index}: it uses {fmt(used_bytes)} of its "
        f"{fmt(share.stated_limit_bytes)} limit{f' ({detail})' if detail else ''}."
    )
    wanted_bytes -= share.allowance_bytes
    enough_bytes = -(-wanted_bytes // GIB) * GIB
    tightest = min(job.quotas, key=lambda quota: quota.size_bytes, default=None)
    quota_bytes = tightest.size_bytes if tightest else enough_bytes
    enough_bytes = min(enough_bytes, quota_bytes)
    if tightest and quota_bytes < wanted_bytes <= card.capacity_bytes:
        lines = [
            f"It would need {fmt(wanted_bytes)}, and {tightest.label} has a quota of {fmt(quota_bytes)}."
        ]
        lines.append("Use less, or ask an admin for more.")
    elif cause:
        enough = spell_bytes(min(enough_bytes, share.stated_limit_bytes))
        promised_bytes = max(0, share.promised_bytes - share.allowance_bytes)
        otherwise = "" if job.is_submitted or job.options.on_limit == "wait" else ", or --on-limit wait"
        lines = [
            f"Only {fmt(promised_bytes)} is guaranteed, and it cannot borrow more: {cause}.",
            f"Guarantee more with: gpuquota resize {handle(job)} --request {enough}",
            f"If it has ended, start it with --request {enough}{otherwise}.",
        ]
        if job.pod:
            lines[1:] = [f"To guarantee more, give its claim the parameter request: {enough}"]
    elif wanted_bytes > card.capacity_bytes:
        lines = [f"No limit would be enough: the GPU has {fmt(card.capacity_bytes)} to give."]
    else:
        enough_bytes = min(enough_bytes, card.capacity_bytes)
        enough = spell_bytes(enough_bytes)
        lines = [
            f"Raise it with: gpuquota resize {handle(job)} --limit {enough}",
            f"If it has ended, start it with --limit {enough} or GPUQUOTA_LIMIT={enough}.",
        ]
        if job.pod:
            lines = [f"Give the pod a claim of {claims.quantity(enough_bytes)} or more."]
        elif not used_bytes and account.member.role == "cuda":  # it does not live to be resized
            lines = [f"The context counts against the limit. Start the job with {enough} or more."]
    if obstacles := [text for text in dict.fromkeys(account.spill_obstacles.values()) if text]:
        lines.insert(0, f"Nor can it spill: {'; '.join(obstacles)}.")
    if account.member.role == "buffers" and account.stated_overhead_bytes:
        lines.append("The GPU or the quota has no room beside the limit for the context that buffers need.")
    if any(other.reading.stranded for other in share.active):
        lines.append("A partly used slab counts in full. GPUQUOTA_ALLOCATOR=direct uses no slabs.")
    return (first, *lines)


def asked_for(demand: Demand) -> str:
    return f"a context of {fmt(demand.need_bytes)}" if demand.total_bytes is None else fmt(demand.block_bytes)


def paused(demand: Demand) -> str:
    share = demand.account.share
    what = f"{asked_for(demand)} on GPU {share.card.index}"
    if demand.over_bytes > 0:
        wanted, limit = fmt(demand.wanted_bytes - share.allowance_bytes), fmt(share.stated_limit_bytes)
        return f"waiting for a resize: {what} would take it to {wanted}, past its {limit} limit"
    short = (quota for quota in share.job.quotas if quota.available_bytes < demand.growth_bytes)
    cause = next(map(quota_use, short), None) or card_use(share.card, share.job)
    if demand.growth_bytes <= min(room.on_card(share.job, share.card), room.in_quotas(share.job)):
        cause = "another job goes first"
    return f"waiting to borrow {what}: {cause}"


def cure(demand: Demand) -> str:
    share, job = demand.account.share, demand.account.share.job
    if demand.over_bytes <= 0:
        return f"It goes on when there is room. For more: gpuquota why {handle(job)}"
    whole_bytes = -(-(demand.wanted_bytes - share.allowance_bytes) // GIB) * GIB
    enough_bytes = min(whole_bytes, room.ever_on_card(job, share.card), *(q.size_bytes for q in job.quotas))
    return f"It goes on after: gpuquota resize {handle(job)} --limit {spell_bytes(enough_bytes)}"


def cannot_borrow(share: Share, more_bytes: int) -> str:
    if share.card.contested:
        return "another job waits for this GPU"
    for quota in share.job.quotas:
        if quota.contested:
            return f"another job waits for the quota of {quota.label}"
        if quota.available_bytes < more_bytes:
            return quota_use(quota)
    return card_use(share.card, share.job)


def quota_use(quota: Quota) -> str:
    used_bytes = quota.claimed_bytes + quota.unmanaged_bytes
    unmanaged = f", {fmt(quota.unmanaged_bytes)} of it by unmanaged processes" * bool(quota.unmanaged_bytes)
    return f"{quota.label} has {fmt(used_bytes)} of a {fmt(quota.size_bytes)} quota in use{unmanaged}"


def card_use(card: Card, job: Job) -> str:
    """What is available to the job on a card, and who has the rest."""
    if card.problem:
        return f"GPU {card.index} {kinds.problem_phrase(card.traits)} ({card.problem})"
    others = [share for share in card.shares if share.claim_bytes and share.job is not job]
    others.sort(key=lambda share: -share.claim_bytes)
    own = room.reservation_of(job, card)
    parts = [(named_with_user(share.job), share.claim_bytes) for share in others[:3]] + [
        (f"{len(others) - 3} more jobs", sum(share.claim_bytes for share in others[3:])),
        ("shared buffers", card.shared_bytes),
        ("unmanaged processes", card.unmanaged_bytes),
        ("reservations", card.reserved_bytes - (own.unused_bytes if own else 0)),
        ("the broker", card.holder_excess_bytes - card.evictable_bytes),
    ]
    rest = ", ".join(f"{label} {fmt(size_bytes)}" for label, size_bytes in parts if size_bytes)
    available = fmt(max(0, room.on_card(job, card) + card.evictable_bytes))
    state = "is in exclusive mode, and taken" if room.is_taken(card, job) else f"has {available} available"
    return f"GPU {card.index} {state}" + (f" (held by {rest})" if rest else "")


def wanted(waiter: Waiter) -> str:
    card = likeliest(waiter)[0]
    size = fmt(room.least_bytes(waiter.job, card))
    cards = [card for card in waiter.cards if not room.unserved(card)] or waiter.cards
    if waiter.count >= len(cards):
        return f"{size} on {'each of ' if waiter.count > 1 else ''}{gpus(cards)}"
    return f"{size} on {'any' if waiter.count == 1 else f'each of {waiter.count}'} of {gpus(cards)}"


def likeliest(waiter: Waiter) -> list[Card]:
    cards = sorted(waiter.cards, key=lambda card: (bool(card.problem), -room.on_card(waiter.job, card)))
    return cards[: waiter.count]


def obstacle(waiter: Waiter) -> str:
    if isinstance(waiter.obstacle, Quota):
        cause = quota_use(waiter.obstacle)
    else:
        cause = card_use(waiter.obstacle or likeliest(waiter)[0], waiter.job)
    cause += f"; {waiter.kept_out}" if waiter.kept_out else ""
    cause += "; jobs are being parked for it" if waiter.cleared else ""
    return cause + (f"; it is behind {named_with_user(waiter.behind.job)}" if waiter.behind else "")


def waiting(waiter: Waiter) -> str:
    return f"{'parked, and ' * waiter.wakes}waiting for {wanted(waiter)}: {obstacle(waiter)}"


def over_limit(share: Share, used_bytes: int) -> str:
    return (
        f"over its limit on GPU {share.card.index}: it uses {fmt(used_bytes)} of "
        f"{fmt(share.stated_limit_bytes)} ({holdings(share)}), and gets no more until it is back under"
    )
