"""The queue's SQLite file. The commands, the runner and the keepers all write it, each in short transactions.

A connection lasts for one transaction, so none is open across a fork. The journal is the plain kind that
stays on disk: unlike a write-ahead log it suits NFS, and needs no new file when the disk is full.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gpuquota.clients.queue import place, rows
from gpuquota.clients.queue.rows import ENDED, Row, Setting
from gpuquota.quota.errors import Error, NoSuchJob
from gpuquota.quota.options import Options
from gpuquota.quota.text import MAX_NAME_CHARS, printable, quoted

FORMAT = 1
KEEP_DAYS = 30
_BUSY_SECONDS = 60
_SCHEMA = (
    "CREATE TABLE settings (id INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL)",
    f"CREATE TABLE jobs (id INTEGER PRIMARY KEY, {', '.join(Row.__struct_fields__[1:])})",
    "CREATE TABLE needs (first INTEGER, job INTEGER, PRIMARY KEY (first, job)) WITHOUT ROWID",
    "CREATE INDEX turns ON jobs (state, blockers, rank, id)",
    "CREATE INDEX sizes ON jobs (lane, size_bytes, rank, id) WHERE state = 'waiting' AND blockers = 0",
    "CREATE INDEX deadlines ON jobs (deadline) WHERE state = 'waiting' AND deadline IS NOT NULL",
    "CREATE INDEX users ON jobs (setting) WHERE state != 'ended'",
    f"PRAGMA user_version = {FORMAT}",
)
UNFINISHED = "state IN ('waiting', 'running')"


class StoreError(Error):
    """The queue's file cannot be used just now. Nothing of the transaction was done."""


class Store:
    def __init__(self, folder: str, connection: sqlite3.Connection) -> None:
        self.folder = folder
        self.execute = connection.execute
        self._execute_many = connection.executemany

    def select(self, where: str, *values: object) -> list[Row]:
        return [Row(*each) for each in self.execute(f"SELECT * FROM jobs WHERE {where}", values)]

    def get(self, job_id: int) -> Row | None:
        return next(iter(self.select("id = ?", job_id)), None)

    def value(self, query: str, *values: object) -> Any:
        return self.execute(query, values).fetchone()[0]

    def has_work(self, condition: str = "1") -> bool:
        return bool(self.value(f"SELECT EXISTS (SELECT 1 FROM jobs WHERE {UNFINISHED} AND {condition})"))

    def highest_id(self) -> int:
        return int(self.value("SELECT max(id) FROM jobs") or 0)

    def setting(self, row: Row) -> Setting:
        body = self.value("SELECT body FROM settings WHERE id = ?", row.setting)
        return msgspec.msgpack.decode(body, type=Setting)

    def unfinished(self, job: str) -> list[Row]:
        """By id, or else by name."""
        return [row for row in self._named(job, UNFINISHED) if row.state != ENDED]

    def find(self, job: str, condition: str = UNFINISHED) -> list[Row]:
        """The job with this id, or else those of this name that meet `condition`, or else the last of it."""
        if found := self._named(job, condition) or self._named(job, "1")[-1:]:
            return found
        raise unknown(job)

    def add(self, setting: Setting, new: Sequence[Row], after: Sequence[int]) -> None:
        body = msgspec.msgpack.encode(setting)
        setting_id = self.execute("INSERT INTO settings (body) VALUES (?)", (body,)).lastrowid
        for row in new:
            row.setting, row.blockers = setting_id or 0, len(after)
        marks = ", ".join("?" * len(Row.__struct_fields__))
        self._execute_many(f"INSERT INTO jobs VALUES ({marks})", map(msgspec.structs.astuple, new))
        pairs = ((first, row.id) for first in after for row in new)
        self._execute_many("INSERT INTO needs VALUES (?, ?)", pairs)

    def update(self, row: Row, **fields: object) -> None:
        for name, value in fields.items():
            setattr(row, name, value)
        columns = ", ".join(f"{name} = ?" for name in fields)
        self.execute(f"UPDATE jobs SET {columns} WHERE id = ?", (*fields.values(), row.id))

    def set_options(self, row: Row, options: Options) -> None:
        rank, lane, size_bytes = rows.standing(options, row.name, self.setting(row))
        self.update(row, options=rows.spell(options), rank=rank, lane=lane, size_bytes=size_bytes)

    def end(self, row: Row, **fields: object) -> None:
        """The jobs that come after it go ahead, or end too. The last of a `submit` erases its environment."""
        now = time.time()
        self.update(row, state=ENDED, ended_at=now, **fields)
        ended = [row]
        for first in ended:
            followers = "id IN (SELECT job FROM needs WHERE first = ?) AND +state = 'waiting'"
            for job in self.select(followers, first.id):
                if first.has_succeeded:
                    self.update(job, blockers=job.blockers - 1)
                else:
                    cause = f"the failure of job {first.id}"
                    self.update(job, state=ENDED, ended_at=now, stopped_by=cause, reported_at=row.reported_at)
                    ended.append(job)
            self.execute("DELETE FROM needs WHERE first = ?", (first.id,))
            in_use = "SELECT 1 FROM jobs WHERE setting = :id AND state != 'ended'"
            self.execute(
                f"DELETE FROM settings WHERE id = :id AND NOT EXISTS ({in_use})", {"id": first.setting}
            )

    def prune(self) -> None:
        old = ("state = 'ended' AND ended_at < ?", time.time() - KEEP_DAYS * 86400)
        for row in self.select(*old):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(place.log_path(self.folder, row.id))
        self.execute(f"DELETE FROM jobs WHERE {old[0]}", old[1:])

    def _named(self, job: str, condition: str) -> list[Row]:
        text = printable(job.strip(), MAX_NAME_CHARS)
        if text.isascii() and text.isdecimal() and len(text) < 19 and (row := self.get(int(text))):
            return [row]
        return self.select(f"name = ? AND {condition} ORDER BY id", text)


