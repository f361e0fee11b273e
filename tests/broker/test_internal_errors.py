"""A fault in the broker's own code answers whoever waits, with its cause, and the broker serves on."""

import re
import sys

import pytest

from support import OUT_OF_MEMORY, ROOT, SUCCESS, GiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated

CAUSE = "the broker met an internal error (KeyError: 'planted')"

# One function of a real broker raises for as long as a file exists.
BROKER = """
import os, pkgutil, sys
from gpuquota.cli.main import main
owner, _, name = sys.argv[1].rpartition(".")
owner = pkgutil.resolve_name(f"gpuquota.{owner}")
sound = getattr(owner, name)
def faulty(*arguments, **keywords):
    if os.path.exists("broken"):
        raise KeyError("planted")
    return sound(*arguments, **keywords)
setattr(owner, name, faulty)
main(["serve"])
"""


@pytest.fixture
def plant(box):
    def plant(function):
        broker = box.start(sys.executable, "-c", BROKER, function)
        wait_until(lambda: "serving" in broker.stderr_text, "the broker serves")
        return box.folder / "broken", broker

    return plant


@pytest.mark.parametrize(
    "function",
    [
        "broker.core.page.Page.__init__",  # while an answer is carried out
        "broker.host.peers.identify",  # in a task
        "quota.rules.jobs.joining.hello",  # in the rules
        "broker.core.rows.Members.add_row",  # as a request is read
        "broker.cards.watch.CardWatch._try_to_answer",  # during a look at the card
    ],
)
def test_job_that_is_starting_hears_the_cause_and_the_next_is_served(box, plant, function):
    broken, broker = plant(function)
    broken.touch()
    job = box.puppet(limit=GiB, context=False)
    assert job.try_open() != SUCCESS
    assert CAUSE in job.stderr
    wait_until(lambda: "Traceback" in broker.stderr_text, "the log has the details")
    broken.unlink()
    assert box.puppet(limit=GiB).try_alloc(GiB)[0] == OUT_OF_MEMORY


@pytest.mark.parametrize("function", ["broker.pools.slabs.Slabs._is_paid", "broker.pools.child.Child.ask"])
def test_block_whose_slab_meets_a_fault_goes_direct(box, plant, function):
    broken, _ = plant(function)
    job = box.puppet(limit=4 * GiB, allocator="pool")
    job.alloc(GiB)
    broken.touch()
    job.alloc(GiB)
    assert CAUSE in job.stderr and box.job_bytes(field="pooled_bytes") == GiB


@pytest.mark.parametrize(
    ("function", "command"),
    [
        ("broker.host.peers.identify", ["run", "--limit", "1GiB", "--", "true"]),
        ("quota.rules.requests.reserving.reserve", ["run", "--limit", "1GiB", "--", "true"]),
        ("broker.core.store.Store.history", ["history"]),
    ],
)
def test_command_fails_with_the_cause(box, plant, function, command):
    broken, _ = plant(function)
    broken.touch()
    done = box.gpuquota(*command, check=False)
    assert done.returncode and CAUSE in done.stderr


def test_reserve_that_meets_a_fault_keeps_nothing_and_the_log_replays_it(box, plant):
    broken, broker = plant("quota.rules.requests.report.job_status")  # once the job has been admitted
    neighbour = box.puppet(limit=2 * GiB)
    neighbour.alloc(GiB)
    before = box.status()["gpus"][0]["granted_bytes"]
    broken.touch()
    done = box.gpuquota("run", "--limit", "4GiB", "--", "true", "--password=hunter2", check=False)
    assert done.returncode == 125 and done.stderr.count(CAUSE) == 1
    wait_until(lambda: re.search(r" replay (\d+)/\1: \S+\n", broker.stderr_text), "the log has the report")
    broken.unlink()
    wait_for_value(lambda: box.status()["gpus"][0]["granted_bytes"], before)
    assert "Reserve(" in broker.stderr_text and "hunter2" not in broker.stderr_text

    (box.folder / "log").write_text(broker.stderr_text)
    mended = box.run(sys.executable, ROOT / "scripts/replay", "log")
    assert (
        "Hello(" in mended.stdout and "Reserved(" in mended.stdout and "did not come again" in mended.stdout
    )
