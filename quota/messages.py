"""The control protocol, between the command or the Python API and the broker.

A client's DEALER socket sends one JSON frame per `Request`. Each gets exactly one final `Reply` with
its id: the type that the request's docstring names, or `Failure`. `Waiting` and `Event` bodies are not
final. Who is asking comes from the kernel, never from a message.

Sizes travel as the user typed them (`str(parse_size(value))` for an `int`), and all text must encode as
UTF-8 (`text.printable`).

A version may gain fields with defaults, states, event kinds, requests and replies, but a request keeps the
type of its final reply. Clients keep what they do not know (`widening`), except those of the first release,
which are told only what they can read (`released`). The broker ignores a request's unknown fields.
"""

from typing import Any, ClassVar, Literal, get_args

import msgspec

from gpuquota.quota import errors
from gpuquota.quota.text import printable

VERSION = 1
STATUS_SCHEMA = 1
MAX_REQUEST_BYTES = 64 << 10


class _Body(msgspec.Struct, tag_field="type", tag=str.lower):
    """The body of a request or a reply."""


# What the broker reports. `msgspec.to_builtins(status)` is the output of `status --json`.


class Report(msgspec.Struct, forbid_unknown_fields=True):
    """Reads as its JSON does too: `status["gpus"]` is `status.gpus`.

    msgspec refuses an unknown field rather than drop it. That is the cue for `widening.read`, which keeps it.
    """

    unknown_keys: ClassVar[tuple[str, ...]] = ()  # of `keys()`, those that only a later release knows

    def keys(self) -> tuple[str, ...]:
        return self.__struct_encode_fields__

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self, self.__struct_fields__[self.keys().index(key)])


class BrokerStatus(Report):
    pid: int
    version: str
    warnings: list[str] = []  # about the broker itself: its store, its config, a rival


class GpuStatus(Report):
    index: int
    uuid: str
    name: str
    total_bytes: int  # 0 if the card has never been read
    granted_bytes: int  # the requests of admitted jobs, and what they have borrowed
    used_bytes: int | None  # all that is taken on the card, without the driver's reserve
    broker_bytes: int  # the holder's context
    unmanaged_bytes: int
    available_bytes: int  # the largest request that would be admitted now
    allocator: str  # what `auto` gives PyTorch: "direct" once the self-test has failed, else "pool"
    capacity_bytes: int = 0  # what can be promised on the empty card: 100%
    reserved_bytes: int = 0  # kept free for reservations whose jobs are not running
    context_bytes: int | None = None  # what a context was measured to cost
    self_test: Literal["untested", "running", "passed", "failed"] = "untested"
    self_test_detail: str | None = None
    problem: str | None = None  # why the card cannot be served, if so
    shared_bytes: int = 0  # shared buffers, which `granted_bytes` leaves out
    spilled_bytes: int = 0  # of granted: what jobs have spilled here from other GPUs
    traits: list[str] = []  # how it differs from a plain card: see kinds.py
    notes: list[str] = []  # the same in words, with where its figures come from if not from NVML
    utilization: int | None = None  # the percentage of about the last second in which it was working
    parking: Literal["untested", "running", "passed", "failed"] = "untested"  # the self-test of parking
    parking_detail: str | None = None  # why it is off, or has not been tested
    claimable_bytes: int = 0  # what Kubernetes may hand out, whatever runs now. 0 for a card with a problem


class ShareStatus(Report):
    """One job on one GPU."""

    uuid: str
    limit_bytes: int
    request_bytes: int
    used_bytes: int
    pooled_bytes: int
    spilled_bytes: int
    peak_bytes: int
    index: int = 0
    overhead_bytes: int = 0  # of used: contexts, modules and other memory with no size argument
    stranded_bytes: int = 0  # of pooled: unused bytes in slabs that are partly used
    held_bytes: int = 0  # kept on the card for the job by `--hold`
    estimated: bool = False  # NVML gives no figure, so `overhead_bytes` is an estimate
    host_spilled_bytes: int = 0  # of spilled, which is not part of used. The rest is on other GPUs
    allowance_bytes: int = 0  # the context that the Python API made: the job's, but in no figure above
    parked_bytes: int = 0  # in host memory until the job wakes, and not part of used


