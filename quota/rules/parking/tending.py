"""Takes each job that is parked, or on its way, as far as it can go now."""

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.parking import images, leaving, reports, verdict, waking
from gpuquota.quota.rules.state import parked
from gpuquota.quota.rules.state.ledger import Ledger


def handle(ledger: Ledger, event: on.ParkingInput) -> None:
    match event:
        case on.Parking():
            reports.reported(ledger, event)
        case on.Weighed():
            leaving.weighed(ledger, event)
        case on.RoomProved():
            waking.proved(ledger, event)
        case _:
            verdict.tested(ledger, event)


def run(ledger: Ledger) -> None:
    if ledger.parkable:
        verdict.ask_for_tests(ledger)
    for job in list(ledger.tended):
        ledger.turn.serving, parking = job.key, parked.of(job)
        if ledger.before(parking.rests_until):
            continue
        images.end_lag(ledger, job)
        if parking.attempt:
            leaving.advance(ledger, job, parking.attempt)
        if not parking.attempt:
            waking.advance(ledger, job)
        if not (parked.is_held_up(job) or job.is_parked or parking.attempt or parking.callers or job.waiters):
            del ledger.tended[job]
