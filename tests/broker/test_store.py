"""A fault of the store costs history at most, and is never silent."""

import contextlib
import json
import resource
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest

from gpuquota.broker.core.database import Database
from gpuquota.quota.messages import JobRecord
from support import OUT_OF_MEMORY, GiB, wait_for_value, wait_until
from support.raw import raw_control, status, used_by_name

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def store(box):
    return Path(box.env()["GPUQUOTA_STATE_DIR"]) / "store.sqlite3"


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def history(path):
    return [json.loads(record)["name"] for (record,) in query(path, "SELECT record FROM history")]


def run_a_job(box, name):
    control = raw_control(box)
    assert control.ask("reserve", token="token", name=name, limit="1GiB")["type"] == "reserved"
    assert control.ask("release", token="token", exit_status=0)["type"] == "released"
    wait_until(lambda: name not in used_by_name(box))


def end(broker):
    broker.terminate()
    assert broker.wait() == 0, broker.stderr_text


def warnings(box):
    return " ".join(status(box)["broker"]["warnings"])


def load_version_1(store):
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.executescript((FIXTURES / "store-1.sql").read_text())


def test_history_outlives_a_kill_and_names_stay_text(box, store):
    name = "'); DROP TABLE history; --"
    broker = box.serve()
    run_a_job(box, name)
    broker.kill()
    broker.wait()
    assert store.stat().st_mode & 0o777 == 0o600
    assert history(store) == [name]


@pytest.mark.machine(gpus=[16 * GiB])
def test_store_of_version_1_opens_with_its_ledger_and_history(box, store):
    """The fixture is a dump of the first release's store. Never regenerate it: add one for each version."""
    ours = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    facts = {
        "@BOOT@": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "@GPU@": box.machine.uuid(0),
        "@PID@": Path("/proc/self").resolve().name,
        "@STARTED@": ours[19],
    }
    script = (FIXTURES / "store-1.sql").read_text()
    for mark, fact in facts.items():
        script = script.replace(mark, fact)
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.executescript(script)
        with database:
            database.execute("UPDATE history SET ended_at = CAST(strftime('%s') AS REAL)")
    broker = box.serve()

    (job,) = status(box)["jobs"]
    assert (job["name"], job["gpus"][0]["limit_bytes"], job["gpus"][0]["request_bytes"]) == (
        "kept",
        6 * GiB,
        2 * GiB,
    )
    assert warnings(box) == ""
    end(broker)
    assert history(store) == ["ended"]


def test_ledger_of_an_earlier_boot_and_old_history_are_dropped(box, store):
    load_version_1(store)
    query(store, "UPDATE history SET ended_at = 1000")
    broker = box.serve()
    assert status(box)["jobs"] == []
    end(broker)
    assert history(store) == query(store, "SELECT * FROM ledger") == []


def test_newer_store_is_refused_and_left_alone(box, store):
    load_version_1(store)
    query(store, "PRAGMA user_version = 2")
    before = store.read_bytes()
    for arguments in ([], ["--check"]):
        done = box.gpuquota("serve", *arguments, check=False)
        assert done.returncode == 1 and "version 2" in done.stderr and str(store) in done.stderr
    assert store.read_bytes() == before


@pytest.mark.parametrize("damage", ["text", "pages", "truncated", "table"])
@pytest.mark.slow
def test_damaged_store_is_set_aside(box, store, damage):
    load_version_1(store)
    sound = store.read_bytes()
    if damage == "table":
        query(store, "DROP TABLE boot")
    else:
        pages = sound[:4096] + b"\xff" * (len(sound) - 4096)
        store.write_bytes({"text": b"no database\n" * 500, "pages": pages, "truncated": sound[:6000]}[damage])
    damaged = store.read_bytes()
    broker = box.serve()

    (aside,) = store.parent.glob("*.damaged-*")
    assert aside.read_bytes()[100:] == damaged[100:]  # SQLite's header counts openings
    assert str(aside) in warnings(box) and str(aside) in broker.stderr_text
    run_a_job(box, "after")
    end(broker)
    assert history(store) == ["after"]


def test_job_is_capped_and_told_when_its_own_broker_has_nowhere_to_write(box):
    (box.folder / "file").touch()
    job = box.puppet(limit=2 * GiB, state_dir=box.folder / "file" / "state", allocator="direct")
    assert job.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY
    wait_until(lambda: "cannot be written" in job.stderr)
    assert "cannot be written" in warnings(box)


@pytest.mark.parametrize("fault", ["full", "removed"])
@pytest.mark.slow
def test_store_that_fails_under_a_running_broker_catches_up(box, store, fault):
    broker = box.serve()
    job = box.puppet(limit=2 * GiB, name="job", allocator="direct")
    unlimited = resource.RLIM_INFINITY
    if fault == "full":
        resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (2048, unlimited))
    else:
        shutil.rmtree(store.parent)
        wait_until(lambda: "was removed" in warnings(box))
    raw_control(box).ask("resize", job="job", limit="3GiB")
    run_a_job(box, "meanwhile")
    job.alloc(2 * GiB)
    if fault == "full":
        assert "cannot be written" in warnings(box)
        resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        wait_for_value(lambda: warnings(box), "")

    job.signal(signal.SIGSTOP)
    broker.kill()
    broker.wait()
    assert history(store) == ["meanwhile"]
    box.serve()
    assert box.job_bytes("job", "limit_bytes") == 3 * GiB


def test_latest_jobs_have_their_commands_and_leave_out_unmanaged_processes(tmp_path):
    database = Database(str(tmp_path), lambda topic, text: None)
    assert database.latest_jobs(2) == []
    database.restore()
    figures = ("root", 0, 0.0, 1.0, 0.0, 0, 0, 0.0, [])
    ended = [JobRecord(str(n), "job", *figures, command=f"run {n}", unmanaged=n == 3) for n in range(5)]
    database.write({}, ended)
    assert [job.command for job in database.latest_jobs(3)] == ["run 1", "run 2", "run 4"]
    database.close()
