"""How jobs begin, change hands and end. All changes of phase are here: `state/phases.py` has the table."""

from gpuquota.quota import claims
from gpuquota.quota.bounds import MAX_JOBS_PER_USER
from gpuquota.quota.errors import DeviceFull, Error, NoSuchJob, NotPermitted, QuotaExceeded
from gpuquota.quota.messages import Claim, Failure, JobRecord, ShareRecord
from gpuquota.quota.options import Options
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Peer, Process, Ticket
from gpuquota.quota.rules.jobs import needs
from gpuquota.quota.rules.memory import hold
from gpuquota.quota.rules.state import entries, parked, phases, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Asking, Card, Job, Member, Owner, Share, User, Waiter
from gpuquota.quota.rules.state.parking import Waking
from gpuquota.quota.rules.state.phases import Change
from gpuquota.quota.rules.state.tuning import NOTICE_SECONDS, OFFER_SECONDS, PROBE_BYTE_SECONDS
from gpuquota.quota.sizes import GIB
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.text import message, printable


def draft(ledger: Ledger, peer: Peer, token: str, options: Options, command: str) -> Job:
    """A job that is not in the ledger until `enter`, so that it can still be refused without a trace."""
    user = entries.user_of(ledger, peer.uid, peer.user)
    if len(user.jobs) >= MAX_JOBS_PER_USER:
        raise NotPermitted(
            f"{user.name} has {MAX_JOBS_PER_USER} jobs, the most allowed. Wait for some to end"
        )
    job_id = str(ledger.last_id + 1)
    key = f"{ledger.salt}-{job_id}"
    job = Job(key, job_id, user, peer.groups, token, options, printable(command), ledger.now)
    job.quotas = entries.quotas_of(ledger, job)
    job.options = needs.sized(ledger, job)
    job.has_leave = options.priority == "high" and ledger.config.is_admin(peer.uid, peer.user)
    job.parking = parked.consent(ledger, job)
    return job


def mark_submitted(ledger: Ledger, job: Job, job_id: str, submitted_at: float) -> None:
    """For a draft. It keeps its id through every attempt, unless a job that still runs has that."""
    job.is_submitted, job.submitted_at, job.waited_seconds = True, submitted_at, ledger.now - submitted_at
    if not any(other.id == job_id and (other.members or other.kept) for other in ledger.jobs.values()):
        job.id, job.key = job_id, f"{ledger.salt}-{job_id}.{ledger.entered}"


def enter(ledger: Ledger, job: Job, root: Process | None = None) -> None:
    _change(job, Change.ENTER)
    ledger.last_id, ledger.entered = max(ledger.last_id, int(job.id)), ledger.entered + 1
    if job.options.time_limit:
        ledger.timed[job] = None
    if job.parking:
        ledger.parkable[job] = None
    ledger.jobs[job.key] = ledger.by_token[job.user.uid, job.token, job.branch] = job
    job.user.jobs[job] = ledger.unsaved[ledger] = None
    _count_name(job, 1)
    _set_root_and_owner(ledger, job, root, None)


def reenter(ledger: Ledger, job: Job, root: Process | None, owner: Owner | None, is_orphan: bool) -> None:
    """For a stored job. Its places in the queue and its processes follow."""
    enter(ledger, job)
    _set_root_and_owner(ledger, job, root, owner)
    if is_orphan:
        _change(job, Change.ABANDON)


def join(job: Job, member: Member) -> None:
    _change(job, Change.JOIN)
    job.members[member] = None


def own(ledger: Ledger, job: Job, owner: Owner, caller: Process) -> None:
    _change(job, Change.OWN)
    job.reserved = True
    _set_root_and_owner(ledger, job, _root_but(job, caller), owner)


def keep(job: Job, cards: list[Card]) -> None:
    """These stay the job's, used or not, for as long as it is `kept`."""
    job.reserved_gpus = [card.uuid for card in cards]


