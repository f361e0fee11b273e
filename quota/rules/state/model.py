"""What the rules remember. Sums are kept by `ledger.py`, so that no grant has to add anything up.

    Job ── Member       one process, in one way: its CUDA calls, its buffers, or only looking
     │       │
    Share ── Account    a job on a card; a member on a card
     │
    Card

A share is *charged* its accounts' credit and overhead, and what its dead left behind. Its *claim* is
the larger of that and its promise. Claims are what count against a card and against quotas.
Dicts with no values are sets that keep their order, so that a history always replays the same way.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuquota.quota import kinds
from gpuquota.quota.messages import Claim
from gpuquota.quota.options import Options
from gpuquota.quota.rules.inputs import Process, Reading, Seen, Stage, Ticket, WantBuffer
from gpuquota.quota.rules.state.parking import Image, Parking, Standing
from gpuquota.quota.rules.state.phases import Phase
from gpuquota.quota.rules.state.tuning import (
    CONTEXT_GUESS_BYTES,
    HEADROOM_BEYOND_CONTEXT_BYTES,
    HOST_HEADROOM_PARTS,
)
from gpuquota.quota.rules.state.undo import Undoable

NEVER = float("-inf")
Role = Literal["cuda", "buffers", "observer", "uncapped"]


@dataclass(slots=True, eq=False)
class Card(Undoable):
    uuid: str
    index: int
    name: str
    total_bytes: int
    usable_bytes: int  # without the driver's reserve
    set_headroom_bytes: int | None = None
    context_bytes: int | None = None  # the least that a context was measured to cost
    self_test: Literal["untested", "running", "passed", "failed"] = "untested"
    self_test_detail: str | None = None
    park_test: Literal["untested", "running", "passed", "failed"] = "untested"
    park_test_detail: str | None = None
    park_test_asked_at: float = NEVER
    unreachable: frozenset[str] = frozenset()
    traits: kinds.Traits = frozenset()

    claimed_bytes: int = 0
    shares: dict[Share, None] = field(default_factory=dict)
    may_borrow: dict[Share, None] = field(default_factory=dict)  # those whose limit is above their promise
    reservations: dict[tuple[str, str], Reservation] = field(default_factory=dict)  # by user and job name
    remains: list[Remains] = field(default_factory=list)  # oldest first
    contested: bool = False  # a job waits for it
    guard: Waiter | None = None  # the first such
    buffers: dict[SharedBuffer, None] = field(default_factory=dict)
    shared_bytes: int = 0  # their sizes, which are in no share's claim

    broker_bytes: int = 0
    broker_can_leave: bool = True
    evicting: bool = False

    problem: str | None = "it has not been read yet"
    sampled_at: float = NEVER
    used_bytes: int | None = None
    utilization: int | None = None
    unmanaged_bytes: int = 0
    unlisted_bytes: int = 0  # of unmanaged: what NVML puts down to no process that can be seen from here
    twice_bytes: int = 0  # see `outsiders.without_imports`
    estimates: list[int] = field(default_factory=list)  # see `samples._unexplained_bytes`
    doubted_since: float | None = None  # see `samples._allow_for_doubt`
    spilled_at: float = NEVER  # when what guests have here last changed
    unspilled_bytes: int = 0  # what they have freed since the last sample
    unmanaged: dict[int, Unmanaged] = field(default_factory=dict)
    polling_since: float = NEVER
    poll_at: float | None = None

    @property
    def headroom_bytes(self) -> int:
        # It only ever shrinks, or the fourth job of 25% might not fit.
        return self.headroom_for(min(self.context_bytes or CONTEXT_GUESS_BYTES, CONTEXT_GUESS_BYTES))

    def headroom_for(self, context_bytes: int) -> int:
        if self.set_headroom_bytes is not None:
            return self.set_headroom_bytes
        host_bytes = self.total_bytes // HOST_HEADROOM_PARTS if kinds.INTEGRATED in self.traits else 0
        return max(context_bytes + HEADROOM_BEYOND_CONTEXT_BYTES, host_bytes)

    @property
    def is_exclusive(self) -> bool:
        return kinds.EXCLUSIVE in self.traits

    @property
    def likely_context_bytes(self) -> int:
        return self.context_bytes or CONTEXT_GUESS_BYTES

    @property
    def capacity_bytes(self) -> int:
        return max(0, self.usable_bytes - self.headroom_bytes)

    @property
    def reserved_bytes(self) -> int:
        return sum(reservation.unused_bytes for reservation in self.reservations.values())

    @property
    def holder_excess_bytes(self) -> int:
        """The part of the broker's own use that the headroom does not absorb."""
        return max(0, self.broker_bytes - self.headroom_bytes)

    @property
    def evictable_bytes(self) -> int:
        return self.holder_excess_bytes if self.broker_can_leave else 0

    @property
    def available_bytes(self) -> int:
        """Below zero when memory that cannot be refused has eaten into promises."""
        taken_bytes = self.claimed_bytes + self.shared_bytes + self.reserved_bytes + self.unmanaged_bytes
        return self.capacity_bytes - taken_bytes - self.holder_excess_bytes


