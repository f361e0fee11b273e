"""What the broker tells the rules: the events of the state machine.

A `gpu` is a UUID as NVML spells it. A `member` is the key that `Welcome` gave: one process in one job,
the same after a reconnection or a restart. A `ticket` is whatever the broker needs to route the answer.
Each gets exactly one final answer, unless its member or caller has gone first. An event about a member,
job or GPU that the rules do not know is harmless, and its ticket is refused.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from gpuquota.quota.config import Config
from gpuquota.quota.messages import JobRecord, RequestBody

Ticket = Hashable
HOST = "host"  # as a place to spill to; any other is a GPU
Stage = Literal["running", "locking", "locked", "leaving", "parked", "returning", "lost"]  # `wire.Stage`


class Process(NamedTuple):
    """A pid that cannot be mistaken for a later one."""

    pid: int
    started: int  # in clock ticks since boot, as /proc gives it


@dataclass(frozen=True, slots=True)
class Peer:
    """Who is at the other end of a socket, according to the kernel."""

    process: Process
    uid: int  # or `claims.user_id`, if it has come through a claim's folder
    user: str  # the uid in digits if it has no name
    groups: tuple[str, ...] = ()
    command: tuple[str, ...] = ()  # needed only in Hello
    ancestors: tuple[Process, ...] = ()  # the parent first; needed only in Hello


class Reading(NamedTuple):
    """A row of the credit page as it is now, garbage and all."""

    used: int
    peak: int = 0
    pooled: int = 0
    stranded: int = 0
    idle: int = 0
    cached: int = 0
    unseen: int = 0


class Rows(Protocol):
    """The credit pages: all that the rules reach in the midst of an event, as a take-back cannot wait.

    Asked only for rows that an `Opened` has named, until the member's `Forget`.
    """

    def read(self, member: str, gpu: str) -> Reading: ...

    def take_back(self, member: str, gpu: str, at_most: int, pending: int) -> int:
        """granted = 0;  fence;  held = max(0, used - pending);  granted = min(at_most, held);  returns held.

        `pending` is what `used` includes for CREDIT requests that have not been answered.
        """


# The machine.


@dataclass(slots=True)
class CardFound:
    """Comes before anything else about the card, and again when it changes. A sample should follow."""

    gpu: str
    index: int
    name: str
    total_bytes: int  # 0 if it has never been read
    reserved_bytes: int  # the driver's own
    unreachable: frozenset[str] = frozenset()  # the cards whose memory it is known to have no access to
    traits: frozenset[str] = frozenset()  # of quota/kinds.py


@dataclass(slots=True)
class HostFound:
    total_bytes: int  # the machine's own memory
    only_uid: int | None = None  # the one user whose processes the broker may signal, if it lacks CAP_KILL


@dataclass(slots=True)
class Restore:
    """What `Store` instructions left in the same boot of this machine. Once, after the `CardFound`s.

    Records that cannot be read are dropped, with a `Log`. Every process in them gets a `Watch`.
    """

    records: Mapping[str, bytes]


@dataclass(slots=True)
class Remember:
    """The latest jobs in history, oldest first. Unlike `Restore`'s records, they outlast a reboot."""

    jobs: Sequence[JobRecord]


@dataclass(slots=True)
class Configure:
    config: Config


@dataclass(slots=True)
class Tick:
    """`Rules.deadline` has come."""


@dataclass(slots=True)
class Faulted:
    """From `recovery.py` alone. The `refused` are told the cause, and wait no longer."""

    cause: str
    refused: frozenset[Hashable] = frozenset()  # as `settling.waiting` names them
    rest: str | None = None  # a step to leave out for a while


class Forebear(NamedTuple):
    process: Process
    marks: tuple[int, ...] = ()  # `tree.mark_of` each job's token that it carries


@dataclass(slots=True)
class Seen:
    """A process that NVML lists on a card. Who it is matters only if it is no member."""

    pid: int
    used_bytes: int | None
    busy: bool | None = None  # has it done GPU work since the last sample? None if NVML cannot say
    started: int | None = None  # None if there is no such process here
    uid: int | None = None
    user: str | None = None
    command: tuple[str, ...] = ()
    carries_limit: bool = False  # has GPUQUOTA_LIMIT in its environment
    lineage: tuple[Forebear, ...] = ()  # itself, then its ancestors. Only for a process with no shim
    computes: bool = True  # False for one that only draws, which leaves an exclusive card free
    groups: tuple[str, ...] = ()  # its user's
    claim_user: int | None = None  # `claims.user_id` of the claim whose folder it has mounted

    def may_be(self, process: Process) -> bool:
        return self.pid == process.pid and self.started in (None, process.started)


