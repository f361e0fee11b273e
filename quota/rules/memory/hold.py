"""`--hold`: ballast keeps the unused part of a request on the card, out of an unmanaged neighbour's reach."""

from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Held
from gpuquota.quota.rules.state import room
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import BallastState, Share
from gpuquota.quota.rules.state.tuning import BALLAST_RETRY_SECONDS, BALLAST_SECONDS


def begin(ledger: Ledger, share: Share) -> None:
    share.ballast = BallastState()
    ledger.holding[share] = None
    ledger.unsettled = True


def end(ledger: Ledger, share: Share) -> None:
    if share.ballast:
        _ask(ledger, share, share.ballast, 0)
        share.ballast = None
        del ledger.holding[share]


def is_moving(ledger: Ledger, share: Share) -> bool:
    ballast = share.ballast
    return bool(ballast and ballast.unanswered and ledger.before(ballast.asked_at + BALLAST_SECONDS))


def makes_way(ledger: Ledger, share: Share, more_bytes: int) -> bool:
    """Whether the card has room for the job to grow. If not, it will have once `Held` comes."""
    if ballast := share.ballast:
        target_bytes = max(0, share.promised_bytes - share.charged_bytes - ballast.lost_bytes - more_bytes)
        if ballast.asked_bytes > target_bytes:
            _ask(ledger, share, ballast, target_bytes)
    return not is_moving(ledger, share)


def adjust(ledger: Ledger) -> None:
    for share in ledger.holding:
        ballast = share.ballast
        assert ballast
        if share.demands or is_moving(ledger, share):
            continue
        # On a card that is still short, growing would take what the job has just been granted.
        is_due = ballast.lost_bytes and ledger.now >= ballast.asked_at + BALLAST_RETRY_SECONDS
        retry = is_due and room.on_card(share.job, share.card) >= 0
        ballast.lost_bytes = 0 if retry else ballast.lost_bytes
        target_bytes = max(0, share.promised_bytes - share.charged_bytes - ballast.lost_bytes)
        if target_bytes != ballast.asked_bytes or retry:
            _ask(ledger, share, ballast, target_bytes)


def held(ledger: Ledger, event: Held) -> None:
    job = ledger.jobs.get(event.job)
    share = job.shares.get(event.gpu) if job else None
    if share and (ballast := share.ballast):
        ballast.unanswered = max(0, ballast.unanswered - 1)
        ballast.size_bytes, ballast.problem = event.size_bytes, event.problem
        if event.problem and not ballast.unanswered:
            ballast.lost_bytes += max(0, ballast.asked_bytes - event.size_bytes)
            ballast.asked_bytes = event.size_bytes
        ledger.unsettled = True


def _ask(ledger: Ledger, share: Share, ballast: BallastState, size_bytes: int) -> None:
    ballast.asked_bytes, ballast.asked_at = size_bytes, ledger.now
    ballast.unanswered += 1
    ledger.actions.append(do.Ballast(share.job.key, share.card.uuid, size_bytes))
