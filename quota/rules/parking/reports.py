"""What a process says of itself. It alone knows its stage, so that holds against the ledger and the store."""

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.parking import images, verdict
from gpuquota.quota.rules.state import parked
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Job, Member
from gpuquota.quota.rules.state.parking import Image, Parking, Standing
from gpuquota.quota.sizes import MAX_SECONDS
from gpuquota.quota.text import printable


def reported(ledger: Ledger, event: on.Parking) -> None:
    member = ledger.members.get(event.member)
    if not member or member.role != "cuda" or (event.stage == "running" and not member.job.parking):
        return
    job = member.job
    _require_consent(ledger, job)
    standing = member.standing = member.standing or Standing()
    standing.called_at = None if event.quiet_seconds is None else max(0.0, ledger.now - event.quiet_seconds)
    standing.is_wanted, standing.obstacle = event.is_wanted, printable(event.text)
    # Nobody can have a driver blamed for a step that was never ordered.
    if event.has_failed and (member.stage != "running" or parked.of(job).last_number):
        verdict.fail(ledger, job, standing.obstacle)
    if standing.order in (0, event.order):  # or else this has crossed an order
        standing.order, standing.gpu_count = 0, event.gpu_count
        if member.stage != event.stage:
            member.stage, ledger.unsaved[member] = event.stage, None
            _follow(ledger, member)
    ledger.unsettled |= job in ledger.tended or bool(ledger.queue or ledger.paused)


def opened(ledger: Ledger, event: on.Open) -> None:
    """A process that is away says what it has parked, in case the store does not."""
    member = ledger.members[event.member]
    account = member.accounts[event.gpu]
    if event.resumed and member.is_away:
        if event.parked_bytes and not account.image:
            size_bytes = min(event.parked_bytes, account.share.card.usable_bytes)
            used_bytes = min(event.used_bytes, size_bytes)
            likely_bytes = event.contexts * account.share.card.likely_context_bytes
            account.image = Image(size_bytes, used_bytes, min(size_bytes - used_bytes, likely_bytes))
        _follow(ledger, member)


def _follow(ledger: Ledger, member: Member) -> None:
    ledger.tend(member.job)
    images.follow(ledger, member)


def _require_consent(ledger: Ledger, job: Job) -> None:
    """A job that was parked under a policy which has gone, as has the store, must still be woken."""
    if not job.parking:
        job.parking = Parking(MAX_SECONDS)
        ledger.parkable[job] = ledger.unsaved[job] = None
