"""The store's SQLite file. Any call here may hang with the disk, so the control loop makes none.

No fault of the file stops a running broker. It keeps the ledger in memory too, and writes all of it
again once it can. A damaged file is renamed, never overwritten, and a newer release's is left alone.
"""

import contextlib
import itertools
import math
import os
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec

from gpuquota.broker.core.retention import Retention
from gpuquota.quota import widening
from gpuquota.quota.errors import Error
from gpuquota.quota.messages import Failure, GetHistory, History, JobRecord

VERSION = 1
FILE_NAME = "store.sqlite3"
MAX_UNSAVED_JOBS = 1000
AT_RISK = (
    "Limits stay in force, but a restart would lose the queue's order, resized limits and recent history"
)

_APPLICATION_ID = int.from_bytes(b"gpuq")
_PAGE_JOBS = 200  # read in about a millisecond
_PRUNE_SECONDS = 3600.0
_HANDOVER_SECONDS = 3.0  # a broker whose folder another has taken over needs a moment to notice
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE boot (id TEXT NOT NULL);
    CREATE TABLE ledger (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE history (ended_at REAL NOT NULL, uid INTEGER NOT NULL, record TEXT NOT NULL);
    CREATE INDEX history_by_time ON history (ended_at);
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


class NewerStore(Error):
    pass


class _Damaged(sqlite3.DatabaseError):
    pass


def _is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    # Our statements are fixed, so a plain error means that a table or a column is missing.
    kinds = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return isinstance(error, _Damaged) or code in kinds


def _boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:  # some sandboxes have none; the hour of the boot is the next best
        return str((time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)) // 3600)


def _check(database: sqlite3.Connection, path: str) -> bool:
    """Whether the file holds a store already. Raises if it holds anything that we cannot use."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    (application,) = database.execute("PRAGMA application_id").fetchone()
    if application == _APPLICATION_ID and version > VERSION:
        raise NewerStore(
            f"the store {path} is of version {version}, and this release reads up to version {VERSION}.\n"
            "Upgrade gpuquota, or move the file away to start without its history."
        )
    if (application, version) == (0, 0) and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        return False
    if (application, version) != (_APPLICATION_ID, VERSION):
        raise _Damaged("it is not a store of gpuquota's")
    if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise _Damaged("it fails SQLite's check")
    return True


def inspect(folder: str) -> str:
    """How a broker would find the store, changing nothing. Raises NewerStore."""
    from urllib.parse import quote

    path = os.path.join(folder, FILE_NAME)
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.access(nearest, os.W_OK) or not (nearest == path or os.path.isdir(nearest)):
        return "cannot be written, so no history would be kept"
    if nearest != path:
        return "will be made"
    try:
        address = f"file:{quote(os.fsencode(path))}?immutable=1"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            _check(database, path)
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if not os.path.exists(path + "-wal"):  # or else the file alone is not the whole store
            return f"is damaged ({error}), and would be set aside"
    return f"version {VERSION}"


def may_hold_jobs(folder: str) -> bool:
    """Whether the next broker might pick jobs up from the last."""
    from urllib.parse import quote

    path = os.path.join(folder, FILE_NAME)
    try:
        address = f"file:{quote(os.fsencode(path))}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True, timeout=0)) as database:
            return bool(database.execute("SELECT 1 FROM ledger WHERE key LIKE 'job/%'").fetchone())
    except (sqlite3.Error, UnicodeDecodeError):
        return os.path.lexists(path)


class Database:
    def __init__(self, folder: str, report: Callable[[str, str | None], None]) -> None:
        """`report` takes a trouble's topic and text, or None once it is over."""
        self.path = os.path.join(folder, FILE_NAME)
        self._records: dict[str, bytes] = {}
        self._report = report
        self._database: sqlite3.Connection | None = None
        self._retention: Retention
        self._inode = 0
        self._unsaved: deque[JobRecord] = deque(maxlen=MAX_UNSAVED_JOBS)
        self._prune_at = 0.0

    def restore(self) -> dict[str, bytes]:
        """Opens the file, and returns the last broker's ledger. Raises NewerStore, and nothing else."""
        self._open(restore=True)
        return dict(self._records)

    def forget_ledger(self) -> None:
        self.write(dict.fromkeys(self._records), [])

    def write(self, changed: Mapping[str, bytes | None], ended: Iterable[JobRecord]) -> None:
        """One transaction. None removes a record."""
        self._unsaved.extend(ended)
        for key, value in changed.items():
            if value is None:
                self._records.pop(key, None)
            else:
                self._records[key] = value
        if self._database is not None:
            try:
                self._write(self._database, changed)
            except sqlite3.Error as error:
                self._fail(error)

    def history(self, wanted: GetHistory) -> History | Failure:
        if self._database is None:
            return Failure(
                "Error", "the broker cannot use its store, so it has no history. See: gpuquota status"
            )
        until = math.inf if wanted.until is None else wanted.until
        try:
            rows = self._database.execute(
                "SELECT ended_at, rowid, record FROM history "
                "WHERE (ended_at, rowid) > (?, ?) AND ended_at < ? ORDER BY ended_at, rowid LIMIT ?",
                (wanted.since, max(0, min(wanted.after, 2**63 - 1)), until, _PAGE_JOBS),
            ).fetchall()
        except sqlite3.Error as error:
            self._fail(error)
            return Failure("Error", f"the history cannot be read: {error}")
        jobs = list(self._readable(record for _, _, record in rows))
        return History(jobs, rows[-1][:2] if len(rows) == _PAGE_JOBS else None)

    def latest_jobs(self, count: int) -> list[JobRecord]:
        """Oldest first, and no unmanaged process. None of them if the store is in trouble."""
        if self._database is None:
            return []
        try:
            query = "SELECT record FROM history ORDER BY rowid DESC"
            with contextlib.closing(self._database.execute(query)) as rows:
                jobs = (job for job in self._readable(record for (record,) in rows) if not job.unmanaged)
                return list(itertools.islice(jobs, count))[::-1]
        except sqlite3.Error as error:
            self._fail(error)
            return []

    def tend(self, changed: Mapping[str, bytes | None], ended: Iterable[JobRecord], *, probe: bool) -> None:
        """Writes, recovers from a fault or a removed file, and drops old history.

        With `probe` it writes even if nothing has changed, to show whether the disk answers.
        """
        self.write(changed, ended)
        if self._database is not None and self._inode != self._inode_now():
            self._report("store lost", f"the store {self.path} was removed, and its history with it")
            self.close()
        if self._database is None:
            try:
                self._open(restore=False)
            except NewerStore as error:
                self._report("store", str(error))
        elif (is_due := time.monotonic() >= self._prune_at) or probe:
            try:
                with self._database:
                    self._retention.note_time()
                    if is_due:
                        self._prune_at = time.monotonic() + _PRUNE_SECONDS
                        self._retention.prune()
            except sqlite3.Error as error:
                self._fail(error)

    def close(self) -> None:
        if self._database is not None:
            with contextlib.suppress(sqlite3.Error):
                self._database.close()
            self._database = None

    def _readable(self, records: Iterable[bytes]) -> Iterator[JobRecord]:
        for record in records:
            try:
                yield _read_job(record)
            except (msgspec.DecodeError, TypeError):
                self._report("history", f"the history in {self.path} has jobs that cannot be read")

    def _open(self, *, restore: bool) -> None:
        for _ in range(2):  # again, if the first file was set aside
            try:
                self._connect(restore)
            except (sqlite3.Error, OSError) as error:
                if not self._fail(error):
                    return
            except NewerStore:
                self.close()
                raise
            else:
                self._report("store", None)
                return

    def _connect(self, restore: bool) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600))  # it holds jobs' tokens and arguments
        found = os.stat(self.path)
        self._inode = found.st_ino
        database = self._database = sqlite3.connect(self.path, timeout=_HANDOVER_SECONDS if restore else 0)
        database.text_factory = lambda raw: raw.decode(errors="replace")
        # One broker to a store. It also lets the write-ahead log work on a network file system.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        try:
            exists = _check(database, self.path)
        except UnicodeDecodeError:  # SQLite's own message quotes the damaged schema
            raise _Damaged("its schema cannot be read") from None
        database.execute("PRAGMA synchronous = OFF")  # until it holds anything to lose
        database.execute("PRAGMA journal_mode = WAL")
        if not exists:
            database.executescript(_SCHEMA)
        database.execute("PRAGMA synchronous = NORMAL")
        boot = _boot_id()
        if restore and database.execute("SELECT 1 FROM boot WHERE id = ?", (boot,)).fetchone():
            rows = database.execute("SELECT CAST(key AS TEXT), CAST(value AS BLOB) FROM ledger")
            self._records = dict(rows.fetchall())
        database.execute("DELETE FROM boot")
        database.execute("INSERT INTO boot VALUES (?)", (boot,))
        database.execute("DELETE FROM ledger")
        self._retention = Retention(database, boot, found.st_mtime)
        self._write(database, self._records)

    def _write(self, database: sqlite3.Connection, keys: Iterable[str]) -> None:
        with database:
            for key in keys:
                if key in self._records:
                    database.execute("INSERT OR REPLACE INTO ledger VALUES (?, ?)", (key, self._records[key]))
                else:
                    database.execute("DELETE FROM ledger WHERE key = ?", (key,))
            for job in self._unsaved:
                row = (job.ended_at, job.uid, msgspec.json.encode(job).decode())
                added = database.execute("INSERT INTO history VALUES (?, ?, ?)", row)
                self._retention.note_job(added.lastrowid, job.ended_at)
        self._unsaved.clear()

    def _fail(self, error: Exception) -> bool:
        """Returns whether the way is clear for a new file."""
        self.close()
        if _is_damage(error):
            aside = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
            try:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(self.path + "-wal", aside + "-wal")
                os.rename(self.path, aside)
            except OSError as cause:
                error = cause
            else:
                text = f"the store is damaged ({error}). It was set aside as {aside}, with its history"
                self._report("store lost", text)
                return True
        cause_text = error.strerror if isinstance(error, OSError) else error
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
            cause_text = "another broker or program has it locked"
        self._report("store", f"the store {self.path} cannot be written ({cause_text}). {AT_RISK}")
        return False

    def _inode_now(self) -> int:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return 0


def _read_job(record: bytes) -> JobRecord:
    try:
        return msgspec.json.decode(record, type=JobRecord)
    except msgspec.ValidationError:  # a later release may have written it
        return widening.read(msgspec.json.decode(record), JobRecord)
