"""The self-test of parking: when it runs, what it finds, and what is kept of that."""

import signal
from pathlib import Path

import pytest

from gpuquota.quota import wire
from gpuquota.quota.wire import Flag, Kind
from support import GiB, MiB, tested, wait_for_value, wait_until
from support.raw import folder_of, holders, is_alive, raw_shim, status

pytestmark = pytest.mark.simulated

POLICY = '[idle]\nafter = "1h"\naction = "park"\n'
STEP = "cuCheckpointProcess"


def outcome(box):
    return status(box)["gpus"][0]["parking"]


def detail(box):
    return status(box)["gpus"][0]["parking_detail"] or ""


def serve_with_policy(box):
    """Without waiting for the test to end."""
    box.configure(POLICY)
    broker = box.start("gpuquota", "serve")
    wait_until(lambda: "serving" in broker.stderr_text, "the broker serves")
    return broker


def subject_of(broker):
    (subject,) = (child for tester in holders(broker.pid) for child in tester.children())
    return subject


@pytest.mark.slow
def test_policy_has_serve_test_a_card_once_and_nothing_of_it_is_left(box):
    broker = serve_with_policy(box)
    wait_for_value(lambda: (outcome(box), holders(broker.pid), box.used_bytes()), ("passed", [], 0))
    (gpu,) = status(box)["gpus"]
    assert (gpu["broker_bytes"], gpu["unmanaged_bytes"], status(box)["jobs"]) == (0, 0, [])
    assert '"id"' not in box.gpuquota("history", "--json").stdout
    marker = Path(folder_of(box), wire.PARKING_NAME)
    assert marker.exists()
    broker.terminate()
    broker.wait()
    broker = box.serve()
    counts = box.machine.checkpoint_counts()
    assert (outcome(box), counts.checkpoints, counts.restores) == ("passed", 1, 1)
    box.configure("")
    broker.send_signal(signal.SIGHUP)
    wait_until(lambda: not marker.exists(), "the marker is gone")


def test_no_process_is_spent_on_parking_until_a_job_agrees(box):
    broker = box.serve()
    box.puppet(limit=GiB, allocator="direct").alloc(MiB)
    assert (outcome(box), holders(broker.pid)) == ("untested", [])
    job = box.puppet(limit=GiB, park_after="1h")
    wait_for_value(lambda: outcome(box), "passed")
    job.exit()
    wait_for_value(lambda: holders(broker.pid), [])


def test_reports_that_make_no_sense_harm_nobody(box):
    tested.pass_parking(box)
    broker, shim = box.serve(), raw_shim(box)
    welcome = shim.hello(limit="1GiB", park_after="10s").frame
    assert welcome.flags & Flag.PARKS and 0 < welcome.count <= 10_000
    most = 2**64 - 1
    shim.send(Kind.PARKING, b"\xff\x1b[2J", count=99, flags=Flag.FAILED)
    shim.send(Kind.PARKING, b"\xff\x1b[2J" * 1000, flags=2**32 - 1, row=2**32 - 1, size=most, slab=most)
    assert shim.ask(Kind.OPEN).kind == Kind.OK and shim.ask(Kind.CONTEXT).kind == Kind.OK
    assert outcome(box) == "passed" and box.job()["park_refusal"].isprintable()
    assert "Traceback" not in broker.stderr_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda machine: machine.fail(f"{STEP}Restore", 304, midway=True), "304"),
        (lambda machine: machine.crash(f"{STEP}Lock"), "crashed at the lock"),
        (lambda machine: machine.set("driver", "no_checkpoint"), "driver"),
    ],
    ids=["error", "crash", "no calls"],
)
def test_fault_fails_the_card_with_its_cause(box, fault, cause):
    fault(box.machine)
    broker = serve_with_policy(box)
    wait_for_value(lambda: outcome(box), "failed")
    assert cause in detail(box) and f"parking is off on GPU 0: {detail(box)}" in broker.stderr_text
    wait_for_value(lambda: (holders(broker.pid), box.used_bytes()), ([], 0))


