"""Priorities, leave, time limits, and where jobs are placed."""

import datetime

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.errors import ConfigError
from support import GiB
from support.model.world import EPOCH, config_of

TODAY = datetime.date.fromtimestamp(EPOCH + 100)
LEAVE = f"[users.user1]\nhigh_until = {TODAY}"


def run(world, limit, level, user="user0", **fields):
    return world.run(limit, user, options={"priority": level}, **fields)


def order_of_admission(blocker, *waiting):
    order = []
    while blocker:
        blocker.release()
        blocker = next((each for each in waiting if each.admitted and not each.released), None)
        order += [waiting.index(blocker)] if blocker else []
    return order


def test_priority_orders_a_users_own_jobs(world):
    blocker = world.run("16GiB")
    waiting = [run(world, "16GiB", level) for level in ("low", "normal", "high", "normal", "high")]
    assert [job.priority for job in world.status().jobs[1:3]] == ["low", "normal"]
    assert order_of_admission(blocker, *waiting) == [2, 4, 1, 3, 0]


@pytest.mark.parametrize(("days_later", "order"), [(0, [1, 0]), (1, [0, 1])])
def test_high_passes_other_users_only_until_the_last_day_of_leave_ends(make_world, days_later, order):
    world = make_world(config=LEAVE)
    world.advance(days_later * 86400)
    blocker = world.run("16GiB")
    waiting = [world.run("16GiB", "user2"), run(world, "16GiB", "high", "user1", name="paper")]
    is_told = "only among user1's own jobs" in " ".join(world.ask(say.Why("paper"), "user1").lines)
    assert is_told == bool(days_later)
    assert world.ask(say.GetQuota(), "user1").user.high_until == (None if days_later else str(TODAY))
    assert order_of_admission(blocker, *waiting) == order


@pytest.mark.parametrize("day", ['"soon"', "2027-01-15T10:00:00", "5", "true"])
def test_leave_that_is_no_day_is_refused(day):
    with pytest.raises(ConfigError, match=r"users\.user1\.high_until: this must be a day"):
        config_of(f"[users.user1]\nhigh_until = {day}")


@pytest.mark.parametrize(("who", "order"), [("root", [1, 0]), ("user1", [0, 1])])
def test_an_admins_prioritize_gives_leave_which_outlasts_a_restart(world, who, order):
    blocker = world.run("16GiB")
    waiting = [world.run("16GiB", "user2"), world.run("16GiB", "user1")]
    assert world.ask(say.Prioritize("3", "high"), "user2").error == "NotPermitted"
    assert "not a priority" in world.ask(say.Prioritize("3", "top"), who).message
    reply = world.ask(say.Prioritize("3", "high"), who)
    assert (reply.job.priority, bool(reply.warnings)) == ("high", who != "root")
    world.restart()
    world.reconnect()
    assert order_of_admission(blocker, *waiting) == order


def test_no_later_job_fills_a_gap_that_may_delay_one_that_outranks_it(make_world):
    world = make_world(config=LEAVE)
    world.run("8GiB")
    run(world, "12GiB", "high", "user1")
    assert [world.run(size, "user2").admitted for size in ("6GiB", "4GiB")] == [False, True]


def test_low_takes_no_card_that_another_waits_for_even_where_it_fits(make_world):
    world = make_world([16 * GiB] * 2)
    blockers = [world.run("10GiB") for _ in range(2)]
    large, low = world.run("12GiB", "user1"), run(world, "1GiB", "low", "user2", name="filler")
    assert not low.admitted
    assert "Its priority is low" in " ".join(world.ask(say.Why("filler"), "user2").lines)
    blockers[1].release()
    assert large.admitted and low.admitted


def test_low_leaves_a_quota_alone_that_another_waits_for(make_world):
    world = make_world(config='[groups.students]\nquota = "8GiB"')
    world.run("6GiB", "user2")
    world.run("4GiB", "user2")
    assert [run(world, "1GiB", "low", user).admitted for user in ("user3", "user0")] == [False, True]


def test_waiting_low_job_keeps_nobody_out_and_stops_no_borrower(world):
    borrower = world.job("14GiB", 6 * GiB, request="1GiB")
    low = run(world, "12GiB", "low", "user1")
    assert borrower.alloc(GiB) is True
    for _ in range(20):
        later = world.run("6GiB", "user2")
        assert later.admitted
        later.release()
    assert not low.admitted and "pressure" not in world.kinds()


def test_low_job_that_is_first_by_its_reservation_bars_nobody_from_a_quota(make_world):
    reservation = '[reservations.chat]\nuser = "user2"\ndevice = 0\nrequest = "4GiB"'
    world = make_world(config=f'[groups.students]\nquota = "8GiB"\n{reservation}')
    world.run("6GiB", "user2")
    assert not run(world, "4GiB", "low", "user2", name="chat").admitted
    for _ in range(5):
        small = world.run("2GiB", "user3")
        assert small.admitted
        small.release()


def test_low_job_within_its_reservation_starts_though_another_waits(make_world):
    world = make_world(config='[reservations.chat]\nuser = "user1"\ndevice = 0\nrequest = "4GiB"')
    world.run("10GiB")
    world.run("10GiB")
    assert run(world, "4GiB", "low", "user1", name="chat").admitted


@pytest.mark.parametrize("user", ["user1", "user2"])
def test_endless_high_jobs_do_not_starve_a_normal_one(make_world, user):
    world = make_world(config=LEAVE)
    running = run(world, "16GiB", "high", "user1")
    normal, passed = world.run("16GiB", user), 0
    while not normal.admitted:
        following = run(world, "16GiB", "high", "user1")
        running.release()
        running, passed = following, passed + following.admitted
        assert passed <= 16
    assert passed == 16


