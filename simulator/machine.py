"""A simulated machine: its cards, the environment that reaches them, and their own count of what is held."""

import contextlib
import ctypes
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self, Unpack

from gpuquota.simulator import checkpoints
from gpuquota.simulator import switches as switch_table
from gpuquota.simulator.brokers import end_broker
from gpuquota.simulator.control import MAX_GPUS, MAX_PROCESSES, library, library_path
from gpuquota.simulator.faults import Action, Fault, Scope
from gpuquota.simulator.strays import end_queues
from gpuquota.simulator.switches import MIB, SWITCHES, Value

_MAX_CARD_BYTES = 1 << 40
_OUT_OF_MEMORY = 2
_NVML_UNKNOWN = 999
# PyTorch's RPATH beats the search path, so the stand-in runtimes have to be preloaded.
_PRELOADS = ("libcudart.so.13", "libcudart.so.12", "libdevice-files.so")
_HOST_MEMORY = "libhost-memory.so"


class Machine:
    """Cards that every process started with `env` shares. Use it in a `with` block, or `close()` it.

    `gpus` are the cards' sizes in bytes; with none, the driver is there but finds no device. `switches`
    are those of switches.py, and override any in GPUQUOTA_SIM_SET (`name=value,name=value`).

    Faults name a function by its symbol (`cuCtxCreate_v3`), by its base name for all its versions
    (`cuCtxCreate`), or by a prefix (`cuMemPool*`, `cu*`, `nvml*`). `Scope` lists their keywords.
    """

    def __init__(
        self,
        gpus: Sequence[int],
        context_bytes: int = 256 * MIB,
        reserved_bytes: int = 0,
        switches: Mapping[str, Value] | None = None,
    ) -> None:
        if len(gpus) > MAX_GPUS:
            raise ValueError(f"a simulated machine has at most {MAX_GPUS} GPUs, not {len(gpus)}")
        for size in gpus:
            if not reserved_bytes < size <= _MAX_CARD_BYTES:
                raise ValueError(
                    f"a simulated GPU is larger than the driver's reserve ({reserved_bytes} bytes) "
                    f"and at most 1 TiB, so it cannot have {size} bytes"
                )
        settings: dict[str, Value] = {name: switch.default for name, switch in SWITCHES.items()}
        settings |= {"context_bytes": context_bytes, "reserved_bytes": reserved_bytes}
        settings |= parse_settings(os.environ.get("GPUQUOTA_SIM_SET", "").split(","))
        settings |= switches or {}

        self.gpus = list(gpus)
        self.switches: dict[str, Value] = {}
        self.folder = Path(tempfile.mkdtemp(prefix="gpuquota-sim-"))
        self.library_folder = self.folder / "lib"
        self._uuids = [uuid.uuid4() for _ in gpus]
        self._faults: list[Fault] = []
        self._handle: int | None = None
        try:
            self._create()
            self.env = self._environment()
            for name, value in settings.items():
                self.set(name, value)
        except BaseException:
            self.close()
            raise

    def uuid(self, index: int) -> str:
        return f"GPU-{self._uuids[index]}"

    def used_bytes(self, index: int = 0) -> int:
        """All that is held on the card, without the driver's reserve."""
        return int(library().control_used(self._open, self._card(index)))

    def peak_bytes(self, index: int = 0) -> int:
        """The most that `used_bytes` has been since the start or `reset_peak`."""
        return int(library().control_peak(self._open, self._card(index)))

    def reset_peak(self, index: int = 0) -> None:
        library().control_reset_peak(self._open, self._card(index))

    def process_bytes(self, index: int = 0) -> dict[int, int]:
        """What each process holds, whatever NVML is set to say.

        Shared memory counts once: for its creator, or for an importer once the creator has let go.
        """
        return self._processes(index, imported=False)

    def imported_bytes(self, index: int = 0) -> dict[int, int]:
        """What each process has imported and `process_bytes` counts for another."""
        return self._processes(index, imported=True)

    def set(self, switch: str, value: Value) -> None:
        """Change a switch, for running processes too."""
        number = switch_table.encode(switch, value)
        if SWITCHES[switch].is_per_card and number >> len(self.gpus) > 0:
            raise ValueError(f"the machine has {len(self.gpus)} GPUs, so switch {switch} cannot be {value}")
        library().control_set(self._open, list(SWITCHES).index(switch), number)
        self.switches[switch] = value
        if switch in ("driver", "nvml", "loader"):
            self._link_libraries()
        # Only then, since it stands before every `open`.
        if switch == "integrated" and number and not (link := self.library_folder / _HOST_MEMORY).exists():
            link.symlink_to(library_path(_HOST_MEMORY))
            self.env["LD_PRELOAD"] += f":{link}"

    def set_busy(self, pid: int, busy: bool = True) -> None:
        """Have NVML report the process as computing, as it does for a moment after each copy."""
        if not library().control_set_busy(self._open, pid, busy):
            raise ValueError(f"process {pid} has not initialised the simulated driver")

    def count(self, function: str = "cu*", **scope: Unpack[Scope]) -> Fault:
        """Only count the calls, in the answer's `calls`."""
        return self._fault(function, Action.COUNT, 0, scope)

    def fail(self, function: str = "cu*", result: int | None = None, **scope: Unpack[Scope]) -> Fault:
        """Fail one call, or `times` calls: by default as out of memory, or in NVML as an unknown error."""
        if result is None:
            result = _NVML_UNKNOWN if function.startswith("nvml") else _OUT_OF_MEMORY
        scope.setdefault("times", 1)
        return self._fault(function, Action.FAIL, result, scope)

    def delay(self, function: str, seconds: float, **scope: Unpack[Scope]) -> Fault:
        return self._fault(function, Action.DELAY, round(seconds * 1e6), scope)

    def block(self, function: str, **scope: Unpack[Scope]) -> Fault:
        """Hold callers inside the function until the fault is removed."""
        return self._fault(function, Action.BLOCK, 0, scope)

    def crash(self, function: str, **scope: Unpack[Scope]) -> Fault:
        """End one caller's process with SIGSEGV, or those of `times` calls."""
        scope.setdefault("times", 1)
        return self._fault(function, Action.CRASH, 0, scope)

    def checkpoint_state(self, pid: int) -> str:
        """`running`, `locked`, `checkpointed` or `failed`. A process that has ended keeps its last."""
        return checkpoints.read(self._open, pid)[0]

    def checkpoint_counts(self, pid: int | None = None) -> checkpoints.Counts:
        """Of one process or of all, whether or not they have ended."""
        return checkpoints.read(self._open, pid or 0)[1]

    def calls(self, pid: int | None = None) -> list[str]:
        """The symbols called while the `trace` switch was on, in order."""
        records = (line.split() for line in (self.folder / "cards" / "trace").read_text().splitlines())
        return [symbol for caller, symbol in records if pid in (None, int(caller))]

    def close(self) -> None:
        """End the broker that was started here, if any, and remove the machine."""
        for fault in self._faults:
            fault.remove()
        if any(self.folder.glob("state/queue-*")):  # first, or its runner would start another
            end_queues(str(self.folder / "cards"))
        for lock in (self.folder / "run" / "broker.lock", *self.folder.glob("run/annexes/*/broker.lock")):
            end_broker(lock)
        if self._handle is not None:
            library().control_close(self._handle)
            self._handle = None
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _open(self) -> int:
        if self._handle is None:
            raise ValueError("the simulated machine is closed")
        return self._handle

    def _card(self, index: int) -> int:
        if not 0 <= index < len(self.gpus):
            raise IndexError(f"the machine has {len(self.gpus)} GPUs, so none has index {index}")
        return index

    def _create(self) -> None:
        # Like /dev/nvidia*, the cards are open to every user.
        for name, mode in [("", 0o755), ("cards", 0o777), ("lib", 0o755), ("run", 0o755), ("state", 0o700)]:
            (self.folder / name).mkdir(exist_ok=True)
            (self.folder / name).chmod(mode)
        for name, text, mode in [("config.toml", 'headroom = "0"\n', 0o644), ("cards/trace", "", 0o666)]:
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(mode)
        (self.folder / "dev").mkdir()
        (self.folder / "dev").chmod(0o755)
        for suffix in ["ctl", *range(len(self.gpus))] if self.gpus else []:
            (self.folder / "dev" / f"nvidia{suffix}").symlink_to(os.devnull)
        self._handle = library().control_create(
            os.fsencode(self.folder / "cards"),
            len(self.gpus),
            (ctypes.c_int64 * len(self.gpus))(*self.gpus),
            b"".join(card.bytes for card in self._uuids),
        )
        if self._handle is None:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.folder))

    def _link_libraries(self) -> None:
        driver, nvml = self.switches.get("driver", "none"), self.switches.get("nvml", False)
        layer = "" if self.switches.get("loader", "none") == "none" else "loader/"
        release = "" if driver == "current" else f"{driver}/"
        self._link("libcuda.so", None if driver == "none" else f"{release}{layer}libcuda.so.1")
        has_nvml = switch_table.encode("nvml", nvml)
        self._link("libnvidia-ml.so", f"{layer}libnvidia-ml.so.1" if has_nvml else None)

    def _link(self, name: str, target: str | None) -> None:
        # A wheel cannot hold links, and a copy under the second name would be a second driver.
        for link in (self.library_folder / name, self.library_folder / f"{name}.1"):
            link.unlink(missing_ok=True)
            if target:
                link.symlink_to(library_path(target))

    def _environment(self) -> dict[str, str]:
        # The outer choice of cards names real ones.
        outer = ("CUDA_VISIBLE_DEVICES", "GPUQUOTA_SIM_CARDS")
        env = {name: value for name, value in os.environ.items() if name not in outer}
        env |= {
            "GPUQUOTA_SIM": str(self.folder / "cards"),
            "GPUQUOTA_DIR": str(self.folder / "run"),
            "GPUQUOTA_STATE_DIR": str(self.folder / "state"),
            "GPUQUOTA_CONFIG": str(self.folder / "config.toml"),
        }
        # The links keep spaces in the install path out of LD_PRELOAD, which would split at them.
        preloads = [self.library_folder / name for name in _PRELOADS]
        for link in preloads:
            link.symlink_to(library_path(link.name))
        first = dict.fromkeys(["LD_LIBRARY_PATH", "LIBRARY_PATH"], str(self.library_folder))
        first["LD_PRELOAD"] = ":".join(map(str, preloads))
        for name, paths in first.items():
            env[name] = f"{paths}:{env[name]}" if env.get(name) else paths
        return env

    def _processes(self, index: int, imported: bool) -> dict[int, int]:
        pids, sizes = (ctypes.c_int64 * MAX_PROCESSES)(), (ctypes.c_int64 * MAX_PROCESSES)()
        count = library().control_processes(self._open, self._card(index), imported, pids, sizes)
        held: dict[int, int] = {}
        for pid, size in zip(pids[:count], sizes[:count], strict=True):
            held[pid] = held.get(pid, 0) + size
        return held

    def _fault(self, function: str, action: Action, value: int, scope: Scope) -> Fault:
        self._faults.append(Fault(self._open, function, action, value, scope))
        return self._faults[-1]


def parse_settings(settings: Sequence[str]) -> dict[str, Value]:
    """Switches from `NAME=VALUE` texts. A size may have a unit."""
    parsed: dict[str, Value] = {}
    for setting in filter(str.strip, settings):
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise ValueError(f"a switch is set as NAME=VALUE, not {setting!r}")
        parsed[name] = text
        if name.endswith("_bytes") and text[-1:].isalpha():
            with contextlib.suppress(KeyError, ValueError):
                parsed[name] = int(float(text[:-3]) * {"KiB": 1 << 10, "MiB": MIB, "GiB": 1 << 30}[text[-3:]])
        switch_table.encode(name, parsed[name])
    return parsed
