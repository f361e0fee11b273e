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
