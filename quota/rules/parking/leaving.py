"""An attempt to park a job: lock all its processes, weigh it, and have all of them checkpoint.

Until the last of these, any doubt calls it off, and the job runs on.
"""

from collections import Counter

from gpuquota.quota import errors
from gpuquota.quota.messages import Failure
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs import lifecycle, members
from gpuquota.quota.rules.memory import credit, victims
from gpuquota.quota.rules.parking import images
from gpuquota.quota.rules.state import parked, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Job, Share
from gpuquota.quota.rules.state.parking import Attempt, Image
from gpuquota.quota.rules.state.tuning import SETBACK_SECONDS, TELL_AGAIN_SECONDS
from gpuquota.quota.sizes import format_bytes as fmt

# Neither says anything about the next attempt.
_IN_USE, _NEEDLESS = _PASSING = "it is using the GPU", "nobody needs its room"


def advance(ledger: Ledger, job: Job, attempt: Attempt) -> None:
    if attempt.step == "leaving":
        if not parked.is_in_a_step(job):
            _finish(ledger, job, attempt)
        return
    if attempt.step == "new":
        is_silent = any(account.is_silent for account in parked.on_cards(job))
        if is_silent and ledger.before(attempt.due_at):  # it has yet to find this broker
            return
        for account in [account for account in parked.on_cards(job) if not account.contexts]:
            members.leave_if_empty(ledger, account)
    if cause := _doubt(ledger, job, attempt):
        return _call_off(ledger, job, cause)
    holders = parked.holders(job)
    if attempt.step == "new" and not parked.untested(job):
        attempt.step, attempt.since = "locking", ledger.now
        for member in holders:
            images.order(ledger, member, "lock")
    if attempt.step == "locking" and all(member.stage == "locked" for member in holders):
        attempt.step, attempt.number = "weighing", parked.of(job).next_number()
        weights = tuple(_weight(ledger, account) for account in parked.on_cards(job))
        moving = (each for other in ledger.tended for each in parked.on_cards(other) if each.image)
        coming_bytes = sum(each.image.size_bytes for each in moving if each.image)
        ledger.actions.append(do.Weigh(job.key, attempt.number, weights, coming_bytes))


def _doubt(ledger: Ledger, job: Job, attempt: Attempt) -> str | None:
    if cause := parked.refusal(job):
        return cause
    if not any(share.admitted for share in job.shares.values()):
        return "it has no GPU memory"
    if job.stopped_by:
        return "it is being stopped"
    if parked.is_asked_to_wake(job):
        return "it is to stay awake"
    if not (ledger.queue or ledger.paused or parked.of(job).callers):
        return _NEEDLESS
    if parked.is_asking(job):
        return "it is asking for GPU memory"
    for member in parked.holders(job):
        assert member.standing
        has_declined = attempt.step != "new" and member.stage == "running"
        if has_declined or (member.standing.is_wanted and not attempt.is_forced):
            return _IN_USE
    if ledger.before(attempt.due_at):
        return None
    if card := parked.untested(job):
        return parked.test_is_due(card)
    return "NVML has not answered" if attempt.step == "weighing" else "a process of it has not answered"


def _weight(ledger: Ledger, account: Account) -> on.Weight:
    size_bytes = ledger.read(account).used + account.overhead_bytes
    return on.Weight(account.member.key, account.share.card.uuid, size_bytes)


def weighed(ledger: Ledger, event: on.Weighed) -> None:
    job = ledger.jobs.get(event.job)
    attempt = job and job.parking and job.parking.attempt
    if not (job and attempt and (attempt.step, attempt.number) == ("weighing", event.number)):
        return
    ledger.unsettled = True
    figures = {(each.member, each.gpu): each.size_bytes for each in event.weights}
    found = {
        each: _image(ledger, each, figures.get((each.member.key, each.share.card.uuid)))
        for each in parked.on_cards(job)
    }
    if cause := _doubt(ledger, job, attempt) or event.problem or _misfit(ledger, job, found):
        return _call_off(ledger, job, cause)
    attempt.step, attempt.due_at = "leaving", ledger.now + parked.step_seconds(job)
    for account, image in found.items():
        account.image = image
        note = do.Park(account.member.key, "note", 0, account.share.card.uuid, image.size_bytes)
        ledger.answers.append(note)
    for member in parked.holders(job):
        images.order(ledger, member, "checkpoint")


