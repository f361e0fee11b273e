"""What the simulated driver has recorded of its checkpoint calls."""

import ctypes
from typing import NamedTuple

from gpuquota.simulator.control import library

_STATES = ("running", "locked", "checkpointed", "failed")


class Counts(NamedTuple):
    """A call counts as it begins, whatever becomes of it."""

    locks: int
    checkpoints: int
    restores: int
    unlocks: int
    restores_without_room: int
    image_bytes: int  # the host memory that the last checkpoint took, until it is restored
    checkpoint_seconds: float  # spent in the driver's own work
    restore_seconds: float


def read(machine: int, pid: int) -> tuple[str, Counts]:
    tallies = (ctypes.c_int64 * len(Counts._fields))()
    state = library().control_checkpoints(machine, pid, tallies)
    *whole, checkpoint_us, restore_us = tallies
    return _STATES[state], Counts._make([*whole, checkpoint_us / 1e6, restore_us / 1e6])
