"""A job's processes on the cards: rows, contexts, credit, measurements and death."""

from gpuquota.quota.bounds import MAX_DEMANDS_PER_MEMBER
from gpuquota.quota.errors import Error, NoSuchJob, NotPermitted
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs import lifecycle, placement
from gpuquota.quota.rules.memory import allowance, buffers, credit, demands, spill, unstored
from gpuquota.quota.rules.state import entries, parked, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Card, Demand, Job, Member, Role, Share, Waiter
from gpuquota.quota.rules.state.tuning import CONTEXT_GUESS_BYTES, MAX_CONTEXT_BYTES
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.text import message


def open_row(ledger: Ledger, event: on.Open) -> None:
    member, card = ledger.members.get(event.member), ledger.cards.get(event.gpu)
    if member is None:
        raise NoSuchJob("this process is in no job")
    if card is None:
        raise placement.unknown_card(ledger, member.job, event.gpu)
    job, failed = member.job, card.self_test == "failed"
    if job.pod and member.role != "observer" and card.uuid not in job.pod.limits:
        raise NotPermitted(
            f"GPU {card.index} is not in this pod's claim. If the pod can open every GPU, as a privileged "
            f"one can, set CUDA_VISIBLE_DEVICES={','.join(job.pod.limits)}"
        )
    if not event.resumed:
        if member.role == "observer":
            placement.require_fit_anywhere(ledger, job)
        elif not (card.uuid in job.shares and job.shares[card.uuid].admitted):
            placement.require_fit(ledger, job, card)
        if failed and member.allocator == "pool" and member.role == "cuda":
            raise Error(
                f"the allocator pool cannot work on GPU {card.index}, where the self-test failed "
                f"({card.self_test_detail}). Set GPUQUOTA_ALLOCATOR to auto or direct"
            )
    account = account_of(member, entries.share_of(ledger, job, card))
    account.has_row, account.written, account.touched_at = True, None, ledger.now
    account.share.shown = None
    ledger.update(account)
    if event.resumed and member.stage in ("parked", "lost"):
        account.contexts = event.contexts
    elif event.resumed:
        _resume(ledger, account, event)
    pool = member.role == "buffers" or (member.allocator != "direct" and not failed)
    tiers = job.options.spill
    spills = tiers.peer_bytes > 0, tiers.host_bytes > 0
    ledger.answers.append(do.Opened(event.ticket, pool, *spills, has_ballast=job.options.hold))


def account_of(member: Member, share: Share) -> Account:
    if share.card.uuid not in member.accounts:
        account = member.accounts[share.card.uuid] = Account(member, share)
        share.accounts[account] = None
    return member.accounts[share.card.uuid]


def accounts_of(ledger: Ledger, process: on.Process, card: Card, role: Role) -> list[Account]:
    """Those with which the process uses the card."""
    members = (who for who in ledger.watched.get(process, ()) if isinstance(who, Member) and who.role == role)
    accounts = (member.accounts[card.uuid] for member in members if card.uuid in member.accounts)
    return [account for account in accounts if account in account.share.active]


def _resume(ledger: Ledger, account: Account, event: on.Open) -> None:
    share, card = account.share, account.share.card
    account.contexts = event.contexts
    account.expected.clear()
    if event.used_bytes or event.contexts:
        adopt(ledger, account)
        spare_bytes = max(0, min(room.on_card(share.job, card), room.in_quotas(share.job)))
        room_bytes = share.claim_bytes - share.charged_bytes + spare_bytes
        more_bytes = max(0, event.used_bytes - account.counted_bytes)
        account.counted_bytes += unstored.believe(ledger, card, more_bytes, room_bytes)
    ledger.update(account)
    credit.take_back(ledger, account)
    account.granted_bytes = 0 if share.charged_bytes > share.promised_bytes else account.counted_bytes
    share.frozen |= account.granted_bytes < account.counted_bytes
    ledger.update(account)
    ledger.unsettled = True


def adopt(ledger: Ledger, account: Account) -> None:
    """It is on the card, admitted or not. Its job gets its request as soon as there is room."""
    share = account.share
    _begin_to_hold(share.job)
    share.active[account] = None
    _take_over(ledger, account)
    if not share.admitted:
        for waiter in [waiter for waiter in share.job.waiters if not (waiter.reserves or waiter.wakes)]:
            if waiter.cards == [share.card]:
                lifecycle.dequeue(ledger, waiter)
        lifecycle.admit(ledger, share, 0)
        ledger.unsettled = True


def _begin_to_hold(job: Job) -> None:
    """The time in which a placed job had only its promise does not count towards its being stopped."""
    if not (job.reserved or job.holds_memory):
        for share in job.shares.values():
            share.idle_since = None


def _take_over(ledger: Ledger, account: Account) -> None:
    """A process that passed for uncapped has a shim after all, whose account will have all its memory."""
    card = account.share.card
    if account.member.role == "cuda":
        for uncapped in accounts_of(ledger, account.member.process, card, "uncapped"):
            card.unmanaged_bytes += uncapped.overhead_bytes  # until then
            dismiss(ledger, uncapped)