def unknown(job: str) -> NoSuchJob:
    return NoSuchJob(
        f"you have submitted no job with the id or name {quoted(job)} on this machine, "
        f"or it ended over {KEEP_DAYS} days ago. A job of `run`, or another user's, is not in your queue"
    )


def create(folder: str) -> None:
    """Makes the queue if there is none, for its user's eyes alone."""
    try:
        for path in (os.path.dirname(folder), folder, os.path.join(folder, "logs")):
            os.makedirs(path, 0o700, exist_ok=True)
        if os.stat(folder).st_uid != os.geteuid():
            raise StoreError(f"{printable(folder)} is another user's, so your queue cannot be kept there")
        os.chmod(folder, 0o700)
        # Not by opening it: closing a descriptor would drop the locks that another thread has on the file.
        with contextlib.suppress(FileExistsError):
            os.mknod(os.path.join(folder, place.STORE_NAME), 0o600)
    except OSError as error:
        raise StoreError(_explain(folder, error.strerror)) from None


def clear_journal(folder: str) -> None:
    """It keeps copies of old pages, and so of environments that have been erased."""
    with contextlib.suppress(sqlite3.Error), contextlib.closing(_open(folder)) as connection:
        for mode in ("PERSIST", "DELETE"):
            connection.execute(f"PRAGMA journal_mode = {mode}")


def reading(folder: str) -> contextlib.AbstractContextManager[Store]:
    return _transaction(folder, "BEGIN")


def writing(folder: str) -> contextlib.AbstractContextManager[Store]:
    return _transaction(folder, "BEGIN IMMEDIATE")


@contextlib.contextmanager
def _transaction(folder: str, begin: str) -> Iterator[Store]:
    try:
        with contextlib.ExitStack() as stack:
            connection = _begin(stack, _open(folder), begin)
            if (found := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise StoreError(
                    f"your queue in {printable(folder)} has format {found}, and this release reads up to "
                    f"{FORMAT}. Use the release that wrote it"
                )
            if not found:  # the first `submit` is under way, or has failed
                if begin == "BEGIN":
                    connection = _begin(stack, sqlite3.connect(":memory:", isolation_level=None), begin)
                for statement in _SCHEMA:
                    connection.execute(statement)
            yield Store(folder, connection)
            connection.execute("COMMIT")
    except sqlite3.Error as error:
        raise StoreError(_explain(folder, str(error))) from None


def _open(folder: str) -> sqlite3.Connection:
    if not place.has_store(folder):  # SQLite would make one
        raise StoreError(f"your queue in {printable(folder)} has been removed")
    return sqlite3.connect(
        os.path.join(folder, place.STORE_NAME), timeout=_BUSY_SECONDS, isolation_level=None
    )


def _begin(stack: contextlib.ExitStack, connection: sqlite3.Connection, begin: str) -> sqlite3.Connection:
    stack.callback(connection.close)
    for statement in ("PRAGMA journal_mode = PERSIST", "PRAGMA secure_delete = ON", begin):
        connection.execute(statement)
    return connection


def _explain(folder: str, cause: str | None) -> str:
    cure = "Make room on that disk, or name another with XDG_STATE_HOME"
    if "malformed" in str(cause) or "not a database" in str(cause):
        cure = f"Move {place.STORE_NAME} away to begin a new one"
    elif not any(word in str(cause) for word in ("full", "space", "quota", "I/O", "large")):
        cure = "See to that folder, or name another with XDG_STATE_HOME"
    return f"your queue in {printable(folder)} cannot be used: {cause}. {cure}"
