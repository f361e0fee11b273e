"""A job's settings, from a process's variables or from a `Reserve`. Bad ones raise InvalidValue."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from gpuquota.quota.bounds import MAX_TOKEN_CHARS
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import Size, parse_bytes, parse_duration, parse_size, spell_bytes
from gpuquota.quota.text import MAX_NAME_CHARS, printable, quoted

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Spill:
    """How much a job may keep on other GPUs and on the host, over all its processes and GPUs."""

    peer_bytes: int = 0
    host_bytes: int = 0

    def __str__(self) -> str:
        tiers = {"peer": self.peer_bytes, "host": self.host_bytes}
        return ",".join(f"{tier}:{spell_bytes(size)}" for tier, size in tiers.items() if size)


NO_SPILL = Spill()


@dataclass(frozen=True, slots=True)
class Settings:
    name: str
    limit: Size
    request: Size | None = None  # None: the limit
    spill: Spill = NO_SPILL


@dataclass(frozen=True, slots=True)
class Greeting:
    """The text of a HELLO. See `wire.HELLO_KEYS`."""

    limit: Size | None
    request: Size | None
    allocator: str | None
    name: str | None
    wait_seconds: float | None
    per_process: bool
    token: str
    job_limit: Size | None
    job_name: str | None
    job_pid: int | None
    alone: bool  # it sees one GPU, and is no rank of a distributed launch
    resume: str
    spill: Spill


def parse_greeting(text: bytes) -> Greeting:
    entries = (entry.partition("=") for entry in text.decode(errors="surrogateescape").split("\0"))
    values = {key: value for key, _, value in entries}
    # An empty limit is more likely a script's unset variable than a wish for the default.
    limit = _read(values, "limit", parse_size, if_empty=True)
    pid = values.get("job_pid", "")
    return Greeting(
        limit=limit,
        request=_read(values, "request", parse_size),
        allocator=_read(values, "allocator", parse_allocator),
        name=_read(values, "name", parse_name),
        wait_seconds=_read(values, "wait", parse_duration),
        per_process=_read(values, "scope", parse_scope) == "process",
        token=_read(values, "job", parse_token) or "",
        job_limit=_size_or_none(values.get("job_limit", "")),
        job_name=printable(values.get("job_name", "").strip(), MAX_NAME_CHARS) or None,
        job_pid=int(pid) if pid.isascii() and pid.isdigit() and len(pid) <= 10 else None,
        alone=values.get("gpus", "1") == "1" and values.get("ranked") != "1",
        resume=values.get("resume", ""),
        spill=_read(values, "spill", parse_spill) or NO_SPILL,
    )


def parse_name(text: str) -> str:
    name = text.strip()
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise InvalidValue(f"a job's name has 1 to {MAX_NAME_CHARS} characters, and this has {len(name)}")
    return printable(name, MAX_NAME_CHARS)


def parse_buffer_name(name: object) -> str:
    """Nothing is changed in it, or two names could become one."""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        typed = printable(repr(name), 80)
        raise InvalidValue(f"a buffer's name is 1 to {MAX_NAME_CHARS} printable characters, not {typed}")
    return name


def parse_token(text: str) -> str:
    if not (0 < len(text) <= MAX_TOKEN_CHARS and text.isprintable()):
        raise InvalidValue(f"a job's token has 1 to {MAX_TOKEN_CHARS} printable characters")
    return text


def parse_allocator(text: str) -> str:
    return _choose(text, "an allocator", "auto", "pool", "direct")


def parse_scope(text: str) -> str:
    return _choose(text, "a scope", "tree", "process")


def parse_spill(text: str) -> Spill:
    """Reads `peer:8GiB,host:16GiB`, or either half. Their order means nothing."""
    sizes: dict[str, int] = {}
    for part in text.split(","):
        name, colon, size = part.partition(":")
        if not colon:
            raise InvalidValue(
                f"{quoted(part)} is not a place to spill to with its size. Write it like peer:8GiB,host:16GiB"
            )
        tier = _choose(name, "a place to spill to", "peer", "host")
        if tier in sizes:
            raise InvalidValue(f"{quoted(text)} names {tier} twice. Give each place one size")
        sizes[tier] = parse_bytes(size)
    return Spill(sizes.get("peer", 0), sizes.get("host", 0))


def _choose(text: str, what: str, *choices: str) -> str:
    if (choice := text.strip().lower()) not in choices:
        raise InvalidValue(f"{quoted(text)} is not {what}. Write {', '.join(choices[:-1])} or {choices[-1]}")
    return choice


def _read(values: Mapping[str, str], key: str, parse: Callable[[str], T], if_empty: bool = False) -> T | None:
    if key not in values or not (if_empty or values[key].strip()):
        return None
    try:
        return parse(values[key])
    except InvalidValue as error:
        raise InvalidValue(f"GPUQUOTA_{key.upper()}: {error}") from None


def _size_or_none(text: str) -> Size | None:
    """A parent's bad limit does not stop a child that has a good one."""
    try:
        return parse_size(text)
    except InvalidValue:
        return None
