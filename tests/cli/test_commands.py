"""Help and wrong usage, and the commands that act on a job."""

import json
import os
import signal
import sys
from importlib import metadata

import pytest

from gpuquota.cli.commands import COMMANDS
from gpuquota.cli.main import main
from support import OUT_OF_MEMORY, GiB, wait_for_value, wait_until
from support.box import GPUQUOTA


def serve_without_root(box):
    """A broker that may signal other users' processes, but not read their environments."""
    box.share()
    keep = ["--inh-caps=+kill", "--ambient-caps=+kill"]
    box.start("setpriv", "--reuid=service", *keep, GPUQUOTA, "serve")
    wait_until(lambda: box.gpuquota("status", check=False).returncode == 0)


@pytest.fixture
def parse(capsys):
    """Runs a command line that ends in the parser. Returns its status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        return ended.value.code, *capsys.readouterr()

    return run


def test_version_and_help_work_whatever_the_variables_say(box, parse):
    assert box.gpuquota("--version", limit="nonsense").stdout == f"gpuquota {metadata.version('gpuquota')}\n"
    status, overview, _ = parse("--help")
    assert status == 0
    for name in COMMANDS:
        assert f"\n  {name} " in overview
        status, text, errors = parse(name, "--help")
        assert (status, errors) == (0, "") and text.startswith(f"usage: gpuquota {name}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stauts"], "Did you mean: gpuquota status"),
        (["--limit", "4GiB"], "a command must come before"),
        (["status", "--jsno"], "--jsno"),
        (["why"], "JOB"),
        (["resize", "train"], "nothing to change"),
        (["resize", "train", "--limit", "6"], "no unit"),
        (["resize", "train", "--limit=-1GiB"], "sign"),
        (["stop"], "name the job"),
        (["stop", "train", "--grace", "soon"], "not a valid duration"),
    ],
)
def test_wrong_usage_exits_2_and_names_the_cause(parse, arguments, cause):
    status, output, errors = parse(*arguments)
    assert (status, output) == (2, "")
    assert errors.startswith("gpuquota: ") and cause in errors


def test_a_job_is_explained_resized_reclaimed_and_stopped(box):
    events = box.start(GPUQUOTA, "events", "--json")
    wait_until(lambda: events.stderr_text, "it has subscribed")
    job = box.puppet(limit="2GiB", name="train", allocator="direct")
    assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
    explanation = box.gpuquota("why", "train").stdout
    assert "3.0 GiB" in explanation and "2.0 GiB" in explanation

    assert "limit 4.0 GiB, request 4.0 GiB" in box.gpuquota("resize", "train", "--limit", "4GiB").stdout
    block = job.alloc(3 * GiB)
    job.execute("import gpuquota; gpuquota.on_pressure(lambda: (open_context(), free(block)))", block=block)
    assert box.gpuquota("reclaim", "train").stdout == 'Job "train" gave back 3.0 GiB.\n'
    assert box.used_bytes() == box.context_bytes

    job.execute("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    job_id = box.job()["id"]
    assert box.gpuquota("stop", job_id, "--grace", "100ms").stdout == f"Stopped job {job_id}.\n"
    assert (job.process.wait(), box.used_bytes()) == (-signal.SIGKILL, 0)
    gone = box.gpuquota("stop", "train", check=False)
    assert gone.returncode == 1 and "train" in gone.stderr

    def kinds():
        seen = map(json.loads, events.stdout_text.splitlines())
        return list(dict.fromkeys(event["kind"] for event in seen if event["job"] == job_id))

    wait_for_value(kinds, ["admitted", "denied", "resized", "pressure", "stopping", "ended"])
    events.send_signal(signal.SIGINT)
    assert events.wait() == 130 and "Traceback" not in events.stderr_text


@pytest.mark.slow
def test_an_ambiguous_name_does_nothing_and_lists_the_ids(box):
    twins = [
        box.start(GPUQUOTA, "run", "--limit", "1GiB", "--name", "twin", "sleep", "100") for _ in range(2)
    ]
    wait_for_value(lambda: sum(bool(job["pids"]) for job in box.status()["jobs"]), 2)
    ids = [job["id"] for job in box.status()["jobs"]]
    for arguments in (["stop", "twin"], ["resize", "twin", "--limit", "2GiB"]):
        done = box.gpuquota(*arguments, check=False)
        assert done.returncode == 1 and all(each in done.stderr for each in ids)
    assert [job["gpus"][0]["limit_bytes"] for job in box.status()["jobs"]] == [GiB, GiB]
    assert box.gpuquota("stop", "--all").stdout.count("Stopped") == 2
    assert [twin.wait() for twin in twins] == [-signal.SIGTERM] * 2


@pytest.mark.simulated
@pytest.mark.parametrize("user", ["root", "user0"])
def test_stop_finds_the_forked_worker_that_pins_a_dead_parents_memory(box, user):
    source = """if True:
        import ctypes, os, time
        cuda = ctypes.CDLL("libcuda.so.1")
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
        if not os.fork():
            print(os.getpid(), flush=True)
        time.sleep(600)
    """
    if user != "root":
        serve_without_root(box)
    jobs = [box.start(sys.executable, "-c", source, limit="1GiB", name=name, user=user) for name in "ab"]
    for job in jobs:
        wait_until(lambda job=job: job.stdout_text)
        job.kill()
        job.wait()
    assert box.used_bytes() == 2 * box.context_bytes
    for name, left in (("a", 1), ("b", 0)):
        box.gpuquota("stop", name, user=user)
        assert box.used_bytes() == left * box.context_bytes


def test_a_child_is_not_failed_by_its_parents_request_or_relative_folder(box):
    source = """if True:
        import ctypes, os, gpuquota
        os.chdir("/")
        cuda = ctypes.CDLL("libcuda.so.1")
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
        print(gpuquota.usage().request_bytes)
    """
    folder = os.path.relpath(box.env()["GPUQUOTA_DIR"], box.folder)
    child = ["env", "GPUQUOTA_LIMIT=1GiB", f"GPUQUOTA_DIR={folder}", sys.executable, "-c", source]
    assert box.gpuquota("run", "--limit", "3GiB", "--request", "2GiB", "--", *child).stdout == f"{GiB}\n"


FORKING_PROGRAM = r"""
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    CUcontext context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0)) return 1;
    if (fork()) return 0;
    puts("forked");
    fflush(stdout);
    pause();
}
"""


@pytest.mark.simulated
def test_broker_without_root_finds_the_fork_of_a_dead_c_program(box):
    program = box.compile(FORKING_PROGRAM)
    serve_without_root(box)
    run = ["gpuquota", "run", "--limit", "1GiB", "--name", "render", "--", program]
    # The shell outlives the program, so that the fork ends with the test whatever happens.
    shell = box.start("sh", "-c", '"$@"; echo ended; exec sleep 600', "-", *run, user="user0")
    wait_until(lambda: {"forked", "ended"} <= set(shell.stdout_text.split()))
    assert box.used_bytes() == box.context_bytes
    box.gpuquota("stop", "render", user="user0")
    assert box.used_bytes() == 0
