"""The store as the control loop sees it: the ledger for the next broker, and the history of ended jobs.

Only a thread touches the file. The loop waits for each write, so that its promises outlive its death.
But it waits no longer than a second: after that it serves from memory, until the disk is prompt again.
"""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from gpuquota.broker.core.database import AT_RISK, MAX_UNSAVED_JOBS, Database
from gpuquota.broker.core.troubles import Troubles
from gpuquota.broker.host import faults
from gpuquota.broker.host.background import finishes, in_thread
from gpuquota.quota.messages import Failure, GetHistory, History, JobRecord
from gpuquota.quota.rules import instructions

T = TypeVar("T")

# Waits are counted in beats. By the clock, a broker that had been stopped for a while would blame its disk.
_BEAT_SECONDS = 0.05
_PATIENCE_BEATS = 20
_OPENING_BEATS = 160  # the last broker may still have the file, and all of it is checked
_CLOSING_BEATS = 60
_PATIENCE_CHORES = 2
_HISTORY_SECONDS = 3.0


class _Call(Generic[T]):
    """Work for the store's thread. It costs a grant less than a `Future` would."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._result: T
        self._error: Exception | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self.is_done = False

    def run(self) -> None:
        try:
            self._result = self._work()
        except Exception as error:
            self._error = error
        self.is_done = True
        self._running.release()

    def wait(self, beats: int) -> int:
        """Returns how many whole beats went by. Call it once."""
        waited = 0
        while waited < beats and not self._running.acquire(timeout=_BEAT_SECONDS):
            waited += 1
        return waited

    def result(self) -> T:
        if not self.is_done:
            self._running.acquire()
        if self._error is not None:
            raise self._error
        return self._result


class Store:
    def __init__(self, folder: str, troubles: Troubles) -> None:
        """Raises NewerStore, and nothing else."""
        self.records: dict[str, bytes] = {}
        self._troubles = troubles
        self._loop = asyncio.get_running_loop()
        self._database = Database(folder, self._report_from_thread)
        self._changed: dict[str, bytes | None] = {}  # since the last hand-over to the thread
        self._ended: deque[JobRecord] = deque(maxlen=MAX_UNSAVED_JOBS)
        self._beats_left = _PATIENCE_BEATS  # slow writes in a row use them up
        self._chore: _Call[None] | None = None
        self._missed_chores = 0
        self._turn_to_read = asyncio.Lock()
        self._page: asyncio.Future[History | Failure] | None = None
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="store", daemon=True).start()
        opening = self._submit(self._database.restore)
        opening.wait(_OPENING_BEATS)
        if opening.is_done:
            self.records = opening.result()
        else:
            self._chore = self._submit(self._database.forget_ledger)  # by then it will be out of date
            self._stall()

    @property
    def _is_stalled(self) -> bool:
        return self._beats_left <= 0

    def save(self, changes: Sequence[instructions.Store | instructions.Archive]) -> None:
        """One transaction. Unless the store is in trouble, it outlives the broker as soon as this returns."""
        for change in changes:
            if isinstance(change, instructions.Archive):
                self._ended.append(change.record)
                continue
            self._changed[change.key] = change.value
            if change.value is None:
                self.records.pop(change.key, None)
            else:
                self.records[change.key] = change.value
        if self._is_stalled:
            return
        writing = self._hand_over(self._database.write)
        waited = writing.wait(self._beats_left)
        self._beats_left = self._beats_left - waited if waited else _PATIENCE_BEATS
        if self._is_stalled:
            self._stall()
        else:
            writing.result()

    async def history(self, wanted: GetHistory) -> History | Failure:
        async with self._turn_to_read:  # one page at a time, since grants wait behind it
            if self._page is None or self._page.done():
                self._page = in_thread(self._submit(partial(self._database.history, wanted)).result)
                if await finishes(self._page, _HISTORY_SECONDS):
                    return self._page.result()
        return Failure("Error", f"the history cannot be read just now: {self._database.path} does not answer")

    async def latest_jobs(self, count: int) -> list[JobRecord]:
        """The last jobs to end, oldest first, with their commands. Only for the start: writes wait for it."""
        if self._is_stalled:
            return []
        reading = in_thread(self._submit(partial(self._database.latest_jobs, count)).result)
        return reading.result() if await finishes(reading, _HISTORY_SECONDS) else []

    def tend(self) -> None:
        """Call about once a second: recovers from a fault, a stall or a removed file, and drops old jobs."""
        if self._chore is not None and not self._chore.is_done:
            self._missed_chores += 1
            if self._missed_chores >= _PATIENCE_CHORES:
                self._stall()
            return
        last, self._missed_chores = self._chore, 0
        self._chore = self._hand_over(partial(self._database.tend, probe=self._is_stalled))
        if self._is_stalled and not self._chore.wait(1):
            self._beats_left = _PATIENCE_BEATS
            self._troubles.clear("stall")
        try:
            if last is not None:
                last.result()
        except Exception as error:
            faults.explain(error)

    def close(self) -> None:
        self._hand_over(self._database.write)
        self._submit(self._database.close).wait(_CLOSING_BEATS)

    def _stall(self) -> None:
        self._beats_left = 0
        text = f"the store {self._database.path} cannot be written (its file system has stalled). {AT_RISK}"
        self._troubles.report("stall", text)

    def _hand_over(self, write: Callable[[dict[str, bytes | None], list[JobRecord]], None]) -> _Call[None]:
        work = partial(write, self._changed, list(self._ended))
        self._changed = {}
        self._ended.clear()
        return self._submit(work)

    def _submit(self, work: Callable[[], T]) -> _Call[T]:
        call = _Call(work)
        self._calls.put(call.run)
        return call

    def _work(self) -> None:
        while True:
            self._calls.get()()

    def _report_from_thread(self, topic: str, text: str | None) -> None:
        tell = partial(self._troubles.report, topic, text) if text else partial(self._troubles.clear, topic)
        with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
            self._loop.call_soon_threadsafe(tell)