def resume_pod(ledger: Ledger, job: Job, claim: Claim) -> None:
    """For a pod that runs. On each card that it lacks, it gets its request as soon as there is room."""
    cards = [ledger.cards[uuid] for uuid in claim.limits if uuid in ledger.cards]
    for share in [
        entries.share_of(ledger, job, card) for card in cards if card.uuid not in job.reserved_gpus
    ]:
        if not job.is_parked:
            admit(ledger, share, 0)
            if job.options.hold:
                hold.begin(ledger, share)
    keep(job, cards)


def rename(ledger: Ledger, job: Job, name: str) -> None:
    _count_name(job, -1)
    job.options, ledger.unsaved[job] = job.options.replace(name=name), None
    _count_name(job, 1)


def _count_name(job: Job, change: int) -> None:
    names = job.user.names
    names[job.name] = names.get(job.name, 0) + change
    if not names[job.name]:
        del names[job.name]


def set_root(ledger: Ledger, job: Job, root: Process) -> None:
    _set_root_and_owner(ledger, job, root, job.owner)


def admit(ledger: Ledger, share: Share, promised_bytes: int) -> None:
    share.admitted_at, share.promised_bytes = ledger.now, promised_bytes
    if share.job.started_at is None:
        share.job.started_at = ledger.now
    ledger.recount(share)
    ledger.unsaved[share.job] = None


def admit_images(ledger: Ledger, share: Share) -> None:
    """For a parked job that has its promise again: keeps the room that its restore will take."""
    off = [account for account in share.accounts if account.is_off]
    margin_bytes = room.margin_bytes(share.card, len(off))
    for account in off:
        assert account.image
        account.waking_bytes, margin_bytes = account.image.size_bytes + margin_bytes, 0
        ledger.update(account)
    parked.of(share.job).waking = Waking(ledger.now)


def end_promise(ledger: Ledger, share: Share) -> None:
    """For a share that no process uses. The next one to do so waits to be admitted."""
    hold.end(ledger, share)
    share.admitted_at, share.promised_bytes = None, 0
    share.over_limit = share.frozen = False
    share.idle_since = None
    ledger.recount(share)
    ledger.unsaved[share.job] = None


def enqueue(ledger: Ledger, waiter: Waiter) -> None:
    _change(waiter.job, Change.QUEUE)
    ledger.queue[waiter] = ledger.unsaved[waiter.job] = None
    waiter.job.waiters.append(waiter)
    ledger.to_sample |= dict.fromkeys(waiter.cards)  # an unmanaged process may have come since the last
    ledger.unsettled = True


def dequeue(ledger: Ledger, waiter: Waiter) -> None:
    job = waiter.job
    del ledger.queue[waiter]
    job.waiters.remove(waiter)
    if not job.waiters:
        _change(job, Change.DEQUEUE)
    if waiter.announced_at is not None:
        job.waited_seconds += ledger.now - waiter.since
    ledger.unsaved[job] = None
    ledger.unsettled = True


def turn_away(ledger: Ledger, job: Job, error: Error) -> None:
    """Ends a reservation that could not be served."""
    if job.owner and not job.owner.answered:
        ledger.tell_owner(job, Failure.of(error))
    ledger.answers += [denial(asking.ticket, error) for asking in take_askings(ledger, job)]
    _set_root_and_owner(ledger, job, job.root, None)
    if job.pod:  # its claim may be a job again before this one has ended
        del ledger.by_token[job.user.uid, job.token, job.branch]
        job.branch = job.key
        ledger.by_token[job.user.uid, job.token, job.branch] = job


def take_askings(ledger: Ledger, job: Job) -> list[Asking]:
    """The caller answers them."""
    askings = job.askings
    for member in [member for member in job.members if member.is_asking]:
        set_askings(ledger, member, [])
    return askings


def set_askings(ledger: Ledger, member: Member, askings: list[Asking]) -> None:
    member.askings, member.is_asking = askings, bool(askings)
    ledger.unsaved[member] = None


