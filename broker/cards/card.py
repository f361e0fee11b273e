"""The one place that reads what each card is: from NVML, and else from CUDA and the host.

`quota/kinds.py` says what follows from each trait. Every call here may block.
"""

import contextlib
import errno
import functools
import os
import socket
import time
from collections.abc import Set

from gpuquota import sockets
from gpuquota.broker.cards import cuda, nvml
from gpuquota.broker.cards.nvml import CardError, CardReading, Figures
from gpuquota.quota import kinds
from gpuquota.quota.errors import Error
from gpuquota.quota.rules.inputs import CardFound

_MODES = {1: kinds.EXCLUSIVE, 2: kinds.PROHIBITED, 3: kinds.EXCLUSIVE}  # numbered alike in CUDA and NVML
_MPS_SERVER = b"nvidia-cuda-mps\n"  # as much of its name as the kernel keeps
_RETRY_SECONDS = 10.0  # for a library that did not answer


def find_cards() -> tuple[str, list["Card"]]:
    """The driver's version and every card, served or not. Raises Error if there is none."""
    try:
        version = nvml.start()
        cards = [Card.at(index) for index in range(nvml.count())]
        if not cards:
            raise Error(
                "no GPU was found.\nCheck nvidia-smi, or try a simulated GPU: gpuquota sim -- COMMAND"
            )
    except Error:
        driver = cuda.ask()
        if not (driver and driver.devices):
            raise
        version, cards = (
            driver.version,
            [Card(index, None, each) for index, each in enumerate(driver.devices)],
        )
    for card in cards:
        card.others = [other for other in cards if other is not card]
        with contextlib.suppress(CardError):
            card.read(listing=False)  # a list that hangs must cost only its own card
    return version, cards


def read_cards() -> list[CardReading]:
    """Reads every card once, with no broker."""
    return [card.reading_or_problem(every_kind=True) for card in find_cards()[1]]


def has_mps_daemon() -> bool:
    """Whether a process that starts CUDA here would become a client of MPS."""
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    # A daemon that was killed leaves its socket. The kernel turns a datagram socket away from one that
    # listens, as of the wrong type, so the daemon hears nothing of this.
    try:
        with (
            sockets.address(pipes, "control") as address,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe,
        ):
            probe.connect(address)
    except OSError as error:
        return error.errno == errno.EPROTOTYPE
    return True


