"""Each example runs as its first lines say, and tells the truth."""

import re
import sys
from pathlib import Path

import pytest

from harness import GiB, MiB

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(box, name):
    return box.run(sys.executable, EXAMPLES / f"{name}.py")


@pytest.mark.frameworks
def test_two_torch_jobs_each_fill_their_own_limit(box):
    assert run_example(box, "two_torch_jobs").stdout.splitlines()[:2] == [
        "train sees 4 GiB and holds 3 GiB of tensors",
        "evaluate sees 2 GiB and holds 1 GiB of tensors",
    ]


def test_streams_reuse_one_limit_and_keep_their_order(box):
    assert run_example(box, "streams").stdout.splitlines() == [
        "results: [0, 10, 20, 30]",
        "refused 3 GiB under a limit of 2 GiB",
    ]


def test_framework_that_takes_everything_leaves_room_for_a_small_job(box):
    printed = run_example(box, "take_everything").stdout
    taken_bytes = float(re.match(r"framework took (\S+) GiB\nsmall took 1.0 GiB\n", printed)[1]) * GiB
    assert taken_bytes == pytest.approx(box.card_bytes / 2 - box.context_bytes - 300 * MiB, abs=100 * MiB)


@pytest.mark.frameworks
def test_idle_notebook_gives_its_cache_back_and_keeps_its_data(box):
    done = run_example(box, "idle_notebook")
    before_mib, after_mib = map(int, re.findall(r"holding (\d+) MiB", done.stdout))
    assert before_mib - after_mib >= 4096
    assert "the notebook still has its data: True" in done.stderr
