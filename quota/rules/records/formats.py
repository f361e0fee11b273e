"""The stored records. Fields may be added within a version, with defaults.

Times are on the clock of `now`, which holds for as long as the machine is up, as do the processes.
"""

from typing import Annotated

import msgspec

from gpuquota.quota.messages import Claim
from gpuquota.quota.rules.inputs import Process, Stage
from gpuquota.quota.rules.state.model import Role
from gpuquota.quota.rules.state.parking import Image

VERSION = 1
LAST_ID_KEY = "last_id"
OPTIONS_WITH_FIELDS = ("name", "limit", "request", "spill", "hold")

Count = Annotated[int, msgspec.Meta(ge=0)]


class Record(msgspec.Struct, kw_only=True):
    version: int = VERSION


class LastId(Record, kw_only=True):
    last_id: Count


class Card(Record, kw_only=True):
    uuid: str
    context_bytes: Count | None


class User(Record, kw_only=True):
    uid: int
    name: str
    average_bytes: float
    averaged_at: float


Remains = list[tuple[Process, Count, float]]


class Share(msgspec.Struct, kw_only=True):
    limit_bytes: Count
    request_bytes: Count
    promised_bytes: Count
    peak_bytes: Count
    admitted_at: float | None
    remains: Remains
    allowance_bytes: Count = 0
    wanted_bytes: Count = 0


class Waiter(msgspec.Struct, kw_only=True):
    gpus: list[str]
    count: Annotated[int, msgspec.Meta(ge=1)]
    since: float
    wait_seconds: float | None
    reserves: bool
    passes: int
    overtakes: int


class Parking(msgspec.Struct, kw_only=True):
    after_seconds: float
    count: Count
    parked_seconds: float
    parked_at: float | None


class Job(Record, kw_only=True):
    key: str
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}\Z")]
    uid: int
    user: str
    name: Annotated[str, msgspec.Meta(min_length=1)]
    limit: str
    request: str | None
    shares: dict[str, Share]
    waiters: list[Waiter]
    groups: tuple[str, ...]
    token: str
    command: str
    submitted_at: float
    branch: str
    root: Process | None
    owner: Process | None
    reserved: bool
    runs_command: bool
    hold: bool
    order: list[str]  # its reserved GPUs
    orphaned: bool
    resized: bool
    stopped_by: str | None
    exit_status: int | None
    denials: int
    last_denial: str | None
    waited_seconds: float
    byte_seconds: float
    integrated_at: float
    spill: str = ""
    guests: dict[str, Remains] = {}
    options: dict[str, str] = {}  # those that have no field above, as text
    detached: bool = False  # it has an owner that is no process
    is_submitted: bool = False
    has_leave: bool = False
    started_at: float | None = None
    parking: Parking | None = None
    pod: Claim | None = None


class Account(msgspec.Struct, kw_only=True):
    granted_bytes: Count
    counted_bytes: Count
    overhead_bytes: Count
    contexts: Count
    estimated: bool
    image: Image | None = None


class Member(Record, kw_only=True):
    job: str
    process: Process
    role: Role
    accounts: dict[str, Account]
    spilled: list[tuple[str, str, Count]] = []  # from which GPU, to which place
    is_asking: bool = False
    stage: Stage = "running"


class Buffer(Record, kw_only=True):
    id: Count
    name: str
    uid: int
    user: str
    groups: tuple[str, ...]
    gpu: str
    asked_bytes: Count
    size_bytes: Count
    kept: bool
    is_listed: bool
    uses: list[tuple[str, int]]  # by member
    creator: tuple[str, int] | None
