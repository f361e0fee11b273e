"""A sweep in `status` and `history`: one screen, on which each row tells its runs."""

import json
import re

import pytest

from gpuquota.cli.views import folding
from gpuquota.cli.views.report import render
from gpuquota.cli.views.table import Style
from gpuquota.quota import messages
from support import GiB, wait_for_value


def job(number, command=None, name="train", state="running", card=0, **fields):
    share = messages.ShareStatus(f"GPU-{card}", 4 * GiB, 4 * GiB, 3 * GiB, 0, 0, 3 * GiB, card)
    reason = "waiting for 4.0 GiB on GPU 0" if state == "waiting" else None
    found = messages.JobStatus(str(number), name, "user0", state, reason, [], 0, None, [share], command)
    for field, value in fields.items():
        setattr(found, field, value)
    return found


def shown(jobs, **keywords):
    gpus = [
        messages.GpuStatus(
            n, f"GPU-{n}", "Card", 24 * GiB, 0, 12 * GiB, 0, 0, 10 * GiB, "pool", utilization=100
        )
        for n in range(4)
    ]
    status = messages.Status(1, messages.BrokerStatus(40, "0.1.0"), gpus, jobs, [])
    return list(render(status, Style(), **keywords))


def test_like_jobs_share_a_row_but_one_in_trouble_or_of_another_priority_has_its_own():
    jobs = [
        job(n, f"python train.py --seed {n}", f"seed-{n}", "running" if n <= 12 else "waiting", n % 4)
        for n in range(1, 41)
    ]
    jobs[4].denials, jobs[39].priority, jobs[39].submitted = 2, "high", True
    card = "[##########++........] 12.0 GiB of 24.0 GiB, 10.0 GiB available, 100% busy"
    assert shown(jobs) == [
        *(f"GPU {n} {card}" for n in range(4)),
        "",
        "Running",
        "  JOB       NAME        USER   GPU     USED     PEAK  REQUEST    LIMIT",
        "  1-4,6-12  seed-* x11  user0  0-3  3.0 GiB  3.0 GiB  4.0 GiB  4.0 GiB",
        "    python train.py --seed {1,2,...,12}",
        "  5         seed-5      user0  1    3.0 GiB  3.0 GiB  4.0 GiB  4.0 GiB",
        "    python train.py --seed 5",
        "    2 denials",
        "",
        "Waiting",
        "  JOB    NAME        USER   REQUEST  FOR  COMMAND",
        "  13-39  seed-* x27  user0  4.0 GiB   0s  python train.py --seed {13,14,...,39}",
        "    waiting for 4.0 GiB on GPU 0",
        "  40     seed-40     user0  4.0 GiB   0s  python train.py --seed 40",
        "    high priority; waiting for 4.0 GiB on GPU 0",
        "",
        "A row of like jobs shows their largest figures; --all lists each job.",
        "12 running, 28 waiting. Broker 0.1.0, pid 40.",
    ]
    assert sum(" user0 " in line for line in shown(jobs, every_job=True)) == 40


def test_long_queue_of_unlike_jobs_is_cut_and_says_so():
    lines = shown([job(n, name="x" * n, state="waiting", gpus=[]) for n in range(1, 26)])
    assert sum(" user0 " in line for line in lines) == 10 and "  and 15 more; --all lists them" in lines


def test_long_command_keeps_what_tells_it_from_its_likes_and_stays_text():
    rest = "--data /datasets/imagenet/train --out /scratch/experiments/march --epochs 90"
    lines = shown([job(n, f"/opt/env/bin/python train.py {rest} --lr 0.{n}\x1b {rest}") for n in (1, 2)])
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert re.findall(r"python train.py \.\.\. --lr (\S+)", "\n".join(lines)) == ["0.1\\x1b", "0.2\\x1b"]


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["a --lr=1 x", "a --lr=2 x", "a --lr=1 y"], "a --lr={1,2} {x,y}"),
        ([f"a s{n}" for n in (9, 10, 2, 3, 1)], "a {s1,s2,...,s10}"),
        (["a b", "a b c", "a b"], "a b ..."),
        (["a b", "a=b"], "a ..."),
        ([None, None], ""),
    ],
)
def test_folded_command_shows_where_the_runs_differ(commands, expected):
    assert folding.commands([job(1, command) for command in commands]) == expected


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_submitted_sweep_of_40_fits_one_screen_and_each_row_tells_its_runs(box):
    (box.folder / "train.sh").write_text('until [ -e go ]; do sleep 0.2; done; [ "$2" != 17 ]')
    (box.folder / "sweep").write_text("".join(f"sh train.sh --seed {n}\n" for n in range(40)))
    ids = box.gpuquota("submit", "--limit", "4GiB", "--file", "sweep").stdout.split()
    commands = {job_id: f"sh train.sh --seed {n}" for n, job_id in enumerate(ids)}

    def screen(*arguments):
        lines = box.gpuquota(*arguments).stdout.splitlines()
        assert len(lines) <= 24, lines
        return "\n".join(lines)

    wait_for_value(
        lambda: sorted(j["state"] for j in box.status()["jobs"]), ["running"] * 8 + ["waiting"] * 32
    )
    assert {job["id"]: job["command"] for job in box.status()["jobs"]} == commands
    text = screen("status")
    assert re.search(rf"{ids[0]}-{ids[7]} +\S+ x8 .*?sh train.sh --seed {{0,1,...,7}}", text, re.DOTALL), text
    assert re.search(rf"{ids[8]}-{ids[39]} +\S+ x32 ", text) and "8 running, 32 waiting" in text
    assert all(f"{each}\n" in box.gpuquota("status", "--all").stdout for each in ("--seed 0", "--seed 39"))
    assert json.loads(box.gpuquota("quota", "--json").stdout)["waiting_jobs"] == 32

    (box.folder / "go").touch()
    assert box.gpuquota("wait", "--all", check=False).returncode == 1
    wait_for_value(lambda: len(json.loads(box.gpuquota("history", "--json").stdout)["jobs"]), 40)
    text = screen("history")
    assert re.search(rf"^  {ids[17]} .* 1  sh train.sh --seed 17$", text, re.MULTILINE) and " x39 " in text
    rows = re.findall(r"^  (\d+) .*  (sh train.sh.*)$", box.gpuquota("history", "--all").stdout, re.MULTILINE)
    assert dict(rows) == commands
