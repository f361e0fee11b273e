"""Today's clients and jobs under a later broker (programs/later_broker.py), and what it tells older ones."""

import contextlib
import json
import re
import sqlite3
from pathlib import Path

import pytest

from support import GiB, raw, version1, wait_until
from support.box import GPUQUOTA
from system.releases import scenes

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("later_broker")]

TODAY = Path(GPUQUOTA).parent


def note(report):
    return f"novel: {report}\\x1b[2J"


def test_status_shows_new_states_and_fields_as_text(box):
    job = box.puppet(limit="8GiB", name="sleeper-bell")
    job.execute("import gpuquota; job = gpuquota.Client().reserve('1GiB', name='sharer')")
    job.execute("buffer = job.allocate('64MiB', name='weights')")
    box.puppet()
    scenes.queue(box, TODAY)
    status = wait_until(lambda: (found := box.status())["unmanaged"] and found)

    sleeper = status["jobs"][0]
    assert (sleeper["state"], sleeper["reason"]) == ("dozing\x07", None)
    assert (status["novel"], sleeper["gpus"][0]["novel"]) == ("Status\x1b[2J", "ShareStatus\x1b[2J")
    assert (status["buffers"][0]["state"], status["gpus"][0]["self_test"]) == ("moving", "waived")

    text = box.gpuquota("status").stdout
    assert all(line.isprintable() for line in text.split("\n"))
    assert re.search(r"sleeper-bell .*\n +dozing\\x07;", text) and re.search("weights .* moving", text)
    assert "pool self-test waived" in text and "1 running, 1 waiting, 1 dozing\\x07." in text
    for report in ("", "Broker", "Gpu", "Job", "Share", "Buffer", "Unmanaged"):
        assert note(f"{report}Status") in text
    assert note("JobStatus") in text.partition("Waiting")[2]


def test_top_shows_a_new_state_and_field(box):
    box.puppet(limit="1GiB", name="sleeper-bell")
    wanted = ["0 waiting, 1 dozing\\x07", note("GpuStatus"), note("ShareStatus")]
    screen = scenes.top(box, TODAY, wanted)
    assert "dozing\x07" not in screen and "Status\x1b[2J" not in screen


def test_events_of_a_new_kind_are_shown(box):
    text, data = scenes.follow(box, TODAY), scenes.follow(box, TODAY, "--json")
    box.gpuquota("run", "--limit", "1GiB", "--", "true")
    wait_until(lambda: " ended " in text.stdout_text and '"ended"' in data.stdout_text)
    events = [json.loads(line) for line in data.stdout_text.splitlines()]
    assert [event["kind"] for event in events] == ["dozed\x07", "admitted", "dozed\x07", "ended"]
    assert events[0]["novel"] == "Event\x1b[2J"
    first = text.stdout_text.splitlines()[0]
    assert " dozed\\x07 " in first and first.endswith(note("Event"))


def test_commands_work_and_history_shows_new_fields(box):
    scenes.use_every_command(box, TODAY)
    (job, *_) = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    assert (job["novel"], job["gpus"][0]["novel"]) == ("JobRecord\x1b[2J", "ShareRecord\x1b[2J")
    assert note("ShareRecord") in box.gpuquota("history").stdout


def test_history_that_a_later_broker_stored_is_read(box, later_broker):
    box.gpuquota("run", "--limit", "1GiB", "--", "true")
    wait_until(lambda: not box.status()["jobs"])
    later_broker.terminate()
    later_broker.wait()
    with contextlib.closing(sqlite3.connect(Path(box.env()["GPUQUOTA_STATE_DIR"], "store.sqlite3"))) as store:
        store.execute("UPDATE history SET record = json_set(CAST(record AS TEXT), '$.retries', 2)")
        store.commit()
    box.serve()
    assert "retries: 2" in box.gpuquota("history").stdout


def test_python_reaches_new_states_and_fields(box):
    done = box.python("""
        import gpuquota
        with gpuquota.Client() as client, client.events() as events:
            job = client.reserve("1GiB", name="sleeper")
            status, event = client.status(), next(events)
            print(ascii([status.jobs[0].state, status["novel"], job.usage().gpus[0].novel, event.kind]))
    """)
    assert done.stdout == ascii(["dozing", "Status\x1b[2J", "ShareStatus\x1b[2J", "dozed\x07"]) + "\n"


def test_call_that_gets_only_an_unknown_reply_names_it(box):
    box.puppet(limit="1GiB", name="train")
    (box.folder / "mute").touch()
    done = box.python("import gpuquota; gpuquota.Client(timeout=2).why('train')", check=False)
    assert 'BrokerUnavailable: the broker answered only "progress"' in done.stderr


def test_client_that_does_not_say_it_reads_more_hears_only_version_1(box):
    listener, control = raw.raw_control(box), raw.raw_control(box)

    def heard(source):
        body = source.receive()
        assert version1.can_read({"id": 1, "body": body}), body
        return body

    listener.send("subscribe")
    assert heard(listener)["type"] == "done"
    control.send("reserve", token="a" * 32, name="sleeper", limit="1GiB")
    assert heard(control)["job"]["reason"] == "dozing"
    assert heard(listener)["kind"] == "admitted"
    control.send("getstatus")
    assert heard(control)["status"]["gpus"][0]["self_test_detail"] == "waived"


def test_shim_and_buffers_pass_over_a_new_frame_and_flag(box, allocator):
    jobs = scenes.Jobs(box, TODAY, allocator)
    jobs.assert_served(4 * GiB)
    assert "gpuquota: news from a later broker" in jobs.shim.stderr
