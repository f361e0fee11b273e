"""`gpuquota demo` tells what really happened, and takes no card from anyone."""

import re

import pytest

from support import GiB, MiB, wait_until


def test_neighbour_starves_without_gpuquota_and_runs_with_it(box):
    without, capped = box.gpuquota("demo").stdout.split("2. With gpuquota")
    assert "fails: out of memory" in without
    assert "and runs" in capped and "fails" not in capped
    limit_gib = int(re.search(r"GPUQUOTA_LIMIT=(\d+)GiB python greedy.py", capped)[1])
    assert f"sees {limit_gib}.0 GiB" in capped
    table = capped.split("$ gpuquota status")[1]
    assert "greedy" in table and "neighbour" in table
    assert "pooled" in table or "self-test failed" in table
    assert "train      has its 12GiB" in capped and "finds its data as it was" in capped
    assert box.machine.checkpoint_counts().restores == 2  # the self-test's, and the notebook's
    wait_until(lambda: box.used_bytes() < box.context_bytes // 2, "the card is empty")


@pytest.mark.simulated
@pytest.mark.slow
def test_card_that_is_in_use_is_left_alone_for_a_simulated_one(box):
    box.puppet()
    printed = box.gpuquota("demo").stdout
    assert "none is idle" in printed and "This GPU is simulated" in printed
    assert "sees 16.0 GiB, and takes 15.8 GiB" in printed and "sees 8.0 GiB, and takes 7.8 GiB" in printed
    assert printed.count("pooled") == 2
    assert box.machine.peak_bytes() == 256 * MiB


@pytest.mark.machine(gpus=[2 * GiB])
@pytest.mark.parametrize(("device", "cause"), [("0", "needs 4.0 GiB free"), ("1", "not the index")])
def test_card_that_cannot_serve_is_refused_with_the_cause(box, device, cause):
    done = box.gpuquota("demo", "--device", device, check=False)
    assert done.returncode == 1 and cause in done.stderr
