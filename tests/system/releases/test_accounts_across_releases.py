"""`quota` and `history` under the first release's broker, and its `history` under today's."""

import json

import pytest

from support import GiB, wait_until
from support.box import GPUQUOTA

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(600)]


def test_todays_views_show_less_under_its_broker_and_its_history_is_kept(box, release, first_broker):
    box.run(release / "gpuquota", "run", "--limit", "1GiB", "--name", "early", "--", "true")
    run = box.start(GPUQUOTA, "run", "--limit", "3GiB", "--name", "long", "--", "sleep", "600")
    wait_until(lambda: [job["name"] for job in box.status()["jobs"]] == ["long"])

    quota = box.gpuquota("quota", "--json")
    found = json.loads(quota.stdout)
    assert (found["quotas_known"], found["quotas"][0]["used_bytes"]) == (False, 3 * GiB)
    history = box.gpuquota("history")
    assert "early" in history.stdout and "too old" in history.stderr and "too old" in quota.stderr
    assert box.status()["gpus"][0]["utilization"] is None

    box.gpuquota("stop", "long")
    run.wait()
    wait_until(lambda: not box.status()["jobs"])
    before = json.loads(box.run(release / "gpuquota", "history", "--json").stdout)
    first_broker.terminate()
    first_broker.wait()
    box.serve()
    today = json.loads(box.gpuquota("history", "--json").stdout)
    assert [job["name"] for job in today["jobs"]] == ["early", "long"]
    assert today["users"][0].items() >= before["users"][0].items()
    assert json.loads(box.run(release / "gpuquota", "history", "--json").stdout) == before
