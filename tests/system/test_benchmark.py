"""The benchmark runs to its end, and the rows that are counts hold. Its times mean nothing here."""

import subprocess
import sys

import pytest

from support import ROOT

COUNTS = (
    "go through the shim",
    "messages to the broker",
    "round trips an allocation",
    "peak held over asked",
    "bytes pooled",
    "idle after `empty_cache`",
    "tightest limit",
)

SIDE_BY_SIDE = """
from benchmarks.rig import Options, simulated
from support import GiB, wait_for_value
from support.raw import status

with simulated(Options(), 16 * GiB) as rig:
    capped, bare = rig.worker("direct", GiB), rig.worker("bare", GiB)
    wait_for_value(lambda: [each["pid"] for each in status(rig.box)["unmanaged"]], [bare.process.pid], 10)
"""


@pytest.mark.simulated
def test_bare_worker_is_charged_to_no_job_beside_it():
    done = subprocess.run([sys.executable, "-c", SIDE_BY_SIDE], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.simulated
def test_quick_run_prints_every_group_and_its_counts_hold():
    command = [sys.executable, "-m", "benchmarks", "--quick"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = done.stdout.splitlines()
    for count in COUNTS:
        (row,) = (row for row in rows if count in row)
        assert row.endswith("| yes |"), row
    assert rows[-1].endswith("targets hold.")
