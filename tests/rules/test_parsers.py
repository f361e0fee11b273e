"""The fuzz targets keep working."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import fuzzing


@pytest.mark.parametrize("name", fuzzing.TARGETS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_damaged_seed_is_served_or_refused(name, data):
    target = fuzzing.TARGETS[name]
    seed = data.draw(st.sampled_from(fuzzing.seeds(target)))
    at = data.draw(st.integers(0, len(seed)))
    target(seed[:at] + data.draw(st.binary(max_size=3)) + seed[at + data.draw(st.integers(0, 2)) :])