def dismiss(ledger: Ledger, account: Account) -> None:
    """Ends an uncapped process's charge on one card."""
    member = account.member
    ledger.note_peak(account)
    account.contexts = account.overhead_bytes = 0
    del account.share.active[account]
    ledger.update(account)
    if account.share.frozen:
        credit.collect(ledger, account.share)
    if not any(each in each.share.active for each in member.accounts.values()):
        _remove(ledger, member)
    lifecycle.tidy(ledger, member.job)


def want(ledger: Ledger, event: on.WantContext | on.WantCredit) -> None:
    account = _account(ledger, event.member, event.gpu)
    if account is None or account.member.role == "observer":
        raise NoSuchJob("this process has not opened that GPU")
    if account.member.is_away:
        awaits = isinstance(event, on.WantCredit) and event.awaits
        return ledger.answers.append(answer_away(event.ticket, awaits))
    if account.demand_count + len(account.expected) >= MAX_DEMANDS_PER_MEMBER:
        raise NotPermitted(f"this process has {MAX_DEMANDS_PER_MEMBER} requests waiting, the most allowed")
    share, job = account.share, account.member.job
    demand = Demand(event.ticket, account, ledger.now, can_wait=event.can_wait)
    if isinstance(event, on.WantCredit):
        demand.total_bytes, demand.quiet = event.total_bytes, event.quiet
        demand.block_bytes = min(event.block_bytes, event.total_bytes)
        if event.awaits:
            demand.awaits, demand.block_bytes = True, event.block_bytes
    if demand.quiet and not share.admitted:
        ledger.answers.append(do.Deny(event.ticket, "", share.limit_bytes, 0, False))
        return

    if account not in share.active:
        _begin_to_hold(job)
        share.active[account] = ledger.unsaved[account.member] = ledger.unshown[share] = None
        _take_over(ledger, account)
    demands.add(ledger, demand)
    if account.member.role == "buffers":
        if demand.total_bytes is None:
            credit.collect_borrowed(ledger)
        allowance.fit(ledger, share)
    if share.admitted:
        demands.arrive(ledger, demand)
    elif share in parked.to_wake(job):
        ledger.tend(job)
    else:
        queue_for(ledger, account)


def answer_away(ticket: on.Ticket, awaits: bool) -> do.Allow | do.Refuse:
    """A call that was waiting for room goes back to the gate, and asks again when the job has woken."""
    return do.Allow(ticket) if awaits else do.Refuse(ticket, message("this process is parked"))


def queue_for(ledger: Ledger, account: Account) -> None:
    job, cards = account.member.job, [account.share.card]
    if not any(waiter.cards == cards and not (waiter.reserves or waiter.wakes) for waiter in job.waiters):
        lifecycle.enqueue(ledger, Waiter(job, cards, 1, ledger.now, account.member.wait_seconds, False))


def measured(ledger: Ledger, event: on.Measured) -> None:
    account = _account(ledger, event.member, event.gpu)
    if account is None:
        raise NoSuchJob("this process has not opened that GPU")
    share, card = account.share, account.share.card
    if account.member.is_away:
        ledger.answers += [do.Allow(event.ticket)] * (event.ticket is not None)
        return
    if event.ticket is None and (account.expected or account not in share.active):
        return  # the figure may include a context whose own measurement is about to come
    ledger.note_peak(account)
    before_bytes, contexts_before = account.overhead_bytes, account.contexts
    if event.contexts is not None:
        account.contexts = event.contexts
        del account.expected[:1]
    account.estimated = event.estimated or event.overhead_bytes is None
    account.overhead_bytes = _overhead_bytes(account, event.overhead_bytes)
    account.touched_at = ledger.now
    if account.contexts or account.overhead_bytes:
        adopt(ledger, account)
    ledger.update(account)
    if account.member.role == "buffers":
        allowance.fit(ledger, share)

    cost_bytes = account.overhead_bytes - before_bytes
    is_exact = event.created and not account.estimated
    if is_exact and not contexts_before and 0 < cost_bytes <= (card.context_bytes or MAX_CONTEXT_BYTES):
        card.context_bytes = cost_bytes
        ledger.unsaved[card] = ledger.moved[card] = None
    if share.frozen or share.charged_bytes > share.promised_bytes:
        share.over_limit |= is_exact  # a context that is about to be refused is no news
        credit.collect(ledger, share)
    ledger.unsettled |= bool(share.demands or share.ballast or share.frozen)
    if event.ticket is None:
        return

    # Others' estimates must not refuse it: their own measurements will decide about them.
    if is_exact and share.frozen and _firm_bytes(share) > room.ceiling_bytes(share):
        _refuse_context(ledger, account, event.ticket, cost_bytes)
        return
    if not account.contexts:
        leave_if_empty(ledger, account)
    elif account.member.role == "cuda":
        credit.grant(ledger, account)
    ledger.answers.append(do.Allow(event.ticket))