JobState = Literal["waiting", "running", "orphaned", "parked"]


class JobStatus(Report):
    id: str
    name: str
    user: str
    state: JobState
    reason: str | None  # why it waits, or why it gets no more memory
    pids: list[int]
    denials: int
    idle_seconds: int | None
    gpus: list[ShareStatus]  # of a waiting job: what it asks for, on the card that it is likeliest to get
    command: str | None = None  # only for its owner and admins
    age_seconds: int = 0
    priority: str = "normal"
    submitted: bool = False  # by `submit`
    park_after_seconds: float | None = None  # none: it has not agreed to be parked
    park_refusal: str | None = None  # why it cannot be, though it has agreed
    parks: int = 0  # how often it has been


class UnmanagedStatus(Report):
    pid: int
    user: str | None
    command: str | None  # with arguments only for its owner and admins
    uuid: str
    used_bytes: int | None
    idle_seconds: int | None
    note: str | None = None  # for example, that it carries GPUQUOTA_LIMIT to no effect


class BufferStatus(Report):
    """A shared buffer."""

    name: str
    user: str
    uuid: str
    index: int
    size_bytes: int  # as charged
    state: Literal["loading", "ready", "recovering", "removed"]
    kept: bool
    jobs: list[str]  # the ids of those that use it
    pids: list[int]


class Status(Report):
    schema: int
    broker: BrokerStatus
    gpus: list[GpuStatus]
    jobs: list[JobStatus]
    unmanaged: list[UnmanagedStatus]
    buffers: list[BufferStatus] = []
    host_spilled_bytes: int = 0  # by all jobs
    host_budget_bytes: int = 0  # for what is spilled and what is parked
    host_parked_bytes: int = 0


class ShareRecord(Report):
    uuid: str
    index: int
    limit_bytes: int
    request_bytes: int
    peak_bytes: int
    wanted_bytes: int = 0  # what its latest denied call would have taken it to


class JobRecord(Report):
    """What is kept of a job that has ended. Times are seconds since the epoch."""

    id: str
    name: str
    user: str
    uid: int
    submitted_at: float
    ended_at: float
    waited_seconds: float
    denials: int
    exit_status: int | None  # known only under `run`; negative for a signal
    gib_hours: float  # of memory promised or borrowed
    gpus: list[ShareRecord]
    stopped_by: str | None = None
    command: str | None = None  # only for its owner and admins
    running: bool = False  # it has not ended, and `ended_at` is when this was told
    unmanaged: bool = False  # a process in no job. Its id is "pid-" and its pid, and it has no limit
    parks: int = 0
    parked_seconds: float = 0.0


EventKind = Literal[
    "admitted", "waiting", "denied", "resized", "pressure", "idle", "ended", "over_limit", "uncapped",
    "stopping", "parked", "woken", "not_parked", "parking_off",
]  # fmt: skip


class QuotaStatus(Report):
    kind: Literal["user", "group", "namespace"]
    name: str
    quota_bytes: int | None  # none: the user has no quota of their own
    used_bytes: int  # the sum of the next three
    granted_bytes: int  # promised to jobs, or borrowed by them
    shared_bytes: int
    unmanaged_bytes: int


class UserStatus(Report):
    """The output of `quota --json`."""

    user: str
    quotas: list[QuotaStatus]  # the user's own first
    running_jobs: int
    waiting_jobs: int  # of those that the broker has been offered
    high_until: str | None  # the last day of their leave for high priority, as 2027-01-15, until it is over
    defaults: dict[str, str]  # the options that the config gives their jobs


class ClaimStatus(Report):
    """A Kubernetes claim that is a job."""

    uid: str
    namespace: str
    name: str
    has_processes: bool