class Card:
    """Its sizes and traits are those of the last `read`, also of one that failed."""

    def __init__(self, index: int, device: nvml.Device | None, in_cuda: cuda.Device | None = None) -> None:
        known = device or in_cuda
        self.index = index
        self.device = device
        self.has_uuid = known is not None
        self.uuid, self.name = (known.uuid, known.name) if known else (f"unknown-{index}", "unknown")
        self.total_bytes = self.reserved_bytes = 0
        self.traits: kinds.Traits = frozenset()
        self.others: list[Card] = []
        self._in_cuda = in_cuda
        self._retry_at = 0.0
        self._has_mig = bool(in_cuda and in_cuda.has_mig)
        self._mode = in_cuda.compute_mode if in_cuda else 0
        self._is_numa_node = False
        self._graphics: Figures = {}
        self._clients: Figures = {}
        self._is_server: dict[int, bool] = {}

    @classmethod
    def at(cls, index: int) -> "Card":
        for _ in range(2):  # one passing fault must not cost the card its name
            with contextlib.suppress(CardError):
                return cls(index, nvml.Device(index))
        return cls(index, None)

    def found(self) -> CardFound:
        sizes = self.total_bytes, self.reserved_bytes
        return CardFound(self.uuid, self.index, self.name, *sizes, self._unreachable, self.traits)

    def read(
        self, *, listing: bool = True, every_kind: bool = False, expected: Set[int] = frozenset()
    ) -> CardReading:
        """Raises CardError. Graphics and MPS clients are slow to list, so they wait for `every_kind`, or
        for one of the `expected` processes to be missing."""
        try:
            return self._read(listing, every_kind, expected)
        except CardError as error:
            if not error.denied:
                raise
            self.traits = frozenset([kinds.MIG if self._has_mig else kinds.DENIED])
            raise CardError(kinds.described(self.traits)[0].meaning) from None

    def reading_or_problem(self, *, every_kind: bool = False) -> CardReading:
        try:
            return self.read(every_kind=every_kind)
        except CardError as error:
            return self._reading(0, None, problem=str(error))

    @functools.cached_property
    def _unreachable(self) -> frozenset[str]:
        """Those whose memory it cannot read."""
        own = self.device
        return frozenset(
            other.uuid for other in self.others if own and other.device and own.cannot_reach(other.device)
        )

    def _read(self, listing: bool, every_kind: bool, expected: Set[int]) -> CardReading:
        if not self.has_uuid:
            nvml.Device(self.index)
            self.traits = frozenset()
            raise CardError("it did not answer when the broker started. It does now: restart the broker")
        traits = self._modes()
        if kinds.refusal(traits) or kinds.refusal(self.traits):
            self.traits = frozenset(traits)  # now, since the queries below may fail
        before_bytes = self._free_in_nvml()
        if trait := kinds.refusal(traits):
            raise CardError(trait.meaning)

        computing = self._list_processes(every_kind, expected) if listing else None
        figures = None if computing is None else self._graphics | self._clients | computing
        servers = [pid for pid, is_server in self._is_server.items() if is_server]
        if self._clients or servers or has_mps_daemon():
            # The one process of an exclusive card is then the server, which takes any number of clients.
            traits = traits - {kinds.EXCLUSIVE} | {kinds.MPS}
        # The list and the free size are separate calls: never report more free than went with the list.
        free_bytes = None if before_bytes is None else min(before_bytes, self._free_in_nvml() or 0)
        if free_bytes is None or self._is_numa_node:
            listed = None if figures is None else [figures[pid] for pid in figures if pid not in servers]
            free_bytes = self._estimate_free(free_bytes, listed, traits)
        if figures:
            figures |= {pid: None for pid in servers if pid in figures}  # it may include its clients'
        self.traits = frozenset(traits)
        drawing = frozenset(self._graphics.keys() - (computing or {}).keys() - self._clients.keys())
        return self._reading(free_bytes, figures, drawing)

    def _reading(
        self,
        free_bytes: int,
        figures: Figures | None,
        drawing: frozenset[int] = frozenset(),
        problem: str | None = None,
    ) -> CardReading:
        sizes = self.total_bytes, self.reserved_bytes, free_bytes
        return CardReading(self.index, self.uuid, self.name, *sizes, figures, self.traits, drawing, problem)

    def _modes(self) -> set[str]:
        """What an admin has set. Where a query fails, its last answer stands."""
        if self.device is None and self._may_retry():
            with contextlib.suppress(Error):
                nvml.start()
                self.device, self.total_bytes = nvml.Device(self.uuid), 0
        if self.device:
            mode, has_mig = self.device.compute_mode(), self.device.has_mig()
            self._mode = self._mode if mode is None else mode
            self._has_mig = self._has_mig if has_mig is None else has_mig
        return set(filter(None, [kinds.MIG if self._has_mig else None, _MODES.get(self._mode)]))

    def _free_in_nvml(self) -> int | None:
        if not (self.device and (memory := self.device.memory())):
            return None
        if memory[0] != self.total_bytes:
            self.reserved_bytes, self._is_numa_node = self.device.reserved_bytes(), self.device.is_numa_node()
        self.total_bytes, free_bytes = memory
        return free_bytes

    def _list_processes(self, every_kind: bool, expected: Set[int]) -> Figures | None:
        if self.device is None:
            return None
        computing = self.device.processes("Compute")
        pids = (computing or {}).keys()
        # A client's figure measures its context, so it must be as fresh as the others.
        if every_kind or self._clients or expected - pids:
            self._clients = self.device.processes("MPSCompute") or {}
        if every_kind:
            self._graphics = self.device.processes("Graphics") or {}
        known = {} if every_kind else self._is_server
        self._is_server = {
            pid: known[pid] if pid in known else _is_mps_server(pid) for pid in pids - expected
        }
        return computing

    def _estimate_free(
        self, in_nvml_bytes: int | None, listed: list[int | None] | None, traits: set[str]
    ) -> int:
        """For a card whose free memory NVML does not know, or understates. Adds the traits that say how."""
        is_complete = listed is not None and None not in listed
        listed_bytes = sum(filter(None, listed or ()))
        if in_nvml_bytes is not None:
            traits.add(kinds.NUMA)
            unlisted_bytes = self.total_bytes - self.reserved_bytes - listed_bytes
            return max(in_nvml_bytes, unlisted_bytes) if is_complete else in_nvml_bytes

        in_cuda = self._ask_cuda()
        self.total_bytes, self.reserved_bytes = in_cuda.total_bytes, 0
        free_bytes = max(0, self.total_bytes - listed_bytes)
        if self.device is None:
            traits.add(kinds.NO_NVML)
        if in_cuda.is_integrated:
            import psutil  # no other card needs it

            traits.add(kinds.INTEGRATED)
            # CUDA's own figure would need a context, and counts the page cache as used.
            return min(free_bytes, int(psutil.virtual_memory().available))
        if self.device:
            traits.add(kinds.NO_MEMORY_FIGURE)
        if not is_complete:
            traits.add(kinds.UNMEASURED)
        return free_bytes

    def _ask_cuda(self) -> cuda.Device:
        if self._in_cuda is None and self._may_retry() and (driver := cuda.ask()):
            self._in_cuda = next((device for device in driver.devices if device.uuid == self.uuid), None)
        if self._in_cuda is None:
            raise CardError("NVML has no memory figure for it, and CUDA does not find it")
        return self._in_cuda

    def _may_retry(self) -> bool:
        if time.monotonic() < self._retry_at:
            return False
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        return True


def _is_mps_server(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
        return file.read() == _MPS_SERVER
    return False
