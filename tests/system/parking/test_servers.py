"""Jobs that take turns on a card, as their users see it."""

import http.client
import random
import subprocess
import sys
from contextlib import closing

import pytest

import gpuquota
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.quota.messages import GetStatus, StatusReply
from support import ROOT, GiB, tested, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.submitted import Queue

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

BUDGET = '[spill]\nhost = "64GiB"\n'  # the simulated driver keeps only the bytes that were written
BUSY = """
import threading
rounds = 0

def keep_busy(pointer):
    def work(context):
        global rounds
        must("cuCtxSetCurrent", context)
        while read(pointer, 8) == rounds.to_bytes(8):
            write(pointer, (rounds + 1).to_bytes(8))
            rounds += 1
            threading.Event().wait(0.005)

    write(pointer, bytes(8))
    threading.Thread(target=work, args=(get("cuCtxGetCurrent"),), daemon=True).start()
"""


@pytest.fixture(autouse=True)
def budget(box):
    box.configure(BUDGET)
    tested.pass_parking(box)


def status(box):
    """With no process. A raw client would be taken for the first release's, which never hears `parked`."""
    return Control(Rendezvous(box.env()["GPUQUOTA_DIR"]), start=False).call(GetStatus(), StatusReply).status


def job_of(box, name):
    return next((job for job in status(box)["jobs"] if job["name"] == name), {"state": None})


def await_state(box, name, state):
    wait_for_value(lambda: job_of(box, name)["state"], state)


def holder(box, name, *flags, park_after="0.1s"):
    """A job of which the card holds only one. Returns it and its block, which starts with its name."""
    job = box.puppet(run=["--limit", "10GiB", "--name", name, "--park-after", park_after, *flags])
    job.write(pointer := job.alloc(GiB), name.encode())
    return job, pointer


def busy(box, name, *flags, **keywords):
    """It counts its rounds in the card's memory, and stops if it finds another number there."""
    job, pointer = holder(box, name, *flags, **keywords)
    job.execute(BUSY)
    job.keep_busy(pointer)
    return job


def await_progress(job):
    before = job.evaluate("rounds")
    wait_until(lambda: job.evaluate("rounds") > before + 2, "it goes on")


def assert_unharmed(box):
    assert box.machine.checkpoint_counts().restores_without_room == 0
    assert all(gpu["parking"] != "failed" for gpu in status(box)["gpus"])


@pytest.mark.machine(gpus=[24 * GiB])
@pytest.mark.timeout(240)
def test_five_servers_on_a_card_for_two_answer_each_request_with_their_own_bytes(box):
    def start(name):
        run = [GPUQUOTA, "run", "--limit", "9GiB", "--park-after", "50ms", "--name", name, "--"]
        command = [*run, sys.executable, ROOT / "examples/five_models.py", name, 8 << 10]
        return box.start(*command, options={"stdin": subprocess.PIPE})

    box.serve()
    servers = {name: start(name) for name in ("one", "two", "three", "four", "five")}
    ports = {name: int(wait_until(lambda s=each: s.stdout_text, name, 60)) for name, each in servers.items()}
    draw = random.Random(15)
    for _ in range(200):
        name, layer = draw.choice(list(ports)), draw.randrange(8)
        with closing(http.client.HTTPConnection("127.0.0.1", ports[name], timeout=30)) as connection:
            connection.request("GET", f"/{layer}")
            assert connection.getresponse().read().decode() == f"layer {layer} of {name}"

    assert_unharmed(box)
    assert box.machine.checkpoint_counts().restores > 100
    # Two servers or their ballast, and the broker's own contexts. A third would not fit.
    assert 16 * GiB < box.machine.peak_bytes() < 20 * GiB
    for server in servers.values():
        server.stdin.close()
    assert [server.wait() for server in servers.values()] == [0] * 5
    for name, server in servers.items():  # at most once a minute
        assert 1 <= server.stderr_text.count(f'gpuquota: job "{name}" is parked for') <= 4, server.stderr_text


def test_two_busy_jobs_that_do_not_fit_together_both_make_progress(box):
    jobs = [busy(box, name, park_after="0.2s") for name in ("first", "second")]
    for job in jobs * 3:
        await_progress(job)
    wait_until(lambda: min(job_of(box, name)["parks"] for name in ("first", "second")) >= 2, "two turns each")
    for job in jobs:
        await_progress(job)
    assert_unharmed(box)


def test_busy_low_job_steps_aside_for_a_normal_one_and_goes_on_afterwards(box):
    low = busy(box, "low", "--priority", "low", park_after="1h")
    await_progress(low)
    normal = box.puppet(limit="10GiB")
    normal.alloc(9 * GiB)
    assert job_of(box, "low")["state"] == "parked" and not box.machine.process_bytes().get(low.pid)
    normal.exit()
    await_progress(low)
    assert_unharmed(box)


