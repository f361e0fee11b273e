"""A submitted job as it is stored, and what follows from that."""

import functools
import os
import signal

import msgspec

from gpuquota.quota import messages, reserve
from gpuquota.quota.options import Options
from gpuquota.quota.values import PRIORITIES

WAITING, RUNNING, ENDED = "waiting", "running", "ended"
REBOOT = "a restart of the machine"


class Setting(msgspec.Struct):
    """Where and how the jobs of one `submit` run. Bytes, since neither paths nor variables need be text."""

    folder: bytes
    environ: dict[bytes, bytes]
    umask: int
    nice: int
    cpus: list[int]
    ulimits: dict[int, tuple[int, int]]
    cards: list[str] | None
    visible: str | None
    most_limit_bytes: int


class Row(msgspec.Struct):
    """The fields are the columns. Times are seconds since the epoch."""

    id: int
    name: str
    command: str  # as shown
    words: bytes  # as executed, with a NUL between them
    options: str  # see `spell`
    setting: int
    submitted_at: float
    queued_at: float  # when this attempt began to wait
    deadline: float | None  # by which it must have started
    retries: int
    rank: int = 0  # these three follow from the options: see `standing`
    lane: str = ""
    size_bytes: int = 0
    blockers: int = 0  # how many of the jobs that it comes after have yet to succeed
    state: str = WAITING
    attempts: int = 0  # how many have begun
    started_at: float | None = None  # of this attempt
    ended_at: float | None = None
    exit_status: int | None = None
    stopped_by: str | None = None
    problem: str | None = None  # why the broker turned it away
    reported_at: float | None = None  # when its user last learnt of its end, by `wait` or `stop`
    boot: str = ""
    keeper_pid: int = 0
    keeper_start: int = 0
    root_pid: int = 0
    root_start: int = 0

    @property
    def has_succeeded(self) -> bool:
        return self.state == ENDED and self.exit_status == 0 and not self.stopped_by

    @property
    def named(self) -> str:
        return f'job {self.id} ("{self.name}")'

    @property
    def outcome(self) -> str:
        """Of its last attempt, to follow its name."""
        if self.problem:
            return f"could not start: {self.problem}"
        if self.stopped_by:
            return f"was {'interrupted' if self.stopped_by == REBOOT else 'stopped'} by {self.stopped_by}"
        if self.exit_status is None:
            return "ended, but its exit status was lost"
        if self.exit_status < 0:
            return f"died of signal {-self.exit_status} ({signal.strsignal(-self.exit_status)})"
        return f"failed with status {self.exit_status}" if self.exit_status else "succeeded"

    def request(self, setting: Setting, token: str) -> messages.Reserve:
        options = read(self.options).replace(name=self.name)
        request = reserve.request_for(options, token, self.command, setting.visible)
        request.cards, request.runs_command = setting.cards, True
        request.id, request.submitted_at = str(self.id), self.queued_at
        return request


def spell(options: Options) -> str:
    """Without the name, so that the jobs of a sweep have one text."""
    texts = options.replace(name=None, on_pressure=None).texts()
    if options.on_pressure:  # a command need not be UTF-8
        texts["on_pressure"] = os.fsencode(options.on_pressure).decode("latin-1")
    return msgspec.json.encode(texts).decode()


@functools.lru_cache(maxsize=256)
def read(text: str) -> Options:
    texts = msgspec.json.decode(text)
    if "on_pressure" in texts:
        texts["on_pressure"] = os.fsdecode(texts["on_pressure"].encode("latin-1"))
    return Options.parse(texts)


def standing(options: Options, name: str, setting: Setting) -> tuple[int, str, int]:
    """Its priority's rank, its lane and its size. In one lane, no job fits where a smaller one does not."""
    size = options.request or options.limit
    kind = name if size.is_auto else size.unit
    lane = f"{kind} {options.gpus} {options.device} {setting.visible}"
    return PRIORITIES[::-1].index(options.priority), lane, size.amount
