"""The benchmark runs to its end, and the rows that are counts hold. Its times mean nothing here."""

import subprocess
import sys

import pytest

from support import ROOT

COUNTS = (
    "go through the shim",
    "are not the driver's own",
    "messages to the broker",
    "round trips an allocation",
    "peak held over asked",
    "bytes pooled",
    "idle after `empty_cache`",
    "tightest limit",
    "memory added to runner and broker",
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
@pytest.mark.slow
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


def packing(path, data):
    path.write_bytes(data)
    command = [sys.executable, "-m", "benchmarks", "--only", "packing", "--tasks", path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(("encoding", "separator"), [("utf-8-sig", ","), ("utf-16", "\t")])
def test_half_card_tasks_take_twice_as_long_with_one_job_a_card(tmp_path, encoding, separator):
    text = "Run_Seconds,percent_of_card\r\n" + "60,50\r\n" * 16 + "\r\n"
    rows = packing(tmp_path / "tasks.csv", text.replace(",", separator).encode(encoding)).stdout.splitlines()
    assert [float(row.split("|")[2]) for row in rows[2:5]] == pytest.approx([1, 1, 2], abs=0.001)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"seconds,percent\n", "no column run_seconds"),
        (b"run_seconds,percent_of_card\n\n9,150\n", "line 3"),
        (b"run_seconds;percent_of_card\n1.200;50\n", "thousands"),
    ],
)
def test_bad_file_of_tasks_is_refused_before_anything_is_measured(tmp_path, data, cause):
    done = packing(tmp_path / "tasks.csv", data)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