@pytest.mark.parametrize("way", [{"limit": "10GiB"}, {"run": ["--limit", "10GiB"]}], ids=["variable", "run"])
def test_idle_policy_parks_a_job_that_asked_for_nothing(box, way):
    box.configure(BUDGET + '[idle]\nafter = "1s"\naction = "park"\n')
    box.serve()
    idle = box.puppet(name="idle", **way)
    idle.write(pointer := idle.alloc(GiB), b"kept")
    other = box.puppet(limit="10GiB")
    assert job_of(box, "idle")["state"] == "parked"
    other.exit()
    assert idle.read(pointer, 4) == b"kept"
    assert_unharmed(box)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_job_of_several_processes_on_two_gpus_leaves_and_returns_whole(box):
    first = box.puppet(run=["--limit", "10GiB", "--gpus", "2", "--park-after", "0.1s", "--name", "ranks"])
    second, blocks = first.child(context=False), []
    for rank, ordinal in ((first, 0), (second, 1), (second, 0)):
        rank.open_context(ordinal)
        rank.write(pointer := rank.alloc(GiB), mark := f"block {len(blocks)}".encode())
        blocks.append((rank, ordinal, pointer, mark))

    other = box.puppet(run=["--limit", "10GiB", "--device", "1"])
    await_state(box, "ranks", "parked")
    parked = sorted(share["parked_bytes"] for share in job_of(box, "ranks")["gpus"])
    assert parked == [GiB + box.context_bytes, 2 * (GiB + box.context_bytes)]
    assert not any(box.machine.process_bytes(gpu).get(rank.pid) for gpu in (0, 1) for rank in (first, second))
    other.exit()
    for rank, ordinal, pointer, mark in blocks:
        rank.open_context(ordinal)
        assert rank.read(pointer, len(mark)) == mark
    assert_unharmed(box)


def test_job_with_a_shared_buffer_is_refused_and_runs_on(box):
    job = box.puppet(limit="10GiB", park_after="0.1s", name="sharer")
    job.execute("""
        import gpuquota
        weights = gpuquota.Client().reserve("1GiB", name="weights").share("w", "64MiB", lambda buffer: None)
        write(weights.ptr, b"kept")
    """)
    done = box.gpuquota("park", "sharer", check=False)
    assert done.returncode == 1 and "is not parked, and runs on" in done.stderr
    assert (
        box.gpuquota("run", "--limit", "10GiB", "--wait", "1s", "--", "true", check=False).returncode == 125
    )
    refusal = job_of(box, "sharer")["park_refusal"]
    for command in (["status"], ["why", "sharer"]):
        assert " ".join(box.gpuquota(*command).stdout.split()).count(f"parked: {refusal}") == 1
    assert box.machine.checkpoint_counts(job.pid).checkpoints == 0
    assert job.evaluate("read(weights.ptr, 4)") == b"kept"


def test_park_returns_when_the_card_is_free_and_wake_waits_for_room_through_a_restart(box):
    broker = box.serve()
    job, pointer = holder(box, "chat", park_after="1h")
    assert box.gpuquota("park", "chat").stdout == 'Job "chat" is parked, with 1.2 GiB in host memory.\n'
    assert not box.machine.process_bytes().get(job.pid)
    other = box.puppet(limit="10GiB")

    wake = box.start(GPUQUOTA, "wake", "chat")
    wait_until(lambda: "waiting" in wake.stderr_text, "it says why it waits")
    broker.kill()
    wait_until(lambda: "gone away" in wake.stderr_text, "it has missed the broker")
    other.exit()
    assert (wake.wait(), wake.stdout_text) == (0, 'Job "chat" is running.\n')
    assert box.machine.checkpoint_state(job.pid) == "running" and job.read(pointer, 4) == b"chat"


def test_client_parks_and_wakes_a_job_that_it_reserved(box):
    box.serve()
    with gpuquota.Client(box.env()["GPUQUOTA_DIR"]) as client:
        job = client.reserve("2GiB", park_after=3600)
        given = {name: value for name, value in job.env.items() if name.startswith(("GPUQUOTA", "LD_AUDIT"))}
        child = box.puppet(**given)
        child.write(pointer := child.alloc(GiB), b"kept")
        assert client.park(job).parked_bytes == GiB + box.context_bytes
        assert client.wake(job).parked_bytes == 0 and box.machine.checkpoint_state(child.pid) == "running"
        assert child.read(pointer, 4) == b"kept"
        with pytest.raises(gpuquota.Error, match="park-after"):
            client.park(client.reserve("1GiB"))


def test_submitted_job_is_parked_by_its_id_and_has_still_started(box):
    queue = Queue(box)
    server = [sys.executable, ROOT / "examples/five_models.py", "model", "64"]
    line = f"({queue.held()}) | {subprocess.list2cmdline(server)}"
    job = queue.submit(line, flags=["--park-after", "1h", "--name", "model"])
    later = queue.submit("true", flags=["--after", job])
    wait_until(lambda: box.gpuquota("logs", job).stdout, "it serves")
    assert "has not started" in box.gpuquota("park", later, check=False).stderr

    box.gpuquota("park", job)
    wait_until(lambda: "is parked" in box.gpuquota("logs", job).stdout, "its log says so")
    assert box.gpuquota("stop", "--all", "--waiting").stdout == f"Stopped job {later}.\n"
    assert [(each["id"], each["state"]) for each in box.status()["jobs"]] == [(job, "parked")]
    queue.release()
    assert queue.wait(job).returncode == 0
    assert "has ended already" in box.gpuquota("wake", job, check=False).stderr
