"""A process's overhead, from NVML's figure and its row. Sizes are in MiB, and a context takes 256."""

import pytest

from gpuquota.quota.rules.overhead import Charging, Gauge, Usage, overhead_of, without_imports

# 100 of direct blocks, 50 that NVML leaves out, 512 of slabs, and 1024 more whose holder has died.
USAGE = Usage(used_bytes=1686, slab_bytes=512, unseen_bytes=50, pooled_bytes=1536, imported_bytes=0)


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(
    ("figure", "charging"),
    [(356, (False, False)), (868, (True, False)), (1892, (True, True))],
)
def test_overhead_is_the_context_whomever_nvml_charges_for_slabs(figure, charging, is_known):
    assert overhead_of(figure, USAGE, Charging(*charging) if is_known else Charging(), 256) == 256


@pytest.mark.parametrize(("paid", "expected"), [(1024, 256), (512, 768), (0, 1280)])
def test_imported_memory_is_charged_as_far_as_nobody_else_pays(paid, expected):
    assert without_imports(1280, 1024, [(paid, 256)], 256, paid) == expected


def test_imported_memory_that_nvml_has_left_out_is_not_taken_off():
    assert without_imports(300, 1024, [(1024, 256)], 0, 1024) == 300


def test_imported_memory_that_nvml_shows_for_nobody_hides_no_module():
    assert without_imports(264, 1024, [(1024, 256)], 256, 0) == 264


@pytest.mark.parametrize(
    ("figure", "expected"),
    [(256 + 928 - 22, 256), (256 + 224, 256), (256 + 928 + 24, 280)],
    ids=["a block in flight", "some of the slabs", "a module"],
)
def test_overhead_rises_only_by_what_no_import_can_explain(figure, expected):
    assert without_imports(figure, 928, [(544, 256), (384, 256)], 256, 928) == expected


@pytest.fixture
def gauge():
    gauge = Gauge()
    gauge.set_contexts(1)
    gauge.accept(256, created=True)
    return gauge


def test_first_context_is_the_least_that_a_process_can_cost_until_it_has_none(gauge):
    gauge.set_contexts(1)
    assert (gauge.overhead_bytes, gauge.least_bytes) == (256, 256)
    gauge.set_contexts(2)
    gauge.accept(600, created=True)
    gauge.resume(400)
    assert gauge.least_bytes == 256
    gauge.set_contexts(0)
    assert (gauge.overhead_bytes, gauge.least_bytes) == (None, 0)
    gauge.resume(400)
    gauge.set_contexts(1)
    assert gauge.least_bytes == 400


@pytest.mark.parametrize(
    ("looks", "expected"),
    [([300], 256), ([300, 300], 300), ([300, 400], 300), ([300, 200], 256), ([300, 256, 300], 256)],
)
def test_unasked_look_corrects_the_figure_only_when_the_next_bears_it_out(gauge, looks, expected):
    confirmed = [gauge.confirms(look) for look in looks]
    assert (gauge.overhead_bytes, any(confirmed)) == (expected, expected != 256)
    assert gauge.is_in_doubt == (expected == 256)
