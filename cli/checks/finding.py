"""What a check found, and the child process in which checks meet the driver."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from gpuquota.quota.errors import Error

_PROBE_SECONDS = 120


class Finding(msgspec.Struct):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    cure: str | None = None


def from_error(check: str, error: Error, cure: str) -> Finding:
    """An error's later lines are its own cure."""
    cause, *advice = str(error).removeprefix("gpuquota: ").splitlines()
    return Finding(check, "failed", cause, " ".join(line.strip() for line in advice) or cure)


def probe(environ: Mapping[str, str], *, allocate: bool, flags: str = "-P") -> dict[str, int]:
    """Runs probe.py, since a sick driver can hang or crash its caller. Raises Error with what it said."""
    command = [sys.executable, flags, str(Path(__file__).with_name("probe.py")), *["allocate"] * allocate]
    try:
        done = subprocess.run(
            command, env=environ, capture_output=True, timeout=_PROBE_SECONDS, stdin=subprocess.DEVNULL
        )
    except subprocess.TimeoutExpired:
        raise Error(f"the driver has not answered for {_PROBE_SECONDS}s") from None
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").replace("gpuquota: ", "").split())
        raise Error(said or f"a small CUDA program ended with status {done.returncode}")
    return dict(json.loads(done.stdout.splitlines()[-1]))
