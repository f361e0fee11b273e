"""The config file: its model, and how it is read from bytes."""

import codecs
import datetime
import difflib
import itertools
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpuquota.quota import claims
from gpuquota.quota.bounds import MAX_CONFIG_BYTES
from gpuquota.quota.errors import ConfigError, InvalidValue
from gpuquota.quota.options import DEFAULTS, USERS, Options, given_in
from gpuquota.quota.sizes import Size, parse_bytes, parse_duration, parse_size
from gpuquota.quota.text import printable, quoted

T = TypeVar("T")
_Path = tuple[str, ...]

# tomllib's cost grows with the square of a key's parts, and a table or a digit costs it hundreds of bytes.
_MAX_KEY_PARTS = 8
_MAX_WORD_CHARS = 1000
_MAX_ITEMS = 100_000  # the file's brackets, dots, commas and equals signs: enough for 30,000 users
_MAX_WARNINGS = 20  # each has cost a question to the user database
_TOKEN = re.compile(
    r'''\#.*|"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|'''
    r"""'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|(?P<word>[\w-]+)|(?P<item>[\[{.,=])|(?P<end>\n\s*)"""
)

_KEYS = {
    "": (
        *("admins", "headroom", "driver_limit"),
        *("defaults", "users", "groups", "namespaces", "reservations", "idle", "spill"),
    ),
    "spill": ("host",),
    "defaults": tuple(dict.fromkeys(("limit", "quota", *given_in(DEFAULTS)))),
    "users": ("quota", "high_until", *given_in(USERS)),
    "groups": ("quota",),
    "namespaces": ("quota",),
    "reservations": ("user", "device", "request"),
    "idle": ("after", "action", "dry_run", "unmanaged"),
}


@dataclass(frozen=True)
class Reservation:
    """Memory kept free for one user's job of this name."""

    name: str
    user: str
    device: str  # an index or a UUID
    request: Size


@dataclass(frozen=True)
class Idle:
    after_seconds: float
    stop: bool = False
    dry_run: bool = False  # only say what would be stopped
    unmanaged: bool = False  # stop unmanaged processes too
    park: bool = False

    @property
    def parks(self) -> bool:
        return self.park and not self.dry_run


@dataclass(frozen=True)
class Leave:
    """While it holds, a user's high priority counts against other users."""

    last_day: str
    ends_at: float  # seconds since the epoch

    def holds_at(self, moment: float) -> bool:
        return moment < self.ends_at


@dataclass(frozen=True)
class Config:
    admins: frozenset[str] = frozenset()
    headroom_bytes: int | None = None  # None: one context and 256 MiB
    driver_limit: bool = False  # back each job's limit with the driver's own, per cgroup
    defaults: Options = field(default_factory=Options)
    user_defaults: Mapping[str, Options] = field(default_factory=dict)
    default_quota_bytes: int | None = None
    user_quota_bytes: Mapping[str, int] = field(default_factory=dict)
    group_quota_bytes: Mapping[str, int] = field(default_factory=dict)
    namespace_quota_bytes: Mapping[str, int] = field(default_factory=dict)
    leaves: Mapping[str, Leave] = field(default_factory=dict)  # by user
    reservations: tuple[Reservation, ...] = ()
    idle: Idle | None = None
    host_spill_bytes: int | None = None  # for all jobs together. None: half of the machine's memory
    warnings: tuple[str, ...] = field(default=(), compare=False)

    def is_admin(self, uid: int, user: str) -> bool:
        return uid == 0 or user in self.admins

    def quota_bytes_of(self, user: str) -> int | None:
        if namespace := claims.namespace_of(user):
            return self.namespace_quota_bytes.get(namespace)
        return self.user_quota_bytes.get(user, self.default_quota_bytes)

    def defaults_of(self, user: str) -> Options:
        if claims.namespace_of(user):  # the others are about sizes and cards, which its claim has settled
            return Options(allocator=self.defaults.texts().get("allocator"))
        return self.defaults | self.user_defaults.get(user, Options())


