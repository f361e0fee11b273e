"""The runner keeps its deadline and its results, whatever the tests do. Here it runs a made-up suite."""

import json
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from real.runner import results
from real.runner.stages import STAGES
from support import ROOT, wait_until

pytestmark = pytest.mark.cardless


CONFTEST = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true")

@pytest.fixture(autouse=True)
def note_the_start(request):
    with open("started", "a") as started:
        print(request.node.name, file=started)
"""

SUITE = """
import os, signal, subprocess, pytest

def hang():
    '''Deaf to pytest-timeout as a call in the driver is, and with a process that has left it.'''
    script = "setsid sleep 600 & echo $! > orphan.new; mv orphan.new orphan"
    subprocess.run(script, shell=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.pause()

def test_first(): pass
def test_fails(): assert os.path.exists("mended"), "not mended"
def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)
@pytest.mark.timeout(0.5)
def test_hangs(): hang()
@pytest.mark.timeout(0.2)
def test_waits(): signal.pause()
def test_stalls(): os.path.exists("mended") or hang()
def test_last(): pass
"""

RUNNER = """
import json, sys, time
from pathlib import Path
from real.runner.run import Run
from real.runner.stages import Stage

stages, folder, seconds, earlier, retry = json.loads(sys.argv[1])
now = time.monotonic()
run = Run([Stage(*stage) for stage in stages], Path(folder), now, now + seconds)
sys.exit(not run.go(earlier and Path(earlier), retry=retry))
"""


def stage(name, tests, *share_seconds):
    return [
        name,
        [f"suite.py::test_{test}" for test in tests.split()],
        *share_seconds,
    ]


class Suite:
    def __init__(self, box):
        self.box = box
        (box.folder / "conftest.py").write_text(CONFTEST)
        (box.folder / "suite.py").write_text(SUITE)

    def start(self, *stages, seconds=120, folder="results", earlier=None, retry=False):
        self.results = self.box.folder / folder
        plan = json.dumps([stages, str(self.results), seconds, earlier and str(earlier), retry])
        variables = {
            "PYTHONPATH": ROOT / "tests",
            "PYTEST_ADDOPTS": None,
        }
        self.runner = self.box.start(sys.executable, "-c", RUNNER, plan, **variables)
        return self.runner

    def read(self, name):
        return json.loads((self.results / name).read_text())

    def outcomes(self):
        return {test.split("test_")[-1]: entry["outcome"] for test, entry in self.read("tests.json").items()}

    def started(self):
        return (self.box.folder / "started").read_text().replace("test_", "").split()

    def orphan(self):
        wait_until((self.box.folder / "orphan").exists, "the test hangs")
        return int((self.box.folder / "orphan").read_text())


@pytest.fixture
def suite(box):
    return Suite(box)


@pytest.mark.slow
def test_hang_or_crash_costs_one_test_and_leaves_no_process(suite):
    bystander = suite.box.start("sleep", "600")
    runner = suite.start(stage("one", "crashes hangs waits"), stage("two", "waits last"))
    assert runner.wait() == 1, runner.stderr_text

    assert suite.outcomes() == {
        "crashes": "failed",
        "hangs": "timed out",
        "waits": "timed out",
        "last": "passed",
    }
    assert suite.started() == ["crashes", "hangs", "waits", "last"]
    assert suite.read("summary.json") == {"one": "failed", "two": "passed"}
    assert not psutil.pid_exists(suite.orphan()) and bystander.poll() is None
    assert {path.name for path in suite.results.iterdir()} <= set(results.FILES)


def test_deadline_ends_a_test_that_hangs(suite):
    for seconds in (7, 14, 28):  # on a busy machine the shortest may end before the test starts
        runner = suite.start(stage("one", "stalls last"), stage("two", "first"), seconds=seconds)
        assert runner.wait(60) == 1, runner.stderr_text  # the test's own limit is longer
        if (suite.box.folder / "orphan").exists():
            break
    assert not psutil.pid_exists(suite.orphan())
    assert suite.read("summary.json") == {"one": "out of time", "two": "out of time"}
    assert suite.outcomes() == {"stalls": "waiting", "last": "waiting"}
    assert "--resume" in runner.stdout_text


@pytest.mark.slow
def test_results_are_there_at_once_and_another_machine_goes_on_from_them(suite):
    stages = stage("one", "first fails stalls"), stage("two", "last")
    runner = suite.start(*stages)
    orphan = suite.orphan()
    assert suite.outcomes() == {"first": "passed", "fails": "failed", "stalls": "running"}
    assert "not mended" in (suite.results / "log.txt").read_text()
    assert "not mended" in suite.read("tests.json")["suite.py::test_fails"]["detail"]
    as_if_the_machine_died = shutil.copytree(suite.results, suite.box.folder / "died")

    runner.send_signal(signal.SIGTERM)
    assert runner.wait() == 1 and not psutil.pid_exists(orphan)
    assert suite.outcomes()["stalls"] == "waiting"

    (suite.box.folder / "mended").touch()
    assert suite.start(*stages, folder="second", earlier=suite.results).wait() == 1
    assert suite.started()[3:] == ["stalls", "last"]
    assert suite.outcomes() == {"first": "passed", "fails": "failed", "stalls": "passed", "last": "passed"}

    assert suite.start(stages[0], folder="second", earlier=suite.results, retry=True).wait() == 0
    assert suite.started()[5:] == ["fails"]

    assert suite.start(stages[0], folder="third", earlier=as_if_the_machine_died).wait() == 1
    assert suite.started()[6:] == [] and suite.outcomes()["stalls"] == "failed"


def test_slow_stage_lets_the_next_have_its_turn_and_a_broken_one_is_reported(suite):
    stages = stage("slow", "waits first", 0.1), stage("broken", "absent"), stage("next", "last", 60)
    assert suite.start(*stages).wait() == 1
    assert suite.started() == ["waits", "last", "first"]
    assert suite.read("summary.json") == {"slow": "failed", "broken": "failed", "next": "passed"}


def collected(*arguments):
    command = [sys.executable, "-m", "pytest", "--gpu", "--collect-only", "-q", "-m", "not slow", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if "::" in line]


@pytest.mark.slow
def test_stages_choose_what_their_names_say_and_nothing_that_needs_no_card():
    direct, probes, speed, pool, behaviour, rest, parking = (collected(*stage.arguments) for stage in STAGES)
    assert [test.split("[")[1] for test in direct[:2]] == ["torch-uncapped]", "torch-direct]"]
    assert not any("pool" in test or "auto" in test for test in direct)
    assert "kept_descriptor" in probes[1] and "self_test" in probes[-1]
    assert len(speed) == 2 and all("training_step" in test for test in speed)
    assert [test.split("[")[1] for test in pool[:2]] == ["torch-auto]", "torch-pool]"]
    assert {*direct, *probes, *speed, *pool, *behaviour} < set(rest)
    assert not any("parking" in test for test in rest) and "private_pool" in parking[-1]
    assert not any(test.startswith(("tests/rules", "tests/real/test_runner")) for test in rest)