@dataclass(slots=True, eq=False)
class Reservation(Undoable):
    """One of the config's, on its card."""

    size_bytes: int
    claimed_bytes: int = 0

    @property
    def unused_bytes(self) -> int:
        return max(0, self.size_bytes - self.claimed_bytes)


@dataclass(slots=True, eq=False)
class Quota(Undoable):
    """A user's, a group's or a namespace's quota."""

    label: str
    size_bytes: int
    claimed_bytes: int = 0
    unmanaged_bytes: int = 0
    contested: bool = False  # a job waits for it
    guard: Waiter | None = None  # the first such

    @property
    def available_bytes(self) -> int:
        return self.size_bytes - self.claimed_bytes - self.unmanaged_bytes


@dataclass(slots=True, eq=False)
class User(Undoable):
    uid: int
    name: str
    claimed_bytes: int = 0
    average_bytes: float = 0.0  # a moving average of `claimed_bytes`, as of `averaged_at`
    averaged_at: float = 0.0
    jobs: dict[Job, None] = field(default_factory=dict)
    names: dict[str, int] = field(default_factory=dict)  # how many of its jobs have each
    member_count: int = 0
    unmanaged_bytes: int = 0
    needs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the latest peaks, by command
    buffers: dict[SharedBuffer, None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Owner(Undoable):
    """Who has reserved a job, until they let go. One with no process keeps it until a `Release` or `Stop`."""

    process: Process | None
    runs_command: bool = False
    ticket: Ticket | None = None  # of the latest `Reserve`. A new broker has none until that is sent again
    answered: bool = False  # that ticket has had its final answer
    visible: str | None = None  # the cards that the job may be shown to spill to
    asked_auto: bool = False  # its children inherit the word: as `max`, one with no request would lock a card
    gives_back: bool = False  # it runs a command on pressure

    def speaks_through(self, process: Process) -> bool:
        """For a process of the job's user that has its token."""
        return self.process in (None, process)


@dataclass(slots=True, eq=False)
class Job(Undoable):
    key: str
    id: str
    user: User
    groups: tuple[str, ...]
    token: str
    options: Options
    command: str
    submitted_at: float
    branch: str = ""  # set if it split off from the job that has the token
    is_submitted: bool = False
    parking: Parking | None = None  # if it has agreed to be parked
    pod: Claim | None = None  # if it is a Kubernetes pod's

    # Where it is in its life. Only `jobs/lifecycle.py` writes these.
    phase: Phase = Phase.NEW
    root: Process | None = None
    owner: Owner | None = None
    reserved: bool = False  # it has or had an owner
    reserved_gpus: list[str] = field(default_factory=list)  # in the order in which it sees them
    started_at: float | None = None  # when it was first admitted
    stopped_by: str | None = None

    has_leave: bool = False  # from an admin, for its high priority
    resized: bool = False
    exit_status: int | None = None
    denials: int = 0
    last_denial: str | None = None
    waited_seconds: float = 0.0
    claimed_bytes: int = 0
    byte_seconds: float = 0.0  # the integral of `claimed_bytes`, up to `integrated_at`
    integrated_at: float = 0.0
    idle_warned: bool = False
    idle_reported: bool = False

    quotas: list[Quota] = field(default_factory=list)
    shares: dict[str, Share] = field(default_factory=dict)
    guests: dict[str, Share] = field(default_factory=dict)  # on the cards that it spills to
    host_bytes: int = 0  # spilled to the host
    members: dict[Member, None] = field(default_factory=dict)
    waiters: list[Waiter] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.options.name

    @property
    def all_shares(self) -> tuple[Share, ...]:
        return (*self.shares.values(), *self.guests.values())

    @property
    def root_and_owner(self) -> list[Process]:
        """The processes whose death makes it an orphan."""
        return [process for process in (self.root, self.owner and self.owner.process) if process]

    @property
    def processes(self) -> set[Process]:
        """Those for which it may have a card."""
        users = {member.process for member in self.members if member.role != "observer"}
        return users | set(self.root_and_owner if self.reserved else ())

    @property
    def holds_memory(self) -> bool:
        """Or is about to. A promise is not memory."""
        return any(share.active or share.remains for share in self.all_shares)

    @property
    def is_parked(self) -> bool:
        """From when its memory has left the cards until it runs again."""
        return bool(self.parking and self.parking.parked_at is not None)

    @property
    def askings(self) -> list[Asking]:
        return [asking for member in self.members for asking in member.askings]

    @property
    def is_asking(self) -> bool:
        return any(member.is_asking for member in self.members)

    @property
    def kept(self) -> bool:
        """Its reserved GPUs stay its own, used or not."""
        if self.reserved_gpus and not self.reserved:  # see jobs/placing.py
            return any(member.role == "cuda" for member in self.members)
        return self.owner is not None or (self.reserved and self.root is not None)


@dataclass(slots=True, eq=False)
class Share(Undoable):
    job: Job
    card: Card
    limit_bytes: int
    request_bytes: int
    admitted_at: float | None = None
    promised_bytes: int = 0  # the request once admitted; less only while a lost store is made up for
    allowance_bytes: int = 0  # of limit, request and promise: see memory/allowance.py
    charged_bytes: int = 0
    claim_bytes: int = 0
    in_rows_bytes: int = 0  # of charged: credit that the job can see in its page
    peak_bytes: int = 0
    wanted_bytes: int = 0  # see `ShareRecord`
    over_limit: bool = False
    frozen: bool = False  # it holds more than it may, so its credit is less than its use
    pressed_at: float = NEVER
    due_at: float = NEVER  # until when what it was asked for is expected
    grew_at: float = NEVER  # its latest peak
    served_at: float = NEVER  # when a wait to borrow last ended
    goes_first: bool = False  # see memory/patience.py
    idle_since: float | None = None  # None: unknown
    reservation: Reservation | None = None
    accounts: dict[Account, None] = field(default_factory=dict)
    active: dict[Account, None] = field(default_factory=dict)  # those that use the card, or wait to
    remains: list[Remains] = field(default_factory=list)
    demands: list[Demand] = field(default_factory=list)
    ballast: BallastState | None = None
    shown: tuple[int, int, int, int] | None = None
    is_guest: bool = False

    @property
    def admitted(self) -> bool:
        return self.admitted_at is not None

    @property
    def spilled(self) -> Counter[str]:
        """What has gone from this card, by the place that it went to."""
        places: Counter[str] = Counter()
        for account in self.accounts:
            for (gpu, place), size_bytes in account.member.spilled.items():
                places[place] += size_bytes * (gpu == self.card.uuid)
        return places

    @property
    def resources(self) -> tuple[Card | Quota, ...]:
        """What its claim counts against."""
        return (self.card, *self.job.quotas)

    @property
    def is_paused(self) -> bool:
        return any(demand.is_paused for demand in self.demands)

    @property
    def borrowed_bytes(self) -> int:
        return self.claim_bytes - self.promised_bytes

    @property
    def stated_limit_bytes(self) -> int:
        """Users are told of the allowance apart from every other figure."""
        return self.limit_bytes - self.allowance_bytes

    @property
    def stated_request_bytes(self) -> int:
        return self.request_bytes - self.allowance_bytes

    @property
    def allowed_bytes(self) -> int:
        """How much of the allowance is in use."""
        if not self.allowance_bytes:
            return 0
        live_bytes = sum(
            account.overhead_bytes for account in self.active if account.member.role == "buffers"
        )
        return min(self.allowance_bytes, live_bytes + sum(remains.size_bytes for remains in self.remains))

    def use(self, readings: list[Reading]) -> tuple[int, int]:
        """What counts against the limit, and the peak so far, given a reading for each active account."""
        used_bytes = heard_bytes = -self.allowed_bytes
        peak_bytes = self.peak_bytes
        for account, reading in zip(self.active, readings, strict=True):
            used_bytes += reading.used + account.overhead_bytes
            if not account.is_silent:  # its grant is no peak
                # `used` may include a block that is about to be refused. The row's peak never does.
                heard_bytes += min(reading.used, reading.peak) + account.overhead_bytes
                peak_bytes = max(peak_bytes, heard_bytes, reading.peak + account.stated_overhead_bytes)
        return used_bytes + sum(remains.size_bytes for remains in self.remains), peak_bytes


@dataclass(slots=True, eq=False)
class BallastState(Undoable):
    size_bytes: int = 0
    asked_bytes: int = 0
    lost_bytes: int = 0  # of the request: what the card did not have to give
    unanswered: int = 0
    asked_at: float = NEVER
    problem: str | None = None
    room: dict[Account, int] = field(default_factory=dict)  # left free for calls whose size nobody knows
    waiting: dict[Ticket, Account] = field(default_factory=dict)  # for a change of `room` to reach the card


class Asking(NamedTuple):
    """A `Place` that has had no answer yet."""

    ticket: Ticket
    variable: str | None  # the process's CUDA_VISIBLE_DEVICES
    shown: tuple[Card, ...]  # the cards that it would see
    device_ids: str
    is_by_default: bool = False  # only the config wants it placed


@dataclass(slots=True, eq=False)
class Member(Undoable):
    key: str
    job: Job
    process: Process
    role: Role
    allocator: str = "direct"
    wait_seconds: float | None = None
    connected: bool = False
    gpu_count: int | None = None  # how many its CUDA sees
    askings: list[Asking] = field(default_factory=list)
    is_asking: bool = False  # it has askings, or had under the last broker and will send them again
    uses: dict[int, SharedBuffer] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)
    spilled: dict[tuple[str, str], int] = field(default_factory=dict)  # by GPU and the place it went to
    guests: dict[str, Account] = field(default_factory=dict)  # its accounts in `Job.guests`
    stage: Stage = "running"  # as it last said, or as the order that it has yet to answer will make it
    standing: Standing | None = None  # once it has said on this connection that it can be stopped

    @property
    def is_away(self) -> bool:
        return self.stage in ("leaving", "parked", "returning", "lost")


