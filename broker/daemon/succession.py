"""A broker that its starter's limits hamper steps aside for a job that can start a better one.

It leaves without answering, and a client of any release then starts the next broker itself. The folder names
that client meanwhile, so that the hampered job does not get in first.
"""

import contextlib
import os
from collections.abc import Callable

from gpuquota.broker.core.troubles import Troubles
from gpuquota.broker.daemon.folder import SocketFolder
from gpuquota.broker.daemon.inheritance import Freedom
from gpuquota.broker.host.credentials import Credentials


class Succession:
    """Only for a broker that a job started. `end` takes the reason, for the log."""

    def __init__(self, folder: SocketFolder, troubles: Troubles, end: Callable[[str], None]) -> None:
        self._folder = folder
        self._end = end
        self._is_leaving = False
        self._hampered: Freedom | None = None
        with contextlib.suppress(OSError):
            if handicaps := (freedom := Freedom.of(0)).handicaps():
                self._hampered = freedom
                troubles.report(
                    "inherited",
                    f"the broker cannot shed what the job that started it had: {', '.join(handicaps)}. "
                    "It steps aside for a job that is less limited, or for: gpuquota serve",
                )

    def gives_way(self, caller: Credentials) -> bool:
        """For each job that asks to be served. If so, the broker is ending and the job must get no answer."""
        # A job gets one try. It may look freer than it is, as when only one of its threads is nice.
        if self._hampered is not None and not self._is_leaving and caller.pid != self._folder.left_to:
            with contextlib.suppress(OSError):
                if Freedom.of(caller.pid) > self._hampered:
                    self.step_aside(caller, "which is less limited")
        return self._is_leaving

    def step_aside(self, caller: Credentials, why: str) -> bool:
        """False if the caller could not start a broker that sees our jobs. Else it must get no answer."""
        with contextlib.suppress(OSError):
            is_near = os.readlink(f"/proc/{caller.pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
            if is_near and caller.uid == os.geteuid() and not self._is_leaving:
                self._is_leaving = True
                self._folder.leave_to(caller.pid)
                self._end(f"for a broker that process {caller.pid} starts, {why}")
        return self._is_leaving
