"""`status` and `why`. Nothing here changes anything: it peeks at the pages, and takes no credit back."""

from collections import Counter

from gpuquota.quota import claims, kinds
from gpuquota.quota import messages as say
from gpuquota.quota.rules.inputs import HOST
from gpuquota.quota.rules.jobs import admission, idle, placement
from gpuquota.quota.rules.state import parked, phases, priority, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Demand, Job, Reservation, Share, SharedBuffer, Unmanaged
from gpuquota.quota.rules.state.tuning import NAMED_JOBS
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.sizes import format_duration
from gpuquota.quota.text import MAX_NAME_CHARS, printable


def status(ledger: Ledger, uid: int, is_admin: bool) -> say.Status:
    cards = sorted(ledger.cards.values(), key=lambda card: card.index)
    sees_all = not claims.is_user_id(uid)  # a pod is not shown its neighbours
    jobs = [job for job in ledger.jobs.values() if sees_all or job.user.uid == uid]
    return say.Status(
        say.STATUS_SCHEMA,
        ledger.broker,
        [_card(ledger, card) for card in cards],
        [job_status(ledger, job, is_admin or job.user.uid == uid) for job in jobs],
        [
            _unmanaged(ledger, card, process, is_admin or process.seen.uid == uid)
            for card in cards
            if sees_all
            for process in card.unmanaged.values()
        ],
        buffers=[buffer_status(buffer) for buffer in ledger.buffers.values() if sees_all],
        host_spilled_bytes=ledger.host_bytes,
        host_budget_bytes=ledger.host_budget_bytes,
        host_parked_bytes=ledger.parked_bytes,
    )


def job_status(ledger: Ledger, job: Job, with_command: bool = True) -> say.JobStatus:
    # A framework asks every GPU for its size. Those that it then leaves alone are not the job's.
    order = [*job.reserved_gpus, *(uuid for uuid in job.shares if uuid not in job.reserved_gpus)]
    used = {*parked.to_wake(job), *(each for each in job.shares.values() if each.claim_bytes or each.active)}
    order = [uuid for uuid in order if job.shares[uuid] in used] or order
    gpus = [_share(ledger, job.shares[uuid]) for uuid in order]
    for waiter in job.waiters:
        for card in wording.likeliest(waiter):
            if card.uuid not in job.shares:
                sizes = room.limit_bytes(job.options, card), room.least_request_bytes(job.options, card)
                gpus.append(say.ShareStatus(card.uuid, *sizes, 0, 0, 0, 0, card.index))
    reasons = [wording.waiting(waiter) for waiter in job.waiters]
    reasons += [wording.paused(demand) for demand in _paused(job)]
    over = [share for share in job.shares.values() if share.over_limit]
    reasons += [wording.over_limit(share, _used_bytes(ledger, share)) for share in over]
    processes = [job.root, *(member.process for member in job.members)]
    idle_seconds, parking = idle.job_seconds(ledger, job), job.parking
    if job.is_parked and (called_at := parked.called_at(job)) is not None:
        idle_seconds = ledger.now - called_at
    reasons += filter(None, [parked.whereabouts(ledger, job)])
    refusal = parked.shown_refusal(ledger, job)
    if parking and refusal and parking.was_needed:
        reasons.append(f"not parked: {refusal}")
    return say.JobStatus(
        id=job.id,
        name=job.name,
        user=job.user.name,
        state="parked" if job.is_parked else phases.STATES[job.phase],
        reason=reasons[0] if reasons else None,
        pids=sorted({process.pid for process in processes if process}),
        denials=job.denials,
        idle_seconds=None if idle_seconds is None else int(idle_seconds),
        gpus=gpus,
        command=job.command if with_command else None,
        age_seconds=int(ledger.now - job.submitted_at),
        priority=job.options.priority,
        submitted=job.is_submitted,
        park_after_seconds=parking.after_seconds if parking else None,
        park_refusal=refusal,
        parks=parking.count if parking else 0,
    )


