"""Orders to a job's processes, and what each stage of a process means for its accounts.

A process is charged until it says that it is parked. What it had is then remains, until the card shows that
it is gone. It is charged again from the order to restore.
"""

from typing import Literal

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Stage
from gpuquota.quota.rules.jobs import lifecycle, members
from gpuquota.quota.rules.memory import credit, demands
from gpuquota.quota.rules.state import parked
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Account, Job, Member
from gpuquota.quota.rules.state.tuning import LAG_SECONDS, UNLOCK_AGAIN_SECONDS

Step = Literal["lock", "checkpoint", "restore", "unlock"]
_STAGES: dict[Step, Stage] = {"lock": "locking", "checkpoint": "leaving", "restore": "returning"}


def order(ledger: Ledger, member: Member, step: Step) -> None:
    standing = member.standing
    assert standing
    member.stage, standing.order = _STAGES.get(step, member.stage), parked.of(member.job).next_number()
    standing.unlocked_at = ledger.now if step == "unlock" else NEVER
    ledger.unsaved[member] = None
    ledger.answers.append(do.Park(member.key, step, standing.order))


def unlock(ledger: Ledger, job: Job) -> None:
    for member in job.members:
        if member.stage in ("locking", "locked") and (standing := member.standing):
            is_unanswered = standing.order and standing.unlocked_at != NEVER
            if not (is_unanswered or ledger.before(standing.unlocked_at + UNLOCK_AGAIN_SECONDS)):
                order(ledger, member, "unlock")


def restore(ledger: Ledger, member: Member) -> None:
    for account in member.accounts.values():
        if image := account.image:
            account.granted_bytes = account.counted_bytes = image.used_bytes
            account.overhead_bytes = image.overhead_bytes
            account.waking_bytes -= image.used_bytes + image.overhead_bytes
            account.share.active[account] = None
            ledger.update(account)
    order(ledger, member, "restore")


def follow(ledger: Ledger, member: Member) -> None:
    """After the process has said what stage it is in."""
    for account in member.accounts.values():
        is_gone = member.stage == "lost" or (member.stage == "parked" and account.image)
        if is_gone and account in account.share.active:
            _leave(ledger, account)
        if account.image and member.stage not in ("leaving", "parked", "returning"):
            account.image, account.waking_bytes, account.touched_at = None, 0, ledger.now
            ledger.update(account)
        if account.share.frozen or account.share in ledger.borrowers:
            credit.collect(ledger, account.share)
    lifecycle.tidy(ledger, member.job)


def _leave(ledger: Ledger, account: Account) -> None:
    share = account.share
    for demand in [demand for demand in share.demands if demand.account is account]:
        demands.remove(ledger, demand, members.answer_away(demand.ticket, demand.awaits))
    ledger.note_peak(account)
    size_bytes = account.reading.used + account.fixed_bytes
    ledger.bury(share, account.member.process, size_bytes)
    share.charged_bytes += size_bytes
    account.granted_bytes = account.counted_bytes = account.overhead_bytes = account.waking_bytes = 0
    account.expected.clear()
    del share.active[account]
    ledger.update(account)


def end_lag(ledger: Ledger, job: Job) -> None:
    """What NVML goes on showing must not keep the job from waking, nor be charged to it twice."""
    for remains in parked.draining(job):
        if not ledger.before(remains.since + LAG_SECONDS):
            remains.share.card.unmanaged_bytes += remains.size_bytes
            ledger.shrink(remains, 0)
