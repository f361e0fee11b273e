"""An allocator that asks for less and less is told once."""

import pytest

from gpuquota.quota import messages as say
from support import GiB


def test_shrinking_tries_are_all_counted_and_only_the_first_is_told(world):
    job = world.job("4GiB")
    assert [job.alloc(size * GiB) for size in (64, 32, 32, 16, 8, 4, 2)] == [False] * 6 + [True]
    assert len(job.heard) == 1 and "was refused 64.0 GiB" in job.heard[0]
    assert world.only_job().denials == 6


@pytest.mark.parametrize(
    "between",
    [
        lambda world, job: job.alloc(GiB),
        lambda world, job: job.free(GiB),
        lambda world, job: world.advance(1.1),
        lambda world, job: world.ask(say.Resize("train", "3GiB")),
    ],
    ids=["a block", "a free", "a pause", "a new limit"],
)
def test_smaller_request_is_told_if_it_is_not_the_next_try(world, between):
    job = world.job("4GiB", GiB)
    assert not job.alloc(8 * GiB)
    between(world, job)
    assert not job.alloc(6 * GiB)
    assert len(job.heard) == 2 and "was refused 6.0 GiB" in job.heard[1]


def test_larger_request_and_another_process_are_told(world):
    job = world.job("4GiB")
    worker = job.child()
    assert worker.context()
    assert not any([job.alloc(6 * GiB), job.alloc(8 * GiB), worker.alloc(5 * GiB)])
    assert (len(job.heard), len(worker.heard)) == (2, 1)
