"""Reaches the user's runner, and starts one if there is none.

The runner holds a named pipe open. A byte there makes it look at the queue again, and a pipe that nobody
reads shows that it is gone.
"""

import contextlib
import os
import sys

from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.children import NotStarted, start_detached
from gpuquota.quota.errors import Error
from gpuquota.quota.text import printable

PIPE_NAME = "runner.pipe"
LOCK_NAME = "runner.lock"  # holds the runner's pid
TROUBLE_NAME = "runner.trouble"  # why it can start no job, while that is so


def poke(folder: str, news: bytes = b"!") -> bool:
    """Whether there is a runner."""
    try:
        pipe = os.open(os.path.join(folder, PIPE_NAME), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        with contextlib.suppress(BlockingIOError):  # it has plenty to read already
            os.write(pipe, news)
    except BrokenPipeError:
        return False
    finally:
        os.close(pipe)
    return True


def wake(folder: str, rendezvous: Rendezvous, news: bytes = b"!") -> None:
    """Raises Error if there is no runner and none can be started."""
    if poke(folder, news):
        return
    from gpuquota.clients.queue import logout

    command = [sys.executable, "-P", "-m", "gpuquota.clients.queue", folder]
    if (shelter := logout.shelter()) and not _start([*shelter, *command], rendezvous):
        return
    if cause := _start(command, rendezvous):
        raise Error(f"your runner could not be started: {cause}")


def runner_pid(folder: str) -> int | None:
    with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, LOCK_NAME)) as file:
        return int(file.read())
    return None


def trouble(folder: str) -> str | None:
    with contextlib.suppress(OSError), open(os.path.join(folder, TROUBLE_NAME), errors="replace") as file:
        return printable(file.read()) or None
    return None


def _start(command: list[str], rendezvous: Rendezvous) -> str | None:
    """Returns why it failed."""
    try:
        start_detached(command, rendezvous.path if rendezvous.is_named else None)
    except NotStarted as error:
        return printable(error.said.splitlines()[-1]) if error.said else str(error)
    return None
