"""Turns what a caller of `run` or `Client.reserve` asks for into a request. Bad values fail here, at once."""

import math
import os
from collections.abc import Iterable, Sequence

from gpuquota.clients.environment import new_token
from gpuquota.quota import messages
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import MAX_SECONDS, parse_duration, parse_size
from gpuquota.quota.text import MAX_NAME_CHARS, printable, quoted
from gpuquota.quota.tree import default_name

ALLOCATORS = ("auto", "pool", "direct")
SCOPES = ("tree", "process")

Devices = int | str | Iterable[int | str]


def reservation_request(
    command: Sequence[str],
    *,
    limit: str | int | None = None,
    request: str | int | None = None,
    name: str | None = None,
    gpus: int | None = None,
    device: Devices | None = None,
    wait: float | str | None = None,
    hold: bool = False,
    allocator: str | None = None,
    scope: str | None = None,
    spill: str | None = None,
) -> messages.Reserve:
    if gpus is not None and device is not None:
        raise InvalidValue("give either the number of GPUs or the devices, not both")
    if gpus is not None and (type(gpus) is not int or not 0 < gpus < 1 << 16):
        raise InvalidValue(f"{quoted(str(gpus))} is not a number of GPUs. Write it like 2")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return messages.Reserve(
        token=new_token(),
        name=default_name(command) if name is None else _name(name),
        limit=size_text(limit),
        request=size_text(request),
        gpus=gpus,
        devices=[] if device is None else _devices(device),
        visible=None if visible is None else printable(visible, 8192),
        wait_seconds=None if wait is None else seconds(wait),
        hold=bool(hold),
        allocator=_one_of(ALLOCATORS, allocator, "an allocator"),
        scope=_one_of(SCOPES, scope, "a scope"),
        spill=None if spill is None else printable(spill),
        command=printable(" ".join(command)),
    )


def size_text(size: str | int | None) -> str | None:
    """A limit or request as the broker reads it."""
    return None if size is None else str(parse_size(size))


def seconds(duration: float | str) -> float:
    """From a number of seconds, or text such as `30s`."""
    if isinstance(duration, str):
        return parse_duration(duration)
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise InvalidValue(f"{printable(repr(duration))} is not a duration. Give seconds, or text like '30s'")
    if duration < 0 or (isinstance(duration, float) and math.isnan(duration)):
        raise InvalidValue(f"{duration} is not a duration: it must be zero or more seconds")
    return float(min(duration, MAX_SECONDS))


def _name(name: str) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InvalidValue("a job's name must be text that is not blank")
    if len(name) > MAX_NAME_CHARS:
        raise InvalidValue(f"a job's name has at most {MAX_NAME_CHARS} characters, not {len(name)}")
    return printable(name.strip(), MAX_NAME_CHARS)


def _devices(device: Devices) -> list[str]:
    if isinstance(device, str):
        device = device.split(",")
    devices = [str(each).strip() for each in (device if isinstance(device, Iterable) else [device])]
    if not devices or not all(devices):
        raise InvalidValue("a device is missing from the list. Give indexes or UUIDs, like 0 or 2,3")
    return [printable(each, MAX_NAME_CHARS) for each in devices]


def _one_of(choices: Sequence[str], value: str | None, what: str) -> str | None:
    if value is None:
        return None
    if (choice := str(value).strip().lower()) not in choices:
        raise InvalidValue(f"{quoted(str(value))} is not {what}. Use one of: {', '.join(choices)}")
    return choice
