"""NVML's list of a job's processes, where the broker or one of those is of the first release."""

import pytest

from support import GiB, MiB
from support.login import watching
from support.puppet import PROGRAM, Puppet

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.timeout(600)]


def test_its_broker_leaves_the_cards_list_and_the_user_is_told(box, first_broker):
    other, job = box.puppet(), watching(box.puppet(limit="4GiB", allocator="direct"))
    job.alloc(GiB)
    assert job.nvml_memory() == (4 * GiB, 0, 1280 * MiB, 2816 * MiB)
    assert job.nvml_processes() == {other.pid: 256 * MiB, job.pid: 1280 * MiB}
    assert job.stderr.count("the broker is too old") == 1


def test_its_shim_is_listed_by_todays(box, release):
    box.serve()
    job = {"limit": "4GiB", "job_limit": "4GiB", "job": "both", "allocator": "direct"}
    old = Puppet(box, lambda address: box.start(release / "python", PROGRAM, address, **job))
    old.open_context()
    old.alloc(GiB)
    assert watching(box.puppet(context=False, **job)).nvml_processes() == {old.pid: 1280 * MiB}