def _image(ledger: Ledger, account: Account, figure_bytes: int | None) -> Image:
    """Too small a size would have the job restored without room, which loses it."""
    used_bytes, card = ledger.read(account).used, account.share.card
    size_bytes = used_bytes + account.overhead_bytes
    if not figure_bytes:  # then whatever has no sure owner may be this process's
        others = (each for share in card.shares for each in share.active if each is not account)
        figure_bytes = (
            size_bytes + card.unlisted_bytes + sum(each.overhead_bytes for each in others if each.estimated)
        )
    return Image(max(size_bytes, figure_bytes, 1), used_bytes, account.overhead_bytes)


def _misfit(ledger: Ledger, job: Job, found: dict[Account, Image]) -> str | None:
    sizes: Counter[Share] = Counter()
    for account, image in found.items():
        sizes[account.share] += image.size_bytes
    needs = {
        share: max(
            room.least_request_bytes(job.options, share.card),
            sizes[share] + room.margin_bytes(share.card, len(share.active)),
        )
        for share in job.shares.values()
        if share.admitted
    }
    for share, need_bytes in needs.items():
        if need_bytes > room.ever_on_card(job, share.card) - share.card.unmanaged_bytes:
            return (
                f"it would need {fmt(need_bytes)} to wake, more than jobs can have of GPU {share.card.index}"
            )
    if room.over_quota(job, total_bytes := sum(needs.values())):
        return f"it would need {fmt(total_bytes)} to wake, more than its quota"
    return parked.host_refusal(ledger, sizes.total())


def _call_off(ledger: Ledger, job: Job, cause: str) -> None:
    """`waking.py` unlocks its processes, and brings back any that have left."""
    parking, (least, most) = parked.of(job), SETBACK_SECONDS
    parking.attempt, ledger.unsettled = None, True
    parking.setback_seconds = min(max(least, 2 * parking.setback_seconds), most)
    if cause in _PASSING:
        parking.setback_seconds = least
    else:
        victims.note_refusal(ledger, job, cause)
    # The reasons that `parked.refusal` knows are shown only for as long as they hold.
    parking.setback = "" if cause in (*_PASSING, parked.refusal(job)) else cause
    parking.retry_at = ledger.now + parking.setback_seconds
    failure = Failure.of(errors.Error(f"{wording.named(job)} is not parked, and runs on: {cause}"))
    for ticket in [ticket for ticket, caller in parking.callers.items() if caller.wants == "park"]:
        del parking.callers[ticket]
        ledger.answers.append(do.Respond(ticket, failure))


def _finish(ledger: Ledger, job: Job, attempt: Attempt) -> None:
    parking = parked.of(job)
    if parked.on_cards(job):
        return _call_off(ledger, job, parked.refusal(job) or _IN_USE)
    parking.attempt, parking.transfer_seconds = None, parked.transfer_seconds(ledger, job, attempt.since)
    rest(ledger, job, attempt.cause)


def rest(ledger: Ledger, job: Job, cause: str = "") -> None:
    """For a job with nothing on the cards: it gives up its promises."""
    parking = parked.of(job)
    for waiter in [waiter for waiter in job.waiters if waiter.reserves]:  # its store was lost
        lifecycle.dequeue(ledger, waiter)
        lifecycle.keep(job, [share.card for share in parked.to_wake(job)])
        ledger.reserving[job] = None
    for share in job.shares.values():
        if share.admitted:
            lifecycle.end_promise(ledger, share)
            credit.collect(ledger, share)
    if job.is_parked:
        return
    parking.parked_at, parking.count = ledger.now, parking.count + 1
    parking.setback, parking.setback_seconds, parking.was_needed = "", 0.0, False
    job.started_at = ledger.now if job.started_at is None else job.started_at
    ledger.unsaved[job], ledger.unsettled = None, True
    size_bytes = sum(map(parked.bytes_of, job.shares.values()))
    text = (
        f"{wording.named(job)} is parked{f' {cause}' if cause else ''}, with {fmt(size_bytes)} in host "
        "memory. Its next GPU call wakes it"
    )
    event = ledger.publish("parked", job, text, size_bytes=size_bytes)
    if ledger.now >= parking.told_at + TELL_AGAIN_SECONDS:
        parking.told_at = ledger.now
        ledger.tell_job(job, event)
