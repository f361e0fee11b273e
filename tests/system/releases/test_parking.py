"""The first release's clients and jobs, beside a job that is parked."""

import json
import sys

import pytest

from support import GiB, tested, wait_until
from support.puppet import PROGRAM, Puppet
from system.releases import scenes

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(600)]


def test_its_clients_read_status_and_events_while_a_job_is_parked(box, release):
    tested.pass_parking(box)
    box.serve()
    events = scenes.follow(box, release)
    job = box.puppet(limit="2GiB", name="sleeper", park_after="1h")
    job.write(pointer := job.alloc(GiB), b"kept")
    box.gpuquota("park", "sleeper")
    (seen,) = json.loads(box.run(release / "gpuquota", "status", "--json").stdout)["jobs"]
    assert seen["state"] in ("running", "waiting") and "parked" in seen["reason"]
    assert "sleeper" in box.run(release / "gpuquota", "status").stdout
    scenes.top(box, release, ["sleeper"])
    assert job.read(pointer, 4) == b"kept"
    job.exit()
    wait_until(lambda: " ended " in events.stdout_text)
    assert events.poll() is None, events.stderr_text
    assert "sleeper" in box.run(release / "gpuquota", "history").stdout


@pytest.mark.parametrize("old", ["shim", "broker"])
def test_job_that_cannot_be_parked_for_an_older_part_runs_as_ever(box, release, request, old):
    if old == "shim":
        box.configure('[idle]\nafter = "1h"\naction = "park"\n')
        tested.pass_parking(box)
    box.serve() if old == "shim" else request.getfixturevalue("first_broker")
    python = release / "python" if old == "shim" else sys.executable
    job = Puppet(box, lambda address: box.start(python, PROGRAM, address, limit="2GiB", park_after="1h"))
    job.open_context()
    job.write(pointer := job.alloc(GiB), b"kept")
    refused = box.gpuquota("park", box.job()["id"], check=False)
    assert refused.returncode and ("older gpuquota" in refused.stderr or old == "broker")
    assert job.read(pointer, 4) == b"kept"
