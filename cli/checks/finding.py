"""What a check found, and the child process in which checks meet the driver."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from gpuquota.quota.errors import Error

_PROBE_SECONDS = 120
_MOST_SAID = 1000


class Finding(msgspec.Struct):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    cure: str | None = None


def from_error(check: str, error: Error, cure: str) -> Finding:
    """An error's later lines are its own cure."""
    cause, *advice = str(error).removeprefix("gpuquota: ").splitlines()
    return Finding(check, "failed", cause, " ".join(line.strip() for line in advice) or cure)


def probe(
    environ: Mapping[str, str], *, allocate: bool, python: Sequence[str] = (sys.executable, "-P")
) -> dict[str, int]:
    """Runs probe.py, since a sick driver can hang or crash its caller. Raises Error with what it said."""
    command = [*python, str(Path(__file__).with_name("probe.py")), *["allocate"] * allocate]
    lines = output_of(command, environ, "a small CUDA program", _PROBE_SECONDS).splitlines()
    # A user's Python may print more, as it starts or ends.
    if not (reports := [line for line in lines if line.startswith('{"version"')]):
        raise Error("a small CUDA program ended with no report")
    return dict(json.loads(reports[-1]))


def output_of(command: Sequence[str], environ: Mapping[str, str], who: str, seconds: int) -> str:
    """Raises Error with what the command said, or else with what became of `who`."""
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    try:
        # In a group of its own, since a `python` may be a script whose child is the one that hangs.
        child = subprocess.Popen(
            command, env=environ, stdin=nothing, stdout=pipe, stderr=pipe, process_group=0
        )
    except OSError as error:
        raise Error(f"{who} cannot be started ({error.strerror})") from None
    with child:
        try:
            output, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise Error(f"{who} has not answered for {seconds}s") from None
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        said = " ".join(errors.decode(errors="replace").replace("gpuquota: ", "").split())
        raise Error(said[-_MOST_SAID:] or f"{who} ended with status {child.returncode}")
    return output.decode(errors="replace")