class Event(_Body, Report):
    """Something that happened. It holds no command line, so every user may see it."""

    kind: EventKind
    time: float  # seconds since the epoch
    message: str
    job: str | None = None  # the id; none for an unmanaged process
    name: str | None = None
    user: str | None = None
    uuid: str | None = None
    size_bytes: int | None = None  # the request admitted, the block denied, the new limit, the bytes wanted
    pid: int | None = None


# Requests.


class Reserve(_Body):
    """Makes a job and admits it to all its GPUs or none. Final reply: `Reserved`.

    `Waiting` comes first if it has to wait. Afterwards the job's pressure `Event`s come with the same id.
    Sending it again with the same token is harmless, and is how a client finds its job, or its place in
    the queue, after the broker has restarted. The job is the sending process's until `Release` or death.
    """

    token: str  # random, made by the client: the job's GPUQUOTA_JOB
    name: str
    limit: str | None = None  # none: the config's default
    request: str | None = None
    gpus: int | None = None  # how many; default: all of `devices`, else one
    devices: list[str] = []  # indexes as in status, or UUIDs, in the order in which the job sees them
    visible: str | None = None  # the caller's CUDA_VISIBLE_DEVICES, with UUIDs where its driver gave them
    wait_seconds: float | None = None  # none: for ever
    hold: bool = False
    allocator: str | None = None
    scope: str | None = None
    spill: str | None = None
    command: str = ""
    runs_command: bool = False  # `run`: after `stop` the owner will release the job, with an exit status
    options: dict[str, str] = {}  # those of `options.OPTIONS` that have no field above, as text
    detached: bool = False  # the job outlives the sender, and any process of its user may claim or release it
    cards: list[str] | None = None  # the UUIDs of those that the caller can open; none: it does not know
    id: str | None = None  # from `Booked`. It marks a submitted job, which waits for what it cannot borrow
    gives_back: bool = False  # the sender runs a command on pressure, which is worth waiting for
    submitted_at: float | None = None  # when that attempt began to wait, in seconds since the epoch


class Book(_Body):
    """Takes `count` ids for submitted jobs, unless `job` could never be served. Final reply: `Booked`."""

    job: Reserve
    count: int = 1  # 0 only checks the job
    above: int = 0  # the highest id that the caller has had, from any broker


class Claim(_Body):
    """Makes a Kubernetes claim a job, until `Unclaim`. For admins. Final reply: `Reserved`.

    `Waiting` comes first if it has to wait, and it keeps its place if the sender leaves. Sent again, it finds
    the same job, unless the limits or options differ, and renames it for `pod`. By the final reply
    `folder.claim_folder` has sockets.
    """

    uid: str  # the claim's, which is also the job's token
    namespace: str
    name: str
    pod: str
    limits: dict[str, int]  # in bytes, by the UUIDs of its GPUs
    options: dict[str, str] = {}  # of `claims.PARAMETERS`
    is_in_use: bool = False  # it was prepared before. If the broker has lost it, it does not wait again

    def has_terms_of(self, other: "Claim | None") -> bool:
        """Whether one job serves both."""
        return other is not None and (self.limits, self.options) == (other.limits, other.options)


class Unclaim(_Body):
    """For admins. Final reply: `Done`, also for a claim that has gone."""

    uid: str


class GetClaims(_Body):
    """For admins. Final reply: `Claims`."""


class Started(_Body):
    """Names the command that `run` started, a child of the sender: the job's root. Final reply: `Done`."""

    token: str
    pid: int


class Release(_Body):
    """Lets go of a job, or leaves the queue. Final reply: `Released`, also for a job that has gone."""

    token: str
    exit_status: int | None = None


class GetStatus(_Body):
    """Final reply: `StatusReply`."""


class GetUsage(_Body):
    """Asks for the sending process's own job, or with `token` for that job. Final reply: `JobReply`."""

    token: str | None = None


class Why(_Body):
    """Final reply: `Explanation`. `job` is an id, or a name among the caller's own jobs."""

    job: str


