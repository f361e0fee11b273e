"""How `run` and the queue start other programs: a job's command, its `--on-pressure` command, a daemon."""

import errno
import os
from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpuquota import ulimits
from gpuquota.clients.environment import without_job
from gpuquota.quota.messages import Event

START_SECONDS = 60


class NotStarted(Exception):
    """Its text is what we saw, and `said` what the program wrote to stderr."""

    def __init__(self, cause: object, said: str = "") -> None:
        super().__init__(cause)
        self.said = said


def execute(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """In place of this process. Raises OSError."""
    try:
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line, which a shell would run itself. It also explains a foreign binary.
    os.execve("/bin/sh", ["sh", "-c", 'exec "$0" "$@"', *command], environ)


def pressure_environment(environ: Mapping[str, str], job_id: str, pid: int, event: Event) -> dict[str, str]:
    return without_job(environ) | {
        "GPUQUOTA_PRESSURE_JOB": job_id,
        "GPUQUOTA_PRESSURE_PID": str(pid),
        "GPUQUOTA_PRESSURE_GPU": event.uuid or "",
        "GPUQUOTA_PRESSURE_BYTES": str(event.size_bytes or 0),
    }


def start_detached(command: Sequence[str], folder: str | None) -> None:
    """Runs a program that leaves a daemon, in no job and with all the cards. `folder` is the broker's."""
    import subprocess

    environ = without_job(os.environ)
    for name in ("CUDA_VISIBLE_DEVICES", "GPUQUOTA_DIR"):
        environ.pop(name, None)
    try:
        done = subprocess.run(
            command,
            env=environ | ({"GPUQUOTA_DIR": folder} if folder else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=START_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotStarted(ulimits.behind(error) or error) from None
    if done.returncode != 0:
        raise NotStarted(f"status {done.returncode}", done.stderr.decode(errors="replace").strip())
