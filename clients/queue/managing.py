"""The commands that take a job, for any job: one that the broker has, a row, or one that is both.

The row is changed too when the broker has the job, since a later offer or a retry begins from the row.
"""

import contextlib
import signal
import time
from collections.abc import Callable

from gpuquota.clients.api import stopping
from gpuquota.clients.api.channel import Control, is_too_new
from gpuquota.clients.api.rendezvous import BrokerLost, warn
from gpuquota.clients.environment import new_token
from gpuquota.clients.queue import booking, following, host, launch, logout, place, reports, rows, store
from gpuquota.clients.queue.rows import ENDED, RUNNING, WAITING, Row
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, Error, InvalidValue, NoSuchJob
from gpuquota.quota.options import Options
from gpuquota.quota.sizes import format_duration, parse_size
from gpuquota.quota.values import parse_priority

_RECORD_SECONDS = 2.0  # for a keeper to store the end of a job that was stopped


def stop(control: Control, request: messages.Stop | messages.StopWaiting) -> messages.Stopped:
    folder = place.folder_for(control.rendezvous)
    if not place.has_store(folder) or (request.job is not None and _is_brokers(control, request.job)):
        return stopping.stop(control, request)
    if request.job is not None and not request.all and (one := _one(control, request.job)):
        request.job = str(one.id)
    try:
        chosen = _mark_stopped(folder, request)
    except store.StoreError:
        stopping.stop(control, request)  # a full disk is no reason to let a job run on
        raise
    running = [row for row in chosen if row.state == RUNNING]
    try:
        if chosen and request.job == str(chosen[0].id):
            _refuse_namesake(control, chosen[0])
        stopped = stopping.stop(control, request)
    except (NoSuchJob, BrokerUnavailable) as error:
        if isinstance(error, BrokerUnavailable) and (running or not chosen):
            _unmark(folder, running)
            raise
        if not chosen:
            raise _ended(control, request.job, error) from None
        stopped = messages.Stopped([])
    finally:
        launch.poke(folder)
    for row in running:
        if str(row.id) not in stopped.jobs and _is_alive(row):  # it lost its keeper before it used a GPU
            host.signal_group(row.root_pid, signal.SIGKILL)
    _await_records(folder, running)
    stopped.jobs = sorted(
        {*stopped.jobs, *(str(row.id) for row in chosen)}, key=lambda each: (len(each), each)
    )
    return stopped


def _mark_stopped(folder: str, request: messages.Stop | messages.StopWaiting) -> list[Row]:
    """Before the broker acts, so that no other row takes a place that is freed, and none is retried."""
    user, now = logout.user_name(), time.time()
    with store.writing(folder) as queue:
        chosen = queue.select(store.UNFINISHED) if request.job is None else queue.unfinished(request.job)
        if isinstance(request, messages.StopWaiting):
            chosen = [row for row in chosen if row.state == WAITING]
        for row in sorted(chosen, key=lambda row: -row.id):  # those that come after others first
            if row.state == WAITING:
                queue.end(row, stopped_by=user, reported_at=now)
            else:
                queue.update(row, stopped_by=user, reported_at=now)
    return chosen


def _unmark(folder: str, running: list[Row]) -> None:
    with store.writing(folder) as queue:
        for row in running:
            queue.update(row, stopped_by=None, reported_at=None)


def _is_alive(row: Row) -> bool:
    return row.boot == host.boot() and host.look_at(row.root_pid, row.root_start).is_alive


def _await_records(folder: str, running: list[Row]) -> None:
    deadline = time.monotonic() + _RECORD_SECONDS
    while running and time.monotonic() < deadline:
        time.sleep(0.01)
        with store.reading(folder) as queue:
            running = [row for row in running if (now := queue.get(row.id)) and now.state == RUNNING]


def why(control: Control, job: str) -> list[str]:
    row = _one(control, job)
    try:
        if row:
            _refuse_namesake(control, row)
        return control.call(messages.Why(str(row.id) if row else job), messages.Explanation).lines
    except (NoSuchJob, BrokerUnavailable) as error:
        try:
            row = following.find(control.rendezvous, str(row.id) if row else job)
        except NoSuchJob:
            raise error from None
    folder = place.folder_for(control.rendezvous)
    if row.state == ENDED:
        ago = format_duration(max(0.0, time.time() - (row.ended_at or 0)))
        advice = [f"See its output with: gpuquota logs {row.id}"] if row.attempts else []
        return [f"{row.named} {row.outcome}.", f"That was {ago} ago.", *advice]
    launch.wake(folder, control.rendezvous, b"")
    if row.state == RUNNING:
        return [f"{row.named} has started, but the broker does not have it just now."]
    with store.reading(folder) as queue:
        if row.blockers:
            first = queue.value("SELECT min(first) FROM needs WHERE job = ?", row.id)
            return [
                f"{row.named} is {reports.after(first, row.blockers)}.",
                f"For more: gpuquota why {first}",
            ]
        ahead = "FROM jobs WHERE state = 'waiting' AND blockers = 0 AND (rank, id) < (?, ?)"
        count = queue.value(f"SELECT count(*) {ahead}", row.rank, row.id)
        first = count and queue.value(f"SELECT id {ahead} ORDER BY rank, id", row.rank, row.id)
    if trouble := launch.trouble(folder):
        return [f"{row.named} is waiting for your runner: {trouble}"]
    if not count:
        return [f"{row.named} is waiting for your runner to offer it to the broker. It is next."]
    return [
        f"{row.named} is waiting for its turn, behind {count} of your jobs.",
        f"For what holds up the first: gpuquota why {first}",
        *([f"To move it up: gpuquota prioritize {row.id} high"] if row.rank else []),
    ]


