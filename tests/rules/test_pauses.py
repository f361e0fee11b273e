"""Calls that wait for a resize or for room, and who is asked to give back."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.process import WAITING
from support.model.server import Neighbour
from support.model.sharer import Sharer

CONTEXT = 256 * MiB


def borrower(world, *blocks, limit="14GiB", **variables):
    """One that has stopped growing."""
    job = world.job(limit, *blocks, request="1GiB", **variables)
    world.advance(3)
    return job


def patient(world, *blocks, **variables):
    return borrower(world, *blocks, on_limit="wait", **variables)


def submit(world, limit="12GiB", request="2GiB", user="user0", **fields):
    booked = world.ask(say.Book(say.Reserve("token", "sweep", limit=limit)), user)
    return world.run(limit, user, request=request, id=str(booked.first_id), **fields)


def started(runner, *blocks):
    command = runner.start()
    assert command.context(runner.indexes[0]) is True
    for size in blocks:
        assert command.alloc(size, runner.indexes[0]) is True
    runner.world.advance(3)
    return command


def displaced(world, **variables):
    """A job that had 8.25 GiB and has 2.25 GiB, and the neighbour that came meanwhile."""
    job = borrower(world, 2 * GiB, 6 * GiB, **variables)
    job.free(6 * GiB)
    return job, world.job("12GiB", name="large")


# At the limit.


def test_call_at_the_limit_says_so_and_goes_on_after_a_resize_under_another_broker(world):
    job = world.job("4GiB", 3 * GiB, on_limit="wait")
    assert job.alloc(2 * GiB) is WAITING
    reason = "waiting for a resize: 2.0 GiB on GPU 0 would take it to 5.2 GiB, past its 4.0 GiB limit"
    cure = "It goes on after: gpuquota resize train --limit 6GiB"
    assert job.heard == [f'gpuquota: job "train" is {reason}.\n          {cure}']
    world.advance(601)
    assert len(job.heard) == 2 and (world.only_job().state, world.only_job().reason) == ("running", reason)
    assert world.ask(say.Why("train")).lines[1:3] == ["It has waited 10m01s.", cure]
    world.restart()
    world.reconnect()
    world.ask(say.Resize("train", "5GiB"))
    assert job.result is WAITING
    world.ask(say.Resize("train", "6GiB"))
    assert job.result is True and "goes on" in job.heard[-1] and world.only_job().denials == 0


@pytest.mark.parametrize(("wait", "seconds"), [("0", 0), ("5s", 5)])
def test_wait_bounds_it_and_the_record_has_what_was_wanted(world, wait, seconds):
    job = world.job("4GiB", 3 * GiB, on_limit="wait", wait=wait)
    assert job.alloc(2 * GiB) == (WAITING if seconds else False)
    world.advance(seconds + 0.1)
    assert job.result is False and ("It waited 5s" in job.heard[-1]) == bool(seconds)
    job.kill()
    assert (world.history[0].denials, world.history[0].gpus[0].wanted_bytes) == (1, 5 * GiB + CONTEXT)


def test_call_that_no_resize_could_serve_and_an_old_shims_call_do_not_wait(make_world):
    world = make_world(config='[users.user1]\nquota = "6GiB"')
    job, bound = (world.job("4GiB", on_limit="wait", user=user) for user in ("user0", "user1"))
    assert job.alloc(16 * GiB) is False and bound.alloc(6 * GiB) is False
    job.can_wait = False
    assert job.alloc(4 * GiB) is False


def test_workers_context_waits_until_a_sibling_frees(world):
    job = world.job("4GiB", 3840 * MiB, on_limit="wait")
    worker = job.child()
    assert worker.context() is WAITING and "a context of 256 MiB" in worker.heard[0]
    job.free(3840 * MiB)
    world.advance(1)
    assert worker.result is True


def test_stopped_job_that_handles_its_signal_gets_its_call_back(world):
    job = world.job("1GiB", on_limit="wait")
    world.ignores_signals = True
    job.alloc(GiB)
    world.send(say.Stop("train", 10.0))
    world.advance(0.9)
    assert job.result is WAITING
    world.advance(0.2)
    assert job.result is False and world.only_job().denials == 0


def test_ballast_keeps_the_request_of_a_job_that_waits_and_then_gives_way(world):
    job = started(world.run("4GiB", hold=True, options={"on_limit": "wait"}), GiB)
    assert job.alloc(3 * GiB) is WAITING
    world.ask(say.Resize("run", "4352MiB"))
    assert job.result is True and world.used_bytes(world.uuid(0)) == 4352 * MiB


# For room.


def test_job_waits_for_what_it_had_and_is_first_when_the_neighbour_ends(world):
    job, large = displaced(world)
    queued = world.run("12GiB")
    assert job.alloc(3 * GiB) is WAITING and not job.heard
    world.advance(1.1)
    assert (
        'waiting to borrow 3.0 GiB on GPU 0: GPU 0 has 1.8 GiB available (held by job "large"' in job.heard[0]
    )
    assert "has been refused nothing" not in "".join(world.ask(say.Why("train")).lines)
    large.kill()
    assert job.result is True and not queued.admitted
    assert job.alloc(3 * GiB) is True
    world.advance(50)
    assert not job.pressures
    world.advance(11)
    assert job.pressures


def test_rest_of_what_it_had_is_kept_from_the_queue_for_a_moment(world):
    job, large = displaced(world)
    job.alloc(2 * GiB)
    queued = world.run("10GiB", name="queued")
    large.kill()
    assert job.result is True and 'job "train" (user0) is taking back' in world.only_job("queued").reason
    world.advance(5.1)
    assert queued.admitted


@pytest.mark.parametrize(("size", "result"), [(7 * GiB, WAITING), (7 * GiB + 100 * MiB, False)])
def test_job_waits_for_an_eighth_more_than_it_had_and_no_more(world, size, result):
    job, _ = displaced(world)
    assert job.alloc(size) == result


def test_job_that_has_lost_nothing_is_refused_and_told_how_to_start(world):
    world.job("8GiB")
    job = borrower(world, 7 * GiB)
    job.free(7 * GiB)
    assert job.alloc(7 * GiB + 800 * MiB) is False
    assert job.heard[0].endswith("If it has ended, start it with --request 9GiB, or --on-limit wait.")


def test_what_is_freed_goes_to_the_queue_if_that_can_use_it_and_else_back_to_the_job(world):
    job = borrower(world, GiB, 11 * GiB)
    queued = world.run("8GiB")
    world.advance(3)
    job.free(GiB)
    assert job.alloc(GiB) is True and not queued.admitted
    world.advance(6)
    job.free(11 * GiB)
    assert job.alloc(11 * GiB) is WAITING and queued.admitted


def test_job_that_has_given_back_leaves_it_while_another_is_still_giving(world):
    quick, slow = borrower(world, 6 * GiB), borrower(world, 6 * GiB)
    queued = world.run("12GiB")
    quick.free(6 * GiB)
    assert quick.alloc(6 * GiB) is WAITING
    slow.free(6 * GiB)
    world.advance(0.5)
    assert queued.admitted and quick.result is WAITING


def test_later_job_starts_only_if_it_fits_beside_the_one_that_waits(world):
    world.job("4GiB")
    job, _ = patient(world), world.job("2GiB")
    assert job.alloc(13 * GiB) is WAITING
    assert world.run("2GiB").admitted and not world.run("1GiB", name="late").admitted
    assert 'job "train" (user0) waits to borrow, and goes first' in world.only_job("late").reason


def test_call_waits_for_its_quota_and_keeps_only_its_own_users_jobs_out(make_world):
    world = make_world([16 * GiB] * 2, '[defaults]\nquota = "12GiB"')
    first, job = world.job("6GiB", index=1), patient(world)
    assert job.alloc(10 * GiB) is WAITING
    assert not world.run("4GiB").admitted and world.run("4GiB", "user1").admitted
    world.advance(2)
    assert "7.0 GiB of a 12.0 GiB quota" in job.heard[0]
    first.kill()
    assert job.result is True


def test_call_that_waits_asks_a_notebook_but_not_another_batch_job(world):
    batch, notebook, job = patient(world, 5 * GiB), borrower(world, 5 * GiB), patient(world, wait="1s")
    assert job.alloc(8 * GiB) is WAITING and notebook.pressures and not batch.pressures
    world.advance(1.5)
    notebook.free(5 * GiB)
    world.advance(0.2)
    assert job.result is True


def test_waiting_for_room_is_not_idleness(make_world):
    world = make_world(config='[idle]\nafter = "20s"\naction = "stop"')
    job, large = displaced(world)
    job.busy, large.busy = False, True
    job.alloc(6 * GiB)
    for _ in range(30):
        world.advance(1)
    assert job.alive


def test_lowered_limit_ends_a_wait_for_room(world):
    job, _ = displaced(world)
    job.alloc(6 * GiB)
    world.ask(say.Resize("train", "4GiB"))
    assert job.result is False and "Raise it" in job.heard[-1]


# Never deadlock.


@pytest.mark.parametrize("level", ["normal", "low"])
def test_youngest_or_a_low_job_is_refused_when_all_wait(world, level):
    old, young = patient(world, 5 * GiB, priority=level), patient(world, 5 * GiB)
    world.job("1GiB")  # it will end, but that would not be enough
    assert young.alloc(7 * GiB) is WAITING
    old.alloc(7 * GiB)
    victim, other = (old, young) if level == "low" else (young, old)
    assert (victim.result, other.result) == (False, WAITING) and "the youngest" in victim.heard[-1]
    victim.kill()
    assert other.result is True


def test_nobody_is_refused_while_one_job_can_still_finish(world):
    first, second, running = patient(world, 4 * GiB), patient(world, 4 * GiB), world.job("6GiB")
    assert (first.alloc(9 * GiB), second.alloc(5 * GiB)) == (WAITING, WAITING)
    running.kill()
    assert (first.result, second.result) == (WAITING, True)
    second.kill()
    assert first.result is True


def test_shared_buffer_of_waiting_jobs_and_a_reservation_are_not_waited_for(make_world):
    world = make_world(config='[reservations.chat]\nuser = "user1"\ndevice = 0\nrequest = "4GiB"')
    sharer = Sharer(world, "user2")
    sharer.connect()
    sharer.want("weights", 2 * GiB, True, 0, keep=True)
    assert patient(world).alloc(10 * GiB) is False


def test_holder_that_cannot_leave_is_not_waited_for(world):
    job = patient(world, limit="16GiB")
    world.start_holder(CONTEXT, can_leave=False)
    assert job.alloc(16 * GiB - CONTEXT) is False
    world.start_holder(0)


def test_call_waits_for_an_unmanaged_program(world):
    other, job = Neighbour(world), patient(world)
    assert other.grab(8 * GiB, world.uuid(0))
    world.advance(1)
    assert job.alloc(12 * GiB) is WAITING
    other.kill()
    world.advance(1)
    assert job.result is True


def test_jobs_that_grow_together_do_so_one_after_another(world):
    jobs = [world.job("12GiB", request="1GiB", on_limit="wait") for _ in range(3)]
    left, said = dict.fromkeys(jobs, 10), []
    for _ in range(200):
        for job in [job for job in left if not job.calls]:
            assert job.result is True
            left[job] -= 1
            job.alloc(GiB) if left[job] >= 0 else (left.pop(job), job.kill())
        world.advance(0.3)
        said += [job.reason for job in world.status().jobs]
    assert not left and [record.denials for record in world.history] == [0] * 3
    assert "waiting to borrow 1.0 GiB on GPU 0: another job goes first" in said


# Submitted jobs, and low ones.


def test_submitted_job_waits_to_borrow_but_not_at_its_limit(world):
    job, large = started(submit(world)), world.job("12GiB")
    assert job.alloc(12 * GiB) is False and job.alloc(7 * GiB) is WAITING
    large.kill()
    assert job.result is True


def test_sweep_leaves_room_for_its_jobs_to_borrow_and_does_not_ask_them_for_it(world):
    sweep = [submit(world) for _ in range(6)]
    assert [runner.admitted for runner in sweep] == [True] * 4 + [False] * 2
    assert "8.0 GiB is kept for 4 submitted jobs to borrow" in world.status().jobs[4].reason
    assert submit(world, "max", None, wait_seconds=0).admitted


def test_next_of_a_sweep_has_nobody_asked_but_another_users_job_does(world):
    job = started(submit(world, "max"), 15 * GiB)
    own = submit(world)
    assert not job.pressures
    own.release()
    submit(world, user="user1")
    assert job.pressures


def test_low_call_keeps_nobody_out_asks_nobody_and_is_served_last(world):
    large, notebook = world.job("8GiB"), borrower(world, 3 * GiB)
    low, normal = patient(world, priority="low"), patient(world)
    assert low.alloc(5 * GiB) is WAITING and not notebook.pressures
    small = world.run("2GiB")
    assert small.admitted and normal.alloc(7 * GiB) is WAITING
    small.release()
    assert not world.run("1GiB", options={"priority": "low"}).admitted
    large.kill()
    assert (low.result, normal.result) == (WAITING, True)


def test_low_job_borrows_nothing_while_another_waits_to(world):
    low, _, normal = borrower(world, priority="low"), world.job("8GiB"), patient(world)
    assert normal.alloc(10 * GiB) is WAITING
    assert low.alloc(GiB) is False and "its priority is low" in low.heard[0]


def test_low_call_leaves_room_to_the_queue_unless_that_needs_it_to_finish(world):
    running, low = world.job("8GiB"), patient(world, priority="low")
    queued = world.run("12GiB")
    assert low.alloc(2 * GiB) is WAITING
    running.kill()
    assert queued.admitted and low.result is True
    world.advance(6)
    queued.release()
    world.run("16GiB")
    assert low.alloc(2 * GiB) is True


# Who is asked.


def servers(world, count=3, **fields):
    return [started(world.run("8GiB", request="1GiB", **fields), 4 * GiB) for _ in range(count)]


@pytest.mark.parametrize("how", ["call", "queue", "buffer"])
def test_one_borrower_with_a_command_is_asked_and_waited_for(world, how):
    jobs = servers(world, gives_back=True)
    if how == "call":
        (asker := borrower(world)).alloc(5 * GiB)
    elif how == "queue":
        asker = world.run("5GiB", wait_seconds=0)
    else:
        (asker := Sharer(world, "user2")).connect()
        asker.want("weights", 5 * GiB, True, 0)
    world.advance(14)
    (asked,) = (job for job in jobs if job.pressures)
    asked.free(4 * GiB)
    world.advance(0.5)
    assert asker.admitted if how == "queue" else asker.uses if how == "buffer" else asker.result is True
    assert world.kinds().count("pressure") == 1


def test_next_borrower_is_asked_when_one_has_had_its_time(world):
    jobs = servers(world)
    world.run("5GiB")
    world.feed(on.Relieving(jobs[0].member, world.uuid(0), True))
    world.feed(on.Relieving("nobody", world.uuid(0), True))
    world.advance(5)
    world.feed(on.Relieving(jobs[0].member, world.uuid(0), False))
    for count in (1, 2, 2, 3):
        assert sum(bool(job.pressures) for job in jobs) == count
        world.advance(1.1)


@pytest.mark.parametrize(
    ("size", "levels", "asked"),
    [
        ("3GiB", "normal normal normal", [0]),
        ("6GiB", "normal normal normal", [1]),
        ("9GiB", "normal normal normal", [0, 2]),
        ("3GiB", "normal normal low", [2]),
        ("14GiB", "normal normal normal", []),
    ],
)
def test_fewest_and_smallest_are_asked_low_ones_first_and_none_in_vain(world, size, levels, asked):
    blocks = (3 * GiB - CONTEXT, 5 * GiB - CONTEXT, 6 * GiB - CONTEXT)
    jobs = [borrower(world, block, priority=each) for block, each in zip(blocks, levels.split(), strict=True)]
    world.run(size)
    assert [number for number, job in enumerate(jobs) if job.pressures] == asked
