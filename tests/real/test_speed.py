"""The benchmark's rows for a real card, each as a test of its own, so that one's failure costs no other.

A missed target is a finding, which the row shows. The benchmark itself fails if a side is not what it
claims to be.
"""

import sys

import pytest

from real import findings
from support import ROOT

sys.path.append(str(ROOT))

from benchmarks import card
from benchmarks.figures import HEADER
from benchmarks.rig import Options, Rig

pytestmark = pytest.mark.real


def keep(figures):
    """Writes each row as it comes, and returns their values."""
    values = []
    for figure in figures:
        print(figure.row())
        if folder := findings.folder():
            with (folder / "speed.txt").open("a") as table:
                print(*[HEADER] * (table.tell() == 0), figure.row(), sep="\n", file=table)
        values.append(figure.value)
    return values


def test_cost_of_a_training_step(box, allocator):
    (ratio,) = keep(card.training_step(Rig(box, Options()), allocator))
    assert ratio > 0


def test_pooled_pair_against_the_drivers(box):
    drivers_microseconds, ratio = keep(card.pooled_pair(Rig(box, Options())))
    assert drivers_microseconds > 0 and ratio > 0
