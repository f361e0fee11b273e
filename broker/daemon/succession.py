"""A broker that its starter's limits or device cgroup hamper steps aside for a better one.

For a job with fewer limits it leaves without answering, and a client of any release then starts the next
broker itself. The folder names that client meanwhile, so that the hampered job does not get in first.
"""

import contextlib
import os
import time
from collections.abc import Callable, Set

from gpuquota.broker.core.troubles import Troubles
from gpuquota.broker.daemon.folder import SocketFolder
from gpuquota.broker.daemon.inheritance import Freedom
from gpuquota.broker.host.credentials import Credentials

_FIRST_JOB_SECONDS = 10.0  # for the job that started the broker to reach it


class Succession:
    """Only for a broker that a job started. `end` takes the reason, for the log."""

    def __init__(
        self,
        folder: SocketFolder,
        troubles: Troubles,
        end: Callable[[str], None],
        cards: Set[str],
        is_idle: Callable[[], bool],
    ) -> None:
        self._cards = cards
        self._is_idle = is_idle
        self._expects_job_until = time.monotonic() + _FIRST_JOB_SECONDS
        self._folder = folder
        self._end = end
        self._is_leaving = False
        self._hampered: Freedom | None = None
        with contextlib.suppress(OSError):
            if handicaps := (freedom := Freedom.of(0)).handicaps():
                # The freer job may be the one whose broker had too few cards, and the two would never settle.
                self._hampered = None if folder.is_widened else freedom
                for_a_job = "" if folder.is_widened else " a job that is less limited, or for"
                troubles.report(
                    "inherited",
                    f"the broker cannot shed what the job that started it had: {', '.join(handicaps)}. "
                    f"It steps aside for{for_a_job}: gpuquota serve",
                )

    def gives_way(self, caller: Credentials) -> bool:
        """For each job that asks to be served. If so, the broker is ending and the job must get no answer."""
        self._expects_job_until = 0.0
        # A job gets one try. It may look freer than it is, as when only one of its threads is nice.
        if self._hampered is not None and not self._is_leaving and caller.pid != self._folder.left_to:
            with contextlib.suppress(OSError):
                if Freedom.of(caller.pid) > self._hampered:
                    self._step_aside(caller, "which is less limited")
        return self._is_leaving

    def leaves_for_cards(self, caller: Credentials, cards: Set[str]) -> bool:
        """For a broker that is starting where it can open `cards`. No job may lose its broker by that."""
        if cards > self._cards:
            return self._step_aside(caller, "which can open more GPUs")
        if self._is_idle() and time.monotonic() >= self._expects_job_until:
            return self._step_aside(caller, "which can open other GPUs")
        return self._is_leaving

    def _step_aside(self, caller: Credentials, why: str) -> bool:
        """False if the caller could not start a broker that sees our jobs."""
        with contextlib.suppress(OSError):
            is_near = os.readlink(f"/proc/{caller.pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
            if is_near and caller.uid == os.geteuid() and not self._is_leaving:
                self._is_leaving = True
                self._folder.leave_to(caller.pid)
                self._end(f"for a broker that process {caller.pid} starts, {why}")
        return self._is_leaving
