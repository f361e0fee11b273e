"""What the rules remember about parking. `parking/` has the rules, and docs/parking.md the whole story."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuquota.quota.rules.inputs import Ticket
from gpuquota.quota.rules.state.undo import Undoable

_NEVER = float("-inf")


class Image(NamedTuple):
    """What a process had on one card when it was parked."""

    size_bytes: int  # the most that it can have been
    used_bytes: int
    overhead_bytes: int


@dataclass(slots=True, eq=False)
class Standing(Undoable):
    """What a process has said of itself on its present connection, and what it was last ordered."""

    called_at: float | None = None  # its last call, if it is quiet
    is_wanted: bool = False  # a call waits at its gate
    obstacle: str = ""
    gpu_count: int = 0  # on how many it has an image
    order: int = 0  # the number of one that it has yet to answer
    unlocked_at: float = _NEVER  # when it was last told to, unless another order has followed


@dataclass(slots=True, eq=False)
class Attempt(Undoable):
    """To park a job."""

    cause: str
    is_forced: bool  # a call of the job does not call it off
    since: float
    due_at: float
    step: Literal["new", "locking", "weighing", "leaving"] = "new"
    number: int = 0  # of its `Weigh`


@dataclass(slots=True, eq=False)
class Waking(Undoable):
    """A parked job that has been admitted again."""

    since: float
    step: Literal["admitted", "proving", "returning"] = "admitted"
    due_at: float = _NEVER  # when to prove the room, or when the step is overdue
    number: int = 0  # of its `ProveRoom`
    problem: str | None = None  # with the latest
    is_announced: bool = False


class Caller(NamedTuple):
    """Who waits for the answer to `park` or `wake`."""

    wants: Literal["park", "wake"]
    user: str
    parks: int = 0  # a `park` is done once the job has been parked more often than this


@dataclass(slots=True, eq=False)
class Parking(Undoable):
    """Of a job that has agreed to be parked."""

    after_seconds: float
    count: int = 0
    parked_seconds: float = 0.0  # up to `parked_at`
    parked_at: float | None = None

    attempt: Attempt | None = None
    waking: Waking | None = None
    callers: dict[Ticket, Caller] = field(default_factory=dict)
    last_number: int = 0  # of its orders and instructions
    woke_at: float = _NEVER
    transfer_seconds: float = 0.0  # of its latest park and wake
    told_at: float = _NEVER
    was_needed: bool = False  # it would have been parked, but for a refusal
    setback: str = ""  # why the latest attempt failed
    setback_seconds: float = 0.0
    retry_at: float = _NEVER
    died_in_a_step_at: float = _NEVER  # a process of it, by a signal that the broker could not see
    rests_until: float = _NEVER  # after a fault in the rules, which must not hold up other jobs

    def seconds_until(self, now: float) -> float:
        return self.parked_seconds + (0.0 if self.parked_at is None else now - self.parked_at)

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number
