"""The room that ballast leaves for a call with no size."""

import pytest

from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from support import GiB, MiB

UNUSED = 8 * GiB - 256 * MiB


@pytest.fixture
def runner(world):
    runner = world.run("8GiB", hold=True)
    world.stranger(8 * GiB)
    return runner


@pytest.fixture
def job(runner):
    job = runner.start()
    assert job.context()
    return job


def ask(world, process, size_bytes):
    """Returns the list that the kind of the answer will be in."""
    answers = []
    follow = world._answer
    ticket = object()
    world._answer = lambda step: answers.append(type(step)) if step.ticket is ticket else follow(step)
    world.feed(on.WantRoom(ticket, process.member, world.uuid(0), size_bytes))
    world.flush()
    return answers


def free_bytes(world):
    return world.card_free_bytes(world.uuid(0))


def test_room_stays_free_until_it_is_given_up_and_only_what_was_taken_is_missing_then(world, job):
    assert ask(world, job, 64 * MiB) == [do.Allow]
    world.advance(5)
    assert free_bytes(world) == 64 * MiB
    assert job.load_module(40 * MiB) and free_bytes(world) == 24 * MiB
    assert ask(world, job, 0) == [do.Allow] and free_bytes(world) == 0
    assert job.alloc(UNUSED - 40 * MiB)


def test_each_process_has_room_of_its_own_beside_what_is_granted(world, job):
    worker = job.child()
    assert worker.context()
    ask(world, job, 64 * MiB)
    ask(world, worker, 16 * MiB)
    assert job.alloc(GiB) and free_bytes(world) == 80 * MiB


def test_process_is_told_when_the_ballast_has_no_more(world, job):
    assert ask(world, job, UNUSED - 2 * MiB) == [do.Allow]
    assert ask(world, job, 2**63) == [do.Deny] and free_bytes(world) == UNUSED


@pytest.mark.parametrize("end", ["kill", "hang_up"])
def test_room_ends_with_its_process_or_its_link(world, job, end):
    worker = job.child()
    assert worker.context()
    ask(world, worker, GiB)
    getattr(worker, end)()
    world.advance(2)
    assert free_bytes(world) == 0


def test_hung_holder_has_nothing_to_give_and_the_dead_get_no_answer(world, job):
    worker = job.child()
    assert worker.context()
    world.holder_hangs = True
    answers, unheard = ask(world, job, 16 * MiB), ask(world, worker, 16 * MiB)
    worker.kill()
    world.advance(9)
    assert answers == []
    world.advance(2)
    assert (answers, unheard) == ([do.Deny], [])


def test_job_without_ballast_has_no_room_and_a_stranger_is_refused(world):
    job = world.job("4GiB")
    assert ask(world, job, MiB) == [do.Deny]
    job.kill()
    assert ask(world, job, MiB) == [do.Refuse]
