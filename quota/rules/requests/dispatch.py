"""Requests of the command and the Python API, and who may make them."""

import dataclasses

import msgspec

from gpuquota.quota import claims
from gpuquota.quota import messages as say
from gpuquota.quota.bounds import MAX_PENDING_PER_USER, STOP_SLACK_SECONDS
from gpuquota.quota.errors import InvalidValue, NoSuchBuffer, NoSuchJob, NotPermitted
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Control, Peer
from gpuquota.quota.rules.jobs import joining, lifecycle
from gpuquota.quota.rules.memory import buffers, credit, pressure
from gpuquota.quota.rules.requests import accounts, moving, pods, report, reserving, resizing
from gpuquota.quota.rules.state import priority
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job, Member, PendingCommand
from gpuquota.quota.rules.state.phases import Phase
from gpuquota.quota.rules.state.tuning import (
    FRESH_SAMPLE_SECONDS,
    GIVE_BACK_SECONDS,
    GRACE_SECONDS,
    RECLAIM_LOOK_SECONDS,
)
from gpuquota.quota.sizes import MAX_SECONDS
from gpuquota.quota.text import MAX_NAME_CHARS, printable, quoted
from gpuquota.quota.values import parse_priority


def request(ledger: Ledger, event: Control) -> None:
    peer, body = event.peer, event.body
    if claims.is_user_id(peer.uid):
        peer = pods.sender(ledger, event)
        event = dataclasses.replace(event, peer=peer)
    reply: say.ReplyBody | None = None
    match body:
        case say.Reserve():
            reserving.reserve(ledger, event.ticket, peer, body)
        case say.Book():
            reply = reserving.book(ledger, peer, body)
        case say.Started():
            reply = reserving.started(ledger, peer, body, event.child)
        case say.Release():
            reply = reserving.release(ledger, peer, body)
        case say.GetStatus():
            _begin(ledger, PendingCommand("status", event.ticket, peer.uid, is_admin=_is_admin(ledger, peer)))
            ledger.to_sample |= dict.fromkeys(ledger.cards.values())
        case say.GetUsage():
            reply = say.JobReply(
                report.job_status(ledger, ledger.read_job(_own_job(ledger, peer, body.token)))
            )
        case say.Why():
            reply = say.Explanation(report.why(ledger, ledger.read_job(_find_one(ledger, peer, body.job))))
        case say.Resize():
            job = _permitted(ledger, peer, _find_one(ledger, peer, body.job))
            resizing.resize(ledger, job, body)
            reply = say.JobReply(report.job_status(ledger, job))
        case say.Prioritize():
            reply = _prioritize(ledger, peer, body)
        case say.GetQuota():
            reply = say.QuotaReply(accounts.user_status(ledger, peer))
        case say.GetRunning():
            reply = say.History(accounts.running(ledger, peer.uid, _is_admin(ledger, peer)))
        case say.Reclaim():
            _reclaim(ledger, event, _permitted(ledger, peer, _find_one(ledger, peer, body.job)))
        case say.Park():
            moving.park(ledger, event, _permitted(ledger, peer, _find_one(ledger, peer, body.job)))
        case say.Wake():
            moving.wake(ledger, event, _permitted(ledger, peer, _find_one(ledger, peer, body.job)))
        case say.Stop():
            _stop(ledger, event, _to_stop(ledger, peer, body), body.grace_seconds)
        case say.StopWaiting():
            waiting = [job for job in _to_stop(ledger, peer, body) if job.waiters and job.started_at is None]
            _stop(ledger, event, waiting, GRACE_SECONDS)
        case say.Claim() | say.Unclaim() | say.GetClaims():
            reply = pods.request(ledger, event)
        case say.Remove():
            reply = _remove(ledger, peer, body)
        case _:
            raise InvalidValue("the rules keep no subscribers and no history")
    if reply:
        ledger.answers.append(do.Respond(event.ticket, reply))


