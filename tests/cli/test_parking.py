"""What people see of parking."""

import csv
import json

import pytest

from support import GiB, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.metrics import samples, serve

pytestmark = pytest.mark.simulated


def words(box, *command):
    return " ".join(box.gpuquota(*command).stdout.split())


def test_parked_job_shows_in_status_events_metrics_history_and_on_its_stderr(box):
    box.configure('[spill]\nhost = "4GiB"')
    _, _, scrape = serve(box)
    events = box.start(GPUQUOTA, "events")
    wait_until(lambda: events.stderr_text, "it has subscribed")
    job = box.puppet(run=["--limit", "8GiB", "--name", "chat", "--park-after", "1h"])
    pointer, size_bytes = job.alloc(GiB), GiB + box.context_bytes
    box.gpuquota("park", "chat")
    assert "It wakes with the 1.2 GiB that is parked" in words(box, "resize", "chat", "--limit", "1GiB")
    box.gpuquota("resize", "chat", "--limit", "8GiB")

    shown = words(box, "status")
    assert "8.0 GiB parked, with 1.2 GiB in host memory" in shown and shown.count("in host memory") == 1
    assert "Parked on the host: 1.2 GiB of a budget of 4.0 GiB. 0 running, 0 waiting, 1 parked." in shown
    text = scrape()
    assert [value for _, value in samples(text, "gpuquota_job_parked_bytes")] == [size_bytes]
    assert samples(text, "gpuquota_host_parked_bytes") == [({}, size_bytes)]
    assert samples(text, "gpuquota_jobs") == [({"user": "root", "state": "parked"}, 1)]

    job.read(pointer, 1)
    wait_until(lambda: " woken " in events.stdout_text, "it has woken")
    assert "may be parked after 1h idle; parked once" in words(box, "status")
    job.exit()
    job.process.wait()
    (line,) = job.stderr.splitlines()
    assert line.startswith('gpuquota: job "chat" is parked') and " parked " in events.stdout_text
    assert "parked once, for" in words(box, "history")
    (record,) = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    titles, row = csv.reader(box.gpuquota("history", "--csv").stdout.splitlines())
    assert titles[-3:] == ["command", "parks", "parked_seconds"] and record["parked_seconds"] > 0
    assert (row[-2], float(row[-1])) == ("1", pytest.approx(record["parked_seconds"], abs=0.001))


def test_failed_self_test_is_loud_in_status_and_metrics(box):
    _, _, scrape = serve(box)
    box.machine.fail("cuCheckpointProcessCheckpoint", 304)
    box.puppet(limit="2GiB", park_after="1h")
    wait_until(lambda: "PARKING IS OFF: " in words(box, "status"), "status says so")
    wait_for_value(lambda: [value for _, value in samples(scrape(), "gpuquota_gpu_parking_off")], [1])