class Resize(_Body):
    """Final reply: `JobReply`. A request that equalled the limit follows it; any other stays if it can."""

    job: str
    limit: str | None = None
    request: str | None = None


class Prioritize(_Body):
    """Final reply: `JobReply`."""

    job: str
    level: str


class Reclaim(_Body):
    """Asks a job to give back what it does not need. Final reply, within seconds: `Reclaimed`."""

    job: str


class Park(_Body):
    """Final reply, once the card has the job's memory back: `JobReply`. A `Failure` leaves it running."""

    job: str


class Wake(_Body):
    """Final reply, once it runs: `JobReply`. `Waiting` comes first if it has to wait for room."""

    job: str


class Stop(_Body):
    """SIGTERM, then SIGKILL. Final reply, when the jobs have ended or just after the grace: `Stopped`."""

    job: str | None = None
    grace_seconds: float = 10.0
    all: bool = False  # every job of that name; with no `job`, all the caller's own


class StopWaiting(_Body):
    """As `Stop`, for those that have not started. An older broker would ignore a field that said so."""

    job: str | None = None
    all: bool = False


class GetQuota(_Body):
    """Final reply: `QuotaReply`."""


class GetRunning(_Body):
    """The records of the jobs and unmanaged processes that have not ended. Final reply: `History`."""


class Remove(_Body):
    """Removes a user's shared buffers of one name, on all GPUs. Final reply: `Removed`."""

    name: str
    user: str | None = None  # none: the caller


class Subscribe(_Body):
    """Final reply: `Done`. Then every `Event` comes with the same id, until the client disconnects."""


class GetHistory(_Body):
    """The next ended jobs, oldest first, from `since` to just before `until`. Final reply: `History`."""

    since: float = 0.0
    until: float | None = None
    after: int = 0  # with `since`, the last page's `resume`


# Replies.


class Done(_Body):
    pass


class Waiting(_Body):
    message: str  # for stderr, with its "gpuquota: "


class Reserved(_Body):
    job: JobStatus  # `gpus` is in the order for CUDA_VISIBLE_DEVICES
    limit: str  # as asked, or the default: for GPUQUOTA_LIMIT and GPUQUOTA_JOB_LIMIT
    peers: list[str] = []  # UUIDs to show after the job's own, for it to spill to
    device_ids: str | None = None  # as asked, or the default
    warnings: list[str] = []  # about the broker itself, for the job's stderr


class Booked(_Body):
    first_id: int  # the others follow it
    most_limit_bytes: int  # the largest limit and request that this job could ever be given
    warnings: list[str] = []  # for the user, such as that `high` counts only among their own jobs


class Claims(_Body):
    claims: list[ClaimStatus]  # also those that wait


class QuotaReply(_Body):
    user: UserStatus


class Released(_Body):
    record: JobRecord | None  # as it stands now, if processes of the job live on


class StatusReply(_Body):
    status: Status


class JobReply(_Body):
    job: JobStatus
    warnings: list[str] = []  # as in `Booked`


class Explanation(_Body):
    lines: list[str]


class Reclaimed(_Body):
    job: str
    before_bytes: int  # in use, over all its GPUs
    after_bytes: int


class Stopped(_Body):
    jobs: list[str]  # ids
    remaining: list[str] = []  # of those, the ones whose memory is not back yet
    orders: list[
        str
    ] = []  # each a `Terminate` in JSON, which the broker may not carry out and the caller must


class Removed(_Body):
    buffers: list[BufferStatus]


class History(_Body):
    jobs: list[JobRecord]
    resume: tuple[float, int] | None = None  # none on the last page