def finish_commands(ledger: Ledger) -> None:
    for command in list(ledger.commands):
        ledger.turn.serving = command.ticket
        if reply := _outcome(ledger, command):
            ledger.commands.remove(command)
            ledger.answers.append(do.Respond(command.ticket, reply))


def _begin(ledger: Ledger, command: PendingCommand) -> None:
    if sum(other.uid == command.uid for other in ledger.commands) >= MAX_PENDING_PER_USER:
        raise NotPermitted(f"you have {MAX_PENDING_PER_USER} requests waiting, the most allowed. Try again")
    command.since = ledger.now
    ledger.commands.append(command)
    ledger.unsettled = True


def _outcome(ledger: Ledger, command: PendingCommand) -> say.ReplyBody | None:
    if command.kind == "status":
        unread = any(card.sampled_at < command.since for card in ledger.cards.values())
        if unread and ledger.before(command.since + FRESH_SAMPLE_SECONDS):
            return None
        return say.StatusReply(report.status(ledger, command.uid, command.is_admin))

    if command.kind == "stop":
        remaining = [job.id for job in command.jobs if job.phase is not Phase.ENDED]
        if remaining and ledger.before(command.since + command.grace_seconds + STOP_SLACK_SECONDS):
            return None
        return say.Stopped([job.id for job in command.jobs], remaining)

    if ledger.before(command.look_at):
        return None
    job = command.jobs[0]
    used_bytes = _collect(ledger, job)
    at_rest = command.last_bytes == used_bytes < command.before_bytes
    if used_bytes and not at_rest and ledger.now < command.since + GIVE_BACK_SECONDS:
        command.last_bytes, command.look_at = used_bytes, ledger.now + RECLAIM_LOOK_SECONDS
        ledger.wake(command.look_at)
        return None
    return say.Reclaimed(job.id, command.before_bytes, used_bytes)


def _reclaim(ledger: Ledger, event: Control, job: Job) -> None:
    used_bytes = _collect(ledger, job)
    _begin(
        ledger, PendingCommand("reclaim", event.ticket, event.peer.uid, jobs=[job], before_bytes=used_bytes)
    )
    for share in job.shares.values():
        if share.admitted:
            size_bytes = share.borrowed_bytes or share.charged_bytes
            pressure.ask(ledger, share, size_bytes, f"{printable(event.peer.user)} ran reclaim")


def _collect(ledger: Ledger, job: Job) -> int:
    for share in job.shares.values():
        if share.admitted:
            credit.collect(ledger, share)
    return sum(ledger.used_bytes(share) for share in job.shares.values())


def _prioritize(ledger: Ledger, peer: Peer, body: say.Prioritize) -> say.JobReply:
    job, level = _permitted(ledger, peer, _find_one(ledger, peer, body.job)), parse_priority(body.level)
    job.options = job.options.replace(priority=level)
    job.has_leave = level == "high" and (job.has_leave or _is_admin(ledger, peer))
    ledger.unsaved[job], ledger.unsettled = None, True
    return say.JobReply(report.job_status(ledger, job), priority.caveat(ledger, job))


def _to_stop(ledger: Ledger, peer: Peer, body: say.Stop | say.StopWaiting) -> list[Job]:
    if body.job is not None:
        chosen = _find(ledger, peer, body.job) if body.all else [_find_one(ledger, peer, body.job)]
    elif body.all:
        chosen = _jobs_of(ledger, peer)
    else:
        raise InvalidValue("name the job to stop, or stop all your own with --all")
    return [_permitted(ledger, peer, job) for job in chosen]


