"""The one test on a real card in which the broker's self-test runs."""

import pytest

from real.verdict import find_verdict


@pytest.mark.real
def test_card_passes_the_self_test(box):
    found = find_verdict(box)
    assert found["outcome"] == "passed", f"{found['detail']}. Later tests try the pools all the same"