def buffer_status(buffer: SharedBuffer) -> say.BufferStatus:
    members = [member for member, _ in buffer.uses]
    return say.BufferStatus(
        name=buffer.name,
        user=buffer.user.name,
        uuid=buffer.card.uuid,
        index=buffer.card.index,
        size_bytes=buffer.size_bytes,
        state="removed"
        if not buffer.is_listed
        else "loading"
        if buffer.creator
        else "ready"
        if buffer.is_held
        else "recovering",
        kept=buffer.kept and buffer.is_listed,
        jobs=sorted({member.job.id for member in members}, key=int),
        pids=sorted({member.process.pid for member in members}),
    )


def why(ledger: Ledger, job: Job) -> list[str]:
    lines = []
    for waiter in job.waiters:
        order = list(admission.in_order(ledger))
        lines += [
            f"{wording.named(job)} is {wording.waiting(waiter)}.",
            f"It has waited {format_duration(ledger.now - waiter.since)}, and is number "
            f"{order.index(waiter) + 1} of {len(order)} in the queue: users with less recent use go first.",
        ]
        lines += [f"{wording.card_use(card, job)}." for card in waiter.cards if card is not waiter.obstacle]
        lines += placement.advice(ledger, waiter) + priority.caveat(ledger, job)
        lines += _not_parked(ledger, job, waiter.cards)
        if priority.is_low(job):
            lines.append("Its priority is low, so it takes nothing that another job waits for.")
    for demand in _paused(job):
        waited = format_duration(ledger.now - demand.since)
        lines += [f"{wording.named(job)} is {wording.paused(demand)}.", f"It has waited {waited}."]
        lines += [wording.cure(demand)] * (demand.over_bytes > 0)
        lines += _not_parked(ledger, job, [demand.account.share.card] * (demand.over_bytes <= 0))
    for share in job.shares.values():
        if share.over_limit:
            lines.append(f"{wording.named(job)} is {wording.over_limit(share, _used_bytes(ledger, share))}.")
        elif share.claim_bytes:
            used_bytes, detail = _used_bytes(ledger, share), wording.holdings(share)
            lines.append(
                f"{wording.named(job)} uses {fmt(used_bytes)} of its {fmt(share.stated_limit_bytes)} limit "
                f"on GPU {share.card.index}{f' ({detail})' if detail else ''}; "
                f"{fmt(max(0, share.promised_bytes - share.allowance_bytes))} is guaranteed."
            )
    lines += _parking(ledger, job)
    if job.options.time_limit and job.started_at is not None:
        left_seconds = max(0.0, job.started_at + job.options.time_limit - ledger.now)
        lines.append(f"{format_duration(left_seconds)} of its time limit is left.")
    if job.last_denial:
        lines += [f"Denials: {job.denials}. The latest:", *job.last_denial.split("\n")]
    elif not (job.waiters or _paused(job) or job.is_parked):
        lines.append(f"{wording.named(job)} is not waiting, and has been refused nothing.")
    return lines


def _parking(ledger: Ledger, job: Job) -> list[str]:
    if not job.parking or job.waiters:
        return []
    if where := parked.whereabouts(ledger, job):
        return [f"{wording.named(job)} is {where}."]
    if refusal := parked.shown_refusal(ledger, job):
        return [f"{wording.named(job)} cannot be parked: {refusal}."]
    return [f"It may be parked after {format_duration(job.parking.after_seconds)} with no GPU call."]


def _not_parked(ledger: Ledger, needy: Job, cards: list[Card]) -> list[str]:
    """About the first few jobs that are in its way though they have agreed to be parked."""
    lines = []
    for job in ledger.parkable:
        if job is not needy and any(share.admitted and share.card in cards for share in job.shares.values()):
            after = format_duration(parked.of(job).after_seconds)
            refusal = parked.shown_refusal(ledger, job)
            fate = f"cannot be parked: {refusal}" if refusal else f"may be parked once idle for {after}"
            where = parked.whereabouts(ledger, job)
            lines.append(f"{wording.named_with_user(job)} {f'is {where}' if where else fate}.")
    return lines[:NAMED_JOBS]


def _paused(job: Job) -> list[Demand]:
    return [demand for share in job.shares.values() for demand in share.demands if demand.is_paused]


def _used_bytes(ledger: Ledger, share: Share) -> int:
    return share.use([ledger.peek(account) for account in share.active])[0]