def denial(ticket: Ticket, error: Error) -> do.Deny:
    return do.Deny(ticket, message(str(error)), 0, 0, isinstance(error, DeviceFull | QuotaExceeded))


def release(ledger: Ledger, job: Job, caller: Process) -> None:
    _disown(ledger, job, "was released")
    _set_root_and_owner(ledger, job, _root_but(job, caller), None)
    tidy(ledger, job)


def bereave(ledger: Ledger, job: Job, dead: Process) -> None:
    """Its root or its owner has died."""
    _change(job, Change.ABANDON)
    _set_root_and_owner(
        ledger, job, _root_but(job, dead), None if job.owner and job.owner.process == dead else job.owner
    )


def tidy(ledger: Ledger, job: Job) -> None:
    """Gives up the places and GPUs that nothing of the job needs, and ends it if nothing is left."""
    for waiter in list(job.waiters):
        if not _is_needed(waiter):
            dequeue(ledger, waiter)
    if job.reserved_gpus and not (job.reserved or job.kept):  # its next process is placed anew
        keep(job, [])
        ledger.unsaved[job] = None
    for uuid, share in job.shares.items():
        is_unused = share.admitted and not share.active and not (job.kept and uuid in job.reserved_gpus)
        if is_unused and not any(account.waking_bytes for account in share.accounts):
            end_promise(ledger, share)
    if not (job.members or job.owner or job.root):
        _change(job, Change.EMPTY)
    # A resized job outlasts a gap between its processes, or the next one would have the old limit.
    lingers = job.kept or (job.resized and job.root)
    if not (job.members or lingers or any(share.remains for share in job.all_shares)):
        _end(ledger, job)


def _is_needed(waiter: Waiter) -> bool:
    job = waiter.job
    if waiter.wakes:
        return bool(job.members or job.kept)
    return bool((job.owner or job.is_asking) if waiter.reserves else job.shares[waiter.cards[0].uuid].active)


def stop(ledger: Ledger, job: Job, by: str, grace_seconds: float, caller: Process | None) -> do.Terminate:
    """Returns the order that ends its processes, for whoever is to carry it out."""
    is_told = False
    if not job.stopped_by:
        event = ledger.publish("stopping", job, f"{wording.named(job)} is being stopped by {by}")
        is_refused = job.owner and job.waiters and not job.is_parked  # and that says so
        is_told = not is_refused and ledger.tell_job(job, event)
    job.stopped_by = by
    ledger.unsaved[job] = None
    processes = dict.fromkeys([job.root, *(member.process for member in job.members)])
    runner = job.owner.process if job.owner and job.owner.runs_command else None
    order = do.Terminate(
        job.user.uid,
        tuple(process for process in processes if process),
        grace_seconds,
        None if job.branch or job.pod else job.token,
        tuple(process for process in (caller, runner) if process),
        NOTICE_SECONDS if is_told else 0.0,
    )
    # `run` lets go by itself, with its command's exit status.
    if not (runner and job.reserved_gpus):
        _disown(ledger, job, f"was stopped by {by}")
    tidy(ledger, job)
    return order


def record(ledger: Ledger, job: Job) -> JobRecord:
    used = {
        uuid: share for uuid, share in job.shares.items() if share.peak_bytes or uuid in job.reserved_gpus
    }
    return JobRecord(
        id=job.id,
        name=job.name,
        user=job.user.name,
        uid=job.user.uid,
        submitted_at=ledger.epoch + job.submitted_at,
        ended_at=ledger.epoch + ledger.now,
        waited_seconds=job.waited_seconds,
        denials=job.denials,
        exit_status=job.exit_status,
        gib_hours=ledger.byte_seconds(job) / GIB / 3600,
        gpus=[
            ShareRecord(
                *(uuid, share.card.index, share.stated_limit_bytes, share.stated_request_bytes),
                *(share.peak_bytes, share.wanted_bytes),
            )
            for uuid, share in (used or job.shares).items()
        ],
        stopped_by=job.stopped_by,
        command=job.command,
        parks=job.parking.count if job.parking else 0,
        parked_seconds=job.parking.seconds_until(ledger.now) if job.parking else 0.0,
    )