def _firm_bytes(share: Share) -> int:
    return share.charged_bytes - sum(sum(account.expected) for account in share.active)


def _overhead_bytes(account: Account, figure_bytes: int | None) -> int:
    share = account.share
    is_api = account.member.role == "buffers"
    if account.member.role == "observer" or (is_api and not account.contexts):
        return 0
    if figure_bytes is not None:
        return min(max(0, figure_bytes), share.card.usable_bytes)
    if is_api:
        return account.overhead_bytes or share.card.likely_context_bytes
    each_bytes = share.card.context_bytes or min(CONTEXT_GUESS_BYTES, share.limit_bytes // 2)
    return min(account.contexts * each_bytes, share.limit_bytes)


def _refuse_context(ledger: Ledger, account: Account, ticket: on.Ticket, cost_bytes: int) -> None:
    share = account.share
    share.pressed_at = ledger.now  # it is about to destroy the context, and need not be asked
    over = _firm_bytes(share) > share.limit_bytes
    cause = None if over else wording.cannot_borrow(share, 0)
    # The message is about the job as it will be again, without this context.
    account.overhead_bytes -= cost_bytes
    used_bytes = ledger.used_bytes(share)
    lines = wording.denial(account, f"a context of {fmt(cost_bytes)}", used_bytes, _firm_bytes(share), cause)
    account.overhead_bytes += cost_bytes
    share.wanted_bytes = _firm_bytes(share) - share.allowance_bytes
    demands.note_denial(ledger, share, lines, cost_bytes)
    ledger.answers.append(do.Deny(ticket, message(*lines), share.stated_limit_bytes, used_bytes, not over))


def leave_if_empty(ledger: Ledger, account: Account) -> None:
    """For an account with no context."""
    share = account.share
    if account not in share.active or account.demand_count or account.expected or account.image:
        return
    credit.take_back(ledger, account)
    if not account.counted_bytes:
        account.overhead_bytes = 0
        account.reading = on.Reading(0)
        del share.active[account]
        ledger.update(account)
        lifecycle.tidy(ledger, share.job)


def trimmed(ledger: Ledger, event: on.Trimmed) -> None:
    if account := _account(ledger, event.member, event.gpu):
        demands.trimmed(ledger, account)


def disconnected(ledger: Ledger, event: on.Disconnected) -> None:
    member = ledger.members.get(event.member)
    if member is None:
        return
    member.connected, member.standing = False, None
    ledger.unsettled |= member.job in ledger.tended
    buffers.withdraw(ledger, member)
    for account in member.accounts.values():
        demands.drop(ledger, account)
        if not account.share.admitted:  # Ctrl-C leaves the queue in this way
            account.share.active.pop(account, None)
            ledger.unsaved[member] = None
    # A process that holds memory may come back, and so may one that could make a context.
    if event.replaced or (member.role != "cuda" and not _holds_any(ledger, member)):
        _remove(ledger, member)
    lifecycle.tidy(ledger, member.job)


def _holds_any(ledger: Ledger, member: Member) -> bool:
    accounts = member.accounts.values()
    return bool(member.uses) or any(account.contexts or ledger.read(account).used for account in accounts)


def died(ledger: Ledger, event: on.Died) -> None:
    affected: dict[Job, None] = {}
    for who in ledger.watched.pop(event.process, ()):
        if isinstance(who, Member):
            _remove(ledger, who)
            affected[who.job] = None
        else:
            lifecycle.bereave(ledger, who, event.process)
            affected[who] = None
    for job in affected:
        lifecycle.tidy(ledger, job)


def _remove(ledger: Ledger, member: Member) -> None:
    job = member.job
    spill.forget(ledger, member)
    for account in (*member.accounts.values(), *member.guests.values()):
        share = account.share
        demands.drop(ledger, account)
        ledger.note_peak(account)
        # A forked child may pin what it held. Only the card can say.
        if size_bytes := account.reading.used + account.fixed_bytes:
            ledger.bury(share, member.process, size_bytes)
        share.charged_bytes += size_bytes - account.charge_bytes
        share.in_rows_bytes -= account.in_row_bytes
        del share.accounts[account]
        share.active.pop(account, None)
        ledger.unwritten.pop(account, None)
        ledger.recount(share)
    buffers.forget(ledger, member)
    del ledger.members[member.key], job.members[member]
    ledger.unsettled |= job in ledger.tended
    job.user.member_count -= 1
    ledger.unwatch(member.process, member)
    ledger.unsaved[member] = ledger.unsaved[job] = None
    ledger.actions.append(do.Forget(member.key))


def _account(ledger: Ledger, member_key: str, gpu: str) -> Account | None:
    member = ledger.members.get(member_key)
    account = member.accounts.get(gpu) if member else None
    return account if account and account.has_row else None