class Lingering(NamedTuple):
    """A process that ended a while ago, and whose memory the card does not seem to have back."""

    process: Process
    ended_at: float
    uid: int
    token: str


@dataclass(slots=True)
class Sampled:
    """One look at a card: about once a second, and after each `Sample`.

    The `Measured` events that come of the same look go first.
    """

    gpu: str
    began_at: float  # on the clock of `now`, before NVML was asked
    free_bytes: int
    processes: Sequence[Seen]  # members, dead and unmanaged ones alike; not the broker's own children
    broker_bytes: int = 0  # holder, self-test and ballast as they were on the card; not members' slabs
    quiet: bool = True  # no row's `changes` moved from `began_at` until now, nor did the broker's own use
    heirless: frozenset[Process] = frozenset()  # of `Rules.lingering`: no child of theirs is left to pin any
    utilization: int | None = None  # the card's, as a percentage


@dataclass(slots=True)
class SampleFailed:
    """NVML cannot read the card. Its jobs run on, and none is admitted until a sample succeeds."""

    gpu: str
    problem: str


@dataclass(slots=True)
class BrokerUse:
    """What the holder and the self-test take or are about to take, ballast and members' slabs aside.

    Ask `Rules.spare_bytes` first, send this before starting either, and again whenever it changes.
    """

    gpu: str
    size_bytes: int
    can_leave: bool = True  # `Evict` would free it


@dataclass(slots=True)
class SelfTested:
    gpu: str
    outcome: Literal["untested", "running", "passed", "failed"]
    detail: str | None = None


@dataclass(slots=True)
class Held:
    """Answers each `Ballast`, when it is done: the size that the ballast has now."""

    job: str
    gpu: str
    size_bytes: int
    problem: str | None = None  # why it is less than was asked


@dataclass(slots=True)
class Died:
    """A watched process has ended. Deliver it before requests that arrived in the same poll.

    Its memory stays charged until samples show that the card has it back, so its slabs must be freed
    without waiting for `Forget`.
    """

    process: Process
    signal: int | None = None  # that ended it, where the broker could see that


# A job's processes: one event for each request of the wire format, but for slabs.


@dataclass(slots=True)
class Place:
    """Answer: `Placed` or `Deny`, after any number of `Placing`."""

    ticket: Ticket
    peer: Peer
    text: bytes


@dataclass(slots=True)
class Unplace:
    """The process has hung up before its `Place` was answered."""

    process: Process
    asked: Ticket


@dataclass(slots=True)
class Hello:
    """Answer: `Welcome` or `Refuse`."""

    ticket: Ticket
    peer: Peer
    text: bytes  # the frame's, unparsed
    observer: bool = False
    buffers: bool = False


@dataclass(slots=True)
class Open:
    """Answer: `Opened` or `Refuse`. The row exists already, with `used` filled in if it is resumed.

    Follow a resumed one with a `Measured`.
    """

    ticket: Ticket
    member: str
    gpu: str
    resumed: bool = False
    used_bytes: int = 0
    contexts: int = 0
    parked_bytes: int = 0  # the frame's `slab`


@dataclass(slots=True)
class WantContext:
    """Answer: `Allow`, `Deny` or `Refuse`."""

    ticket: Ticket
    member: str
    gpu: str
    can_wait: bool = False  # for a resize, or for room to borrow


@dataclass(slots=True)
class WantCredit:
    """Answer: `Allow`, `Deny` or `Refuse`."""

    ticket: Ticket
    member: str
    gpu: str
    total_bytes: int  # the frame's `size`
    block_bytes: int  # the frame's `count`
    quiet: bool = False
    can_wait: bool = False  # a `Deny` may tell it to
    awaits: bool = False  # an AWAIT, which has no total


@dataclass(slots=True)
class WantRoom:
    """Answer: `Allow` if the ballast has more to give, `Deny` if not, or `Refuse`."""

    ticket: Ticket
    member: str
    gpu: str
    size_bytes: int


