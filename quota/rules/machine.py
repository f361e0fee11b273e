"""The state machine: events in (inputs.py), instructions out (instructions.py), with time passed in.

An event first changes what it is about. If that may matter to anyone who waits, `settling.py` then
goes through all who do. A grant within a job's request does not, so its cost does not grow with the
number of jobs. Last, whatever has changed is turned into instructions. An event happens whole or not at all.
"""

from collections import deque

from gpuquota.quota import kinds
from gpuquota.quota.config import Config
from gpuquota.quota.devices import ambiguity, find_card
from gpuquota.quota.errors import Error
from gpuquota.quota.messages import BrokerStatus, Failure, Status
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules import samples, settling
from gpuquota.quota.rules.jobs import joining, members, needs, placing, unmanaged
from gpuquota.quota.rules.memory import buffers, credit, hold, pressure, spill
from gpuquota.quota.rules.parking import reports, tending, verdict
from gpuquota.quota.rules.records import restoring, saving
from gpuquota.quota.rules.requests import dispatch, report
from gpuquota.quota.rules.state import entries, parked, room, undo
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.model import Card, Reservation
from gpuquota.quota.rules.state.tuning import FEW_BORROWERS, KEPT_TURNS, RESTORE_MARGIN_BYTES
from gpuquota.quota.rules.state.turn import Turn
from gpuquota.quota.text import message, printable, quoted


class Fault(Exception):
    """The rules raised `error`, and the event was taken back. `recovery.py` knows what to do next."""

    def __init__(self, error: Exception, turn: Turn) -> None:
        super().__init__(repr(error))
        self.error, self.turn = error, turn


