"""Jobs that `run` or the Python API reserves: admitted before they start, and kept until released."""

import math

from gpuquota.quota import messages as say
from gpuquota.quota.bounds import MAX_BOOKED, MAX_ID
from gpuquota.quota.errors import Error, InvalidValue, NoSuchJob, NotPermitted
from gpuquota.quota.options import Options
from gpuquota.quota.reserve import options_of
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Peer, Process, Ticket
from gpuquota.quota.rules.jobs import admission, lifecycle, needs, placement, placing
from gpuquota.quota.rules.memory import hold, spill
from gpuquota.quota.rules.parking import verdict
from gpuquota.quota.rules.requests import report
from gpuquota.quota.rules.state import parked, priority, room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Job, Owner, Waiter
from gpuquota.quota.sizes import MAX_SECONDS
from gpuquota.quota.sizes import format_bytes as fmt
from gpuquota.quota.text import message, printable, quoted
from gpuquota.quota.values import parse_token


def reserve(ledger: Ledger, ticket: Ticket, peer: Peer, body: say.Reserve) -> None:
    _hand_over(ledger, peer, body)
    job = _find(ledger, peer, parse_token(body.token))
    if not (job and job.owner):
        job = _begin(ledger, job, peer, body)
    owner = job.owner
    assert owner
    owner.asked_auto = (ledger.config.defaults_of(peer.user) | options_of(body)).limit.is_auto
    owner.gives_back = body.gives_back
    owner.visible = ",".join(card.uuid for card in placement.visible(ledger, body.visible, body.cards))
    await_answer(ledger, job, ticket)


def await_answer(ledger: Ledger, job: Job, ticket: Ticket) -> None:
    """The job's owner is told at `ticket` how it stands, and no longer at an earlier one."""
    owner = job.owner
    assert owner
    if owner.ticket != ticket and not owner.answered:
        ledger.tell_owner(job, say.Failure.of(Error("the request was sent again")))
    owner.ticket, owner.answered = ticket, False
    if job.reserved_gpus:
        ledger.reserving[job] = None
    for waiter in job.waiters:
        if waiter.reserves and waiter.announced_at is not None:
            admission.announce(ledger, waiter)
    ledger.unsettled = True


def _hand_over(ledger: Ledger, peer: Peer, body: say.Reserve) -> None:
    """The runner offers a submitted job, and the process that is to start it takes it over."""
    job = ledger.by_token.get((peer.uid, body.token, ""))
    is_unstarted = job and job.is_submitted and job.reserved_gpus and not job.root
    if job and is_unstarted and job.owner and not job.owner.speaks_through(peer.process):
        lifecycle.own(ledger, job, Owner(peer.process, body.runs_command), peer.process)


def _find(ledger: Ledger, peer: Peer, token: str) -> Job | None:
    job = ledger.by_token.get((peer.uid, token, ""))
    if job and job.owner and not job.owner.speaks_through(peer.process):
        raise NotPermitted(f"{wording.named(job)} is reserved by another process")
    return job


def book(ledger: Ledger, peer: Peer, body: say.Book) -> say.Booked:
    if not 0 <= body.count <= MAX_BOOKED:
        raise InvalidValue(f"at most {MAX_BOOKED} jobs can be submitted at once, not {body.count}")
    _require_id(ledger, str(body.above))
    job, cards, count = _plan(ledger, None, peer, body.job)
    first_id = max(ledger.last_id, body.above) + 1
    ledger.last_id, ledger.unsaved[ledger] = first_id + body.count - 1, None
    most_bytes = needs.most_bytes(job, [room.ever_on_card(job, card) for card in cards], count)
    return say.Booked(first_id, most_bytes, priority.caveat(ledger, job))


def _plan(ledger: Ledger, running: Job | None, peer: Peer, body: say.Reserve) -> tuple[Job, list[Card], int]:
    """The job, the cards to choose from, and how many. Raises if it could never be served."""
    cards, count = placement.candidates(ledger, body)
    options = _options(ledger, peer, body)
    job = running or lifecycle.draft(ledger, peer, body.token, options, body.command)
    if body.gpus is None and not body.devices:
        count = min(options.gpus or 1, placement.most_usable(job, cards))
    placement.possible(job, job.options, cards, count)
    return job, cards, count


def _require_id(ledger: Ledger, text: str) -> None:
    if not (
        text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= max(ledger.last_id, MAX_ID)
    ):
        raise InvalidValue(f"{quoted(text)} is not a job's id")


