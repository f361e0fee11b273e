"""The latest events, each with all that it read and changed: enough to go back, and play them again."""

from dataclasses import dataclass, field

from gpuquota.quota.rules.inputs import Input, Reading, Rows
from gpuquota.quota.rules.state.undo import Change

# Turns are kept in two batches, and the older goes when the newer is full.
BATCH_TURNS = 100
BATCH_ENTRIES = 5_000  # readings and changes: one sample reads every process's row


@dataclass(slots=True)
class Turn:
    event: Input
    now: float
    epoch: float
    changes: list[Change]
    heard: list[Reading | int] = field(default_factory=list)  # the pages' answers, in order
    cut: list[tuple[str, str]] = field(default_factory=list)  # the rows whose credit it took back


class Turns:
    """Also stands between the rules and the pages, to note their answers."""

    def __init__(self, rows: Rows) -> None:
        self.current: Turn | None = None
        self._rows = rows
        self._older: list[Turn] = []
        self._newer: list[Turn] = []
        self._entries = 0

    @property
    def past(self) -> list[Turn]:
        return self._older + self._newer

    def keep(self, turn: Turn) -> None:
        self._newer.append(turn)
        self._entries += len(turn.changes) + len(turn.heard)
        if len(self._newer) >= BATCH_TURNS or self._entries >= BATCH_ENTRIES:
            self._older, self._newer, self._entries = self._newer, [], 0

    def read(self, member: str, gpu: str) -> Reading:
        reading = self._rows.read(member, gpu)
        if self.current:  # the metrics read between events
            self.current.heard.append(reading)
        return reading

    def take_back(self, member: str, gpu: str, at_most: int, pending: int) -> int:
        assert self.current
        self.current.cut.append((member, gpu))
        held_bytes = self._rows.take_back(member, gpu, at_most, pending)
        self.current.heard.append(held_bytes)
        return held_bytes
