"""A job that cannot be capped is told why, once, and gets no memory."""

import pytest

from support import SUCCESS, GiB, MiB, wait_until

pytestmark = pytest.mark.cardless


def refusal(job):
    """The one message of a puppet that tries to use the GPU, and must fail."""
    assert job.stderr == ""
    assert job.try_open() != SUCCESS
    assert job.try_alloc(MiB)[0] != SUCCESS
    assert job.stderr.count("gpuquota:") == 1, job.stderr
    assert "Traceback" not in job.stderr
    return job.stderr


@pytest.mark.parametrize("size", ["-1", "4X", "4096", "1,5GiB", "0", "nan GiB", "99999999999TiB", "5B"])
def test_bad_size_is_never_taken_for_no_limit(box, size):
    message = refusal(box.puppet(limit=size, context=False))
    assert size.rstrip("B") in message


@pytest.mark.parametrize(
    ("size", "expected"), [("4Gi", 4 * GiB), ("4gb", 4 * GiB), (" 4 GiB ", 4 * GiB), ("08GiB", 8 * GiB)]
)
def test_size_as_people_type_it(box, size, expected):
    assert box.puppet(limit=size).mem_info()[1] == expected


@pytest.mark.simulated
@pytest.mark.parametrize("cost_known", [False, True])
def test_limit_below_a_context_names_its_cost(box, cost_known):
    if cost_known:
        box.puppet(limit="1GiB").exit()
    message = refusal(box.puppet(limit="200MiB", context=False))
    assert "context" in message and "256" in message
    wait_until(lambda: box.used_bytes() == 0)


@pytest.mark.simulated
def test_limit_above_the_card_names_both_sizes(box):
    message = refusal(box.puppet(limit="20GiB", context=False))
    assert "20" in message and "16" in message


@pytest.mark.machine(gpus=[])
def test_machine_with_no_gpu(box):
    assert "GPU" in refusal(box.puppet(limit="1GiB", context=False))


def test_unreachable_broker_is_named(box):
    folder = box.folder / "missing"
    assert str(folder) in refusal(box.puppet(limit="1GiB", dir=folder, context=False))
    assert not folder.exists()