def _unspent_bytes(ledger: Ledger, share: Share) -> int:
    """Of what it has borrowed."""
    credit_bytes = sum(account.counted_bytes - ledger.peek(account).used for account in share.active)
    return min(credit_bytes, share.borrowed_bytes)


def _card(ledger: Ledger, card: Card) -> say.GpuStatus:
    # Borrowed credit that is unspent would be taken back for a new job, so it is shown as if it had been.
    unspent: Counter[Reservation | None] = Counter()
    for share in ledger.borrowers:
        if share.card is card:
            unspent[share.reservation] += _unspent_bytes(ledger, share)
    reserved_bytes = sum(
        max(0, s.size_bytes - s.claimed_bytes + unspent[s]) for s in card.reservations.values()
    )
    available_bytes = card.available_bytes + unspent.total() - (reserved_bytes - card.reserved_bytes)
    is_offered = not (card.problem or room.is_taken(card))
    why_untested = kinds.why_no_pools(card.traits)
    has_pools = not (card.self_test == "failed" or why_untested or kinds.MPS in card.traits)
    return say.GpuStatus(
        index=card.index,
        uuid=card.uuid,
        name=card.name,
        total_bytes=card.total_bytes,
        granted_bytes=card.claimed_bytes - unspent.total(),
        used_bytes=None if kinds.UNMEASURED in card.traits else card.used_bytes,
        broker_bytes=card.broker_bytes,
        unmanaged_bytes=card.unmanaged_bytes,
        available_bytes=max(0, available_bytes + card.evictable_bytes) if is_offered else 0,
        allocator="pool" if has_pools else "direct",
        capacity_bytes=card.capacity_bytes,
        reserved_bytes=reserved_bytes,
        context_bytes=card.context_bytes,
        self_test=card.self_test,
        self_test_detail=card.self_test_detail or (why_untested if card.self_test == "untested" else None),
        problem=card.problem,
        shared_bytes=card.shared_bytes,
        spilled_bytes=sum(share.claim_bytes for share in card.shares if share.is_guest),
        traits=sorted(card.traits),
        notes=kinds.notes(card.traits),
        utilization=card.utilization,
        parking=card.park_test,
        parking_detail=card.park_test_detail or kinds.why_no_parking(card.traits),
        claimable_bytes=room.claimable_bytes(card),
    )


def _share(ledger: Ledger, share: Share) -> say.ShareStatus:
    readings, spilled = [ledger.peek(account) for account in share.active], share.spilled
    used_bytes, peak_bytes = share.use(readings)
    return say.ShareStatus(
        uuid=share.card.uuid,
        limit_bytes=share.stated_limit_bytes,
        request_bytes=share.stated_request_bytes,
        used_bytes=used_bytes,
        pooled_bytes=sum(reading.pooled for reading in readings),
        spilled_bytes=spilled.total(),
        host_spilled_bytes=spilled[HOST],
        peak_bytes=peak_bytes,
        index=share.card.index,
        overhead_bytes=sum(account.stated_overhead_bytes for account in share.active),
        allowance_bytes=share.allowed_bytes,
        parked_bytes=parked.bytes_of(share),
        stranded_bytes=sum(reading.stranded for reading in readings),
        held_bytes=share.ballast.size_bytes if share.ballast else 0,
        estimated=any(
            account.estimated and account.contexts and account.stated_overhead_bytes
            for account in share.active
        ),
    )


def _unmanaged(ledger: Ledger, card: Card, process: Unmanaged, with_arguments: bool) -> say.UnmanagedStatus:
    seen = process.seen
    command = None
    if seen.command and with_arguments:
        command = printable(" ".join(seen.command))
    elif seen.command:  # a program that sets its own title has its arguments in the first word
        command = printable(seen.command[0].split(" ")[0].rpartition("/")[2], MAX_NAME_CHARS)
    seconds = idle.unmanaged_seconds(ledger, seen.pid)
    note = (
        "it has GPUQUOTA_LIMIT set to no effect: start it with gpuquota run" if seen.carries_limit else None
    )
    user = printable(seen.user, MAX_NAME_CHARS) if seen.user else None
    idle_seconds = None if seconds is None else int(seconds)
    return say.UnmanagedStatus(seen.pid, user, command, card.uuid, seen.used_bytes, idle_seconds, note)