class Denied(NamedTuple):
    """See memory/retries.py."""

    block_bytes: int
    held_bytes: int
    limit_bytes: int
    at: float


@dataclass(slots=True, eq=False)
class Account(Undoable):
    member: Member
    share: Share
    granted_bytes: int = 0  # what the process may spend up to
    counted_bytes: int = 0  # the most that it can hold: above `granted_bytes` only while frozen
    overhead_bytes: int = 0
    expected: list[int] = field(default_factory=list)  # the estimates for contexts not yet measured
    contexts: int = 0
    estimated: bool = False
    has_row: bool = False  # False from a restart until the process is back
    demand_count: int = 0
    asked_bytes: int = 0  # what its row's `used` includes for demands
    touched_at: float = NEVER
    reading: Reading = field(default_factory=lambda: Reading(0))  # the latest, cut down to what is counted
    charge_bytes: int = 0  # its part of the share's sums
    in_row_bytes: int = 0
    written: tuple[int, int, int] | None = None
    spill_obstacles: dict[str, str] = field(default_factory=dict)  # by place, for the denial that follows
    denied: Denied | None = None  # the latest time
    relieving_until: float = NEVER  # its program is giving back, and is waited for
    image: Image | None = None  # from the order to checkpoint until it is restored
    waking_bytes: int = 0  # kept for its restore, beyond what it is charged otherwise

    @property
    def is_off(self) -> bool:
        """Its memory is on the host."""
        return self.image is not None and self not in self.share.active

    @property
    def is_silent(self) -> bool:
        """Its process has not found the new broker yet."""
        return not self.has_row and self.member.role != "uncapped"

    @property
    def stated_overhead_bytes(self) -> int:
        is_api = self.member.role == "buffers"
        return max(0, self.overhead_bytes - self.share.allowance_bytes) if is_api else self.overhead_bytes

    @property
    def stated_fixed_bytes(self) -> int:
        return self.stated_overhead_bytes + sum(self.expected)

    @property
    def fixed_bytes(self) -> int:
        return self.overhead_bytes + sum(self.expected)

    @property
    def row_figures(self) -> tuple[int, int, int]:
        """Those of a `Grant`."""
        return self.granted_bytes, self.counted_bytes, self.stated_fixed_bytes


