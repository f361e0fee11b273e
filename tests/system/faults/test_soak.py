"""Every kind of job, and busy neighbours, while they, the holders and the broker are killed at random."""

import collections
import contextlib
import json
import os
import random
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import GiB, tested, wait_for_value, wait_until
from system.faults import soak_tenants as tenants
from system.faults.soak_audit import Audit
from system.faults.soak_queue import MOST_DELAYS, overtaking
from system.faults.soak_tenants import PATIENCE_SECONDS

SEED = int(os.environ.get("GPUQUOTA_TEST_SEED", "1"))
SOAK_SECONDS = float(os.environ.get("GPUQUOTA_TEST_SOAK_SECONDS", "600"))
# Between two audits, in any order. All but the last two are what to kill.
ACTS = {"job": 5, "holder": 3, "broker": 2, "both": 1, "resize": 2, "queue": 4}
MOST_ROUNDS = 8  # until each act and check must have been done
NVML = {
    "owner": {},
    "importer": {"nvml_charges": "importer"},
    "both": {"nvml_charges": "both"},
    "nobody": {"nvml_charges": "nobody"},
    "no_figures": {"nvml_process_bytes": "unavailable"},
    "foreign_pids": {"nvml_pids": "foreign", "nvml_charges": "both"},
}


class Soak:
    def __init__(self, box):
        self.box = box
        self.rng = random.Random(SEED)
        self.folder = Path(box.env()["GPUQUOTA_DIR"])
        self.tenants, self.delays = [], []
        self.counts, self.deeds = collections.Counter(), collections.Counter()
        self.queue = overtaking(box, self.delays)
        self.is_queue_empty = True
        box.configure(f'headroom = "{tenants.HEADROOM}B"')

    def prepare(self):
        """The cards are tested while they are empty. From then on the jobs start each broker."""
        broker = self.box.serve()
        passed = ["passed"] * len(self.box.machine.gpus)
        wait_for_value(lambda: [gpu["self_test"] for gpu in self.status()["gpus"]], passed, PATIENCE_SECONDS)
        broker.terminate()
        broker.wait()

    def start(self, kind, card):
        self.tenants.append(kind(self.box, card, self.rng.getrandbits(32)))

    def status(self):
        def answered():
            status = json.loads(self.box.gpuquota("status", "--json", check=False).stdout or "{}")
            return status.get("broker") and status

        return wait_until(answered, "a broker answers", PATIENCE_SECONDS)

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

        return wait_until(running, "a job has started a broker", PATIENCE_SECONDS)

    def act(self, act):
        if act == "job":
            tenant = self.tenants.pop(self.rng.randrange(len(self.tenants)))
            tenant.program("progress")
            tenant.kill()
            self.start(type(tenant), tenant.card)
        elif act == "resize":
            tenant = self.rng.choice([each for each in self.tenants if isinstance(each, tenants.Resized)])
            if not tenant.resize(self.rng.choice([tenants.LIMIT, tenants.LARGER_LIMIT]), self.status):
                return
        elif act == "queue":
            self.is_queue_empty = next(self.queue)
        elif not self.kill_service(act):
            return
        self.counts[act] += 1

    def kill_service(self, target):
        broker = self.broker()
        victims = ([] if target == "broker" else broker.children()) + [broker] * (target != "holder")
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        return victims

    def churn(self):
        for act in self.rng.sample(list(ACTS), counts=list(ACTS.values()), k=sum(ACTS.values())):
            self.act(act)
            for _ in range(self.rng.randrange(6)):
                self.rng.choice(self.tenants).check_limit()
                time.sleep(0.1)  # so that the next kill falls anywhere in a recovery, or after it
        while not self.is_queue_empty:
            self.is_queue_empty = next(self.queue)
        self.wait_for_progress()
        wait_for_value(self.deeds_not_seen, set(), PATIENCE_SECONDS)

    def deeds_not_seen(self):
        for tenant in self.tenants:
            tenant.program("pause")
            for deed, is_seen in zip(tenant.deeds, tenant.doing(), strict=True):
                self.deeds[type(tenant).__name__, deed] += bool(is_seen)
            tenant.program("resume")
        return {deed for deed, count in self.deeds.items() if not count}

    def audit(self, patience_seconds=PATIENCE_SECONDS):
        Audit(self.box, self.tenants, self.status, self.counts, patience_seconds).run()
        self.counts["audit"] += 1

    def has_done_everything(self):
        """By chance a round may lack something: a holder to kill, say, or room to resize in."""
        done = (*ACTS, "hold on a full card", "guarantee with all promised")
        return all(self.counts[each] for each in done) and MOST_DELAYS in self.delays

    def wait_for_progress(self):
        for tenant, before in [(tenant, tenant.program("progress")) for tenant in self.tenants]:
            wait_until(lambda t=tenant, n=before: t.program("progress") > n + 3, "steps", PATIENCE_SECONDS)

    def finish(self):
        """Returns the broker's descriptors and files, once no job is left."""
        self.wait_for_progress()
        for tenant in self.tenants:
            tenant.program("pause")
            tenant.program("clear")
        while self.tenants:
            tenant = self.tenants.pop()
            wait_for_value(lambda t=tenant: t.on_card(t.card), tenants.CONTEXT, PATIENCE_SECONDS)
            wait_for_value(lambda t=tenant: t.program("descriptors") - t.descriptors, {}, PATIENCE_SECONDS)
            self.broker()
            tenant.puppet.exit()
            assert tenant.puppet.process.wait() == 0, tenant.puppet.stderr
        wait_for_value(lambda: self.status()["jobs"], [], PATIENCE_SECONDS)
        wait_for_value(lambda: sum(map(self.box.used_bytes, range(3))), 0, PATIENCE_SECONDS)
        wait_for_value(self.processes, [self.broker()], PATIENCE_SECONDS)
        assert "Traceback" not in (log := (self.folder / "broker.log").read_text()), log
        state = Path(self.box.env()["GPUQUOTA_STATE_DIR"])
        return self.broker().num_fds(), sorted(p.name for f in (self.folder, state) for p in f.rglob("*"))


