"""The IPython extension: `%load_ext gpuquota`, then `%gpuquota`."""

import sys
from typing import Any

from gpuquota.clients.api.client import Client
from gpuquota.clients.api.usage import Usage, usage
from gpuquota.clients.startup import limit
from gpuquota.quota.errors import Error, InvalidValue, NoSuchJob
from gpuquota.quota.sizes import format_bytes, parse_limit

_PARK_AFTER = "--park-after"


def load_ipython_extension(shell: Any) -> None:
    shell.register_magic_function(magic, magic_kind="line", magic_name="gpuquota")


def magic(line: str) -> None:
    """`%gpuquota` shows this kernel's GPU memory and its limit. `%gpuquota 8GiB` changes the limit.

    `%gpuquota 8GiB --park-after 10m`, in a kernel that has no limit yet, also lets it be parked.
    """
    try:
        size, flag, time = line.partition(_PARK_AFTER)
        park_after = time.removeprefix("=").strip() if flag else None
        if flag and not (size.strip() and park_after):
            raise InvalidValue(f"give a limit and a time, as in: %gpuquota 8GiB {_PARK_AFTER} 10m")
        if line.strip():
            _change(str(parse_limit(size)), park_after)
        print(_describe(usage()))
    except NoSuchJob:
        print("This kernel has no GPU memory limit. Set one before it uses a GPU: %gpuquota 8GiB")
    except Error as error:
        print(f"gpuquota: {error}", file=sys.stderr)


def _change(size: str, park_after: str | None) -> None:
    try:
        now = usage()
    except NoSuchJob:
        limit(size, park_after=park_after)
        return
    if now.id is None:  # the broker has no job to resize yet
        limit(size, name=now.name or None, park_after=park_after)
        return
    if park_after:
        raise Error(
            f"it is too late for {_PARK_AFTER}: this kernel's job has begun. Restart the kernel and run this "
            "first, or start it with GPUQUOTA_PARK_AFTER"
        )
    with Client() as client:
        client.resize(now.id, size)


def _describe(now: Usage) -> str:
    if now.id is None:
        size = f"a limit of {format_bytes(now.limit_bytes)}" if now.limit_bytes else "the default limit"
        return f'Job "{now.name}" has {size}, and has not used a GPU yet.'
    return "\n".join(
        f'Job "{now.name}" uses {format_bytes(share.used_bytes)} of its {format_bytes(share.limit_bytes)} '
        f"limit on GPU {share.index} (peak {format_bytes(share.peak_bytes)})."
        + f" {format_bytes(share.parked_bytes)} is parked in host memory."
        * bool(share.parked_bytes)
        for share in now.gpus
    )
