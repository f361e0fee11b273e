"""Each example runs as its first lines say, and tells the truth."""

import re
import sys

import pytest

from support import ROOT, GiB, MiB, wait_for_value

EXAMPLES = ROOT / "examples"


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


@pytest.mark.frameworks
def test_four_servers_load_their_weights_once(box):
    printed = run_example(box, "shared_weights").stdout
    lines = printed.splitlines()
    assert sorted(line.split()[2] for line in lines[:4]) == ["attached", "attached", "attached", "loaded"]
    assert all(line.endswith("last row starts [1.0, 2.0, 3.0]") for line in lines[:4])
    assert re.search(r"weights +\S+ +5.0 GiB +ready +\d+, \d+, \d+, \d+\n", printed)
    wait_for_value(lambda: box.status()["buffers"], [])


@pytest.mark.frameworks
def test_3d_network_finds_its_largest_batch(box, request):
    if not request.config.getoption("--gpu"):
        box.machine.set("kernels", "skip")
    printed = run_example(box, "fit_batch_3d").stdout
    tries = {int(batch): outcome for batch, outcome in re.findall(r"batch (\d+): .* GB, (.*)", printed)}
    best = int(re.search(r"largest batch: (\d+)", printed)[1])
    assert printed.startswith("batch 70: activations of 8.96 GB, too large\n")
    assert (tries[best], tries[best + 1]) == ("fits", "too large") and len(tries) <= 8
    # A step holds its input, and three of the activations' size: themselves and two gradients.
    most = (8 * GiB - box.context_bytes) // ((2 + 3 * 32) * 100**3 * 4)
    assert best in (most - 1, most)  # rounding, partly used slabs and loaded kernels may cost one


@pytest.mark.slow
@pytest.mark.simulated
def test_five_models_answer_on_a_card_that_holds_two(box):
    printed = run_example(box, "five_models").stdout
    asked = ["chat", "chat", "code", "speech", "vision", "search"]
    answers = [(name, f"layer {number} of {name}") for number, name in enumerate(asked)]
    assert re.findall(r'(\w+) answers "(.*)"', printed) == answers
    assert "2 running, 0 waiting, 3 parked" in printed
