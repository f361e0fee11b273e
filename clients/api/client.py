"""The Python API's way to the broker."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from gpuquota.clients.api import terms
from gpuquota.clients.api.channel import DEFAULT_TIMEOUT_SECONDS, Control
from gpuquota.clients.api.events import Events
from gpuquota.clients.api.job import Job, resize_request
from gpuquota.clients.api.rendezvous import Rendezvous, tell_user, warn
from gpuquota.clients.api.reservation import Reservation
from gpuquota.clients.api.usage import Usage
from gpuquota.clients.queue import view
from gpuquota.quota import messages
from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.options import FLAG, OPTIONS, Options
from gpuquota.quota.text import printable
from gpuquota.quota.values import Devices, parse_seconds

_TASTES = {"priority", "placement", "on_limit"}  # a job's variables that suit its reservations too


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
        inherited = Options.from_variables(os.environ, but=OPTIONS.keys() - _TASTES)
        wanted = terms.reservation_request(sys.orig_argv, inherited | Options.from_keywords(options))
        job = Job(self._control, Reservation(self._open(), wanted, on_wait))
        self._jobs.add(job)
        self._jobs.difference_update([each for each in self._jobs.copy() if each.is_closed])
        return job

    def submit(
        self,
        command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        retries: int = 0,
        after: str | int | Iterable[str | int] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        **options: object,
    ) -> str:
        """Puts a program with its arguments, or a line for the shell, in the caller's queue. Returns its id.

        It runs in `cwd` with `env`, by default this process's as they are now, once the jobs `after` have
        succeeded. The other keywords are the options of `gpuquota submit`.
        """
        from gpuquota.clients.queue import submitting

        folder = submitting.working_folder() if cwd is None else os.path.abspath(cwd)
        if not os.path.isdir(folder):
            raise InvalidValue(f"{printable(folder)} is not a folder, so a job could not run in it")
        environ = dict(os.environ if env is None else env)
        for name, value in environ.items():
            if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
                raise InvalidValue(
                    f"env[{name!r}] cannot be a variable: give text with no NUL, and no = in a name"
                )
        given = [command] if isinstance(command, os.PathLike) else command
        words = given if isinstance(given, str) else [os.fsdecode(word) for word in given]
        firsts = _keys(() if after is None else after)
        return submitting.submit(
            self._open(),
            [submitting.command_of(words, folder, environ, is_later=bool(firsts))],
            submitting.with_variables(Options.from_keywords(options, FLAG), environ),
            folder=folder,
            environ=environ,
            retries=submitting.parse_retries(retries),
            after=firsts,
        )[0]

    def wait(
        self, ids: str | int | Iterable[str | int] | None = None, timeout: float | str | None = None
    ) -> dict[str, int | None]:
        """Waits for submitted jobs to end, by default all. Raises TimeoutError after `timeout`.

        Returns each one's exit status by its id: 0 only for success, negative for a signal, and None for a
        job that was stopped or interrupted with no other status.
        """
        from gpuquota.clients.queue import following

        seconds = None if timeout is None else parse_seconds(timeout)
        ended = following.wait(self._open().rendezvous, None if ids is None else _keys(ids), seconds)
        return {str(row.id): 0 if row.has_succeeded else row.exit_status or None for row in ended}

    def logs(self, job: str | int) -> str:
        """What a submitted job has written to stdout and stderr so far."""
        from gpuquota.clients.queue import following

        rendezvous = self._open().rendezvous
        chunks = following.log(rendezvous, following.find(rendezvous, _key(job)))
        return b"".join(chunks).decode(errors="replace")

    def prioritize(self, job: Job | str, level: str) -> None:
        """`level` is "low", "normal" or "high"."""
        from gpuquota.clients.queue import managing

        warn(managing.prioritize(self._open(), _key(job), level).warnings)

    def quota(self) -> messages.UserStatus:
        """What `gpuquota quota --json` prints."""
        user = self._open().call(messages.GetQuota(), messages.QuotaReply).user
        user.waiting_jobs = sum((job.user, job.state) == (user.user, "waiting") for job in self.status().jobs)
        return user

    def status(self) -> messages.Status:
        """What `gpuquota status --json` prints, with its keys as attributes."""
        status = self._open().call(messages.GetStatus(), messages.StatusReply).status
        status.jobs += view.waiting(self._control.rendezvous, status)
        return status

    def history(
        self,
        user: str | None = None,
        since: float | None = None,
        until: float | None = None,
        *,
        unmanaged: bool = False,
    ) -> list[messages.JobRecord]:
        """The jobs that ended between two times, in seconds since the epoch, oldest first.

        With `unmanaged`, also the processes that used a GPU in no job.
        """
        jobs: list[messages.JobRecord] = []
        place: tuple[float, int] | None = (since or 0.0, 0)
        while place:
            page = self._open().call(messages.GetHistory(place[0], until, place[1]), messages.History)
            jobs += page.jobs
            place = page.resume
        jobs = view.with_ended(self._control.rendezvous, jobs, since, until)
        return [job for job in jobs if user in (None, job.user) and (unmanaged or not job.unmanaged)]

    def why(self, job: Job | str) -> str:
        """A few lines on why the job waits, or was last refused."""
        from gpuquota.clients.queue import managing

        return "\n".join(managing.why(self._open(), _key(job)))

    def resize(
        self, job: Job | str, limit: str | int | None = None, request: str | int | None = None
    ) -> Usage:
        """Takes effect at once. A job above its new limit keeps what it has, and gets no more."""
        from gpuquota.clients.queue import managing

        return Usage.of(managing.resize(self._open(), resize_request(_key(job), limit, request)).job)

    def reclaim(self, job: Job | str) -> int:
        """Asks the job to give back what it does not need. Returns the bytes that it gave."""
        reply = self._open().call(messages.Reclaim(_key(job)), messages.Reclaimed, self._control.timeout)
        return max(0, reply.before_bytes - reply.after_bytes)

    def park(self, job: Job | str, *, on_wait: Callable[[str], object] = tell_user) -> Usage:
        """Moves the job's GPU memory to the host until its next CUDA call. Returns when the card has it back.

        Raises Error with the reason if it cannot be parked. The job then runs on.
        """
        from gpuquota.clients.queue import managing

        return Usage.of(managing.move(self._open(), messages.Park(_key(job)), on_wait))

    def wake(self, job: Job | str, *, on_wait: Callable[[str], object] = tell_user) -> Usage:
        """Returns when a parked job runs again. While it waits for room, `on_wait` gets the reason."""
        from gpuquota.clients.queue import managing

        return Usage.of(managing.move(self._open(), messages.Wake(_key(job)), on_wait))

    def stop(
        self,
        job: Job | str | None = None,
        *,
        grace: float | str = 10,
        all: bool = False,
        waiting: bool = False,
    ) -> list[str]:
        """Sends SIGTERM to the job's processes, and SIGKILL after `grace`. Returns the ids of the jobs.

        With `all`, stops every job of that name, or with no `job` all of the caller's own. With `waiting`,
        only those that have not started.
        """
        from gpuquota.clients.queue import managing

        if job is None and not all:
            raise InvalidValue("name the job to stop, or pass all=True for all of your own")
        request = messages.Stop(None if job is None else _key(job), parse_seconds(grace), bool(all))
        only_waiting = messages.StopWaiting(request.job, request.all)
        return managing.stop(self._open(), only_waiting if waiting else request).jobs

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


def _keys(jobs: str | int | Iterable[str | int]) -> list[str]:
    return [_key(job) for job in ([jobs] if isinstance(jobs, str | int) else jobs)]


def _key(job: Job | str | int) -> str:
    return job.id if isinstance(job, Job) else printable(str(job))
