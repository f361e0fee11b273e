"""Which cards this process has, and what its numbers for them mean.

Only its own driver knows. A small program asks it (shim/cards/cards.c), so that CUDA does not start here.
"""

import os
import subprocess
from collections.abc import Mapping, Sequence

from gpuquota.clients.environment import library_path
from gpuquota.quota.errors import Error
from gpuquota.quota.text import printable


def survey(overrides: Mapping[str, str] | None = None) -> tuple[list[str] | None, str | None]:
    """The UUIDs of the cards that can be opened, and CUDA_VISIBLE_DEVICES with UUIDs for its numbers.

    Where the driver does not say, the first is None and the second is the variable as it stands.
    """
    environ = {**os.environ, **(overrides or {})}
    found = dict(line.partition("=")[::2] for line in _ask(environ).splitlines())
    visible = found.get("shown", environ.get("CUDA_VISIBLE_DEVICES"))
    cards = found["cards"].split(",") if "cards" in found else None
    return cards and list(filter(None, cards)), visible and printable(visible, 8192)


def variables(uuids: Sequence[str], device_ids: str) -> dict[str, str]:
    """Those under which a program sees only these cards."""
    listed, found = ",".join(uuids), {}
    if device_ids == "index" and (numbers := _ask(os.environ, listed).strip()):
        listed, found = numbers, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # which is NVML's
    # By the second, the shim sees that the program has changed the first.
    return found | {"CUDA_VISIBLE_DEVICES": listed, "GPUQUOTA_JOB_GPUS": listed}


def _ask(environ: Mapping[str, str], *arguments: str) -> str:
    environ = {name: value for name, value in environ.items() if name != "LD_AUDIT"}
    try:
        command = [library_path("gpuquota-cards"), *arguments]
        done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    except OSError as error:
        raise Error(f"the driver cannot be asked for its GPUs: {error}") from None
    return done.stdout.decode(errors="replace")
