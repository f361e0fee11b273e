"""How long history is kept.

The time of day may be wrong by years, at a start or for a while, so it alone never deletes a job. The
store has a second clock, which advances only as the machine runs, and a job goes once it is old by both.
"""

import os
import sqlite3
import time

from gpuquota.quota.bounds import HISTORY_DAYS, MAX_HISTORY_JOBS

_DAY_SECONDS = 24 * 3600
_HISTORY_SECONDS = HISTORY_DAYS * _DAY_SECONDS

# Earlier releases pass these over. `misdated` has the store's own time for jobs whose date disagrees with it.
_TABLES = (
    "clock (boot TEXT NOT NULL, running REAL NOT NULL, time REAL NOT NULL)",
    "misdated (job INTEGER PRIMARY KEY, ended_at REAL NOT NULL)",
)


def _running_seconds() -> float:
    """The kernel's count of ticks, which moves neither when the clock is set nor while the machine sleeps."""
    return os.times().elapsed


class Retention:
    """Its methods are part of the caller's transaction."""

    def __init__(self, database: sqlite3.Connection, boot: str, written_at: float) -> None:
        """A store that has no clock yet starts it from when its file was last written."""
        self._database = database
        self._boot = boot
        for table in _TABLES:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        found = database.execute(
            "SELECT boot, CAST(running AS REAL), CAST(time AS REAL) FROM clock"
        ).fetchone()
        last_boot, running, last_time = found or (None, 0, written_at)
        self._offset = last_time - min(running if last_boot == boot else float("inf"), _running_seconds())
        self.note_time()

    def note_time(self) -> None:
        running = _running_seconds()
        row = (self._boot, running, self._offset + running)
        self._database.execute(
            "INSERT OR REPLACE INTO clock (rowid, boot, running, time) VALUES (1, ?, ?, ?)", row
        )

    def note_job(self, rowid: int | None, ended_at: float) -> None:
        now = self._offset + _running_seconds()
        if abs(ended_at - now) > _DAY_SECONDS:
            self._database.execute("INSERT OR REPLACE INTO misdated VALUES (?, ?)", (rowid, now))

    def prune(self) -> None:
        bounds = {
            "date": time.time() - _HISTORY_SECONDS,
            "own": self._offset + _running_seconds() - _HISTORY_SECONDS,
            "count": MAX_HISTORY_JOBS,
        }
        for statement in (
            "DELETE FROM history WHERE ended_at < :date AND "
            "coalesce((SELECT ended_at FROM misdated WHERE job = history.rowid), ended_at) < :own",
            "DELETE FROM history WHERE rowid <= (SELECT max(rowid) FROM history) - :count",
            "DELETE FROM misdated WHERE NOT EXISTS (SELECT 1 FROM history WHERE rowid = job)",
        ):
            self._database.execute(statement, bounds)