def parse_config(
    data: bytes,
    source: str = "config.toml",
    user_exists: Callable[[str], bool] = lambda name: True,
    group_exists: Callable[[str], bool] = lambda name: True,
) -> Config:
    """Reads a config file that messages call `source`. Raises ConfigError, with the place."""
    file = _File(printable(source), data)
    top = file.table(())
    idle = file.table(("idle",))
    defaults = file.table(("defaults",))
    admins = top.get("admins", _names) or []
    users = {table.name: table for table in file.tables("users")}
    groups = {table.name: table for table in file.tables("groups")}
    namespaces = {_namespace(table): table for table in file.tables("namespaces")}
    reservations = {table.name: _reservation(table) for table in file.tables("reservations")}

    strangers: list[tuple[_Path, str, str]] = [(("admins",), "user", name) for name in admins]
    strangers += [(table.path, "user", name) for name, table in users.items()]
    strangers += [(table.path, "group", name) for name, table in groups.items()]
    strangers += [(("reservations", name, "user"), "user", kept.user) for name, kept in reservations.items()]
    exists = {"user": user_exists, "group": group_exists}
    warnings = (
        f"{file.source}: {_dotted(path)}: this machine has no {kind} {quoted(name)}"
        for path, kind, name in dict.fromkeys(strangers)
        if not (name.isprintable() and len(name) <= _MAX_WORD_CHARS and exists[kind](name))
    )
    return Config(
        admins=frozenset(admins),
        headroom_bytes=top.get("headroom", _bytes_or_zero),
        driver_limit=bool(top.get("driver_limit", _flag)),
        defaults=_options(defaults, DEFAULTS),
        user_defaults={
            name: found for name, table in users.items() if (found := _options(table, USERS)).texts()
        },
        default_quota_bytes=defaults.get("quota", _bytes_or_zero),
        user_quota_bytes=_by_name(users, "quota", _bytes_or_zero),
        group_quota_bytes=_by_name(groups, "quota", _bytes_or_zero),
        namespace_quota_bytes=_by_name(namespaces, "quota", _bytes_or_zero),
        leaves=_by_name(users, "high_until", _leave),
        reservations=tuple(reservations.values()),
        idle=_idle(idle) if idle.values else None,
        host_spill_bytes=file.table(("spill",)).get("host", _bytes_or_zero),
        warnings=tuple(itertools.islice(warnings, _MAX_WARNINGS)),
    )


def _by_name(tables: Mapping[str, "_Table"], key: str, read: Callable[[object], T]) -> dict[str, T]:
    return {name: table.require(key, read) for name, table in tables.items() if key in table.values}


def _options(table: "_Table", place: str) -> Options:
    def read(parse: Callable[[str], object]) -> Callable[[object], object]:
        return lambda value: parse(_spelled(value))

    return Options(**{name: table.get(name, read(option.parse)) for name, option in given_in(place).items()})


def _namespace(table: "_Table") -> str:
    try:
        return claims.parse_namespace(table.name)
    except InvalidValue as error:
        raise table.file.error(table.path, str(error)) from None


def _reservation(table: "_Table") -> Reservation:
    user, device = table.require("user", _text), table.require("device", _device)
    return Reservation(table.name, user, device, table.require("request", _size))


def _idle(table: "_Table") -> Idle:
    return Idle(
        after_seconds=table.require("after", _duration),
        stop=table.get("action", _action) == "stop",
        dry_run=bool(table.get("dry_run", _flag)),
        unmanaged=bool(table.get("unmanaged", _flag)),
        park=table.get("action", _action) == "park",
    )


