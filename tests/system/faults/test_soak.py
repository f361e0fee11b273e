"""Jobs that write and verify patterns while they, the holders and the broker are killed at random."""

import collections
import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import GiB, MiB, wait_for_value, wait_until
from support.puppet import PROGRAM

LIMIT = 768 * MiB
SEED = int(os.environ.get("GPUQUOTA_TEST_SEED", "1"))


class Soak:
    def __init__(self, box):
        self.box = box
        self.rng = random.Random(SEED)
        self.folder = Path(box.env()["GPUQUOTA_DIR"])
        self.jobs = []
        self.kills = collections.Counter()

    def start_job(self):
        program = Path(__file__).with_name("soak_job.py")
        job = self.box.start(
            *(sys.executable, program, self.rng.getrandbits(32), LIMIT, self.box.context_bytes),
            limit=LIMIT,
            allocator=self.rng.choice(["auto", "auto", "direct"]),
            CUDA_VISIBLE_DEVICES=self.rng.choice("01"),
            PYTHONPATH=Path(PROGRAM).parent,
        )
        self.jobs.append(job)

    def processes(self):
        """All that runs on this test's cards."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("GPUQUOTA_DIR") == str(self.folder):
                    found.append(process)
        return found

    def broker(self):
        """The jobs start a new one by themselves, so this waits for it."""

        def running():
            owner = (self.folder / "broker.lock").read_text().split()[:1]
            return next((p for p in self.processes() if [str(p.pid)] == owner), None)

        return wait_until(running, "a job has started a broker", 90)

    def kill_one(self):
        target = self.rng.choice(["job", "job", "holder", "holder", "broker", "both"])
        if target == "job":
            job = self.jobs.pop(self.rng.randrange(len(self.jobs)))
            assert job.poll() is None, job.stderr_text
            job.end()
            self.start_job()
        else:
            broker = self.broker()
            victims = [] if target == "broker" else broker.children()
            if target == "holder" and not victims:
                return
            for victim in victims + [broker] * (target != "holder"):
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
        self.kills[target] += 1

    def check_one(self):
        """Asks the card what a job holds. The job is stopped meanwhile, as it takes several readings."""
        job, machine = self.rng.choice(self.jobs), self.box.machine
        job.send_signal(signal.SIGSTOP)
        wait_until(
            lambda: job.poll() is not None or psutil.Process(job.pid).status() == psutil.STATUS_STOPPED
        )
        readings = [read(gpu) for gpu in (0, 1) for read in (machine.process_bytes, machine.imported_bytes)]
        job.send_signal(signal.SIGCONT)
        assert sum(reading.get(job.pid, 0) for reading in readings) <= LIMIT

    def wait_for_progress(self):
        for job, before in [(job, len(job.stdout_text)) for job in self.jobs]:
            wait_until(
                lambda j=job, n=before: len(j.stdout_text) > n + 3 or j.poll() is not None, "steps", 120
            )
            assert job.poll() is None, job.stderr_text

    def idle_footprint(self):
        """The broker's descriptors and files, once no job is left."""
        wait_for_value(lambda: self.box.status()["jobs"], [])
        wait_for_value(lambda: (self.box.used_bytes(0), self.box.used_bytes(1)), (0, 0))
        wait_for_value(self.processes, [self.broker()])
        state = Path(self.box.env()["GPUQUOTA_STATE_DIR"])
        return self.broker().num_fds(), sorted(p.name for f in (self.folder, state) for p in f.rglob("*"))

    def finish_jobs(self):
        self.wait_for_progress()
        for job in self.jobs:
            job.terminate()
        for job in self.jobs:
            assert job.wait(120) == 0, job.stderr_text
        self.jobs.clear()


@pytest.mark.machine(gpus=[24 * GiB] * 2)
@pytest.mark.parametrize(
    ("jobs", "kills"),
    [
        pytest.param(6, 16, marks=pytest.mark.slow),
        pytest.param(32, 200, marks=[pytest.mark.soak, pytest.mark.timeout(1800)]),
    ],
)
def test_random_kills_pass_no_limit_spoil_no_byte_and_leak_nothing(box, jobs, kills):
    soak = Soak(box)
    for _ in range(jobs):
        soak.start_job()
    soak.finish_jobs()
    descriptors, files = soak.idle_footprint()

    for _ in range(jobs):
        soak.start_job()
    soak.wait_for_progress()
    while soak.kills.total() < kills:
        soak.kill_one()
        for _ in range(soak.rng.randrange(8)):
            soak.check_one()
            time.sleep(0.1)  # so that the next kill falls anywhere in a recovery, or after it
        if soak.kills.total() % 10 == 0:
            soak.wait_for_progress()
    soak.wait_for_progress()
    soak.broker()
    soak.finish_jobs()

    print(f"seed {SEED}: killed {dict(soak.kills)}")
    assert soak.idle_footprint()[1] == files
    wait_until(lambda: soak.broker().num_fds() <= descriptors, "the broker has closed what the jobs left")
