"""What the rules tell the broker to do. It carries them out in the order given.

Within one event's list, `Store` comes first and answers come last, so that a grant is stored before it
is written to the page, and written before it is announced. A `job` is the key that `Welcome` gave, one
per credit page; it is not the id that users see. Every `text` is a finished message, or empty.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpuquota.quota.messages import Event, Failure, JobRecord, ReplyBody
from gpuquota.quota.rules.inputs import Process, Ticket, Weight

# The store.


@dataclass(slots=True)
class Store:
    """Puts a record, or with no value deletes it. `Restore` hands them all to the next broker."""

    key: str
    value: bytes | None


@dataclass(slots=True)
class Archive:
    """Adds an ended job to the history."""

    record: JobRecord


# The credit pages.


@dataclass(slots=True)
class Grant:
    """Writes a row's `granted` and `fixed`."""

    member: str
    gpu: str
    granted_bytes: int
    counted_bytes: int  # the most of `used` to believe: above `granted` while a job has to give back
    fixed_bytes: int = 0


@dataclass(slots=True)
class ShowShare:
    """Writes a `Share`. It comes before the first `Opened` of that job and GPU, and on each change."""

    job: str
    gpu: str
    limit_bytes: int
    reach_bytes: int
    fixed_bytes: int
    request_bytes: int


@dataclass(slots=True)
class Forget:
    """The member is no more: free its rows. It may be one that was restored and never connected."""

    member: str


@dataclass(slots=True)
class ClosePage:
    """The job is no more, and all its members have been forgotten. It may never have had a page."""

    job: str


# Answers and messages to a job's processes.


@dataclass(slots=True)
class Welcome:
    ticket: Ticket
    member: str
    job: str
    resume: str  # the reply's text
    wait_seconds: float | None  # None: for ever
    allocator: str = "direct"  # the process's own choice, or else the config's
    quiet_seconds: float | None = None  # for a job that may be parked: see `wire.Kind.HELLO`


@dataclass(slots=True)
class Placing:
    """A message for a process whose `Place` has not been answered yet."""

    ticket: Ticket
    text: str


@dataclass(slots=True)
class Placed:
    ticket: Ticket
    given: tuple[str, ...] = ()  # all the job's GPUs; none if the process is to stay as it is
    shown: tuple[str, ...] = ()  # those of them that this process sees
    as_numbers: bool = False
    needs_survey: bool = False
    is_translation: bool = False  # of the program's own numbers, one for one


@dataclass(slots=True)
class Opened:
    ticket: Ticket
    pool: bool
    spills_to_peers: bool = False
    spills_to_host: bool = False
    has_ballast: bool = False


@dataclass(slots=True)
class Allow:
    ticket: Ticket


@dataclass(slots=True)
class Deny:
    ticket: Ticket
    text: str
    limit_bytes: int
    used_bytes: int
    card_full: bool
    is_to_wait: bool = False  # it is no denial yet


@dataclass(slots=True)
class Refuse:
    ticket: Ticket
    text: str


@dataclass(slots=True)
class Notice:
    member: str
    text: str


@dataclass(slots=True)
class Trim:
    member: str
    gpu: str


@dataclass(slots=True)
class Pressure:
    member: str
    gpu: str
    size_bytes: int


# Shared buffers.


@dataclass(slots=True)
class MakeBuffer:
    """Make it, hold it, and send `BufferMade`."""

    buffer: str
    gpu: str
    size_bytes: int


@dataclass(slots=True)
class HoldBuffer:
    """Hold it by the descriptor that came with this request."""

    ticket: Ticket
    buffer: str
    gpu: str


@dataclass(slots=True)
class DropBuffer:
    """Let go of it, after any `MakeBuffer`. With `report`, then send `BufferDropped`."""

    buffer: str
    gpu: str
    report: bool


@dataclass(slots=True)
class HandOver:
    ticket: Ticket
    buffer: str
    gpu: str
    id: int
    asked_bytes: int
    size_bytes: int
    created: bool


