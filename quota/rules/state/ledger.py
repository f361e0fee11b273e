"""The state of the rules, the sums in it, and what the current event has changed."""

from collections.abc import Iterator
from typing import TypeAlias

from gpuquota.quota import kinds
from gpuquota.quota.config import Config
from gpuquota.quota.messages import BrokerStatus, Event, EventKind, ReplyBody
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import Process, Reading, Rows, Tick
from gpuquota.quota.rules.state.model import (
    Account,
    BufferDemand,
    Card,
    Demand,
    Job,
    Member,
    PendingCommand,
    Quota,
    Remains,
    Share,
    SharedBuffer,
    User,
    Waiter,
)
from gpuquota.quota.rules.state.tuning import USAGE_HALF_LIFE_SECONDS
from gpuquota.quota.rules.state.turn import Turn
from gpuquota.quota.rules.state.undo import ScratchDict, ScratchList, Undoable
from gpuquota.quota.text import message

Stored: TypeAlias = "Card | User | Job | Member | SharedBuffer | Ledger"  # the last, for `last_id`


class Ledger(Undoable):
    def __init__(self, config: Config, rows: Rows, broker: BrokerStatus, epoch: float, salt: str) -> None:
        self.config = config
        self.rows = rows
        self.broker = broker
        self.epoch = epoch
        self.salt = salt
        self.now = 0.0
        self.deadline: float | None = None
        self.last_id = 0
        self.entered = 0  # jobs, under this broker
        self.only_uid: int | None = None  # see `HostFound`
        self.host_total_bytes = 0
        self.host_bytes = 0  # spilled there, by all jobs

        self.cards: dict[str, Card] = {}
        self.users: dict[int, User] = {}
        self.quotas: dict[str, Quota] = {}
        self.jobs: dict[str, Job] = {}
        self.by_token: dict[tuple[int, str, str], Job] = {}  # by uid, token and branch
        self.members: dict[str, Member] = {}
        self.watched: dict[Process, tuple[Job | Member, ...]] = {}
        self.queue: dict[Waiter, None] = {}
        self.commands: list[PendingCommand] = []
        self.buffers: dict[str, SharedBuffer] = {}
        self.buffer_demands: dict[BufferDemand, None] = {}
        self.borrowers: dict[Share, None] = {}  # admitted, and charged more than their promise
        self.short: dict[Share, None] = {}  # admitted, and promised less than their request
        self.demanding: dict[Share, None] = {}  # with demands
        self.paused: dict[Demand, None] = {}  # oldest first
        self.going_first: dict[Share, None] = {}
        self.holding: dict[Share, None] = {}  # with ballast
        self.reserving: dict[Job, None] = {}  # admitted, and owed their `Reserved`
        self.timed: dict[Job, None] = {}  # with a time limit
        self.parkable: dict[Job, None] = {}
        self.tended: dict[Job, None] = {}  # of those: parked, on their way, or owing an answer about it
        self.resting: dict[str, float] = {}  # until when a step that met a fault is left out

        # Of the current event.
        self.is_in_event = False
        self.turn = Turn(Tick(), self.now, epoch, [])
        self.unsettled = False  # something has happened that whoever waits should look at
        self.unsaved: dict[Stored, None] = ScratchDict()
        self.unwritten: dict[Account, None] = ScratchDict()
        self.unshown: dict[Share, None] = ScratchDict()
        self.moved: dict[Card, None] = ScratchDict()  # their available memory has changed
        self.to_sample: dict[Card, None] = ScratchDict()
        self.actions: list[do.Instruction] = ScratchList()
        self.answers: list[do.Instruction] = ScratchList()

    def begin_event(self, turn: Turn) -> None:
        """Each event sets these anew, so they need no undoing."""
        vars(self).update(turn=turn, is_in_event=True, now=turn.now, epoch=turn.epoch)

    def end_event(self) -> None:
        vars(self)["is_in_event"] = False
        for pending in (self.unsaved, self.unwritten, self.unshown, self.moved, self.to_sample):
            pending.clear()
        self.actions.clear()
        self.answers.clear()

    @property
    def host_budget_bytes(self) -> int:
        set_bytes = self.config.host_spill_bytes
        if set_bytes is None and any(kinds.INTEGRATED in card.traits for card in self.cards.values()):
            return 0  # the host's memory is the card's, and has been promised as that
        return self.host_total_bytes // 2 if set_bytes is None else set_bytes

    @property
    def parked_bytes(self) -> int:
        """In host memory, or on their way there or back."""
        accounts = (each for job in self.tended for share in job.shares.values() for each in share.accounts)
        return sum(account.image.size_bytes for account in accounts if account.image)

    def tend(self, job: Job) -> None:
        if job not in self.tended:
            self.tended[job] = None
        self.unsettled = True

    def wake(self, at: float) -> None:
        """Asks for a `Tick`. That forgets all such calls, so whoever still waits then asks again."""
        self.deadline = at if self.deadline is None else min(self.deadline, at)

    def before(self, deadline: float) -> bool:
        """Whether there is time left. If so, there will be a `Tick` when it is up."""
        if self.now < deadline:
            self.wake(deadline)
        return self.now < deadline

    def poll(self, card: Card) -> None:
        """Memory is expected back on the card: look now, and often for a while."""
        card.polling_since = self.now
        self.to_sample[card] = None

    def watch(self, process: Process, who: Job | Member) -> None:
        if process not in self.watched:
            self.actions.append(do.Watch(process))
        if who not in (others := self.watched.get(process, ())):
            self.watched[process] = (*others, who)

    def unwatch(self, process: Process, who: Job | Member) -> None:
        if others := tuple(each for each in self.watched.get(process, ()) if each is not who):
            self.watched[process] = others
        else:
            self.watched.pop(process, None)

    def publish(
        self, kind: EventKind, job: Job, text: str, card: Card | None = None, size_bytes: int | None = None
    ) -> Event:
        uuid = card.uuid if card else None
        event = Event(kind, self.epoch + self.now, text, job.id, job.name, job.user.name, uuid, size_bytes)
        self.actions.append(do.Publish(event))
        return event

    def tell_owner(self, job: Job, body: ReplyBody) -> None:
        if job.owner and job.owner.ticket is not None:
            self.answers.append(do.Respond(job.owner.ticket, body))

    def tell_job(self, job: Job, event: Event) -> bool:
        """For its stderr: through its owner, or else one of its shims. Returns whether anyone listens."""
        if job.owner and job.owner.ticket is not None:
            self.tell_owner(job, event)
            return True
        listeners = [member for member in job.members if member.connected and member.role == "cuda"]
        self.answers += [do.Notice(member.key, message(f"{event.message}.")) for member in listeners[:1]]
        return bool(listeners)

    def shares(self) -> Iterator[Share]:
        return (share for card in self.cards.values() for share in card.shares)

    def shares_of(self, quota: Quota) -> Iterator[Share]:
        return (share for share in self.shares() if quota in share.job.quotas)

    def shares_in(self, resource: Card | Quota) -> Iterator[Share]:
        return self.shares_of(resource) if isinstance(resource, Quota) else iter(resource.shares)

    # Sums.

    def update(self, account: Account) -> None:
        """Carries a change in an account's figures into the sums, the page and the store."""
        share = account.share
        charge_bytes = account.counted_bytes + account.fixed_bytes + account.waking_bytes
        in_row_bytes = account.granted_bytes if account.has_row else 0
        if (charge_bytes, in_row_bytes) != (account.charge_bytes, account.in_row_bytes):
            share.charged_bytes += charge_bytes - account.charge_bytes
            share.in_rows_bytes += in_row_bytes - account.in_row_bytes
            account.charge_bytes, account.in_row_bytes = charge_bytes, in_row_bytes
        self.unwritten[account] = self.unsaved[account.member] = None
        self.recount(share)

    def recount(self, share: Share) -> None:
        """Works out a share's claim again, after a change in its charge, promise or limit."""
        job, card = share.job, share.card
        self.unshown[share] = None
        _include(self.borrowers, share, share.admitted and share.charged_bytes > share.promised_bytes)
        _include(self.short, share, share.admitted and share.promised_bytes < share.request_bytes)
        _include(card.may_borrow, share, share.limit_bytes > share.request_bytes)
        change_bytes = max(share.promised_bytes, share.charged_bytes) - share.claim_bytes
        if not change_bytes:
            return
        job.byte_seconds, job.integrated_at = self.byte_seconds(job), self.now
        self._average(job.user)
        self.unsaved[job] = None
        share.claim_bytes += change_bytes
        for total in (card, job, job.user, share.reservation, *job.quotas):
            if total is not None:
                total.claimed_bytes += change_bytes
        self.moved[card] = None
        self.unsettled |= change_bytes < 0

    def charge_buffer(self, buffer: SharedBuffer, change_bytes: int) -> None:
        user = buffer.user
        self._average(user)
        user.claimed_bytes += change_bytes
        buffer.card.shared_bytes += change_bytes
        for quota in buffer.quotas:
            quota.claimed_bytes += change_bytes
        self.unsaved[buffer] = self.moved[buffer.card] = None
        self.unsettled = True

    def bury(self, share: Share, process: Process, size_bytes: int) -> None:
        """Notes what a dead process may still hold. The caller charges it to the share."""
        card, remains = share.card, Remains(share, process, size_bytes, self.now)
        share.remains.append(remains)
        card.remains.append(remains)
        self.unsaved[share.job] = None
        card.estimates = [estimate + size_bytes for estimate in card.estimates]
        self.poll(card)

    def shrink(self, remains: Remains, kept_bytes: int) -> None:
        """Refunds the rest to its share."""
        share = remains.share
        share.charged_bytes -= remains.size_bytes - kept_bytes
        remains.size_bytes = kept_bytes
        if not kept_bytes:
            share.remains.remove(remains)
            share.card.remains.remove(remains)
        self.unsaved[share.job] = None
        self.recount(share)

    def byte_seconds(self, job: Job) -> float:
        return job.byte_seconds + job.claimed_bytes * max(0.0, self.now - job.integrated_at)

    def average_bytes(self, user: User) -> float:
        weight: float = 0.5 ** (max(0.0, self.now - user.averaged_at) / USAGE_HALF_LIFE_SECONDS)
        return user.average_bytes * weight + user.claimed_bytes * (1 - weight)

    def _average(self, user: User) -> None:
        """Comes before each change in the user's claims."""
        user.average_bytes, user.averaged_at = self.average_bytes(user), self.now
        self.unsaved[user] = None

    # Reading the pages.

    def peek(self, account: Account) -> Reading:
        """An account's row, with nothing believed beyond its grant. A silent one is at its grant."""
        if not account.has_row:
            return Reading(account.counted_bytes)
        row = self.rows.read(account.member.key, account.share.card.uuid)
        is_same = row == account.reading
        if self.is_in_event:  # the metrics look between events too
            self.turn.rows.append(None if is_same else row)
        if is_same and row.used <= account.counted_bytes and not account.asked_bytes:
            return account.reading  # most rows, at most samples
        used = max(0, min(row.used - account.asked_bytes, account.counted_bytes))
        pooled = min(row.pooled, used)
        peak = max(account.reading.peak, min(row.peak, account.counted_bytes))
        parts = min(row.idle, used), min(row.cached, used), min(row.unseen, used)
        return Reading(used, peak, pooled, min(row.stranded, pooled), *parts)

    def read(self, account: Account) -> Reading:
        """As `peek`, and remembered."""
        if (reading := self.peek(account)) is not account.reading:
            account.reading = reading
        return reading

    def take_back(self, account: Account) -> int:
        """See `Rows.take_back`."""
        key, gpu = account.member.key, account.share.card.uuid
        held_bytes = self.rows.take_back(key, gpu, account.granted_bytes, account.asked_bytes)
        self.turn.taken_back.append((key, gpu, held_bytes))
        return held_bytes

    def note_peak(self, account: Account) -> None:
        """The row keeps its process's peak, but not the overhead that went with it."""
        self._raise_peak(account.share, self.read(account).peak + account.stated_overhead_bytes)

    def used_bytes(self, share: Share) -> int:
        """What counts against the limit now. Reads every row of the share, and notes the peak."""
        used_bytes, peak_bytes = share.use([self.read(account) for account in share.active])
        self._raise_peak(share, peak_bytes)
        return used_bytes

    def read_job(self, job: Job) -> Job:
        """As a sample would, for an answer about it: a peak that has been told must never be forgotten."""
        for share in job.shares.values():
            self.used_bytes(share)
        return job

    def _raise_peak(self, share: Share, peak_bytes: int) -> None:
        if peak_bytes > share.peak_bytes:
            share.peak_bytes, share.grew_at = peak_bytes, self.now
            self.unsaved[share.job] = None


def _include(shares: dict[Share, None], share: Share, included: bool) -> None:
    if included and share not in shares:
        shares[share] = None
    elif not included and share in shares:
        del shares[share]
