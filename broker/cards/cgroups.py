"""Backs each job's limit with the driver's own, which binds a cgroup (`driver_limit` in the config).

A process is moved to a child of the cgroup that it is in, so whatever systemd, Slurm or a container
has set for it still applies. The processes that it starts afterwards are in there too, shim or no shim.
"""

import asyncio
import contextlib
import functools
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from gpuquota.broker.cards import nvml
from gpuquota.broker.cards.card import Card
from gpuquota.broker.cards.watch import HUNG_SECONDS
from gpuquota.broker.core.engine import Engine
from gpuquota.broker.core.rows import Member
from gpuquota.broker.core.troubles import Troubles
from gpuquota.broker.host import processes
from gpuquota.broker.host.background import finishes, in_thread, spawn
from gpuquota.quota import kinds
from gpuquota.quota.rules import instructions

_PREFIX = "gpuquota-job-"


@functools.cache
def _mount_point() -> str | None:
    with contextlib.suppress(OSError), open("/proc/self/mounts", errors="replace") as mounts:
        return next((line.split()[1] for line in mounts if line.split()[2] == "cgroup2"), None)
    return None


def why_unavailable(cards: Iterable[Card]) -> str | None:
    """Asks NVML, so it may block."""
    served = [card.device for card in cards if card.total_bytes and not kinds.refusal(card.traits)]
    if not (served and all(device and device.can_limit_cgroups(_mount_point() or "/") for device in served)):
        return "it needs driver R615 or later with its NVML, a recent nvidia-ml-py, and no MIG"
    if os.geteuid() != 0:
        return "the broker is not root"
    if _mount_point() is None:
        return "cgroup v2 is not mounted"
    return None


class DriverLimits:
    def __init__(self, engine: Engine, cards: Mapping[str, Card], troubles: Troubles) -> None:
        self._engine = engine
        self._cards = cards
        self._troubles = troubles
        self._limit_bytes: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by job, then by GPU
        self._groups: dict[str, set[str]] = {}
        self._in_force = False
        self._turn = asyncio.Lock()
        engine.on(instructions.ShowShare, self._show_share)
        engine.on(instructions.ClosePage, self._close)

    async def configured(self) -> None:
        """Jobs that have the driver's limit keep it, whatever the config says now."""
        reason, wanted = None, self._engine.rules.config.driver_limit
        if wanted:
            asking = in_thread(lambda: why_unavailable(self._cards.values()))
            reason = asking.result() if await finishes(asking, HUNG_SECONDS) else "NVML does not answer"
        self._in_force = wanted and not reason
        if reason:
            self._troubles.report("driver limit", f"driver_limit is set but not in force: {reason}")
        else:
            self._troubles.clear("driver limit")

    def enclose(self, member: Member) -> None:
        if not (self._in_force and member.has_shim):
            return
        name = f"{_PREFIX}{zlib.crc32(member.job.encode()):08x}"
        try:
            with open(f"/proc/{member.process.pid}/cgroup") as file:
                current = next(line[3:].rstrip("\n") for line in file if line.startswith("0::"))
            if os.path.basename(current).startswith(_PREFIX):  # its parent's job's, or ours from before
                current = os.path.dirname(current)
            path = os.path.join(f"{_mount_point()}{current}", name)
            if not processes.is_alive(member.process):
                return
            os.makedirs(path, exist_ok=True)
            if path not in self._groups.setdefault(member.job, set()):
                self._groups[member.job].add(path)
                for gpu, limit_bytes in self._limit_bytes[member.job].items():
                    self._limit(gpu, path, limit_bytes)
            _move(member.process.pid, path)
        except (OSError, StopIteration) as error:
            self._report(error)

    def _show_share(self, step: instructions.ShowShare) -> None:
        limits = self._limit_bytes[step.job]
        if step.limit_bytes and limits.get(step.gpu) != step.limit_bytes and step.gpu in self._cards:
            limits[step.gpu] = step.limit_bytes
            for path in self._groups.get(step.job, ()):
                self._limit(step.gpu, path, step.limit_bytes)

    def _close(self, step: instructions.ClosePage) -> None:
        gpus = self._limit_bytes.pop(step.job, {})
        for path in self._groups.pop(step.job, ()):
            for gpu in gpus:
                self._limit(gpu, path, None)
            self._later(functools.partial(_remove, path))

    def _limit(self, gpu: str, path: str, limit_bytes: int | None) -> None:
        if device := self._cards[gpu].device:
            self._later(functools.partial(device.limit_cgroup, path, limit_bytes))

    def _later(self, call: Callable[[], None]) -> None:
        async def in_turn() -> None:
            async with self._turn:
                try:
                    await in_thread(call)
                except (OSError, nvml.CardError) as error:
                    self._report(error)

        spawn(in_turn())

    def _report(self, error: Exception) -> None:
        self._troubles.report("driver limit", f"the driver's own limit failed for a job: {error}")


def _move(pid: int, path: str) -> None:
    with contextlib.suppress(ProcessLookupError), open(f"{path}/cgroup.procs", "w") as file:
        file.write(str(pid))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # whoever owns the parent may have removed it all
        with open(f"{path}/cgroup.procs") as file:
            for pid in file.read().split():
                _move(int(pid), os.path.dirname(path))
        os.rmdir(path)
