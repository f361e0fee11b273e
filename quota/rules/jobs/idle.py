"""Who holds memory and does no GPU work. Unknown is not idle."""

from gpuquota.quota.config import Idle
from gpuquota.quota.messages import Event
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Process, Seen
from gpuquota.quota.rules.jobs import lifecycle
from gpuquota.quota.rules.state import wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Unmanaged
from gpuquota.quota.rules.state.tuning import GRACE_SECONDS, IDLE_WARNING_SECONDS
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.sizes import format_duration
from gpuquota.quota.text import printable


def observe(ledger: Ledger, card: Card, listed: dict[int, Seen]) -> None:
    for share in card.shares:
        if share.admitted:
            seen = [listed.get(account.member.process.pid) for account in share.active]
            share.idle_since = _since(
                ledger, share.idle_since, [each.busy if each else None for each in seen]
            )
    for process in card.unmanaged.values():
        process.idle_since = _since(ledger, process.idle_since, [process.seen.busy])
    if policy := ledger.config.idle:
        for share in list(card.shares):
            _judge_job(ledger, share.job, policy)
        for process in card.unmanaged.values():
            _judge_unmanaged(ledger, card, process, policy)


def job_seconds(ledger: Ledger, job: Job) -> float | None:
    return _seconds([(share.card, share.idle_since) for share in job.shares.values() if share.admitted])


def unmanaged_seconds(ledger: Ledger, pid: int) -> float | None:
    cards = [card for card in ledger.cards.values() if pid in card.unmanaged]
    return _seconds([(card, card.unmanaged[pid].idle_since) for card in cards])


def _since(ledger: Ledger, before: float | None, busy: list[bool | None]) -> float | None:
    if any(busy):
        return ledger.now
    if None in busy:
        return None
    return ledger.now if before is None else before


def _seconds(places: list[tuple[Card, float | None]]) -> float | None:
    """Only time that samples have covered counts."""
    known = [max(0.0, card.sampled_at - since) for card, since in places if since is not None]
    return min(known) if places and len(known) == len(places) else None


def _verdict(policy: Idle, may_stop: bool, act: str = "stopped") -> tuple[bool, str]:
    if not (policy.stop and may_stop):
        return False, ""
    return (False, f", and would be {act} (dry run)") if policy.dry_run else (True, f", and is being {act}")


def _judge_job(ledger: Ledger, job: Job, policy: Idle) -> None:
    seconds = job_seconds(ledger, job) or 0.0
    # A server with a reservation is meant to sit and wait.
    may_act = not any(share.reservation for share in job.shares.values())
    may_stop = may_act and not job.pod  # Kubernetes would start it again, and it would keep its claim
    if _verdict(policy, may_stop and bool(job.reserved or job.holds_memory))[0]:
        _warn(ledger, job, policy, seconds)
    reported, job.idle_reported = job.idle_reported, seconds >= policy.after_seconds
    if not job.idle_reported or reported:
        return
    if not (job.reserved or job.holds_memory):
        return _judge_promise(ledger, job, policy, may_act, seconds)
    stop, fate = _verdict(policy, may_stop)
    if policy.park and may_act and (job.parking or policy.dry_run):
        fate = ", and may be parked" if job.parking else ", and could be parked (dry run)"
    event = ledger.publish("idle", job, _held(job, seconds) + fate, size_bytes=job.claimed_bytes)
    if may_act:
        ledger.tell_job(job, event)
    if stop:
        ledger.actions.append(lifecycle.stop(ledger, job, "the idle policy", GRACE_SECONDS, None))


def _warn(ledger: Ledger, job: Job, policy: Idle, seconds: float) -> None:
    """To the job alone: subscribers take an `idle` event to mean that the time is up."""
    left_seconds = policy.after_seconds - seconds
    warned = job.idle_warned
    job.idle_warned = left_seconds <= min(IDLE_WARNING_SECONDS, policy.after_seconds / 2)
    if job.idle_warned and not warned and left_seconds > 0:
        fate = f". Unless it uses the GPU, the idle policy will stop it in {format_duration(left_seconds)}"
        text = _held(job, seconds) + fate
        ledger.tell_job(job, Event("idle", ledger.epoch + ledger.now, text, job.id, job.name, job.user.name))


def _held(job: Job, seconds: float) -> str:
    held = f"{wording.named(job)} has held {fmt(job.claimed_bytes)}"
    return f"{held} with no GPU work for {format_duration(seconds)}"


def _judge_promise(ledger: Ledger, job: Job, policy: Idle, may_act: bool, seconds: float) -> None:
    """It was placed, perhaps only for asking whether there is a GPU, and may be busy on the CPU.

    One with several cards keeps them: it could wait for the first again, but never for a second.
    """
    shares = [share for share in job.shares.values() if share.admitted]
    ends, fate = _verdict(policy, may_act and len(shares) == 1, "made to give it up")
    text = f"{wording.named(job)} has used none of its promised {fmt(job.claimed_bytes)} for "
    ledger.publish("idle", job, text + format_duration(seconds) + fate, size_bytes=job.claimed_bytes)
    if ends:
        lifecycle.end_promise(ledger, shares[0])


def _judge_unmanaged(ledger: Ledger, card: Card, process: Unmanaged, policy: Idle) -> None:
    seen = process.seen
    seconds = unmanaged_seconds(ledger, seen.pid) or 0.0
    reported, process.idle_reported = process.idle_reported, seconds >= policy.after_seconds
    if not process.idle_reported or reported:
        return
    stop, fate = _verdict(policy, policy.unmanaged and None not in (seen.started, seen.uid))
    held = "memory" if seen.used_bytes is None else fmt(seen.used_bytes)
    text = f"unmanaged process {seen.pid} has held {held} on GPU {card.index} with no GPU work for "
    event = Event("idle", ledger.epoch + ledger.now, text + format_duration(seconds) + fate)
    event.user = printable(seen.user) if seen.user else None
    event.uuid, event.size_bytes, event.pid = card.uuid, seen.used_bytes, seen.pid
    ledger.actions.append(do.Publish(event))
    if stop:
        assert seen.uid is not None and seen.started is not None
        process.stopped_by = "the idle policy"
        ledger.actions.append(do.Terminate(seen.uid, (Process(seen.pid, seen.started),), GRACE_SECONDS))
