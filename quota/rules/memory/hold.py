"""`--hold`: ballast keeps the unused part of a request on the card, out of an unmanaged neighbour's reach.

It shrinks before each grant. A call with no size, such as loading a module, has no grant: when the driver
refuses one, its process asks for *room*, tries again, is measured, and then gives the room up.
"""

from gpuquota.quota.errors import NoSuchJob
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Held, WantRoom
from gpuquota.quota.rules.state import room
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, BallastState, Share
from gpuquota.quota.rules.state.tuning import BALLAST_RETRY_SECONDS, BALLAST_SECONDS


def begin(ledger: Ledger, share: Share) -> None:
    share.ballast = BallastState()
    ledger.holding[share] = None
    ledger.unsettled = True


def end(ledger: Ledger, share: Share) -> None:
    if share.ballast:
        _ask(ledger, share, share.ballast, 0)
        _answer(ledger, share.ballast)
        share.ballast = None
        del ledger.holding[share]


def is_moving(ledger: Ledger, share: Share) -> bool:
    ballast = share.ballast
    return bool(ballast and ballast.unanswered and ledger.before(ballast.asked_at + BALLAST_SECONDS))


def makes_way(ledger: Ledger, share: Share, more_bytes: int) -> bool:
    """Whether the card has room for the job to grow. If not, it will have once `Held` comes."""
    if ballast := share.ballast:
        target_bytes = max(0, _unused_bytes(share, ballast) - sum(ballast.room.values()) - more_bytes)
        if ballast.asked_bytes > target_bytes:
            _ask(ledger, share, ballast, target_bytes)
    return not is_moving(ledger, share)


def want_room(ledger: Ledger, event: WantRoom) -> None:
    member = ledger.members.get(event.member)
    account = member.accounts.get(event.gpu) if member else None
    if account is None:
        raise NoSuchJob("this process has not opened that GPU")
    if (ballast := account.share.ballast) is None:
        return ledger.answers.append(do.Deny(event.ticket, "", 0, 0, False))
    ballast.room[account], ballast.waiting[event.ticket] = event.size_bytes, account
    ledger.unsettled = True


def adjust(ledger: Ledger) -> None:
    for share in ledger.holding:
        ballast = share.ballast
        assert ballast
        for account, size_bytes in list(ballast.room.items()):
            if not (size_bytes and _can_hear(account)):
                del ballast.room[account]
        if ballast.room and ballast.waiting:
            makes_way(ledger, share, 0)
        # While there is room, a measurement may charge what was put in it, and that is no cause to move.
        elif not (ballast.room or _is_about_to_grow(share) or is_moving(ledger, share)):
            _follow(ledger, share, ballast)
        if not is_moving(ledger, share):
            _answer(ledger, ballast)


def _is_about_to_grow(share: Share) -> bool:
    return any(not demand.is_paused for demand in share.demands)


def _can_hear(account: Account) -> bool:
    return account.member.connected and account in account.share.accounts


def _answer(ledger: Ledger, ballast: BallastState) -> None:
    has_more = ballast.asked_bytes and not ballast.unanswered  # a holder that hangs has nothing to give
    for ticket, account in list(ballast.waiting.items()):
        del ballast.waiting[ticket]
        if _can_hear(account):
            ledger.answers.append(do.Allow(ticket) if has_more else do.Deny(ticket, "", 0, 0, False))


def _unused_bytes(share: Share, ballast: BallastState) -> int:
    return max(0, share.promised_bytes - share.charged_bytes - ballast.lost_bytes)


def _follow(ledger: Ledger, share: Share, ballast: BallastState) -> None:
    # On a card that is still short, growing would take what the job has just been granted.
    is_due = ballast.lost_bytes and ledger.now >= ballast.asked_at + BALLAST_RETRY_SECONDS
    retry = is_due and room.on_card(share.job, share.card) >= 0
    ballast.lost_bytes = 0 if retry else ballast.lost_bytes
    if (target_bytes := _unused_bytes(share, ballast)) != ballast.asked_bytes or retry:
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
