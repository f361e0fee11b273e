"""A job's owner hears why it is warned or stopped, and finds it under its own name."""

import json
import signal
import sys

import pytest

from gpuquota.clients import slurm
from support import wait_for_value, wait_until
from support.box import GPUQUOTA

pytestmark = pytest.mark.simulated

slow = pytest.mark.slow
OWNERS = [
    pytest.param({"run": ["--limit", "1GiB", "--name", "train"]}, id="run"),
    pytest.param({"limit": "1GiB", "name": "train"}, id="variable", marks=slow),
]


def last_words(job):
    wait_until(lambda: not job.alive(), "it has ended")
    assert job.process.wait() == -signal.SIGTERM
    return job.stderr.splitlines()


@pytest.mark.parametrize("owner", OWNERS)
def test_stopped_job_says_once_who_stopped_it(box, owner):
    job = box.puppet(**owner)
    box.gpuquota("stop", "train")
    (line,) = last_words(job)
    assert line.startswith('gpuquota: job "train" ') and "stopped by root" in line


@slow
@pytest.mark.parametrize("owner", OWNERS)
def test_idle_job_is_warned_and_then_told_why_it_is_stopped(box, owner):
    box.configure('[idle]\nafter = "3s"\naction = "stop"')
    lines = last_words(box.puppet(**owner))
    assert "no GPU work" in lines[0] and "will stop it in" in lines[0]
    assert "stopped by the idle policy" in lines[-1]


@slow
def test_time_limit_stops_a_job_alike_as_flag_variable_and_keyword(box):
    wait = "import ctypes, signal; c = ctypes.CDLL('libcuda.so.1'); c.cuInit(0)\n"
    wait += "c.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0); signal.pause()"
    limit = "import gpuquota; gpuquota.limit('1GiB', time_limit=1)\n"
    reserve = "import gpuquota, subprocess; job = gpuquota.Client().reserve('1GiB', time_limit='1s')\n"
    reserve += f"subprocess.run([{sys.executable!r}, '-c', {wait!r}], env=job.env)"
    for process in [
        box.start(GPUQUOTA, "run", "--limit", "1GiB", "--time-limit", "1s", "--", "sleep", "600"),
        box.start(GPUQUOTA, "run", "--", "sleep", "600", limit="1GiB", time_limit="1s"),
        box.start(sys.executable, "-c", wait, limit="1GiB", time_limit="1s"),
        box.start(sys.executable, "-c", limit + wait),
        box.start(sys.executable, "-c", reserve),
    ]:
        process.wait(60)
        assert "stopped by its time limit of 1s" in process.stderr_text


@slow
def test_priority_works_alike_as_flag_variable_and_keyword_and_reaches_nested_jobs(box):
    outer = box.puppet(run=["--limit", "1GiB", "--priority", "low"])
    outer.child(limit="2GiB")
    box.puppet(limit="1GiB", priority="low")
    called = box.puppet(context=False)
    called.execute("import gpuquota; gpuquota.limit('1GiB', priority='low')")
    called.open_context()
    called.execute("job = gpuquota.Client().reserve('1GiB', priority='low')")
    called.execute("inherited = gpuquota.Client().reserve('1GiB')")
    assert [job["priority"] for job in box.status()["jobs"]] == ["low"] * 6


def test_nested_job_inherits_tastes_but_not_the_time_limit(box):
    flags = ("--limit", "1GiB", "--priority", "low", "--placement", "pack", "--on-limit", "wait")
    show = "echo $GPUQUOTA_PRIORITY $GPUQUOTA_PLACEMENT $GPUQUOTA_ON_LIMIT ${GPUQUOTA_TIME_LIMIT-none}"
    nested = f"gpuquota run -- sh -c '{show}'"
    script = f"{nested}; GPUQUOTA_TIME_LIMIT=2m {nested}"
    done = box.gpuquota("run", *flags, "--time-limit", "1h", "--", "sh", "-c", script)
    assert done.stdout == "low pack wait none\nlow pack wait 120000ms\n"


def test_work_handed_to_slurm_does_not_take_the_jobs_time_limit_along(box):
    flags = ("--limit", "1GiB", "--time-limit", "1h", "--", "env", "-0")
    inherited = dict(entry.split("=", 1) for entry in box.gpuquota("run", *flags).stdout.split("\0")[:-1])
    assert "unset GPUQUOTA_TIME_LIMIT" in slurm.prolog(inherited | {"SLURM_JOB_ID": "7"})


def names_in_history(box):
    return [job["name"] for job in json.loads(box.gpuquota("history", "--json").stdout)["jobs"]]


@slow
def test_job_behind_a_launcher_is_listed_under_its_script(box):
    (box.folder / "train.py").write_text("")
    launcher = ("timeout", "1m", "env", "KEY=secret", "sh", "-c", f"cd . && {sys.executable} train.py secret")
    box.gpuquota("run", "--limit", "1GiB", "--", *launcher)
    wait_for_value(lambda: names_in_history(box), ["train"])


def test_run_with_a_limit_for_each_process_leaves_only_those_in_history(box):
    job = box.puppet(run=["--limit", "1GiB", "--scope", "process"])
    job.exit()
    wait_for_value(lambda: box.status()["jobs"], [])
    assert names_in_history(box) == ["puppet_main"]