class Rules:
    """`now` is a clock that never goes back and is the same for every broker until the machine restarts.

    `epoch + now` is the time of day. `salt` is random, so that no two brokers make the same job key.
    """

    def __init__(self, config: Config, rows: on.Rows, broker: BrokerStatus, epoch: float, salt: str) -> None:
        self.epoch = epoch
        self.turns: deque[Turn] = deque(maxlen=KEPT_TURNS)
        self.ledger = Ledger(config, rows, broker, epoch, salt)

    @property
    def config(self) -> Config:
        return self.ledger.config

    @property
    def deadline(self) -> float | None:
        """When to send `Tick`."""
        return self.ledger.deadline

    @property
    def idle(self) -> bool:
        return not (self.ledger.jobs or self.ledger.commands or self.ledger.buffers)

    def status(self) -> Status:
        """As of the last samples, and with nobody's arguments."""
        return report.status(self.ledger, uid=-1, is_admin=False)

    def job_id(self, key: str) -> str | None:
        return getattr(self.ledger.jobs.get(key), "id", None)

    def spare_bytes(self, gpu: str, is_for_waiters: bool = False) -> int:
        """What the broker may take: promised to nobody, headroom included, and not waited for.

        The self-test of parking is for those who wait.
        """
        card = self.ledger.cards.get(gpu)
        if card is None or (card.contested and not is_for_waiters) or card.problem:
            return 0
        waking = (each for job in parked.waking_on(self.ledger, card) for each in job.shares[gpu].accounts)
        margin_bytes = RESTORE_MARGIN_BYTES * sum(account.image is not None for account in waking)
        return max(0, card.available_bytes + max(0, card.headroom_bytes - card.broker_bytes - margin_bytes))

    def parks_on(self, gpu: str) -> bool:
        """Whether a job that has the card, or had it, is parked or may be."""
        return any(gpu in job.shares for job in self.ledger.parkable)

    def is_away(self, member: str) -> bool:
        """Whether its memory is off the cards or on its way, so that NVML's figures say nothing of it."""
        known = self.ledger.members.get(member)
        return bool(known and known.is_away)

    def spilled_bytes(self, member: str, gpu: str) -> int:
        """What the member has on this card as a guest, beside what its row there says."""
        known = self.ledger.members.get(member)
        return known.guests[gpu].counted_bytes if known and gpu in known.guests else 0

    def mapped_buffers(self, process: on.Process, gpu: str) -> dict[str, int]:
        """The sizes of the shared buffers that a process uses, by key. None of them is its to pay for."""
        return buffers.mapped_sizes(self.ledger, process, self.ledger.cards[gpu])

    def silent_buffer_bytes(self, process: on.Process, gpu: str) -> int:
        """The most that a process has in buffers of its own, of which it has yet to tell this broker."""
        accounts = members.accounts_of(self.ledger, process, self.ledger.cards[gpu], "buffers")
        return sum(account.counted_bytes for account in accounts if account.is_silent)

    def shared_bytes(self, gpu: str) -> int:
        return buffers.settled_bytes(self.ledger.cards[gpu])

    def lingering(self, gpu: str, now: float) -> list[on.Lingering]:
        return samples.lingering(self.ledger.cards[gpu], now)

    def least_context_bytes(self, gpu: str) -> int:
        return self.ledger.cards[gpu].context_bytes or 0

    def handle(self, event: on.Input, now: float) -> list[do.Instruction]:
        """Raises Fault."""
        ledger, turn = self.ledger, Turn(event, now, self.epoch, undo.begin())
        try:
            ledger.begin_event(turn)
            try:
                _apply(ledger, event)
            except Error as error:
                _refuse(ledger, event, error)
            settling.settle(ledger)
            instructions = self._instructions()
        except Exception as error:
            undo.revert(turn.changes)
            raise Fault(error, turn) from error
        finally:
            undo.end()
            ledger.end_event()
        self.turns.append(turn)
        return instructions

    def _instructions(self) -> list[do.Instruction]:
        ledger = self.ledger
        out: list[do.Instruction] = [saving.save(ledger, thing) for thing in ledger.unsaved]
        for card in ledger.moved:
            if len(card.may_borrow) <= FEW_BORROWERS:
                ledger.unshown |= card.may_borrow
        for share in ledger.unshown:
            if share.is_guest:
                continue
            if share.accounts and (figures := credit.page_figures(share)) != share.shown:
                share.shown = figures
                out.append(do.ShowShare(share.job.key, share.card.uuid, *figures))
        for account in ledger.unwritten:
            if account.has_row and (grant := account.row_figures) != account.written:
                account.written = grant
                out.append(do.Grant(account.member.key, account.share.card.uuid, *grant))
        out += ledger.actions
        out += [do.Sample(card.uuid) for card in ledger.to_sample]
        out += ledger.answers
        return out


def _apply(ledger: Ledger, event: on.Input) -> None:
    match event:
        case on.WantCredit() | on.WantContext():
            members.want(ledger, event)
        case on.Measured():
            members.measured(ledger, event)
        case on.WantSpill():
            spill.want(ledger, event)
        case on.Hello():
            joining.hello(ledger, event)
        case on.Place():
            placing.place(ledger, event)
        case on.Unplace():
            placing.withdraw(ledger, event)
        case on.Open():
            members.open_row(ledger, event)
            reports.opened(ledger, event)
        case on.Trimmed():
            members.trimmed(ledger, event)
        case on.Relieving():
            pressure.relieving(ledger, event)
        case on.Disconnected():
            members.disconnected(ledger, event)
        case on.Died():
            verdict.died(ledger, event)
            members.died(ledger, event)
        case on.Control():
            dispatch.request(ledger, event)
        case on.WantBuffer() | on.HaveBuffer() | on.LeaveBuffer() | on.BufferMade() | on.BufferDropped():
            buffers.handle(ledger, event)
        case on.Parking() | on.Weighed() | on.RoomProved() | on.ParkingTested():
            tending.handle(ledger, event)
        case on.WantRoom():
            hold.want_room(ledger, event)
        case on.Held():
            hold.held(ledger, event)
        case on.Tick():
            ledger.deadline, ledger.unsettled = None, True
        case on.Faulted():
            settling.give_up(ledger, event)
        case on.Restore():
            restoring.restore(ledger, event)
            _warn_of_homeless(ledger)
        case on.Remember():
            for record in event.jobs:
                needs.learn(ledger, record)
                ledger.last_id = max(ledger.last_id, int(record.id))
            ledger.unsaved[ledger] = None
        case on.Configure():
            _configure(ledger, event.config)
            _warn_of_homeless(ledger)
        case on.HostFound():
            ledger.host_total_bytes, ledger.only_uid = event.total_bytes, event.only_uid
        case on.CardFound():
            _add_card(ledger, event)
        case _ if event.gpu in ledger.cards:
            _apply_to_card(ledger, ledger.cards[event.gpu], event)


