"""`wait` and `logs`. They read the queue's file, so they need no broker."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence

from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import launch, place, store
from gpuquota.clients.queue.rows import ENDED, Row
from gpuquota.quota.errors import NoSuchJob
from gpuquota.quota.text import quoted

_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.01, 0.2
_CHUNK_BYTES = 1 << 20
# As a shell does, `--all` leaves out what an earlier `wait` or `stop` has dealt with. Only once more jobs
# have been submitted, so that asking twice gives one answer.
_UNREPORTED = "(reported_at IS NULL OR reported_at > (SELECT max(submitted_at) FROM jobs))"


def wait(rendezvous: Rendezvous, jobs: Sequence[str] | None, seconds: float | None = None) -> list[Row]:
    """Returns them once they have ended. None is all. Raises TimeoutError."""
    folder = place.folder_for(rendezvous)
    if not place.has_store(folder):
        if jobs:
            raise store.unknown(jobs[0])
        return []
    others = _others()
    counted = f"{_UNREPORTED} AND {others}"
    with store.reading(folder) as queue:
        ids = list({row.id: None for job in jobs or () for row in queue.find(job, counted)})
    left = ids[::-1]
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    for _ in _ticks(folder, rendezvous, deadline):
        with store.reading(folder) as queue:
            while left and ((row := queue.get(left[-1])) is None or row.state == ENDED):
                left.pop()
            if not (queue.has_work(others) if jobs is None else left):
                ended = queue.select(counted) if jobs is None else list(filter(None, map(queue.get, ids)))
                break
    else:
        which = f"job {left[-1]} has not" if left else "your jobs have not all"
        raise TimeoutError(f"{which} ended within {seconds:g}s")
    with contextlib.suppress(store.StoreError), store.writing(folder) as queue:
        for row in ended:
            queue.update(row, reported_at=row.reported_at or time.time())
    return ended


def _others() -> str:
    """A submitted job that waited for itself, or for one that comes after it, would never end."""
    keeper_pid = os.environ.get("GPUQUOTA_JOB_PID", "")
    if not (keeper_pid.isascii() and keeper_pid.isdecimal()):
        return "1"
    return (
        "id NOT IN (WITH own(id) AS (SELECT id FROM jobs WHERE state = 'running' "
        f"AND keeper_pid = {keeper_pid} UNION SELECT job FROM needs JOIN own ON first = own.id) "
        "SELECT id FROM own)"
    )


def find(rendezvous: Rendezvous, job: str) -> Row:
    folder = place.folder_for(rendezvous)
    if not place.has_store(folder):
        raise store.unknown(job)
    with store.reading(folder) as queue:
        found = queue.find(job)
    if len(found) > 1:
        raise ambiguous(job, [str(row.id) for row in found])
    return found[0]


def ambiguous(job: str, ids: Sequence[str]) -> NoSuchJob:
    listed = ", ".join(ids[:20]) + (", ..." if len(ids) > 20 else "")
    return NoSuchJob(f"{len(ids)} jobs go by {quoted(job)}, so nothing was done. Give an id: {listed}")


def log(rendezvous: Rendezvous, row: Row, *, follow: bool = False) -> Iterator[bytes]:
    """With `follow`, until the job has ended."""
    folder, offset = place.folder_for(rendezvous), 0
    for _ in _ticks(folder, rendezvous, math.inf):
        with store.reading(folder) as queue:  # first, so that its last words are not missed
            has_ended = (now := queue.get(row.id)) is None or now.state == ENDED
        with contextlib.suppress(FileNotFoundError), open(place.log_path(folder, row.id), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            offset = file.seek(offset if offset <= size else 0)  # `echo > /dev/stderr` empties it
            while offset < size and (chunk := file.read(_CHUNK_BYTES)):
                offset += len(chunk)
                yield chunk
        if has_ended or not follow:
            return


def _ticks(folder: str, rendezvous: Rendezvous, deadline: float) -> Iterator[None]:
    """Between two, it pauses and sees that there is a runner."""
    pause_seconds = _LEAST_PAUSE_SECONDS
    yield
    while (left_seconds := deadline - time.monotonic()) > 0:
        launch.wake(folder, rendezvous, b"")
        time.sleep(min(pause_seconds, left_seconds))
        pause_seconds = min(1.2 * pause_seconds, _MOST_PAUSE_SECONDS)
        yield