@dataclass(slots=True, eq=False)
class Remains(Undoable):
    """What a dead process may still hold on the card."""

    share: Share
    process: Process
    size_bytes: int
    since: float


@dataclass(slots=True, eq=False)
class Demand(Undoable):
    """A request for a context or for credit that has had no answer yet."""

    ticket: Ticket
    account: Account
    since: float
    total_bytes: int | None = None  # None for a context
    block_bytes: int = 0
    quiet: bool = False
    trimming: dict[Account, None] | None = None  # the siblings that were asked to trim and have not answered
    can_wait: bool = False  # its process knows how
    awaits: bool = False  # it was told to wait, so its row does not include the block
    is_paused: bool = False  # see memory/pauses.py
    announced_at: float | None = None
    was_at_limit: bool = False  # when it was announced
    gives_way: Literal["while others give", "for one look"] | None = None  # to the queue
    stopped_at: float | None = None  # when its job was seen to be stopping

    @property
    def asked_bytes(self) -> int:
        """What its row's `used` includes for it."""
        return 0 if self.awaits else self.block_bytes

    @property
    def need_bytes(self) -> int:
        if self.total_bytes is None:
            return self.account.share.card.likely_context_bytes
        return max(0, self.total_bytes - self.account.counted_bytes)

    @property
    def wanted_bytes(self) -> int:
        """Its share's charge, once it has been served."""
        return self.account.share.charged_bytes + self.need_bytes

    @property
    def growth_bytes(self) -> int:
        return self.wanted_bytes - self.account.share.claim_bytes

    @property
    def over_bytes(self) -> int:
        return self.wanted_bytes - self.account.share.limit_bytes


