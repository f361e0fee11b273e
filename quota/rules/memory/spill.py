"""Memory that a job keeps away from its GPU, once its share there is spent.

A process asks before each block and reports after each free, always as its total in one place, so a
message may be repeated. Nobody waits: what does not fit now is denied.

On a peer the job is a *guest*: it has a share there with no promise, so it takes only what nobody has
been promised, and counts against quotas and comes back after a death as any share does. Its accounts
have no rows, so each counts at its grant. On the host there is one budget for the whole machine.
"""

from gpuquota.quota.errors import NoSuchJob
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import HOST, WantSpill
from gpuquota.quota.rules.memory import credit, pressure, unstored
from gpuquota.quota.rules.state import room, wording
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Account, Card, Job, Member, Share
from gpuquota.quota.rules.state.tuning import PRESS_AGAIN_SECONDS
from gpuquota.quota.sizes import format_bytes as fmt


def want(ledger: Ledger, event: WantSpill) -> None:
    member = ledger.members.get(event.member)
    account = member.accounts.get(event.gpu) if member else None
    if member is None or account is None or member.role != "cuda":
        raise NoSuchJob("this process has not opened that GPU")
    if event.place == event.gpu or (event.place != HOST and event.place not in ledger.cards):
        ledger.answers.append(do.Deny(event.ticket, "", 0, 0, False))
        return
    before_bytes = member.spilled.get((event.gpu, event.place), 0)
    more_bytes = event.total_bytes - before_bytes
    if more_bytes > 0 and event.held:
        more_bytes = _believe(ledger, member.job, event.place, more_bytes)
    elif more_bytes > 0:
        room_bytes, obstacle = _room(ledger, account.share, event.place, more_bytes)
        if more_bytes > room_bytes:
            account.spill_obstacles[event.place] = obstacle
            ledger.answers.append(do.Deny(event.ticket, "", max(0, room_bytes), 0, False))
            return
        account.spill_obstacles.clear()
    record(ledger, member, event.gpu, event.place, before_bytes + more_bytes)
    ledger.answers.append(do.Allow(event.ticket))


def record(ledger: Ledger, member: Member, gpu: str, place: str, total_bytes: int) -> None:
    """Sets what the member has spilled from one GPU to one place."""
    change_bytes = total_bytes - member.spilled.pop((gpu, place), 0)
    if total_bytes:
        member.spilled[gpu, place] = total_bytes
    ledger.unsaved[member] = None
    if place == HOST:
        member.job.host_bytes += change_bytes
        ledger.host_bytes += change_bytes
        return
    card = ledger.cards[place]
    share = guest_share(member.job, card)
    account = member.guests.setdefault(place, Account(member, share))
    account.counted_bytes += change_bytes
    share.accounts[account] = share.active[account] = None
    if not account.counted_bytes:
        del share.active[account]
    ledger.update(account)
    card.spilled_at = ledger.now
    card.unspilled_bytes += max(0, -change_bytes)


def guest_share(job: Job, card: Card) -> Share:
    if card.uuid not in job.guests:
        share = job.guests[card.uuid] = Share(job, card, 0, 0, is_guest=True)
        card.shares[share] = None
    return job.guests[card.uuid]


def forget(ledger: Ledger, member: Member) -> None:
    """For one that has ended. What it had on peers stays charged until their cards have it back."""
    for gpu, place in list(member.spilled):
        if place == HOST:
            record(ledger, member, gpu, HOST, 0)


def squeeze(ledger: Ledger) -> None:
    """Guests are asked to give back when a job waits for their card: a cache may hold spilled blocks."""
    for card in [card for card in ledger.cards.values() if card.contested]:
        for share in [share for share in card.shares if share.is_guest and share.active]:
            if not ledger.before(share.pressed_at + PRESS_AGAIN_SECONDS):
                share.pressed_at = ledger.now
                cause = f"it has spilled that to GPU {card.index}, which another job waits for"
                for home in [home for home in share.job.shares.values() if home.admitted]:
                    pressure.ask(ledger, home, share.charged_bytes, cause)
                ledger.poll(card)


def choose_peers(job: Job, visible: list[Card]) -> list[Card]:
    """For `run` to show. As few as will hold the spill, since a program may use any GPU that it sees."""
    own = [job.shares[uuid].card for uuid in job.reserved_gpus]
    reachable = [
        card
        for card in visible
        if card not in own and not card.problem and any(card.uuid not in home.unreachable for home in own)
    ]
    peers: list[Card] = []
    lack_bytes = job.options.spill.peer_bytes
    for card in sorted(reachable, key=lambda card: -card.available_bytes):
        if lack_bytes > 0 and (card.available_bytes > 0 or not peers):
            peers.append(card)
            lack_bytes -= card.available_bytes
    return peers


def _cap_bytes(job: Job, place: str) -> int:
    return job.options.spill.host_bytes if place == HOST else job.options.spill.peer_bytes


def _spent_bytes(job: Job, place: str) -> int:
    return job.host_bytes if place == HOST else sum(share.charged_bytes for share in job.guests.values())


def _room(ledger: Ledger, home: Share, place: str, more_bytes: int) -> tuple[int, str]:
    """How much more the job could have in a place, and what sets that bound."""
    job, tier = home.job, "host" if place == HOST else "peer"
    cap_bytes, spent_bytes = _cap_bytes(job, place), _spent_bytes(job, place)
    if not (cap_bytes and home.admitted):
        return 0, ""
    capped = cap_bytes - spent_bytes, f"it has spilled {fmt(spent_bytes)} of its {fmt(cap_bytes)} {tier} cap"
    if place == HOST:
        budget_bytes = ledger.host_budget_bytes
        text = f"jobs have spilled {fmt(ledger.host_bytes)} of this machine's {fmt(budget_bytes)} host budget"
        parked_bytes = ledger.parked_bytes
        text += f", and {fmt(parked_bytes)} is parked there" if parked_bytes else ""
        return min(capped, (budget_bytes - ledger.host_bytes - parked_bytes, text))
    share = guest_share(job, ledger.cards[place])
    if _lendable_bytes(share) < min(more_bytes, capped[0]):
        credit.collect_borrowed(ledger)
    lendable_bytes = _lendable_bytes(share)
    if lendable_bytes >= capped[0] or lendable_bytes >= more_bytes:
        return min(capped[0], lendable_bytes), capped[1]
    if share.card.contested:
        return 0, f"another job waits for GPU {share.card.index}"
    return lendable_bytes, wording.cannot_borrow(share, more_bytes)


def _lendable_bytes(share: Share) -> int:
    if share.card.problem or not room.may_borrow(share):
        return 0
    return min(share.card.available_bytes, room.in_quotas(share.job))


def _believe(ledger: Ledger, job: Job, place: str, more_bytes: int) -> int:
    """More than was stored means that the store was lost."""
    more_bytes = min(more_bytes, max(0, _cap_bytes(job, place) - _spent_bytes(job, place)))
    if place == HOST:
        return more_bytes
    card = ledger.cards[place]
    return unstored.believe(ledger, card, more_bytes, min(card.available_bytes, room.in_quotas(job)))
