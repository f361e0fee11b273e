"""A job's life: its phases, and every way from one to another. Only `jobs/lifecycle.py` moves a job.

Being stopped is no phase. A stopped job goes through the same ones, as its processes end.
"""

from enum import Enum, auto

from gpuquota.quota.messages import JobState


class Phase(Enum):
    NEW = auto()  # not in the ledger yet, so it can be refused without a trace
    RUNNING = auto()
    WAITING = auto()  # it has a place in the queue
    ORPHANED = auto()  # its root or its owner has gone
    ORPHAN_WAITING = auto()  # both at once
    DRAINING = auto()  # no orphan, but all that is left of it is memory that the card does not have back
    ENDED = auto()


class Change(Enum):
    ENTER = auto()
    JOIN = auto()  # a process joins it
    OWN = auto()  # someone reserves it
    QUEUE = auto()
    DEQUEUE = auto()  # it leaves its last place in the queue: admitted, refused or withdrawn
    ABANDON = auto()  # its root dies, or its owner dies or lets go
    EMPTY = auto()  # it has no process and no owner
    END = auto()  # it needs nothing any more


NEW, RUNNING, WAITING, ORPHANED, ORPHAN_WAITING, DRAINING, ENDED = Phase


def _also(*phases: Phase) -> dict[Phase, Phase]:
    """Phases in which the change may happen too, and which it leaves as they are."""
    return {phase: phase for phase in phases}


# For each change, from which phase to which. Anything else is a fault in the rules.
TRANSITIONS = {
    Change.ENTER: {NEW: RUNNING},
    Change.QUEUE: {RUNNING: WAITING, ORPHANED: ORPHAN_WAITING} | _also(WAITING, ORPHAN_WAITING),
    Change.DEQUEUE: {WAITING: RUNNING, ORPHAN_WAITING: ORPHANED},
    Change.ABANDON: {RUNNING: ORPHANED, WAITING: ORPHAN_WAITING} | _also(ORPHANED, ORPHAN_WAITING),
    Change.OWN: {ORPHANED: RUNNING, ORPHAN_WAITING: WAITING, DRAINING: RUNNING} | _also(RUNNING, WAITING),
    Change.JOIN: {DRAINING: RUNNING} | _also(RUNNING, WAITING, ORPHANED, ORPHAN_WAITING),
    Change.EMPTY: {RUNNING: DRAINING} | _also(ORPHANED, DRAINING),
    Change.END: {RUNNING: ENDED, ORPHANED: ENDED, DRAINING: ENDED},
}

# What `status` calls each.
STATES: dict[Phase, JobState] = {
    RUNNING: "running",
    WAITING: "waiting",
    ORPHANED: "orphaned",
    ORPHAN_WAITING: "waiting",
    DRAINING: "orphaned",
}


def after(phase: Phase, change: Change) -> Phase:
    if phase not in TRANSITIONS[change]:
        raise AssertionError(f"{change.name} cannot happen to a job that is {phase.name}")
    return TRANSITIONS[change][phase]
