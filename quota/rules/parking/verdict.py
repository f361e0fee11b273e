"""Whether a driver may park jobs at all: its self-test, and any failure in use."""

from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV

from gpuquota.quota import kinds
from gpuquota.quota.messages import Event
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.state import wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import NEVER, Job, Member
from gpuquota.quota.rules.state.tuning import FRESH_SAMPLE_SECONDS, GIVE_BACK_SECONDS
from gpuquota.quota.text import printable

_CRASHES = {each.value: each.name for each in (SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV)}


def ask_for_tests(ledger: Ledger) -> None:
    for card in ledger.cards.values():
        is_due = card.park_test == "untested" and ledger.now >= card.park_test_asked_at + FRESH_SAMPLE_SECONDS
        is_due = is_due and not kinds.why_no_parking(card.traits)
        if is_due and any(share.admitted and share.job.parking for share in card.shares):
            card.park_test_asked_at = ledger.now
            ledger.actions.append(do.TestParking(card.uuid))


def tested(ledger: Ledger, event: on.ParkingTested) -> None:
    if not (card := ledger.cards.get(event.gpu)):
        return
    is_news = event.outcome == "failed" and card.park_test == "running"
    card.park_test, card.park_test_detail = event.outcome, event.detail and printable(event.detail)
    ledger.unsettled = True
    if is_news:
        text = f"parking is off on GPU {card.index}, where its self-test failed: {card.park_test_detail}"
        ledger.actions.append(
            do.Publish(Event("parking_off", ledger.epoch + ledger.now, text, uuid=card.uuid))
        )


def fail(ledger: Ledger, job: Job, what: str) -> None:
    """One driver serves all the cards. Jobs that are parked already are still woken."""
    cause = f"it failed for {wording.named_with_user(job)}: {what}"
    if all(card.park_test == "failed" for card in ledger.cards.values()):
        ledger.actions.append(do.Log(f"parking is off already, and {cause}"))
        return
    for card in ledger.cards.values():
        card.park_test, card.park_test_detail = "failed", cause
    ledger.actions.append(do.EndParking(cause))
    ledger.tell_job(job, ledger.publish("parking_off", job, f"parking is off for this driver, as {cause}"))
    ledger.unsettled = True


def died(ledger: Ledger, event: on.Died) -> None:
    """A crash inside one of the driver's steps is a failure. A kill is not."""
    for member in [who for who in ledger.watched.get(event.process, ()) if isinstance(who, Member)]:
        if member.job.parking and _is_in_driver(member):
            member.job.parking.died_in_a_step_at = ledger.now if event.signal is None else NEVER
            _judge(ledger, member.job, event.signal)


def exited(ledger: Ledger, job: Job) -> None:
    """`run` knows what ended its command, where the broker could not see that."""
    has_died = job.parking and ledger.now < job.parking.died_in_a_step_at + GIVE_BACK_SECONDS
    if has_died or any(map(_is_in_driver, job.members)):
        status = job.exit_status or 0
        _judge(ledger, job, -status if status < 0 else status - 128)  # as a shell passes it on


def _is_in_driver(member: Member) -> bool:
    return member.stage in ("locking", "locked", "leaving", "returning")


def _judge(ledger: Ledger, job: Job, signal: int | None) -> None:
    if signal in _CRASHES:
        fail(ledger, job, f"a process was ended by {_CRASHES[signal]} in one of the driver's steps")