@dataclass(slots=True)
class WantSpill:
    """Answer: `Allow`, `Refuse`, or a `Deny` whose `limit_bytes` is how much more would fit."""

    ticket: Ticket
    member: str
    gpu: str
    place: str
    total_bytes: int
    held: bool = False


@dataclass(slots=True)
class Measured:
    """A member's memory with no size argument, all its contexts together.

    With a ticket and `contexts` it is a MEASURE request. Answer: `Allow`, or `Deny` if `created`.
    Without, it is a correction from a periodic sample: send one only when the figure has changed.
    """

    member: str
    gpu: str
    overhead_bytes: int | None  # None if NVML gives no figure: the rules then estimate
    ticket: Ticket | None = None
    contexts: int | None = None
    created: bool = False
    estimated: bool = False  # the figure is the broker's own estimate


@dataclass(slots=True)
class Trimmed:
    member: str
    gpu: str


@dataclass(slots=True)
class Relieving:
    member: str
    gpu: str
    is_underway: bool


@dataclass(slots=True)
class Disconnected:
    """The member's last connection has closed. Its tickets get no answer, and it may come back."""

    member: str
    replaced: bool = False  # it has exec'd, so what it held counts as a dead process's


# Shared buffers. A `buffer` is the key that `MakeBuffer` gave, and a `use` the process's own number.


@dataclass(slots=True)
class WantBuffer:
    """Answer: `HandOver` or `Fail`."""

    ticket: Ticket
    member: str
    gpu: str
    use: int
    name: str
    size_bytes: int = 0
    create: bool = False
    attach: bool = False
    keep: bool = False
    wait_seconds: float | None = None


@dataclass(slots=True)
class HaveBuffer:
    """A MAPPED request. Answer: `Allow` or `Fail`."""

    ticket: Ticket
    member: str
    gpu: str
    use: int
    name: str
    size_bytes: int
    buffer: int  # the `id` of its `HandOver`
    published: bool
    abandoned: bool = False  # it never will be
    keep: bool = False
    has_descriptor: bool = True


@dataclass(slots=True)
class LeaveBuffer:
    """Answer: `Allow` or `Fail`."""

    ticket: Ticket
    member: str
    gpu: str
    use: int


@dataclass(slots=True)
class BufferMade:
    """Answers each `MakeBuffer`."""

    buffer: str
    problem: str | None = None  # why it was not


@dataclass(slots=True)
class BufferDropped:
    buffer: str


BufferInput = WantBuffer | HaveBuffer | LeaveBuffer | BufferMade | BufferDropped


# Parking.


@dataclass(slots=True)
class Parking:
    """A PARKING frame."""

    member: str
    stage: Stage
    order: int = 0
    quiet_seconds: float | None = None  # None: it is making calls
    is_wanted: bool = False
    has_failed: bool = False
    text: str = ""
    gpu_count: int = 0  # the frame's `row`


class Weight(NamedTuple):
    """All that a process has on a card."""

    member: str
    gpu: str
    size_bytes: int


@dataclass(slots=True)
class Weighed:
    """Answers each `Weigh`, after the `Sampled` of the same looks."""

    job: str
    number: int
    weights: Sequence[Weight] = ()  # by NVML, for those of which it has a figure
    problem: str | None = None  # why the job must not be parked


@dataclass(slots=True)
class RoomProved:
    """Answers each `ProveRoom`, right after the `Sampled` of its last look."""

    job: str
    number: int
    problem: str | None = None  # why it was not


@dataclass(slots=True)
class ParkingTested:
    """Also for a stored verdict, when the broker starts."""

    gpu: str
    outcome: Literal["untested", "running", "passed", "failed"]
    detail: str | None = None


ParkingInput = Parking | Weighed | RoomProved | ParkingTested


# The control socket.


@dataclass(slots=True)
class Control:
    """Any request but `Subscribe` and `GetHistory`, which the broker serves itself. Answer: `Respond`."""

    ticket: Ticket
    peer: Peer
    body: RequestBody
    child: Process | None = None  # for `Started`: that process, if it is the sender's child


Input = (
    (CardFound | Restore | Configure | Tick | Sampled | SampleFailed | BrokerUse | SelfTested | Held | Died)
    | (Hello | Open | WantContext | WantCredit | Measured | Trimmed | Relieving | Disconnected)
    | (HostFound | WantSpill | WantRoom | Faulted | Remember)
    | (Place | Unplace)
    | (BufferInput | ParkingInput)
    | Control
)
