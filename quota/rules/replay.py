"""A fault's report for the log: the ledger and the events that led there, which `scripts/replay` plays again.

It is a pickle, since it must hold whatever the ledger does. A report comes from a stranger, so loading one
finds only this package's classes, which have no I/O. Commands lose their arguments, which may be secret.
"""

import base64
import copy
import enum
import io
import pickle
import re
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from gpuquota.quota import tree
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.state import undo
from gpuquota.quota.rules.state.ledger import Ledger
from gpuquota.quota.rules.state.turn import Turn
from gpuquota.quota.text import printable

SHOWN_EVENTS = 20
_LINE_CHARS = 3000
_OURS = "gpuquota.quota."


def lines(ledger: Ledger, turns: list[Turn]) -> Iterator[str]:
    """For the ledger as it is after all but the last of `turns`. Read them before it changes again."""
    data = _dump(ledger, turns)
    for turn in _load(data)[1][-SHOWN_EVENTS:]:
        yield printable(f"event at {turn.now:.3f}: {turn.event}", 400)
    text = base64.b64encode(zlib.compress(data)).decode()
    starts = range(0, len(text), _LINE_CHARS)
    for number, start in enumerate(starts, 1):
        yield f"replay {number}/{len(starts)}: {text[start : start + _LINE_CHARS]}"


def read(log: str, number: int = 1) -> tuple[Ledger, list[Turn]]:
    """One of a log's reports: its turns, and the ledger as it was before them. Raises InvalidValue."""
    reports: list[list[str]] = []
    for place, text in re.findall(r" replay (\d+)/\d+: (\S+)", log):
        if place == "1" or not reports:
            reports.append([])
        reports[-1].append(text)
    if not 0 < number <= len(reports):
        raise InvalidValue(f"this log has no report number {number}: it has {len(reports)}")
    try:
        ledger, turns = _load(zlib.decompress(base64.b64decode("".join(reports[number - 1]))))
    except Exception as error:
        raise InvalidValue(
            f"the report is cut short, or of another release: {printable(str(error))}"
        ) from None
    for turn in reversed(turns[:-1]):
        undo.revert(turn.changes)
    return ledger, turns


class Heard:
    """Answers for the pages as they did in a turn. Mended code may ask more: then as if nothing had moved."""

    def __init__(self, ledger: Ledger, turn: Turn) -> None:
        self._ledger = ledger
        self._readings = iter(turn.rows)
        self._held = (held_bytes for _, _, held_bytes in turn.taken_back)

    def read(self, member: str, gpu: str) -> on.Reading:
        return next(self._readings, None) or self._ledger.members[member].accounts[gpu].reading

    def take_back(self, member: str, gpu: str, at_most: int, pending: int) -> int:
        return next(self._held, self._ledger.members[member].accounts[gpu].reading.used)


class _Dumper(pickle.Pickler):
    """The ledger's objects go one after another, since their chains are longer than Python's stack."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.objects: list[undo.Undoable] = []
        self._numbers: dict[object, int] = {}

    def persistent_id(self, thing: Any) -> object:
        is_entry, module = isinstance(thing, undo.Undoable), type(thing).__module__
        if not is_entry and module.startswith(("builtins", _OURS)):
            return None
        if isinstance(thing, type):
            return None
        if thing not in self._numbers:
            self._numbers[thing] = len(self._numbers)
            self.objects += [thing] * is_entry
        return self._numbers[thing], type(
            thing
        ) if is_entry else None  # any other is the broker's own, such as a ticket

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, enum.Enum):  # some Pythons would name `getattr`
            return type(thing), (thing.value,)
        if isinstance(thing, on.Restore):
            return on.Restore, ({key: _public_record(data) for key, data in thing.records.items()},)
        if not isinstance(thing, type) and getattr(thing, "command", None):
            thing = copy.copy(thing)
            setter = (
                msgspec.structs.force_setattr if isinstance(thing, msgspec.Struct) else object.__setattr__
            )
            setter(thing, "command", _public(thing.command))
            return thing.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


class _Loader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._known: dict[int, object] = {}

    def persistent_load(self, pid: Any) -> object:
        number, kind = pid
        return self._known.setdefault(number, object.__new__(kind) if kind else f"ticket {number}")

    def find_class(self, module: str, name: str) -> type:
        found = super().find_class(module, name) if module.startswith(_OURS) and "." not in name else None
        if not (isinstance(found, type) and found.__module__ == module != __name__):
            raise pickle.UnpicklingError(f"{module}.{name} is not one of the rules' classes")
        return found


def _dump(ledger: Ledger, turns: list[Turn]) -> bytes:
    dumper = _Dumper(file := io.BytesIO())
    dumper.dump((ledger, turns))
    for thing in dumper.objects:  # it grows meanwhile
        fields = undo.fields_of(thing)
        dumper.dump(
            (thing, fields | {"command": _public(fields["command"])} if "command" in fields else fields)
        )
    dumper.dump(None)
    return file.getvalue()


def _load(data: bytes) -> tuple[Ledger, list[Turn]]:
    loader = _Loader(io.BytesIO(data))
    ledger, turns = loader.load()
    for thing, fields in iter(loader.load, None):
        for name, value in fields.items():
            setattr(thing, name, value)
    return ledger, turns


def _public(command: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """Of a process's, the rules use only the name that it gives a job."""
    return "" if isinstance(command, str) else (tree.process_name(command),)


def _public_record(data: bytes) -> bytes:
    return re.sub(rb'("command": ?)"(?:[^"\\]|\\.)*"?', rb'\1""', data)