class _File:
    def __init__(self, source: str, data: bytes) -> None:
        self.source = source
        self.lines = self._decode(data).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self._check_cost(text := "\n".join(self.lines))
        try:
            self.values = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{source}: {printable(str(error))}. {self._syntax_hint(str(error))}") from None

    def _decode(self, data: bytes) -> str:
        if len(data) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{self.source}: the file is over the limit of {MAX_CONFIG_BYTES} bytes")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            return data.decode("utf-16" if wide else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{self.source}:{line}: this is not UTF-8. Save the file as UTF-8") from None

    def _check_cost(self, text: str) -> None:
        items = dots = 0
        for token in _TOKEN.finditer(text):
            items += token.lastgroup == "item"
            if token.lastgroup in ("item", "end"):
                dots = dots + 1 if token[0] == "." else 0
            if dots >= _MAX_KEY_PARTS:
                problem = f"this key has over {_MAX_KEY_PARTS} parts. Put a name with dots in quotes"
            elif len(token["word"] or "") > _MAX_WORD_CHARS:
                problem = f"this word or number is over the limit of {_MAX_WORD_CHARS} characters"
            elif items > _MAX_ITEMS:
                problem = f"the file is over the limit of {_MAX_ITEMS} tables and settings. Use [defaults]"
            else:
                continue
            line = text.count("\n", 0, token.start()) + 1
            raise ConfigError(f"{self.source}:{line}: {problem}")

    def _syntax_hint(self, problem: str) -> str:
        number = problem.rpartition("(at line ")[2].partition(",")[0]
        line = self.lines[int(number) - 1] if number.isdigit() else self.lines[-1]
        if odd := [c for c in line.partition("#")[0] if c == "\0" or not c.isascii()]:
            return f"That line has the character {odd[0]!a}: use plain quotes and spaces, in UTF-8"
        return 'Write each setting once, with text and sizes in quotes, like quota = "24GiB"'

    def table(self, path: _Path, *, any_keys: bool = False) -> "_Table":
        values: Any = self.values
        for key in path:
            values = values.get(key, {})
        if not isinstance(values, dict):
            header = _dotted(path) + (".NAME" if any_keys else "")
            raise self.error(path, f"this must be a table. Write [{header}], with its settings beneath")
        known = _KEYS[path[0] if path else ""]
        for key in values:
            if key not in known and not any_keys:
                hint = _suggest_key(key, known)
                if len(path) == 2 and isinstance(values[key], dict):
                    hint = f'A name with a dot needs quotes: [{path[0]}."{_dotted((path[1], key))}"]'
                raise self.error((*path, key), f"unknown key. {hint}")
        return _Table(self, path, values)

    def tables(self, section: str) -> Iterator["_Table"]:
        for name in self.table((section,), any_keys=True).values:
            yield self.table((section, name))

    def error(self, path: _Path, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}:{self._line_of(path)}: {_dotted(path)}: {problem}")

    def _line_of(self, path: _Path) -> int:
        """The first line that spells the most of `path`. tomllib keeps no positions."""
        table: list[str] = []
        best, best_depth = 1, 0
        for number, line in enumerate(self.lines, 1):
            if "=" not in line and "[" not in line:
                continue
            is_header = line.lstrip().startswith("[")
            spelled = line.partition("]" if is_header else "=")[0]
            keys = [key.strip("[ \t\"'") for key in spelled.split(".", _MAX_KEY_PARTS)]
            if is_header:
                table = keys
            common = list(zip(keys if is_header else table + keys, path, strict=False))
            if len(common) > best_depth and all(here == wanted for here, wanted in common):
                best, best_depth = number, len(common)
        return best


@dataclass
class _Table:
    file: _File
    path: _Path
    values: dict[str, object]

    @property
    def name(self) -> str:
        return self.path[-1].strip()

    def get(self, key: str, read: Callable[[object], T]) -> T | None:
        return self.require(key, read) if key in self.values else None

    def require(self, key: str, read: Callable[[object], T]) -> T:
        if key not in self.values:
            raise self.file.error(self.path, f"{key} is missing")
        try:
            return read(self.values[key])
        except InvalidValue as error:
            raise self.file.error((*self.path, key), str(error)) from None


def _dotted(path: _Path) -> str:
    return printable(".".join(path), 200)


def _suggest_key(key: str, known: Collection[str]) -> str:
    if key in _KEYS[""]:
        return f"{key} belongs at the top of the file, before the first [table]"
    if close := difflib.get_close_matches(key[:64].strip().lower(), known, n=1):
        return f"Did you mean {close[0]}?"
    return f"The keys here are {', '.join(known)}"


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidValue("this must be text, in quotes")
    return value.strip()


def _names(value: object) -> list[str]:
    if not isinstance(value, list):
        raise InvalidValue('this must be a list, like ["user0", "user1"]')
    return [_text(name) for name in value]


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidValue("this must be true or false, without quotes")
    return value


def _spelled(value: object) -> str:
    """A bare number is read as text too, so that it is refused for having no unit."""
    return str(value) if isinstance(value, int | float) and abs(value) < 1e30 else _text(value)


def _size(value: object) -> Size:
    return parse_size(_spelled(value))


def _bytes_or_zero(value: object) -> int:
    return parse_bytes(_spelled(value), allow_zero=True)


def _duration(value: object) -> float:
    if seconds := parse_duration(_spelled(value)):
        return seconds
    raise InvalidValue('this must be above zero, like "8h"')


def _leave(value: object) -> Leave:
    """Until that day ends, by the machine's own time zone."""
    try:
        day = datetime.date.fromisoformat(str(value).strip())
        return Leave(str(day), datetime.datetime.combine(day, datetime.time.max).timestamp())
    except (ValueError, OverflowError):
        raise InvalidValue("this must be a day, with no time of day, like 2027-01-15") from None


def _device(value: object) -> str:
    device = _spelled(value)
    if not ((device.isascii() and device.isdigit()) or device.upper().startswith("GPU-")):
        raise InvalidValue('this must be a GPU\'s index, like 0, or its UUID, like "GPU-8f3a..."')
    return device


def _action(value: object) -> str:
    action = _text(value).lower()
    if action not in ("warn", "park", "stop"):
        raise InvalidValue(f'{quoted(action)} is not an action. Write "warn", "park" or "stop"')
    return action