def forget_claims_user(ledger: Ledger, user: User) -> None:
    """There is one for each claim, so they would pile up."""
    if claims.is_user_id(user.uid) and not user.jobs:
        del ledger.users[user.uid]
        ledger.unsaved[user] = None


def _change(job: Job, change: Change) -> None:
    job.phase = phases.after(job.phase, change)


def _set_root_and_owner(ledger: Ledger, job: Job, root: Process | None, owner: Owner | None) -> None:
    before = job.root_and_owner
    job.root, job.owner = root, owner
    for process in before:
        if process not in job.root_and_owner:
            ledger.unwatch(process, job)
    for process in job.root_and_owner:
        ledger.watch(process, job)
    ledger.unsaved[job] = None


def _root_but(job: Job, process: Process) -> Process | None:
    """After a lost store, an owner that has not claimed its job again passes for the root."""
    return None if job.root == process else job.root


def _disown(ledger: Ledger, job: Job, what_happened: str) -> None:
    """The job's processes, if any, keep the GPUs that they use."""
    if job.owner:
        _change(job, Change.ABANDON)
        turn_away(ledger, job, Error(f"{wording.named(job)} {what_happened} while it waited"))


def _end(ledger: Ledger, job: Job) -> None:
    _change(job, Change.END)
    _set_root_and_owner(ledger, job, None, None)
    del ledger.jobs[job.key], job.user.jobs[job]
    ledger.timed.pop(job, None)
    if job.parking:
        del ledger.parkable[job]
        ledger.tended.pop(job, None)
        ended = Failure.of(NoSuchJob(f"{wording.named(job)} has ended"))
        ledger.answers += [do.Respond(ticket, ended) for ticket in job.parking.callers]
    ledger.by_token.pop((job.user.uid, job.token, job.branch), None)
    _count_name(job, -1)
    for share in job.all_shares:
        del share.card.shares[share]
        share.card.may_borrow.pop(share, None)
    forget_claims_user(ledger, job.user)
    ledger.actions.append(do.ClosePage(job.key))
    ledger.unsettled = True
    # A program that only asked about the GPUs leaves no history.
    has_past = job.reserved or job.byte_seconds or job.denials or job.waited_seconds or job.is_parked
    if has_past and not _was_only_offered(ledger, job):
        peak_bytes = max((share.peak_bytes for share in job.shares.values()), default=0)
        how = f"was stopped by {job.stopped_by}" if job.stopped_by else "has ended"
        if not _is_scaffolding(job, peak_bytes):
            ledger.actions.append(do.Archive(kept := record(ledger, job)))
            needs.learn(ledger, kept)
        ledger.publish("ended", job, f"{wording.named(job)} {how}, with a peak of {fmt(peak_bytes)}")


def _was_only_offered(ledger: Ledger, job: Job) -> bool:
    """A runner may offer a job many times. Its own queue tells of those that never start."""
    has_run = job.exit_status is not None or job.denials or any(s.peak_bytes for s in job.shares.values())
    was_held = job.started_at is not None and ledger.now > job.started_at + OFFER_SECONDS
    return job.is_submitted and not (has_run or was_held)


def _is_scaffolding(job: Job, peak_bytes: int) -> bool:
    """A job of gpuquota's own, which nobody would look for in history."""
    if job.name == "doctor" and job.command.endswith("/checks/probe.py allocate"):
        return job.byte_seconds <= PROBE_BYTE_SECONDS  # anyone can look like that, so it hides only a trifle
    # `run --scope process` lets go of its job at once: it only chose the cards.
    has_run = peak_bytes or job.is_submitted or job.stopped_by
    return job.reserved and job.options.scope == "process" and not has_run
