"""A wrong time of day costs no history."""

import contextlib
import json
import sqlite3
import sys
from pathlib import Path

import pytest

from support import wait_until
from support.raw import raw_control

DAY = 86400
YEAR = 365 * DAY

# A real broker whose time of day is off by what a file says. It prunes at each chore, not each hour.
BROKER = """
import pathlib, time
from gpuquota.broker.core import database
from gpuquota.cli.main import main
true_time, prune = time.time, database.Retention.prune
time.time = lambda: true_time() + float(pathlib.Path("offset").read_text())
def noted(self):
    offset = pathlib.Path("offset").read_text()
    prune(self)
    pathlib.Path("pruned").write_text(offset)
database._PRUNE_SECONDS, database.Retention.prune = 0, noted
main(["serve"])
"""


class Broker:
    def __init__(self, box, offset):
        self._box = box
        (box.folder / "pruned").write_text("")
        self._write(offset)
        self._process = box.start(sys.executable, "-c", BROKER)
        wait_until(lambda: "serving" in self._process.stderr_text, "the broker serves")
        self.set_clock(offset)

    def _write(self, offset):
        (draft := self._box.folder / "draft").write_text(str(offset))
        draft.replace(self._box.folder / "offset")

    def set_clock(self, offset):
        self._write(offset)
        wait_until(lambda: (self._box.folder / "pruned").read_text() == str(offset), "it has pruned")

    def run_a_job(self, name):
        control = raw_control(self._box)
        control.ask("reserve", token=name, name=name, limit="1GiB")
        assert control.ask("release", token=name, exit_status=0)["type"] == "released"

    def end(self):
        self._process.terminate()
        assert self._process.wait() == 0, self._process.stderr_text


def query(box, statement):
    path = Path(box.env()["GPUQUOTA_STATE_DIR"], "store.sqlite3")
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def history(box):
    return [json.loads(record)["name"] for (record,) in query(box, "SELECT record FROM history")]


@pytest.mark.parametrize("reboots", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_starts_with_the_clock_years_off_lose_no_history(box, reboots):
    offsets = {"right": 0, "ahead": YEAR, "behind": -YEAR, "further": 9 * YEAR}
    for name, offset in offsets.items():
        broker = Broker(box, offset)
        broker.run_a_job(name)
        broker.end()
        if reboots:
            query(box, "UPDATE clock SET boot = 'another', running = 0")
    assert history(box) == list(offsets)


@pytest.mark.slow
def test_jumps_under_a_running_broker_lose_no_history(box):
    offsets = {"behind": -YEAR, "right": 0, "ahead": YEAR, "further": 9 * YEAR}
    broker = Broker(box, -YEAR)
    for name, offset in offsets.items():
        broker.set_clock(offset)
        broker.run_a_job(name)
    broker.end()
    assert history(box) == list(offsets)


@pytest.mark.slow
def test_store_of_the_first_release_loses_nothing_to_a_wrong_first_start(box):
    broker = Broker(box, 0)
    broker.run_a_job("old")
    broker.end()
    for table in ("clock", "misdated"):
        query(box, f"DROP TABLE {table}")
    Broker(box, YEAR).end()
    assert history(box) == ["old"]


@pytest.mark.slow
def test_job_goes_once_the_machine_has_run_for_90_days(box):
    broker = Broker(box, 0)
    broker.run_a_job("right")
    broker.set_clock(-YEAR)
    broker.run_a_job("misdated")
    broker.end()
    for days, more, kept in ((89, 89, ["right", "misdated"]), (91, 2, [])):
        query(box, f"UPDATE clock SET running = running - {more * DAY}")
        Broker(box, days * DAY).end()
        assert history(box) == kept
    assert query(box, "SELECT * FROM misdated") == []