def _apply_to_card(
    ledger: Ledger, card: Card, event: on.Sampled | on.SampleFailed | on.BrokerUse | on.SelfTested
) -> None:
    match event:
        case on.Sampled():
            samples.sampled(ledger, card, event)
        case on.SampleFailed():
            samples.failed(ledger, card, event)
        case on.BrokerUse():
            card.broker_bytes, card.broker_can_leave, card.evicting = event.size_bytes, event.can_leave, False
            ledger.moved[card], ledger.unsettled = None, True
        case _:
            card.self_test, card.self_test_detail = event.outcome, event.detail and printable(event.detail)


def _refuse(ledger: Ledger, event: on.Input, error: Error) -> None:
    if isinstance(event, on.Control):
        ledger.answers.append(do.Respond(event.ticket, Failure.of(error)))
    elif (ticket := getattr(event, "ticket", None)) is not None:
        ledger.answers.append(do.Refuse(ticket, message(str(error))))


def _add_card(ledger: Ledger, event: on.CardFound) -> None:
    card = ledger.cards.setdefault(event.gpu, Card(event.gpu, 0, "", 0, 0))
    card.index, card.name, card.unreachable = event.index, printable(event.name), event.unreachable
    card.total_bytes, card.usable_bytes = event.total_bytes, event.total_bytes - event.reserved_bytes
    card.traits = event.traits
    if trait := kinds.refusal(card.traits):
        card.problem = trait.meaning
    if card.broker_bytes and kinds.why_no_pools(card.traits):
        ledger.actions.append(do.Evict(card.uuid))
    _configure(ledger, ledger.config)


def _configure(ledger: Ledger, config: Config) -> None:
    """Admitted jobs keep their promises under any config. What they borrow may be asked back."""
    ledger.config = config
    for card in ledger.cards.values():
        card.set_headroom_bytes, card.reservations = config.headroom_bytes, {}
        ledger.moved[card] = None
    for wanted in config.reservations:
        if home := find_card(ledger.cards.values(), wanted.device):
            home.reservations[wanted.user, wanted.name] = Reservation(
                min(wanted.request.of(home.capacity_bytes), home.capacity_bytes)
            )
    ledger.quotas = {}
    for buffer in ledger.buffers.values():
        buffer.quotas = entries.quotas_of(ledger, buffer)
        for quota in buffer.quotas:
            quota.claimed_bytes += buffer.size_bytes
    for job in ledger.jobs.values():
        job.quotas, job.idle_reported = entries.quotas_of(ledger, job), False
        for quota in job.quotas:
            quota.claimed_bytes += job.claimed_bytes
        for share in job.shares.values():
            share.reservation = room.reservation_of(job, share.card)
            if share.reservation:
                share.reservation.claimed_bytes += share.claim_bytes
    unmanaged.count(ledger)
    ledger.unsettled = True


def _warn_of_homeless(ledger: Ledger) -> None:
    """Only once all cards are known."""
    cards = ledger.cards.values()
    for wanted in ledger.config.reservations:
        if not find_card(cards, wanted.device):
            cause = f"there is no GPU {quoted(wanted.device)}{ambiguity(cards, wanted.device)}"
            ledger.actions.append(do.Log(f"reservation {quoted(wanted.name)} has no effect: {cause}"))