@dataclass(slots=True)
class Fail:
    ticket: Ticket
    failure: Failure


# Parking.


@dataclass(slots=True)
class Park:
    """A PARK frame. If it cannot be sent, close the connection: the process then reports on a new one."""

    member: str
    step: Literal["lock", "note", "checkpoint", "restore", "unlock"]
    number: int
    gpu: str | None = None
    size_bytes: int = 0


@dataclass(slots=True)
class Weigh:
    """The job is locked. Look at its cards, see whether the host has room for it, and send `Weighed`."""

    job: str
    number: int
    weights: tuple[Weight, ...]  # as the ledger has them. Where NVML's figure is larger, that counts
    coming_bytes: int = 0  # what other jobs are about to move to the host


@dataclass(slots=True)
class ProveRoom:
    """Take this much of each card as ballast, let go of it, see that NVML has it free: `RoomProved`."""

    job: str
    number: int
    sizes: tuple[tuple[str, int], ...]  # by GPU


@dataclass(slots=True)
class TestParking:
    """A job on the card may be parked, and there is no verdict. It comes again until there is one."""

    gpu: str


@dataclass(slots=True)
class EndParking:
    """The driver has failed in use. Store that as the verdict of every card."""

    cause: str


# The control socket.


@dataclass(slots=True)
class Respond:
    """`Waiting` and `Event` bodies are not final, and an `Event` may follow the final one."""

    ticket: Ticket
    body: ReplyBody


@dataclass(slots=True)
class Publish:
    """For every subscriber, and the log."""

    event: Event


# The machine.


@dataclass(slots=True)
class Watch:
    """Send `Died` when the process ends, at once if it has. It may be watched already."""

    process: Process


@dataclass(slots=True)
class Sample:
    """Look at the card again, beginning now or later, and send `Sampled` or `SampleFailed`."""

    gpu: str


@dataclass(slots=True)
class Evict:
    """A job needs the holder's room. End it (importers keep their slabs) and any self-test: `BrokerUse`."""

    gpu: str


@dataclass(slots=True)
class Ballast:
    """For `--hold`: keep this much on the card for the job, rounded down, then send `Held`.

    The rules keep back the job's answers until then. Zero ends it.
    """

    job: str
    gpu: str
    size_bytes: int


@dataclass(slots=True)
class Terminate:
    """SIGTERM, then after the grace SIGKILL, to processes of `uid` only.

    They are `processes`, their descendants and, for a `token`, all that have it as GPUQUOTA_JOB.
    """

    uid: int
    processes: tuple[Process, ...]
    grace_seconds: float
    token: str | None = None
    spare: tuple[Process, ...] = ()  # never these: the caller of `stop`, and the `run` that waits
    delay_seconds: float = 0.0  # before SIGTERM


@dataclass(slots=True)
class OpenClaimFolder:
    """Listen in `folder.claim_folder`, if not yet. Whoever connects there has the uid `claims.user_id`."""

    claim: str


@dataclass(slots=True)
class CloseClaimFolder:
    """Remove that folder, if there is one. Processes that have joined stay connected."""

    claim: str


@dataclass(slots=True)
class Log:
    """A warning for the broker's log."""

    text: str


@dataclass(slots=True)
class Report:
    """A fault in the rules, for the log. Read `lines` before the next event."""

    error: Exception
    lines: Iterator[str]


Instruction = (
    (Store | Archive | Grant | ShowShare | Forget | ClosePage)
    | (Welcome | Opened | Allow | Deny | Refuse | Notice | Trim | Pressure | Respond | Publish)
    | (Placing | Placed | OpenClaimFolder | CloseClaimFolder)
    | (Park | Weigh | ProveRoom | TestParking | EndParking)
    | (MakeBuffer | HoldBuffer | DropBuffer | HandOver | Fail)
    | (Watch | Sample | Evict | Ballast | Terminate | Log | Report)
)
