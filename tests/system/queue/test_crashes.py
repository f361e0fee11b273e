"""Submitted jobs through the death of the runner, a keeper, the broker and the machine."""

import json
import os
import random
import time
import uuid

import pytest

from support import wait_until
from support.box import GPUQUOTA
from support.submitted import ALLOCATOR

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    "victims",
    [
        ("guard", "runner", "broker"),
        pytest.param(("runner",), marks=pytest.mark.slow),
        pytest.param(("keeper",), marks=pytest.mark.slow),
        pytest.param(("runner", "keeper", "broker"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_job_keeps_its_exit_status_and_the_next_starts_by_itself(box, queue, victims):
    first, second = queue.sweep([queue.held(then="exit 7"), "echo ran >> second"], "9GiB")
    queue.began()
    wait_until(lambda: any(job["pids"] or job["state"] == "running" for job in box.status()["jobs"]))
    assert len(queue.kill(*victims)) >= len(victims)
    queue.release()
    wait_until(lambda: queue.lines("second"), "the next job has run, with no command to help it")
    assert "failed with status 7" in queue.wait(first, second).stderr
    assert (len(queue.lines("gate.began")), queue.lines("second")) == (1, ["ran"])
    records = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    assert sorted((each["id"], each["exit_status"]) for each in records) == [(first, 7), (second, 0)]


def test_channel_closes_when_the_broker_died_before_it_took_a_request(box):
    done = box.python(
        """
        import contextlib, signal, socket
        from gpuquota.clients.api.channel import Channel
        from gpuquota.clients.api.rendezvous import BrokerLost, Rendezvous
        from gpuquota.quota import messages
        signal.alarm(20)
        listeners = {"shim.sock": socket.SOCK_SEQPACKET, "control.sock": socket.SOCK_STREAM}
        for name, kind in listeners.items():
            listeners[name] = socket.socket(socket.AF_UNIX, kind)
            listeners[name].bind(name)
            listeners[name].listen()
        with Channel(Rendezvous("."), start=False, timeout=5) as channel:
            channel.send(messages.GetStatus())
            listeners["control.sock"].accept()[0].close()
            for _ in range(100):  # ZeroMQ sees to the loss when the socket is next used
                with contextlib.suppress(BrokerLost):
                    channel.receive(1, 10)
        print("closed")
        """
    )
    assert done.stdout == "closed\n"


@pytest.mark.slow
def test_after_a_reboot_jobs_still_wait_and_interrupted_ones_are_marked_or_retried(box, queue):
    if os.geteuid() != 0:
        pytest.skip("only root can give processes another boot id")
    once = queue.submit(queue.held("once"), limit="8GiB")
    again = queue.submit(queue.held(), limit="8GiB", flags=["--retries", "1"])
    waiting = queue.submit("echo ran", limit="8GiB")
    queue.began("once"), queue.began()
    queue.kill_all()
    queue.kill("broker")
    queue.release()
    (box.folder / "boot").write_text(f"{uuid.uuid4()}\n")
    script = f"mount --bind boot /proc/sys/kernel/random/boot_id; {GPUQUOTA} submit --resume"
    box.run("unshare", "-m", "sh", "-ec", script)
    assert queue.wait(again, waiting).returncode == 0
    assert "interrupted by a restart of the machine" in queue.wait(once).stderr
    assert (len(queue.lines("once.began")), len(queue.lines("gate.began"))) == (1, 2)
    assert "restart of the machine. It will be tried again" in queue.logs(again)
    assert "a restart of the machine" in box.gpuquota("history").stdout


@pytest.mark.slow
def test_shutdown_starts_no_more_jobs_and_leaves_them_for_later(box, queue):
    first, second = queue.sweep([queue.held(), "touch ran"], "9GiB")
    queue.began()
    for kind in ("guard", "runner", "keeper"):
        for process in queue.processes(kind):
            process.terminate()
    wait_until(lambda: not queue.processes("guard", "runner", "keeper"))
    assert not (box.folder / "ran").exists()
    assert "a shutdown or logout" in queue.wait(first).stderr
    assert queue.wait(second).returncode == 0


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(24, marks=pytest.mark.slow),
        pytest.param(500, marks=[pytest.mark.soak, pytest.mark.timeout(1200)]),
    ],
)
def test_each_job_runs_exactly_once_while_runner_and_broker_are_killed(box, queue, count):
    chance, program = random.Random(count), box.compile(ALLOCATOR)
    statuses = [chance.choice((0, 0, 0, 3)) for _ in range(count)]
    lines = [
        f"echo {n} >> began; sleep {chance.uniform(0, 0.2):.2f}; {program} 1; exit {status}"
        for n, status in enumerate(statuses)
    ]
    ids = queue.sweep(lines[: count // 2], "5GiB") + queue.sweep(lines[count // 2 :], "3GiB")
    waiter, kills = box.start(GPUQUOTA, "wait", "--all"), 0
    while waiter.poll() is None:
        # Mostly after some progress, but also while what was killed last is still coming back.
        due = len(queue.lines("began")) + chance.choice((0, 1, 4, 8, 16))
        wait_until(
            lambda due=due: len(queue.lines("began")) >= due or waiter.poll() is not None, "progress", 90
        )
        time.sleep(chance.uniform(0, 0.2))
        victims = chance.choice(
            (["runner"], ["runner"], ["guard", "runner"], ["broker"], ["runner", "broker"])
        )
        kills += len(queue.kill(*victims))
    print(f"{kills} processes were killed")
    assert kills and sorted(map(int, queue.lines("began"))) == list(range(count))
    ended = box.python("import gpuquota, json; print(json.dumps(gpuquota.Client().wait()))").stdout
    assert json.loads(ended) == dict(zip(ids, statuses, strict=True))
    records = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    assert sorted((int(each["id"]), each["exit_status"]) for each in records) == [
        (int(job), status) for job, status in zip(ids, statuses, strict=True)
    ]
    wait_until(lambda: not queue.processes("guard", "runner", "keeper"), "all have left")
    wait_until(lambda: not box.status()["jobs"], "the broker has no job left")