@dataclass(slots=True, eq=False)
class Waiter(Undoable):
    """A place in the queue: for `count` of `cards`, all or none."""

    job: Job
    cards: list[Card]
    count: int
    since: float
    wait_seconds: float | None
    reserves: bool  # for a `Reserve` or a `Place`, not for a process's first use of a card
    passes: int = 0  # jobs that filled a gap and may have delayed it
    overtakes: int = 0  # later jobs that went first, for any reason
    obstacle: Card | Quota | None = None
    behind: Waiter | None = None
    kept_out: str = ""  # why, if it fits: see `patience.keeps_out`
    wakes: bool = False  # for a parked job, which never gives up
    is_stuck: bool = False  # it wakes, and to park all who could be would not make its room
    cleared: tuple[Card, ...] = ()  # where jobs are being parked for it
    announced_at: float | None = None


@dataclass(slots=True, eq=False)
class SharedBuffer(Undoable):
    """See memory/buffers.py."""

    id: int
    name: str
    user: User
    groups: tuple[str, ...]
    card: Card
    asked_bytes: int
    size_bytes: int
    kept: bool
    quotas: list[Quota] = field(default_factory=list)
    uses: dict[tuple[Member, int], None] = field(default_factory=dict)
    creator: tuple[Member, int] | None = None  # until it is published
    is_listed: bool = True  # its name leads to it
    is_held: bool = False
    is_leaving: bool = False
    made_at: float | None = None
    dropped_at: float | None = None

    @property
    def key(self) -> str:
        return f"{self.user.uid}.{self.id}"

    @property
    def is_wanted(self) -> bool:
        return bool(self.uses) or (self.kept and self.is_listed and self.is_held)


@dataclass(slots=True, eq=False)
class BufferDemand(Undoable):
    """A request for a shared buffer that has had no answer yet."""

    asked: WantBuffer
    member: Member
    card: Card
    since: float
    short_since: float | None = None  # when it began to look for room


@dataclass(slots=True, eq=False)
class Unmanaged(Undoable):
    """A process on a card that is in no job."""

    seen: Seen
    user: User | None = None  # unless it cannot be seen from here
    found_at: float = 0.0
    counted_bytes: int = 0
    counted_at: float = 0.0
    byte_seconds: float = 0.0  # up to `counted_at`
    peak_bytes: int = 0
    stopped_by: str | None = None
    idle_since: float | None = None
    idle_reported: bool = False


@dataclass(slots=True, eq=False)
class PendingCommand(Undoable):
    """A control request whose answer takes a moment."""

    kind: Literal["status", "stop", "reclaim"]
    ticket: Ticket
    uid: int
    since: float = 0.0
    grace_seconds: float = 0.0
    is_admin: bool = False
    jobs: list[Job] = field(default_factory=list)
    before_bytes: int = 0
    last_bytes: int = 0
    look_at: float = 0.0
