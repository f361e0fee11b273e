"""The Python API's way to the broker."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Self

from gpuquota.clients.api import terms
from gpuquota.clients.api.channel import DEFAULT_TIMEOUT_SECONDS, Control
from gpuquota.clients.api.events import Events
from gpuquota.clients.api.job import Job, resize_request
from gpuquota.clients.api.rendezvous import Rendezvous, tell_user
from gpuquota.clients.api.reservation import Reservation
from gpuquota.clients.api.usage import Usage
from gpuquota.quota import messages
from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.options import Options
from gpuquota.quota.text import printable
from gpuquota.quota.values import Devices, parse_seconds


class Client:
    """Talks to the broker in `folder`, by default the one that a job would use.

    It holds no connection between calls, so threads and forked children may share it, and it outlives a
    restart of the broker. `timeout` is how many seconds a broker may be silent or absent before a call raises
    BrokerUnavailable. Wherever a call takes a `job`, that is a `Job`, an id, or the name of one's own job.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        if not (timeout_seconds := parse_seconds(timeout)):
            raise InvalidValue("a client's timeout must be above zero")
        self._control = Control(Rendezvous(folder), timeout=timeout_seconds)
        self._jobs: set[Job] = set()
        self._subscriptions: weakref.WeakSet[Events] = weakref.WeakSet()
        self._is_closed = False

    def reserve(
        self,
        limit: str | int | None = None,
        request: str | int | None = None,
        *,
        timeout: float | str | None = None,
        name: str | None = None,
        gpus: int | None = None,
        device: Devices | None = None,
        hold: bool = False,
        allocator: str | None = None,
        spill: str | None = None,
        on_wait: Callable[[str], object] = tell_user,
        **options: object,
    ) -> Job:
        """Waits for a share of `gpus` cards (one by default) or of the cards `device`: all of them or none.

        `limit` is the cap on each card, and `request` the guaranteed part of it. While it waits, `on_wait`
        gets the reason. Raises DeviceFull after `timeout` (by default GPUQUOTA_WAIT, else never), or at once
        if the job could never fit. The other keywords are the options of `gpuquota run`.
        """
        if "wait" in options:
            raise TypeError("reserve() takes timeout, not wait")
        wait = os.environ.get("GPUQUOTA_WAIT") or None if timeout is None else timeout
        options = {"limit": limit, "request": request, "name": name, "wait": wait, "gpus": gpus} | options
        options |= {"device": device, "hold": bool(hold), "allocator": allocator, "spill": spill}
        wanted = terms.reservation_request(sys.orig_argv, Options.from_keywords(options))
        job = Job(self._control, Reservation(self._open(), wanted, on_wait))
        self._jobs.add(job)
        self._jobs.difference_update([each for each in self._jobs.copy() if each.is_closed])
        return job

    def status(self) -> messages.Status:
        """What `gpuquota status --json` prints, with its keys as attributes."""
        return self._open().call(messages.GetStatus(), messages.StatusReply).status

    def history(
        self, user: str | None = None, since: float | None = None, until: float | None = None
    ) -> list[messages.JobRecord]:
        """The jobs that ended between two times, in seconds since the epoch, oldest first."""
        jobs: list[messages.JobRecord] = []
        place: tuple[float, int] | None = (since or 0.0, 0)
        while place:
            page = self._open().call(messages.GetHistory(place[0], until, place[1]), messages.History)
            jobs += (job for job in page.jobs if user in (None, job.user))
            place = page.resume
        return jobs

    def why(self, job: Job | str) -> str:
        """A few lines on why the job waits, or was last refused."""
        return "\n".join(self._open().call(messages.Why(_key(job)), messages.Explanation).lines)

    def resize(
        self, job: Job | str, limit: str | int | None = None, request: str | int | None = None
    ) -> Usage:
        """Takes effect at once. A job above its new limit keeps what it has, and gets no more."""
        return Usage.of(self._open().call(resize_request(_key(job), limit, request), messages.JobReply).job)

    def reclaim(self, job: Job | str) -> int:
        """Asks the job to give back what it does not need. Returns the bytes that it gave."""
        reply = self._open().call(messages.Reclaim(_key(job)), messages.Reclaimed, self._control.timeout)
        return max(0, reply.before_bytes - reply.after_bytes)

    def stop(self, job: Job | str | None = None, *, grace: float | str = 10, all: bool = False) -> list[str]:
        """Sends SIGTERM to the job's processes, and SIGKILL after `grace`. Returns the ids of the jobs.

        With `all`, stops every job of that name, or with no `job` all of the caller's own.
        """
        from gpuquota.clients.api import stopping

        if job is None and not all:
            raise InvalidValue("name the job to stop, or pass all=True for all of your own")
        request = messages.Stop(None if job is None else _key(job), parse_seconds(grace), bool(all))
        return stopping.stop(self._open(), request).jobs

    def remove(self, name: str, *, user: str | None = None) -> list[messages.BufferStatus]:
        """Removes one's own shared buffers of that name, or as an admin those of `user`, and returns them.

        The name is free at once. The memory goes back when the last job that uses it lets go.
        """
        request = messages.Remove(printable(str(name)), None if user is None else printable(str(user)))
        return self._open().call(request, messages.Removed).buffers

    def events(self, timeout: float | str | None = None) -> Events:
        """Subscribes now. Iterating waits for each event, and ends after `timeout` with none."""
        events = Events(self._open(), None if timeout is None else parse_seconds(timeout))
        self._subscriptions.add(events)
        return events

    def close(self) -> None:
        """Closes the jobs and subscriptions that it made."""
        self._is_closed = True
        for events in list(self._subscriptions):
            events.close()
        for job in self._jobs.copy():
            job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Control:
        if self._is_closed:
            raise Error("this client has been closed")
        return self._control


def _key(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else printable(str(job))