def _mark_submitted(ledger: Ledger, job: Job, job_id: str, submitted_at: float | None) -> None:
    _require_id(ledger, job_id)
    waited_seconds = 0.0 if submitted_at is None else ledger.epoch + ledger.now - submitted_at
    lifecycle.mark_submitted(
        ledger, job, str(int(job_id)), ledger.now - min(max(0, waited_seconds), MAX_SECONDS)
    )


def _begin(ledger: Ledger, running: Job | None, peer: Peer, body: say.Reserve) -> Job:
    """`running` is the job as its processes made it again, if the store was lost."""
    job, cards, count = _plan(ledger, running, peer, body)
    options = _options(ledger, peer, body)
    if body.id is not None and not running:
        _mark_submitted(ledger, job, body.id, body.submitted_at)
    if not running:
        lifecycle.enter(ledger, job)
    job.is_submitted = body.id is not None
    job.options = job.options.replace(hold=options.hold or None)
    lifecycle.own(
        ledger, job, Owner(None if body.detached else peer.process, body.runs_command), peer.process
    )
    lifecycle.keep(job, [each.card for each in job.shares.values() if each.admitted or parked.bytes_of(each)])
    if not (job.reserved_gpus or job.is_asking):
        lifecycle.enqueue(ledger, Waiter(job, cards, count, ledger.now, options.wait, reserves=True))
    for uuid in job.reserved_gpus:
        if job.options.hold and not job.shares[uuid].ballast:
            hold.begin(ledger, job.shares[uuid])
    return job


def _options(ledger: Ledger, peer: Peer, body: say.Reserve) -> Options:
    if body.wait_seconds is not None and not (math.isfinite(body.wait_seconds) and body.wait_seconds >= 0):
        raise InvalidValue(f"cannot wait for {body.wait_seconds} seconds")
    options = ledger.config.defaults_of(peer.user) | options_of(body)
    if "limit" not in options:
        raise InvalidValue("the job needs a limit: the config has no default. Try --limit 4GiB")
    return options


def confirm(ledger: Ledger) -> None:
    """Answers admitted jobs, once their ballast is on the card."""
    for job in list(ledger.reserving):
        ledger.turn.serving = job.key
        placing.answer(ledger, job)
        owner, shares = job.owner, [job.shares[uuid] for uuid in job.reserved_gpus]
        if owner is None or owner.ticket is None:
            del ledger.reserving[job]
            continue
        if any(hold.is_moving(ledger, share) for share in shares):
            continue
        del ledger.reserving[job]
        for share in shares:
            if share.ballast and share.ballast.problem:
                warning = (
                    f"only {fmt(share.ballast.size_bytes)} of {fmt(share.request_bytes)} could be held on "
                    f"GPU {share.card.index} ({printable(share.ballast.problem)}). It will be retried."
                )
                ledger.tell_owner(job, say.Waiting(message(warning)))
        peers = [card.uuid for card in spill.choose_peers(job, placement.visible(ledger, owner.visible))]
        if job.options.spill.peer_bytes and not peers and len(shares) == 1:
            warning = f"GPU {shares[0].card.index} can reach no other GPU, so nothing will spill to a peer."
            ledger.tell_owner(job, say.Waiting(message(warning)))
        owner.answered = True
        status, options = report.job_status(ledger, job), job.options
        limit = "auto" if owner.asked_auto else str(options.limit)
        ledger.tell_owner(job, say.Reserved(status, limit, peers, options.device_ids))
        if job.pod:
            ledger.actions.append(do.OpenClaimFolder(job.pod.uid))
            owner.ticket = None  # or news for the pod's stderr would go to the driver


def started(ledger: Ledger, peer: Peer, body: say.Started, root: Process | None) -> say.Done:
    job = ledger.by_token.get((peer.uid, body.token, ""))
    if not (job and job.owner and job.owner.speaks_through(peer.process)):
        raise NoSuchJob("this process has reserved no such job")
    if root:
        lifecycle.set_root(ledger, job, root)
    if job.stopped_by:  # while it was being started
        ledger.actions.append(lifecycle.stop(ledger, job, job.stopped_by, 0.0, None))
    return say.Done()


def release(ledger: Ledger, peer: Peer, body: say.Release) -> say.Released:
    job = _find(ledger, peer, body.token)
    if job is None:
        return say.Released(None)
    job.exit_status = body.exit_status if abs(body.exit_status or 0) < 256 else None
    verdict.exited(ledger, job)
    ledger.read_job(job)
    lifecycle.release(ledger, job, peer.process)
    return say.Released(lifecycle.record(ledger, job))
