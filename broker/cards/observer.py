"""The part of a look at a card that may block: asking NVML, and finding out who its processes are."""

import dataclasses
import math
import os
import time
from typing import NamedTuple

from gpuquota.broker.cards import nvml
from gpuquota.broker.cards.card import Card
from gpuquota.broker.host import peers, processes
from gpuquota.quota import kinds
from gpuquota.quota.rules import inputs
from gpuquota.quota.rules.overhead import Charging

PERIOD_SECONDS = 1.0
_SANDBOX_PID = 1  # in gVisor, NVML adds up all the sandbox's processes under this one


@dataclasses.dataclass
class Proof:
    """Ballast that is on the card for a moment, to show that a parked job would fit."""

    free_bytes: int  # with less than this free, NVML may still be counting it
    is_held: bool = True
    gone_at: float = math.inf
    shown_until: float = math.inf

    def let_go(self, now: float, lag_seconds: float) -> None:
        self.is_held, self.gone_at, self.shown_until = False, now, now + lag_seconds

    def may_be_in(self, reading: nvml.CardReading, began_at: float) -> bool:
        return began_at < self.gone_at or (
            began_at < self.shown_until and reading.free_bytes < self.free_bytes
        )


class OwnUse:
    """What the broker's children do on the card, as far as a look needs to know."""

    def __init__(self) -> None:
        self.groups: set[int] = set()  # their process groups
        self.holder_pid: int | None = None
        self.holder_bytes = 0
        self.testing_bytes = 0  # the most that a running self-test takes
        self.tester_pid: int | None = None  # of parking's self-test
        self.tester_bytes = 0  # the most that it takes
        self.proof: Proof | None = None
        self.is_listed = False  # NVML has given a figure for one of them
        self.ballast_bytes = 0
        self.buffers: set[str] = set()  # the shared ones whose holder lives
        self.charging = Charging()
        self.changes = 0
        self.changing = 0  # orders in flight


class Look(NamedTuple):
    reading: nvml.CardReading
    seen: list[inputs.Seen]
    own_bytes: int | None  # NVML's figures for the holder's process group
    tester_bytes: int  # and for that of parking's self-test


class Observer:
    def __init__(self, card: Card, own: OwnUse) -> None:
        self._card = card
        self._own = own
        self._thorough_at = 0.0
        self._knows_work = False
        self._was_explained = False
        self._known: dict[int, tuple[inputs.Seen, int | None]] = {}  # who each pid is, and its group

    def look(self, shims: set[int], with_contexts: set[int], survey: bool) -> Look:
        """`with_contexts` are the members that NVML should list."""
        # Frequent polling stalls the driver for everyone, so the slow queries keep to the period.
        thorough = survey and time.monotonic() >= self._thorough_at
        reading = self._card.read(every_kind=thorough, expected=with_contexts)
        if self._may_be_whole_sandbox(reading, with_contexts):
            reading = dataclasses.replace(reading, processes=None)
        busy: frozenset[int] = frozenset()
        if thorough:
            self._thorough_at = time.monotonic() + 0.9 * PERIOD_SECONDS
            busy = self._find_busy(reading)
        known, seen, own_bytes, tester_bytes = {}, [], 0, 0
        for pid, used_bytes in (reading.processes or {}).items():
            who, group = known[pid] = self._describe(pid, refresh=thorough and pid not in shims)
            if group in self._own.groups:
                own_bytes += (used_bytes or 0) if group == self._own.holder_pid else 0
                tester_bytes += (used_bytes or 0) if group == self._own.tester_pid else 0
                continue
            working = pid in busy or (False if self._knows_work and kinds.MPS not in reading.traits else None)
            computes = pid not in reading.drawing
            if (who.used_bytes, who.busy, who.computes) != (used_bytes, working, computes):
                who = dataclasses.replace(who, used_bytes=used_bytes, busy=working, computes=computes)
                known[pid] = who, group
            seen.append(who)
        self._known = known
        return Look(reading, seen, own_bytes, tester_bytes)

    def _find_busy(self, reading: nvml.CardReading) -> frozenset[int]:
        """The others are idle only if these explain the card's work: it may be put down to the wrong pid."""
        device = self._card.device
        found = device.busy_pids() if device else None
        busy = found or frozenset()
        listed = (reading.processes or {}).keys() | self._known.keys()
        # Beside processes that can be seen from here, one that cannot may be an MPS server.
        listed = {
            pid for pid in listed if self._describe(pid, refresh=False)[0].started is not None
        } or listed
        # A sample is given once, and the card goes on looking busy for a second.
        was_explained, self._was_explained = self._was_explained, not busy.isdisjoint(listed)
        is_explained = was_explained or self._was_explained
        self._knows_work = found is not None and (is_explained or not (busy or (device and device.is_busy())))
        return busy

    def _may_be_whole_sandbox(self, reading: nvml.CardReading, with_contexts: set[int]) -> bool:
        """A container's first process may be a job too, and then the figure is its own if it is alone."""
        is_alone = with_contexts == {_SANDBOX_PID} and not self._own.groups
        return (reading.processes or {}).keys() == {_SANDBOX_PID} and not is_alone

    def _describe(self, pid: int, refresh: bool) -> tuple[inputs.Seen, int | None]:
        known = self._known.get(pid)
        if known and not refresh:
            return known
        process = processes.find(pid)
        if known and process and known[0].started == process.started:
            return known
        group: int | None
        try:
            group = os.getpgid(pid)
        except OSError:
            group = known[1] if known else None
        if process is None:
            return inputs.Seen(pid, None), group
        uid = processes.uid_of(pid)
        user = None if uid is None else peers.user_name(uid)
        carries_limit = bool(processes.variable_of(pid, "GPUQUOTA_LIMIT"))
        command = processes.arguments_of(pid)
        groups = () if uid is None else peers.group_names(uid)
        who = inputs.Seen(pid, None, None, process.started, uid, user, command, carries_limit, groups=groups)
        who.claim_user = processes.claim_user_of(pid)
        return who, group