def submit(world, limit, job_id, user="user0", **fields):
    return world.run(limit, user, id=str(job_id), **fields)


def test_high_jobs_do_not_starve_a_users_second_job_while_the_first_waits_for_another_card(make_world):
    world = make_world([16 * GiB] * 2, config=LEAVE)
    world.run("16GiB", devices=["0"])
    running = run(world, "16GiB", "high", "user1")
    _, second = (world.run("16GiB", "user2", devices=[index]) for index in "01")
    for _ in range(17):
        following = run(world, "16GiB", "high", "user1", devices=["1"])
        running.release()
        running = following
    assert second.admitted


def test_submitted_borrowers_that_fit_beside_a_waiting_job_only_by_their_requests_cannot_pass_for_ever(world):
    world.run("8GiB")
    world.run("10GiB", "user1")
    passed = []
    for job_id in range(100, 106):
        passed.append((borrower := submit(world, "8GiB", job_id, request="1GiB")).admitted)
        borrower.release()
    assert passed == [True] * 3 + [False] * 3


@pytest.mark.parametrize(("fields", "count"), [({"id": "51"}, 16 + 3), ({}, 3)])
def test_jobs_of_one_sweep_pass_each_other_until_one_is_overdue(world, fields, count):
    world.run("8GiB")
    submit(world, "12GiB", 50)
    passed = 0
    while (small := world.run("6GiB", **fields)).admitted:
        small.release()
        passed += 1
        assert passed <= count
    assert passed == count


def test_job_that_is_kept_out_for_borrowers_sake_does_not_stop_their_borrowing(make_world):
    world = make_world([24 * GiB])
    borrower = world.job("8GiB", user="user1", request="1GiB")
    sweep = [submit(world, "16GiB", job_id, request="4GiB") for job_id in range(100, 104)]
    assert [job.admitted for job in sweep] == [True, True, True, False]
    assert borrower.alloc(2 * GiB) is True


@pytest.mark.parametrize(("quota", "starts"), [("100GiB", True), ("24GiB", False)])
def test_low_takes_an_idle_card_unless_that_leaves_too_little_quota_for_another(make_world, quota, starts):
    world = make_world([16 * GiB] * 2, config=f'[groups.students]\nquota = "{quota}"')
    world.run("16GiB", devices=["0"])
    world.run("16GiB", "user2", devices=["0"])
    assert run(world, "10GiB", "low", "user3").admitted == starts


def test_time_limit_runs_from_admission_through_a_restart_and_the_job_is_told(world):
    blocker = world.run("16GiB")
    timed = world.run("4GiB", name="timed", options={"time_limit": "1h"})
    world.advance(7200)
    blocker.release()
    command = timed.start()
    world.advance(1800)
    world.restart()
    world.reconnect()
    world.advance(1799)
    assert command.alive and "of its time limit is left" in " ".join(world.ask(say.Why("timed")).lines)
    world.advance(2)
    assert not command.alive
    assert timed.replies[-1].message == 'job "timed" is being stopped by its time limit of 1h'
    assert timed.release(-15).record.stopped_by == "its time limit of 1h"


def test_job_with_no_owner_hears_of_its_time_limit_from_its_shim_before_the_signal(world):
    job = world.job("4GiB", time_limit="10s")
    world.ignores_signals = True
    world.advance(11)
    assert job.heard == ['gpuquota: job "train" is being stopped by its time limit of 10s.']
    (order,) = world.terminations
    assert order.delay_seconds > 0


def test_time_limit_signals_nobody_once_only_dead_memory_is_left(world):
    job = world.job("4GiB", GiB, time_limit="10s")
    job.kill(pinned=True)
    world.advance(11)
    assert world.status().jobs and not world.terminations


def test_time_limit_of_zero_is_refused(world):
    assert "above zero" in world.run("4GiB", options={"time_limit": "0"}).final.message


def test_idle_job_is_warned_once_before_it_is_stopped_and_again_after_new_work(make_world):
    world = make_world(config='[idle]\nafter = "1h"\naction = "stop"')
    job, world.ignores_signals = world.job("4GiB"), True
    for warnings in (1, 2):
        job.busy = True
        world.advance(0)
        job.busy = False
        for seconds in (2999, 2, 2):
            world.advance(seconds)
        assert len(job.heard) == warnings and "the idle policy will stop it in" in job.heard[-1]
    world.advance(600)
    assert job.heard[-1] == 'gpuquota: job "train" is being stopped by the idle policy.'


def test_jobs_spread_by_their_limits_while_nobody_waits(make_world):
    world = make_world([24 * GiB] * 2)
    assert [world.run("12GiB", request="2GiB").indexes for _ in range(4)] == [[0], [1], [0], [1]]
    world.run("20GiB", request="1GiB", devices=["0"])
    world.run("8GiB", devices=["1"])
    assert world.run("1GiB").indexes == [1], "card 0 has less promised, and more to come"


def test_jobs_pack_while_another_waits(make_world):
    world = make_world([16 * GiB] * 3)
    for index, size in enumerate(["16GiB", "4GiB", "10GiB"]):
        world.run(size, devices=[str(index)])
    assert world.run("1GiB").indexes == [1]
    world.run("8GiB", "user1", devices=["0"])
    assert world.run("1GiB").indexes == [2]
