"""The first release itself, built from its commit, beside today's broker and a later one."""

import json
import signal
import sys
from pathlib import Path

import pytest

from support import GiB, version1, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.puppet import PROGRAM, Puppet
from system.releases import scenes

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(600)]

TODAY = Path(GPUQUOTA).parent


def test_frozen_schema_is_the_releases(box, release):
    printed = box.run(release / "python", Path(__file__).with_name("programs") / "schema.py").stdout
    assert json.loads(printed) == version1.SCHEMA


def test_its_commands_work_under_a_later_broker(box, release, later_broker):
    assert "dozed" not in scenes.use_every_command(box, release).stdout_text


def test_its_jobs_and_views_work_under_a_later_broker(box, release, later_broker):
    jobs = scenes.Jobs(box, release, "pool")
    jobs.assert_served(4 * GiB)
    seen = jobs.python.evaluate("[(job.state, job.reason) for job in gpuquota.Client().status().jobs]")
    assert seen == [("running", None), ("running", "dozing")]
    assert "dozing" in box.run(release / "gpuquota", "status").stdout
    scenes.top(box, release, ["2 running", "sleeper"])
    assert "Removed" in box.run(release / "gpuquota", "remove", "weights").stdout


def test_its_run_and_events_outlast_an_uncapped_process(box, release):
    box.serve()
    events = scenes.follow(box, release)
    cleared = ["env", "-i", *(f"{name}={value}" for name, value in box.env().items())]
    run = [release / "gpuquota", "run", "--limit", "1GiB", "--", *cleared, sys.executable, PROGRAM]
    job = Puppet(box, lambda address: box.start(*run, address))
    job.open_context()
    job.alloc(2 * GiB)
    wait_for_value(box.job_bytes, 2 * GiB + box.context_bytes)
    job.exit()
    assert (job.process.wait(), job.stderr) == (0, "")
    wait_until(lambda: " ended " in events.stdout_text)
    assert " over_limit " in events.stdout_text


def test_todays_buffers_work_under_its_broker(box, first_broker):
    """One process has no context, and the other a limit of its own."""
    for variables in ({}, {"limit": "4GiB"}):
        program = box.puppet(context=False, **variables)
        program.execute("import gpuquota; job = gpuquota.Client().reserve('1GiB', allocator='direct')")
        program.execute("buffer = job.allocate('1GiB')")
        assert program.evaluate("job.usage().used_bytes") == GiB
        program.execute("job.close()")
        wait_for_value(lambda: len(box.status()["jobs"]), len(variables))


def test_todays_commands_work_under_its_broker(box, first_broker):
    scenes.use_every_command(box, TODAY)
    assert box.status()["broker"]["pid"] == first_broker.pid


@pytest.mark.machine(switches={"import_keeps_descriptor": False})  # or its broker fails the pool self-test
def test_todays_broker_picks_up_its_jobs_queue_and_history(box, release, first_broker, allocator):
    jobs = scenes.Jobs(box, release, allocator)
    box.run(release / "gpuquota", "run", "--limit", "1GiB", "--name", "early", "--", "true")
    box.run(release / "gpuquota", "resize", "sleeper", "--limit", "5GiB")  # only the store knows this
    late = scenes.queue(box, release)
    before = {job["name"]: (job["id"], job["state"]) for job in box.status()["jobs"]}

    clients = (jobs.shim.process, jobs.python.process, late)
    for client in clients:
        client.send_signal(signal.SIGSTOP)  # or it might start a broker of its own release
    first_broker.kill()
    first_broker.wait()
    new = box.serve()
    for client in clients:
        client.send_signal(signal.SIGCONT)

    wait_for_value(lambda: {job["name"]: (job["id"], job["state"]) for job in box.status()["jobs"]}, before)
    box.gpuquota("resize", "late", "--limit", "1GiB")
    assert late.wait() == 0
    jobs.assert_served(5 * GiB)
    history = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    assert history[0]["name"] == "early"
    assert box.status()["broker"] | {"version": None} == {"pid": new.pid, "version": None, "warnings": []}
