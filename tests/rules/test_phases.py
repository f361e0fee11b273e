"""A job's phases, and an owner that is no process."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules.invariants import BrokenInvariant
from gpuquota.quota.rules.jobs import lifecycle
from gpuquota.quota.rules.state import phases
from gpuquota.quota.rules.state.phases import Change, Phase
from support import GiB
from support.model.process import WAITING


@pytest.fixture
def lives(monkeypatch):
    """The phases that each job has been through, by its name."""
    seen, change = {}, lifecycle._change

    def noted(job, what):
        change(job, what)
        if (life := seen.setdefault(job.name, [])) == [] or life[-1] != job.phase.name:
            life.append(job.phase.name)

    monkeypatch.setattr(lifecycle, "_change", noted)
    return seen


def test_job_waits_runs_is_orphaned_waits_as_an_orphan_and_ends(world, lives):
    blocker = world.job("16GiB", name="blocker")
    root = world.process("4GiB")
    assert root.context() == WAITING
    blocker.kill()
    worker = root.child()
    assert worker.open()
    root.kill()
    blocker = world.job("16GiB", name="second")
    assert worker.context() == WAITING and world.only_job("train").state == "waiting"
    blocker.kill()
    assert world.only_job().state == "orphaned"
    worker.kill()
    assert lives["train"] == [
        "RUNNING",
        "WAITING",
        "RUNNING",
        "ORPHANED",
        "ORPHAN_WAITING",
        "ORPHANED",
        "ENDED",
    ]


def test_job_with_no_root_drains_between_its_processes(world, lives):
    first = world.job("4GiB", GiB, job="container", job_pid=None)
    first.kill(pinned=True)
    assert world.only_job().state == "orphaned"
    world.job("4GiB", job="container", job_pid=None)
    assert world.only_job().state == "running"
    admission = ["RUNNING", "WAITING", "RUNNING"]
    assert lives["train"] == [*admission, "DRAINING", *admission]


def test_every_phase_can_be_reached_and_can_end_and_has_a_state():
    edges = {(old, new) for moves in phases.TRANSITIONS.values() for old, new in moves.items()}

    def reached(start):
        found = {start}
        for _ in Phase:
            found |= {new for old, new in edges if old in found}
        return found

    assert reached(Phase.NEW) == set(Phase) and all(Phase.ENDED in reached(phase) for phase in Phase)
    assert phases.TRANSITIONS.keys() == set(Change)
    assert phases.STATES.keys() == set(Phase) - {Phase.NEW, Phase.ENDED}


def test_change_that_the_table_lacks_is_a_fault():
    with pytest.raises(AssertionError, match="END cannot happen to a job that is WAITING"):
        phases.after(Phase.WAITING, Change.END)


def test_forgotten_change_breaks_an_invariant(make_world, monkeypatch):
    world, change = make_world(), lifecycle._change
    world.job("16GiB")
    with (
        monkeypatch.context() as patch,
        pytest.raises(BrokenInvariant, match="waits while it is in the queue"),
    ):
        patch.setattr(lifecycle, "_change", lambda job, what: what is Change.QUEUE or change(job, what))
        world.run("4GiB")
    world.restart()


def test_detached_job_outlives_its_sender_and_the_broker_until_its_user_releases_it(world):
    blocker, sender = world.job("16GiB", name="blocker"), world.run("8GiB", detached=True)
    token = sender.request.token
    sender.kill()
    world.restart()
    assert world.only_job("run").state == "waiting"
    blocker.kill()
    world.advance(60)
    assert (world.only_job().state, world.available()) == ("running", 8 * GiB)

    heir = world.run("8GiB", detached=True, token=token)
    assert heir.final.job.id == "2"
    command = heir.start()
    heir.kill()
    assert command.context() and command.alloc(7 * GiB) and world.only_job().state == "running"
    command.kill()
    assert world.ask(say.Release(token), "user1") == say.Released(None)
    assert world.available() == 8 * GiB
    assert world.ask(say.Release(token, 3)).record.exit_status == 3
    assert world.status().jobs == []


def test_process_that_claims_a_waiting_job_hears_of_its_admission_and_the_last_one_is_told(world):
    blocker, first = world.job("16GiB"), world.run("8GiB", detached=True)
    second = world.run("8GiB", detached=True, token=first.request.token)
    third = world.run("8GiB", detached=True, token=first.request.token)
    blocker.kill()
    assert "sent again" in first.final.message and "sent again" in second.final.message and third.admitted
    assert world.run("8GiB", detached=True, token=first.request.token).admitted and third.admitted
    world.ask(say.Release(first.request.token))


def test_stop_ends_a_detached_job_since_nobody_else_need_ever_release_it(world):
    world.run("8GiB", detached=True).kill()
    assert world.ask(say.Stop("run")) == say.Stopped(["1"], [])
    assert world.available() == 16 * GiB