class Failure(_Body):
    """An `errors.Error`, as data. The message has no "gpuquota: " before it."""

    error: str
    message: str
    requested_bytes: int = 0
    used_bytes: int = 0
    limit_bytes: int = 0

    @classmethod
    def of(cls, error: errors.Error) -> "Failure":
        if isinstance(error, errors.QuotaExceeded):
            sizes = (error.requested_bytes, error.used_bytes, error.limit_bytes)
            return cls("QuotaExceeded", str(error), *sizes)
        return cls(type(error).__name__, str(error))

    def exception(self) -> errors.Error:
        if self.error == "QuotaExceeded":
            return errors.QuotaExceeded(self.message, self.requested_bytes, self.used_bytes, self.limit_bytes)
        known = {kind.__name__: kind for kind in errors.Error.__subclasses__()}
        return known.get(self.error, errors.Error)(self.message)


class Unknown(msgspec.Struct):
    """Stands for a reply of a type that only a later release knows. It is never final, and never sent."""

    type: str


RequestBody = (
    Reserve
    | Started
    | Release
    | GetStatus
    | GetUsage
    | Why
    | Resize
    | Reclaim
    | Stop
    | Subscribe
    | GetHistory
    | Remove
    | Book
    | Prioritize
    | StopWaiting
    | GetQuota
    | GetRunning
    | Park
    | Wake
    | Claim
    | Unclaim
    | GetClaims
)
ReplyBody = (
    Done | Waiting | Event | Reserved | Released | StatusReply | JobReply | Explanation | Reclaimed | Stopped
) | (History | Removed | Booked | QuotaReply | Claims | Failure)


class Request(msgspec.Struct):
    id: int
    body: RequestBody
    version: int = VERSION
    pid: int = 0  # the sender's, for a sandbox whose sockets do not name their peers
    reads_unknown: bool = False  # the first release's clients cannot, and do not say so


class Reply(msgspec.Struct):
    id: int
    body: ReplyBody
    version: int = VERSION


class LaterReply(msgspec.Struct):
    """A reply whose body does not fit `ReplyBody` as it stands."""

    id: int
    body: Any
    version: int = VERSION


class _Envelope(msgspec.Struct):
    """What every version keeps in place, as it keeps `Failure`."""

    id: int
    version: int


def encode(message: Request | Reply) -> bytes:
    return msgspec.json.encode(message)


def decode_request(data: bytes) -> Request | Reply:
    """The request, or else the reply that refuses it (with id 0 if not even that could be read)."""
    request_id = 0
    try:
        if len(data) > MAX_REQUEST_BYTES:
            raise errors.InvalidValue(f"the request is over the limit of {MAX_REQUEST_BYTES} bytes")
        envelope = msgspec.json.decode(data, type=_Envelope)
        request_id = envelope.id
        if envelope.version != VERSION:
            raise _other_version(client=envelope.version, broker=VERSION)
        return msgspec.json.decode(data, type=Request)
    except errors.Error as error:
        return Reply(request_id, Failure.of(error))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return Reply(request_id, Failure("InvalidValue", printable(f"the request is malformed: {error}")))


def decode_reply(data: bytes) -> Reply | LaterReply:
    """Raises BrokerUnavailable if it cannot be read."""
    try:
        reply = _decode_reply(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = printable(str(error))
        raise errors.BrokerUnavailable(f"the broker's reply cannot be read: {cause}") from None
    if reply.version != VERSION:
        raise _other_version(client=VERSION, broker=reply.version)
    return reply


def _decode_reply(data: bytes) -> Reply | LaterReply:
    try:
        return msgspec.json.decode(data, type=Reply)
    except msgspec.ValidationError:
        from gpuquota.quota import widening  # only a later broker's reply pays for it

    reply = msgspec.json.decode(data, type=LaterReply)
    if reply.version == VERSION:
        unknown = msgspec.convert(reply.body, Unknown)
        kind = {kind.__struct_config__.tag: kind for kind in get_args(ReplyBody)}.get(unknown.type)
        reply.body = widening.read(reply.body, kind) if kind else unknown
    return reply


def _other_version(client: int, broker: int) -> errors.Error:
    return errors.BrokerUnavailable(
        f"the broker speaks version {broker} of the control protocol and this client version {client}. "
        "Install the same release of gpuquota for both"
    )
