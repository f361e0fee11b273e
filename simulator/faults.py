"""Calls to the simulated driver and NVML that are counted, failed, delayed, blocked or crashed on purpose."""

import enum
from typing import Self, TypedDict

from gpuquota.simulator.control import library

_BEFORE, _AFTER, _MIDWAY = range(3)
_TRANSFERS = ("cuCheckpointProcessCheckpoint", "cuCheckpointProcessRestore")


class Action(enum.IntEnum):
    COUNT = 0
    FAIL = 1
    DELAY = 2
    BLOCK = 3
    CRASH = 4


class Scope(TypedDict, total=False):
    """Which of the calls to a function a fault applies to. By default, all."""

    pid: int  # only in the process whose getpid() is this
    tag: str  # only in processes started with GPUQUOTA_SIM_TAG set to this
    nth: int  # from the Nth matching call on, counting from 1
    times: int | None  # for this many calls; None is for ever
    after: bool  # once the call has had its effect, instead of before
    midway: bool  # in the middle of a checkpoint or a restore, instead of before


class Fault:
    """In force from its making until `remove()`, or the end of its `with` block."""

    def __init__(self, machine: int, function: str, action: Action, value: int, scope: Scope) -> None:
        tag, nth, times = scope.get("tag", ""), scope.get("nth", 1), scope.get("times")
        if not function.startswith(("cu", "nvml")) or len(function.encode()) > 63:
            raise ValueError(f"{function!r} is not the name of a driver or NVML function")
        if len(tag.encode()) > 31:
            raise ValueError(f"the tag {tag!r} is longer than 31 bytes")
        if nth < 1:
            raise ValueError(f"calls count from 1, so nth cannot be {nth}")
        moment = _AFTER if scope.get("after") else _BEFORE
        if scope.get("midway"):
            if function not in _TRANSFERS or moment == _AFTER:
                raise ValueError(f"midway is for {' and '.join(_TRANSFERS)}, and does not go with after")
            moment = _MIDWAY
        self._machine = machine
        self._final: tuple[int, int] | None = None
        self._index: int = library().control_add_fault(
            *(machine, function.encode(), tag.encode(), scope.get("pid", 0), action, value),
            *(nth, -1 if times is None else times, moment),
        )
        if self._index < 0:
            raise ValueError("too many faults are in force at once: remove some")

    @property
    def calls(self) -> int:
        """How many calls matched."""
        return self._counts()[0]

    @property
    def hits(self) -> int:
        """How many of them were failed, delayed, blocked or crashed, those still waiting included."""
        return self._counts()[1]

    def remove(self) -> None:
        """End the fault. Calls that it blocks go on."""
        if self._final is None:
            self._final = self._counts()
            library().control_remove_fault(self._machine, self._index)

    def _counts(self) -> tuple[int, int]:
        return self._final or (
            library().control_fault_calls(self._machine, self._index),
            library().control_fault_hits(self._machine, self._index),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