def case(nvml, cards, more_jobs, seconds, *marks):
    machine = pytest.mark.machine(gpus=[24 * GiB] * 3, switches=NVML[nvml])
    name = f"{nvml}-{'long' if seconds else 'short'}"
    return pytest.param(cards, more_jobs, seconds, marks=[machine, *marks], id=name)


LONG = pytest.mark.soak, pytest.mark.timeout(SOAK_SECONDS + 1800)
SHORT = pytest.mark.slow, pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("cards", "more_jobs", "seconds"),
    [
        *(case(nvml, [0], 0, 0, *SHORT) for nvml in ("importer", "no_figures")),
        *(case(nvml, [0, 1], 6, SOAK_SECONDS / len(NVML), *LONG) for nvml in NVML),
    ],
)
def test_random_kills_break_no_promise_spoil_no_byte_and_leak_nothing(box, cards, more_jobs, seconds):
    soak = Soak(box)
    soak.prepare()
    for card in cards:
        soak.start(tenants.Pooled, card)
    descriptors, files = soak.finish()

    for card in cards:
        for kind in [tenants.Tenant, tenants.Pooled] * (more_jobs // 2) + tenants.KINDS:
            soak.start(kind, card)
    began = time.monotonic()
    while not soak.has_done_everything() or time.monotonic() < began + seconds:
        assert soak.counts["audit"] < MOST_ROUNDS or soak.has_done_everything(), (soak.counts, soak.delays)
        soak.churn()
        soak.audit()
    print(f"seed {SEED}, {time.monotonic() - began:.0f} s: {dict(soak.counts)}, delays {soak.delays}")
    assert {kind for kind, _ in +soak.deeds} == {kind.__name__ for kind in tenants.KINDS}

    assert soak.finish()[1] == files
    closed = "the broker has closed what the jobs left"
    wait_until(lambda: soak.broker().num_fds() <= descriptors, closed, PATIENCE_SECONDS)


@pytest.mark.machine(gpus=[6 * GiB] * 3, switches={"checkpoint_time_percent": 25})
@pytest.mark.parametrize(
    ("nvml", "seconds"),
    [
        pytest.param("owner", 0, marks=SHORT, id="short"),
        *(pytest.param(nvml, SOAK_SECONDS / 6, marks=LONG, id=nvml) for nvml in ("owner", "no_figures")),
    ],
)
def test_random_kills_lose_no_job_that_takes_turns_and_leak_nothing(box, nvml, seconds):
    for switch, value in NVML[nvml].items():
        box.machine.set(switch, value)
    soak = Soak(box)
    tested.pass_parking(box)
    for _ in range(5):  # three fit
        soak.start(tenants.Parkable, 0)
    began = time.monotonic()
    while not soak.counts or time.monotonic() < began + seconds:
        for act in soak.rng.sample(["job", "holder", "broker", "both"], counts=[3, 1, 3, 1], k=8):
            soak.act(act)
            time.sleep(soak.rng.uniform(0, 0.8))  # so that the next kill falls anywhere in a park or a wake
        soak.wait_for_progress()
    counts = box.machine.checkpoint_counts()
    print(f"seed {SEED}, {time.monotonic() - began:.0f} s: {dict(soak.counts)}, {counts}")
    assert counts.restores > 2 and counts.restores_without_room == 0
    assert soak.status()["gpus"][0]["parking"] == "passed"
    for tenant in soak.tenants:
        tenant.program("pause")
        tenant.program("clear")  # which checks its bytes
    for tenant in soak.tenants:
        tenant.kill()
    soak.tenants.clear()
    soak.finish()
    assert soak.status()["host_parked_bytes"] == 0
    wait_for_value(lambda: soak.status()["gpus"][0]["available_bytes"], 6 * GiB - tenants.HEADROOM)


# A broker in which one function of the rules does nothing, and gives a fixed answer.
FAULTY_BROKER = """
import pkgutil, sys
from gpuquota.cli.main import main
owner, _, name = sys.argv[1].rpartition(".")
setattr(pkgutil.resolve_name(f"gpuquota.quota.rules.{owner}"), name, lambda *_: eval(sys.argv[2]))
main(["serve"])
"""


@pytest.mark.slow
@pytest.mark.machine(gpus=[24 * GiB] * 3)
@pytest.mark.parametrize(
    ("function", "answer", "kind", "finding"),
    [
        ("samples._release_remains", [], tenants.Run, r"'run\d+': \(None, \d+\)"),
        ("samples._unexplained_bytes", 4 * GiB, tenants.Run, r"\(0, 'all'\): \("),
        ("memory.hold.makes_way", True, tenants.Holding, "cuModuleLoadData gave 2|were refused"),
        ("memory.patience.lack_bytes", 1, tenants.Holding, "opening a context gave 2|were refused"),
        ("jobs.admission._may_delay", False, tenants.Run, "overtaking is not bounded"),
    ],
)
def test_soak_notices_a_planted_fault(box, function, answer, kind, finding):
    soak = Soak(box)
    broker = box.start(sys.executable, "-c", FAULTY_BROKER, function, answer)
    wait_until(lambda: "serving" in broker.stderr_text, "the broker serves", PATIENCE_SECONDS)
    with pytest.raises(AssertionError, match=finding):
        soak.start(kind, 0)
        soak.act("job")
        soak.start(tenants.Neighbour, 0)
        soak.audit(patience_seconds=5)
        while not next(soak.queue):
            pass
