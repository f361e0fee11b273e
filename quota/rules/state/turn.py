"""One event with all that it read and changed: enough to take it back, and to play it again."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from gpuquota.quota.rules.inputs import Input, Reading
from gpuquota.quota.rules.state.undo import Change


@dataclass(slots=True)
class Turn:
    event: Input
    now: float
    epoch: float
    changes: list[Change]
    rows: list[Reading | None] = field(default_factory=list)  # as read, in order. None: as the ledger had it
    taken_back: list[tuple[str, str, int]] = field(default_factory=list)  # member, GPU, and what it held

    # How far it has come, for when it meets a fault.
    step: str | None = None  # of `settling.py`
    serving: Hashable = None  # who waits, as `settling.waiting` names them, or a stored record