def _stop(ledger: Ledger, event: Control, chosen: list[Job], grace_seconds: float) -> None:
    peer = event.peer
    if not 0 <= grace_seconds <= MAX_SECONDS:
        raise InvalidValue(f"{grace_seconds} seconds is not a grace period")
    for job in chosen:
        pods.require_stoppable(job)
    out_of_reach = [job for job in chosen if ledger.only_uid not in (None, job.user.uid)]
    for job in out_of_reach:
        if peer.uid not in (0, job.user.uid) and (job.members or job.root):
            raise NotPermitted(
                f"this broker lacks CAP_KILL, so only {job.user.name} or root can stop job {job.id}"
            )
    is_for_caller = bool(out_of_reach) and all(peer.uid in (0, job.user.uid) for job in chosen)
    if not is_for_caller:
        _begin(
            ledger, PendingCommand("stop", event.ticket, peer.uid, jobs=chosen, grace_seconds=grace_seconds)
        )
    orders = [
        lifecycle.stop(ledger, job, printable(peer.user), grace_seconds, peer.process) for job in chosen
    ]
    if is_for_caller:
        ids, texts = [job.id for job in chosen], [msgspec.json.encode(order).decode() for order in orders]
        ledger.answers.append(do.Respond(event.ticket, say.Stopped(ids, ids, texts)))
    else:
        ledger.actions += orders


def _remove(ledger: Ledger, peer: Peer, body: say.Remove) -> say.Removed:
    is_own = body.user in (None, peer.user)
    if not (is_own or _is_admin(ledger, peer)):
        raise NotPermitted("only an admin may remove another user's buffer")
    listed = [
        buffer
        for buffer in ledger.buffers.values()
        if buffer.is_listed and (buffer.user.uid == peer.uid if is_own else buffer.user.name == body.user)
    ]
    chosen = [buffer for buffer in listed if buffer.name == body.name]
    if not chosen:
        whose = "you have" if is_own else f"{quoted(str(body.user))} has"
        raise NoSuchBuffer(f"{whose} no buffer named {quoted(body.name)}. List them with: gpuquota status")
    for buffer in chosen:
        buffers.remove(ledger, buffer)
    return say.Removed([report.buffer_status(buffer) for buffer in chosen])


def _is_admin(ledger: Ledger, peer: Peer) -> bool:
    return ledger.config.is_admin(peer.uid, peer.user)


def _permitted(ledger: Ledger, peer: Peer, job: Job) -> Job:
    if job.user.uid != peer.uid and not _is_admin(ledger, peer):
        raise NotPermitted(f"job {job.id} belongs to {job.user.name}. Only they or an admin may do that")
    return job


def _jobs_of(ledger: Ledger, peer: Peer) -> list[Job]:
    return list(ledger.users[peer.uid].jobs) if peer.uid in ledger.users else []


def _find(ledger: Ledger, peer: Peer, text: str) -> list[Job]:
    text = printable(text.strip(), MAX_NAME_CHARS)
    jobs = _jobs_of(ledger, peer) if claims.is_user_id(peer.uid) else ledger.jobs.values()
    # A pod's name has its namespace in it, so anyone may use that.
    found = [
        job for job in jobs if job.id == text or (job.name == text and (job.pod or job.user.uid == peer.uid))
    ]
    if not found:
        raise NoSuchJob(f"no job has the id {quoted(text)}, and none of yours that name. See gpuquota status")
    return found


def _find_one(ledger: Ledger, peer: Peer, text: str) -> Job:
    found = _find(ledger, peer, text)
    found = [job for job in found if (job.id, job.user.uid) == (text.strip(), peer.uid)] or found
    # A job that is only waiting for its dead memory to come back does not make a name ambiguous.
    found = [job for job in found if job.members or job.kept] or found
    if len(found) > 1:
        ids = ", ".join(job.id for job in found)
        raise NoSuchJob(f"{len(found)} jobs go by {quoted(text)}, so nothing was done. Give an id: {ids}")
    return found[0]


def _own_job(ledger: Ledger, peer: Peer, token: str | None) -> Job:
    members = [who for who in ledger.watched.get(peer.process, ()) if isinstance(who, Member)]
    own = next((member.job for member in members if member.role == "cuda"), None)
    if own and own.user.uid == peer.uid and token in (None, own.token):
        return own
    if job := ledger.by_token.get((peer.uid, token or "", "")) or joining.pod_of(ledger, peer.uid):
        return job
    raise NoSuchJob("this process is in no job: it has no limit, or has not used a GPU yet")
