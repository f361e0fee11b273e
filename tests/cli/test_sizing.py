"""Nobody has to guess a size: `--measure`, `--limit auto`, and the command to try after a denial."""

import json
import os
import sys

import pytest

from support import GiB, MiB, wait_for_value
from support.box import GPUQUOTA

pytestmark = pytest.mark.simulated

# Takes the MiB in the file `need`, prints what it sees as the card, and fails if it is refused.
JOB = """
import ctypes, os, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, block, free, total = (ctypes.c_uint64() for _ in range(4))
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not (cuda.cuCtxSetCurrent(context) or cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0))
print(total.value >> 20, ascii(sys.argv[1:]))
sys.exit(cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(int(open("need").read()) << 20)))
"""
TRAIN = (sys.executable, "train.py")


def needs(box, mib):
    (box.folder / "train.py").write_text(JOB)
    (box.folder / "need").write_text(str(mib))


def seen_mib(done):
    return int(done.stdout.split()[0])


def advised(done):
    return done.stderr.splitlines()[-1].strip()


def history(box):
    return json.loads(box.gpuquota("history", "--json").stdout)["jobs"]


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_measured_jobs_leave_their_cards_to_neighbours(box):
    measured = [box.puppet(run=["--measure"]) for _ in range(2)]
    for job in measured:
        job.alloc(1434 * MiB - box.context_bytes)
    box.gpuquota("run", "--limit", "12GiB", "--gpus", "2", "--wait", "0", "--", "true")
    for job in measured:
        job.exit()
        assert job.process.wait() == 0
        assert "peaked at 1.4 GiB" in job.stderr and job.stderr.endswith("Ask for: --limit 2GiB\n")


@pytest.mark.slow
def test_job_measured_on_a_busy_card_is_told_how_to_wait_for_room(box):
    neighbour = box.puppet(run=["--limit", "14GiB"], context=False)
    needs(box, 3840)
    done = box.gpuquota("run", "--measure", "--", *TRAIN, check=False)
    assert done.returncode == 2 and "higher limit" not in done.stderr
    assert advised(done) == f"gpuquota run --request 4544MiB --measure -- {sys.executable} train.py"
    again = box.start("bash", "-c", advised(done))
    wait_for_value(lambda: "waiting" in again.stderr_text, True)
    neighbour.exit()
    assert again.wait() == 0 and "Ask for: --limit 4544MiB" in again.stderr_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "mib", "limit"),
    [("", 15500, "16GiB"), ('[defaults]\nquota = "1536MiB"', 500, "1536MiB")],
    ids=["card", "quota"],
)
def test_advice_is_never_more_than_the_job_can_have(box, config, mib, limit):
    box.configure(config)
    needs(box, mib)
    assert advised(box.gpuquota("run", "--measure", "--", *TRAIN)) == f"Ask for: --limit {limit}"
    box.gpuquota("run", "--limit", limit, "--", *TRAIN)


def test_command_printed_after_a_denial_works_as_it_stands(box):
    needs(box, 2816)
    words = ["$(touch made)", "it's  so", "", "two\nlines\\n'", "\x1b[2J", os.fsdecode(b"\xff7"), "é"]
    flags = ("--limit", "1GiB", "--request", "1GiB", "--name=-a b")
    done = box.gpuquota("run", *flags, "--", *TRAIN, *words, check=False, wait="2h")
    assert done.returncode == 2 and "needs at least 3.0 GiB" in done.stderr and "\x1b" not in done.stderr
    assert advised(done).startswith("gpuquota run --limit 3392MiB '--name=-a b' --wait 2h -- ")
    again = box.run("bash", "-c", advised(done))
    assert (again.stdout, again.stderr) == (f"3392 {words!a}\n", "")
    assert not (box.folder / "made").exists()


@pytest.mark.slow
def test_no_command_is_advised_if_none_would_work_or_none_is_needed(box):
    needs(box, 20 * 1024)
    done = box.gpuquota("run", "--limit", "1GiB", "--", *TRAIN, check=False)
    assert advised(done) == "No limit would be enough: the most that it can have is 16.0 GiB."
    needs(box, 2048)
    coping = box.gpuquota("run", "--limit", "1GiB", "--", "sh", "-c", f"{' '.join(TRAIN)} || true")
    assert "was refused" in coping.stderr and "gpuquota run" not in coping.stderr


WAYS = {
    "flag": lambda box, *words: box.gpuquota("run", "--limit", "auto", "--", *TRAIN, *words),
    "variable": lambda box, *words: box.run(*TRAIN, *words, limit="auto"),
    "limit": lambda box, *words: box.python(f"import gpuquota; gpuquota.limit('auto')\n{JOB}", *words),
    "reserve": lambda box, *words: box.python(
        f"""
        import gpuquota, subprocess
        with gpuquota.Client().reserve("auto") as job:
            subprocess.run({TRAIN}, env=job.env, check=True)
        """,
        *words,
    ),
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=() if way == "flag" else pytest.mark.slow) for way in WAYS]
)
def test_auto_borrows_at_first_and_then_has_what_that_command_needed(box, way):
    needs(box, 4864)  # 5 GiB with the context
    assert seen_mib(WAYS[way](box)) == 16 * 1024
    wait_for_value(lambda: [job["gpus"][0]["request_bytes"] for job in history(box)], [GiB])
    assert seen_mib(WAYS[way](box)) == 5632
    assert seen_mib(WAYS[way](box, "--other")) == 16 * 1024


@pytest.mark.slow
def test_auto_is_never_below_two_gib(box):
    needs(box, 64)
    WAYS["flag"](box)
    wait_for_value(lambda: len(history(box)), 1)
    assert seen_mib(WAYS["flag"](box)) == 2048


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--limit", "auto"), ()], ids=["flag", "config"])
def test_children_share_an_auto_job_and_a_nested_run_locks_no_card(box, flags):
    box.configure('[defaults]\nlimit = "auto"')
    parent = box.puppet(run=flags)
    parent.child().alloc(GiB)
    assert box.job_bytes() == GiB + 2 * box.context_bytes
    parent.execute("import subprocess")
    nested = [GPUQUOTA, "run", "--name", "nested", "--wait", "0", "--", GPUQUOTA, "status", "--json"]
    jobs = json.loads(parent.evaluate("subprocess.check_output(nested)", nested=nested))["jobs"]
    assert [job["gpus"][0]["request_bytes"] for job in jobs] == [GiB, GiB]


@pytest.mark.slow
def test_login_script_can_make_auto_the_default(box):
    needs(box, 64)
    script = box.gpuquota("integrate", "login", "--limit", "auto", "--file", "gpuquota.sh").stdout
    (box.folder / "login.sh").write_text(script)
    shell = ("sh", "-c", f". ./login.sh; exec {sys.executable} -S train.py")
    assert seen_mib(box.run(*shell)) == 16 * 1024
    wait_for_value(lambda: len(history(box)), 1)
    assert seen_mib(box.run(*shell)) == 2048


def test_only_a_new_jobs_limit_can_be_auto(box):
    for arguments in (("resize", "1", "--limit", "auto"), ("run", "--request", "auto", "--", "true")):
        done = box.gpuquota(*arguments, check=False)
        assert done.returncode and "only the limit of a job that is yet to begin" in done.stderr
