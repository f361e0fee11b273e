"""The first release's broker knows nothing of submitted or parked jobs."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.simulated]


def test_submit_says_that_the_broker_is_too_old(box, first_broker):
    done = box.gpuquota("submit", "--limit", "1GiB", "--", "true", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "older release, which takes no submitted jobs" in done.stderr
    assert not box.status()["jobs"]


def test_park_and_wake_say_that_the_broker_is_too_old(box, first_broker):
    for command in ("park", "wake"):
        done = box.gpuquota(command, "train", check=False)
        assert done.returncode == 1 and "older release, which parks no jobs" in done.stderr
