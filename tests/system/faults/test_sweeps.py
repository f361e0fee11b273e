"""For each N, the Nth driver call or message of a job's life fails.

The job gets an error or succeeds, and the ledger equals the card's own count at its fullest, after it has
let go, and after it has ended. Each sweep runs over both links to the broker: the shim's, and that of the
Python API's buffers.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import gpuquota
from support import wait_for_value, wait_until
from support.puppet import PROGRAM

pytestmark = [pytest.mark.simulated, pytest.mark.slow, pytest.mark.timeout(900)]
HERE = Path(__file__).parent


class Life(NamedTuple):
    command: list
    variables: dict
    must_fail: set  # among the calls that fail, once each driver call has
    is_reserved: bool = False  # its context is outside its job, and its process outlives the job


def shim(allocator):
    calls = {"cuInit", "cuDevicePrimaryCtxRetain", "cuMemAllocAsync", "cuMemCreate"}
    return Life([HERE / "life.py"], {"limit": "2GiB", "allocator": allocator}, calls)


def buffers(*arguments):
    return Life([HERE / "buffers_life.py", *arguments], {}, {"context", "allocate"}, is_reserved=True)


LIVES = {
    "shim-direct": shim("direct"),
    "shim-pool": shim("pool"),
    "buffers-direct-and-shared": buffers("direct", "shared"),
    "buffers-pool": buffers("pool"),
}


@pytest.fixture(params=LIVES)
def life(request):
    return LIVES[request.param]


@pytest.fixture
def client(box, monkeypatch):
    box.serve(sim_tag="broker")
    monkeypatch.setenv("GPUQUOTA_DIR", box.env()["GPUQUOTA_DIR"])
    with gpuquota.Client() as client:
        yield client


def miscounted_bytes(box, client):
    status = client.status()
    ledger = sum(share.used_bytes for job in status.jobs for share in job.gpus)
    return ledger + status.gpus[0].shared_bytes + status.gpus[0].broker_bytes - box.used_bytes()


def what_is_left(box, client):
    status = client.status()
    return status.jobs, status.buffers, miscounted_bytes(box, client)


def live(box, client, life, **variables):
    """Returns the calls that failed, and its stderr."""
    job = box.start(
        *(sys.executable, *life.command),
        options={"stdin": subprocess.PIPE, "bufsize": 0},
        sim_tag="job",
        PYTHONPATH=Path(PROGRAM).parent,
        **life.variables | variables,
    )
    outside_bytes = box.context_bytes * life.is_reserved
    with job.stdin:
        for pauses in (1, 2):
            wait_until(lambda n=pauses: job.stdout_text.count("\n") == n or job.poll() is not None)
            assert job.poll() is None, job.stderr_text
            wait_for_value(lambda: miscounted_bytes(box, client), -outside_bytes)
            if pauses == 2 and life.is_reserved:
                wait_for_value(lambda: what_is_left(box, client), ([], [], -outside_bytes))
            job.stdin.write(b"\n")
    assert job.wait() == 0, job.stderr_text
    wait_for_value(lambda: what_is_left(box, client), ([], [], 0))
    return json.loads(job.stdout_text.splitlines()[-1]), job.stderr_text


def sweep_calls(box, client, life, function, tag, restart=False):
    """Yields the calls that failed in the job, for each N.

    A broker starts no holder for a while after one has failed, so `restart` gives each N a new broker.
    """
    assert live(box, client, life)[0] == []
    for nth in itertools.count(1):
        print("call", nth)
        if restart:
            os.kill(client.status().broker.pid, signal.SIGTERM)
            wait_until(lambda: not os.path.exists(f"{box.env()['GPUQUOTA_DIR']}/shim.sock"))
            box.serve(sim_tag="broker")
        with box.machine.fail(function, nth=nth, tag=tag) as fault:
            failures, _ = live(box, client, life)
        if not fault.hits:
            return
        yield failures


def test_failed_driver_call_in_the_job(box, client, life):
    outcomes = list(sweep_calls(box, client, life, "cu*", "job"))
    failed = {name for failures in outcomes for name, _ in failures}
    assert failed >= life.must_fail


@pytest.mark.parametrize("life", ["shim-pool", "buffers-pool"], indirect=True)
def test_failed_driver_call_in_the_holder_fails_no_call_of_the_job(box, client, life):
    count = 0
    for count, failures in enumerate(sweep_calls(box, client, life, "cu*", "broker", restart=True), 1):
        assert failures == [], count
    assert count >= 12


def test_failed_nvml_call_in_the_broker_fails_no_call_of_the_job(box, client, life):
    outcomes = list(sweep_calls(box, client, life, "nvml*", "broker"))
    assert len(outcomes) >= 4 and not any(outcomes)


def test_lost_message_fails_no_call_of_the_job(box, client, life):
    preload = box.compile(HERE / "lose_message.c", "-shared", "-fPIC", "-Wl,--as-needed")
    for nth in itertools.count(1):
        print("message", nth)
        failures, stderr = live(box, client, life, LD_PRELOAD=preload, LOSE_MESSAGE=nth)
        assert failures == [], stderr
        if "lost\n" not in stderr:
            break
    assert nth > 12