def resize(control: Control, request: messages.Resize) -> messages.JobReply:
    def resized(old: Options) -> Options:
        new = old.replace(limit=parse_size(request.limit)) if request.limit else old
        if request.request:
            return new.replace(request=parse_size(request.request))
        kept, limit = old.request, new.limit
        is_above = kept is not None and kept.unit == limit.unit and kept.amount > limit.amount
        return new.replace(request=None) if is_above or kept == old.limit else new

    return _change(control, request, resized)


def prioritize(control: Control, job: str, level: str) -> messages.JobReply:
    request = messages.Prioritize(job, parse_priority(level))
    return _change(control, request, lambda old: old.replace(priority=request.level))


def move(
    control: Control, request: messages.Park | messages.Wake, on_wait: Callable[[str], object]
) -> messages.JobStatus:
    """Parks or wakes a job, however long that takes."""
    row = _one(control, request.job)
    if row and row.state == WAITING:
        raise Error(f"{row.named} has not started, so it has nothing on a GPU. See: gpuquota why {row.id}")
    if row:
        _refuse_namesake(control, row)
        request.job = str(row.id)
    try:
        return control.see_through(request, messages.JobReply, on_wait).job
    except NoSuchJob as error:
        raise _ended(control, request.job, error) from None
    except InvalidValue as error:
        if not is_too_new(type(request), error):
            raise
        raise BrokerUnavailable(
            "the broker is of an older release, which parks no jobs. Restart it from this one: "
            "running jobs carry on"
        ) from None


def _change(
    control: Control, request: messages.Resize | messages.Prioritize, change: Callable[[Options], Options]
) -> messages.JobReply:
    if (row := _one(control, request.job)) is None:
        try:
            return control.call(request, messages.JobReply)
        except NoSuchJob as error:
            raise _ended(control, request.job, error) from None
    folder, request.job = place.folder_for(control.rendezvous), str(row.id)
    with store.reading(folder) as queue:
        setting = queue.setting(row)
    row.options = rows.spell(change(rows.read(row.options)))
    reply, warnings = None, []
    try:
        _refuse_namesake(control, row)
        reply = control.call(request, messages.JobReply)
    except NoSuchJob:
        warnings = booking.book(control, row.request(setting, new_token()), 0, row.id).warnings
    with store.writing(folder) as queue:
        if (row := queue.get(row.id)) is None or row.state == ENDED:
            raise NoSuchJob(f"job {request.job} has ended")
        queue.set_options(row, options := change(rows.read(row.options)))
    launch.wake(folder, control.rendezvous)
    if reply is None and row.state == RUNNING:  # it has started meanwhile
        reply = control.call(request, messages.JobReply)
    if reply is not None:
        return reply
    gpus = reports.shares_of(options, control.call(messages.GetStatus(), messages.StatusReply).status.gpus)
    status = messages.JobStatus(request.job, row.name, logout.user_name(), "waiting", None, [], 0, None, gpus)
    status.command, status.priority, status.submitted = row.command, options.priority, True
    return messages.JobReply(status, warnings)


def _one(control: Control, job: str) -> Row | None:
    """The caller's unfinished submitted job of this id or name. Raises NoSuchJob if the name has others."""
    if not place.has_store(folder := place.folder_for(control.rendezvous)) or _is_brokers(control, job):
        return None
    with store.reading(folder) as queue:
        found = queue.unfinished(job)
    ids = [str(row.id) for row in found]
    if found and ids != [job.strip()]:
        with contextlib.suppress(BrokerLost):
            ours = (found[0].name, logout.user_name(), False)
            jobs = control.call(messages.GetStatus(), messages.StatusReply).status.jobs
            ids += [each.id for each in jobs if (each.name, each.user, each.submitted) == ours]
    if len(ids) > 1:
        raise following.ambiguous(job, ids)
    return found[0] if found else None


def _is_brokers(control: Control, job: str) -> bool:
    """Whether rows have no say: they cannot be read, or their name is another job's id."""
    try:
        with store.reading(place.folder_for(control.rendezvous)) as queue:
            found = queue.unfinished(job)
    except store.StoreError as error:
        warn([str(error)])
        return True
    if found and job.strip().isdecimal() and str(found[0].id) != job.strip():
        with contextlib.suppress(BrokerLost):
            jobs = control.call(messages.GetStatus(), messages.StatusReply).status.jobs
            return any(each.id == job.strip() for each in jobs)
    return False


def _refuse_namesake(control: Control, row: Row) -> None:
    """Raises NoSuchJob where the broker, which lacks this job, would take its id for another's name."""
    jobs = control.call(messages.GetStatus(), messages.StatusReply).status.jobs
    if str(row.id) in {each.name for each in jobs} - {each.id for each in jobs}:
        raise NoSuchJob(f"the broker does not have {row.named}")


def _ended(control: Control, job: str | None, error: Error) -> Error:
    """A better message than the broker's, for a submitted job that is over."""
    with contextlib.suppress(NoSuchJob):
        if job is not None and (row := following.find(control.rendezvous, job)).state == ENDED:
            return NoSuchJob(f"{row.named} has ended already: it {row.outcome}")
    return error