@pytest.mark.slow
def test_bytes_that_come_back_wrong_fail_the_card(box):
    with box.machine.block(f"{STEP}Unlock") as held:
        serve_with_policy(box)
        wait_until(lambda: held.hits)
        files = [path for path in Path(box.machine.folder).rglob("*") if path.is_file()]
        (block,) = (path for path in files if path.stat().st_size == 32 * MiB)  # the simulated card's bytes
        with block.open("r+b") as memory:
            memory.write(bytes(64))
    wait_for_value(lambda: outcome(box), "failed")
    assert "wrong bytes" in detail(box)


@pytest.mark.slow
def test_hang_fails_the_card_until_an_admin_removes_the_verdict(box):
    with box.machine.block(f"{STEP}Checkpoint"):
        broker = serve_with_policy(box)
        wait_for_value(lambda: outcome(box), "failed", 60)
    assert "checkpoint has not returned" in detail(box)
    broker.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in broker.stderr_text)
    told = box.gpuquota("serve", "--check").stdout
    assert outcome(box) == "failed"
    Path(told.partition("remove ")[2].split()[0]).unlink()
    broker.send_signal(signal.SIGHUP)
    wait_for_value(lambda: outcome(box), "passed")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["its process", "the broker"])
def test_kill_from_outside_is_no_verdict(box, victim):
    box.configure("")
    broker = box.serve()
    with box.machine.block(f"{STEP}Checkpoint") as held:
        box.puppet(limit=GiB, park_after="1h")
        wait_until(lambda: held.hits)
        (gpu,), subject = status(box)["gpus"], subject_of(broker)
        assert (gpu["broker_bytes"], gpu["unmanaged_bytes"]) == (288 * MiB, 0)
        (subject if victim == "its process" else broker).kill()
        wait_until(lambda: not is_alive(subject))
    if victim == "the broker":
        broker = box.serve()
    wait_for_value(lambda: outcome(box), "passed")
    assert "parking is off" not in broker.stderr_text


@pytest.mark.slow
def test_full_card_gives_no_verdict_until_it_has_room(box):
    box.serve()
    other = box.puppet(limit=15 * GiB, allocator="direct")
    box.puppet(limit=GiB, park_after="1h")
    wait_until(lambda: "promised to no job" in detail(box))
    assert (outcome(box), box.machine.checkpoint_counts().locks) == ("untested", 0)
    other.exit()
    wait_for_value(lambda: outcome(box), "passed")


@pytest.mark.slow
def test_it_runs_in_the_headroom_of_a_full_card_in_place_of_the_pools_holder(box):
    box.configure('headroom = "384MiB"')
    box.serve()
    pooled = box.puppet(limit=15 * GiB - 384 * MiB, allocator="pool")
    pooled.write(pointer := pooled.alloc(GiB), b"kept")
    assert status(box)["gpus"][0]["broker_bytes"] == 256 * MiB
    box.puppet(limit=GiB, park_after="0.1s")
    box.puppet(limit=GiB, allocator="direct", wait="60s")  # which needs the test to pass
    assert (outcome(box), pooled.read(pointer, 4)) == ("passed", b"kept")


@pytest.mark.slow
@pytest.mark.machine(switches={"nvml_process_bytes": "unavailable"})
def test_it_passes_with_no_figures_and_spoils_no_jobs_estimate(box):
    box.puppet(limit=GiB, park_after="1h")
    wait_for_value(lambda: outcome(box), "passed")
    assert box.job_bytes() == box.context_bytes


@pytest.mark.slow
@pytest.mark.machine(switches={"nvml": False})
def test_card_with_a_trait_is_never_tested(box):
    broker = serve_with_policy(box)
    assert (outcome(box), holders(broker.pid)) == ("untested", []) and "only plain cards" in detail(box)
