"""Reads the values that options take, as text or as Python's own. A bad one raises InvalidValue."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuquota.quota.bounds import MAX_TOKEN_CHARS
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import MAX_SECONDS, parse_bytes, parse_duration, spell_bytes
from gpuquota.quota.text import MAX_NAME_CHARS, printable, quoted

Devices = int | str | Iterable[int | str]


class Spill(NamedTuple):
    """How much a job may keep on other GPUs and on the host, over all its processes and GPUs."""

    peer_bytes: int = 0
    host_bytes: int = 0

    def __str__(self) -> str:
        tiers = {"peer": self.peer_bytes, "host": self.host_bytes}
        return ",".join(f"{tier}:{spell_bytes(size)}" for tier, size in tiers.items() if size)


NO_SPILL = Spill()
PRIORITIES = ("low", "normal", "high")


def parse_name(text: object) -> str:
    if not isinstance(text, str) or not (name := text.strip()):
        raise InvalidValue("a job's name must be text that is not blank")
    if len(name) > MAX_NAME_CHARS:
        raise InvalidValue(f"a job's name has at most {MAX_NAME_CHARS} characters, not {len(name)}")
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


def parse_seconds(duration: float | str) -> float:
    """From a number of seconds, or text such as `30s`."""
    if isinstance(duration, str):
        return parse_duration(duration)
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise InvalidValue(f"{printable(repr(duration))} is not a duration. Give seconds, or text like '30s'")
    if duration < 0 or (isinstance(duration, float) and math.isnan(duration)):
        raise InvalidValue(f"{duration} is not a duration: it must be zero or more seconds")
    return float(min(duration, MAX_SECONDS))


def parse_time_limit(duration: float | str) -> float:
    if (seconds := parse_seconds(duration)) < 0.001:
        raise InvalidValue("a time limit must be above zero. For none, leave it out")
    return seconds


def parse_priority(level: object) -> str:
    return one_of("a priority", *PRIORITIES)(level)


def spell_seconds(seconds: float) -> str:
    return f"{round(seconds * 1000)}ms"


def parse_gpus(count: object) -> int:
    text = str(count).strip().removeprefix("+")
    if not (text.isdecimal() and len(text) < 8 and 0 < int(text) < 1 << 16):
        raise InvalidValue(f"{quoted(text)} is not a number of GPUs. Write it like 2")
    return int(text)


def parse_devices(device: Devices) -> tuple[str, ...]:
    if isinstance(device, str):
        device = device.split(",")
    devices = [str(each).strip() for each in (device if isinstance(device, Iterable) else [device])]
    if not devices or not all(devices):
        raise InvalidValue("a device is missing from the list. Give indexes or UUIDs, like 0 or 2,3")
    return tuple(printable(each, MAX_NAME_CHARS) for each in devices)


def parse_card_limits(text: str) -> tuple[tuple[str, int], ...]:
    pairs = (pair.partition("=") for pair in text.split(","))
    return tuple((gpu, parse_bytes(size)) for gpu, _, size in pairs)


def spell_card_limits(limits: tuple[tuple[str, int], ...]) -> str:
    return ",".join(f"{gpu}={size_bytes}B" for gpu, size_bytes in limits)


def parse_switch(value: object) -> bool:
    if isinstance(value, str):
        return one_of("a switch", "true", "false", "1", "0")(value) in ("true", "1")
    return bool(value)


def one_of(what: str, *choices: str) -> Callable[[object], str]:
    def choose(text: object) -> str:
        if (choice := str(text).strip().lower()) not in choices:
            listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
            raise InvalidValue(f"{quoted(str(text))} is not {what}. Write {listed}")
        return choice

    return choose


def parse_spill(text: str) -> Spill:
    """Reads `peer:8GiB,host:16GiB`, or either half. Their order means nothing."""
    sizes: dict[str, int] = {}
    for part in str(text).split(","):
        name, colon, size = part.partition(":")
        if not colon:
            raise InvalidValue(
                f"{quoted(part)} is not a place to spill to with its size. Write it like peer:8GiB,host:16GiB"
            )
        tier = one_of("a place to spill to", "peer", "host")(name)
        if tier in sizes:
            raise InvalidValue(f"{quoted(text)} names {tier} twice. Give each place one size")
        sizes[tier] = parse_bytes(size)
    return Spill(sizes.get("peer", 0), sizes.get("host", 0))
