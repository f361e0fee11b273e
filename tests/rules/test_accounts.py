"""Submitted jobs' ids, learned limits, users' defaults, and what counts for a user."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import replay
from gpuquota.quota.rules.jobs import needs
from support import GiB, MiB
from support.model.world import EPOCH


def book(world, limit="4GiB", user="user0", **fields):
    return world.ask(say.Book(say.Reserve("token", "sweep", limit), **fields), user)


def test_booked_ids_go_to_no_other_job_also_after_a_restart(world):
    assert (book(world, count=40).first_id, book(world, above=100).first_id) == (1, 101)
    world.restart()
    assert book(world, count=0).first_id == 102
    assert [world.run("1GiB", **fields).final.job.id for fields in ({}, {"id": "7"})] == ["102", "7"]
    assert [job.submitted for job in world.status().jobs] == [False, True]


def test_booking_refuses_what_could_never_run_and_takes_no_id(make_world):
    world = make_world(config='[users.user1]\nquota = "6GiB"')
    assert "can never fit" in book(world, "17GiB").message
    assert book(world, "7GiB", "user1").error == "QuotaExceeded"
    assert "at most" in book(world, count=10**9).message
    assert "not a job's id" in book(world, above=10**15).message
    assert "not a job's id" in world.run("1GiB", id="x").final.message
    replies = [book(world, user=user) for user in ("user0", "user1")]
    assert [(each.first_id, each.most_limit_bytes) for each in replies] == [(1, 16 * GiB), (2, 6 * GiB)]
    assert not world.status().jobs


def test_attempts_share_an_id_but_two_running_jobs_never_do(world):
    first = world.run("1GiB", id="5", submitted_at=EPOCH + world.now - 60)
    assert world.run("1GiB", "user1", id="5").final.job.id == "6"
    assert first.release(1).record.waited_seconds == pytest.approx(60, abs=1)
    assert world.run("1GiB", id="5").final.job.id == "5"


def test_submitted_job_that_only_keeps_its_grant_is_in_history(world):
    holder = world.run("8GiB", id="5")
    world.advance(3600)
    holder.kill()
    assert [round(record.gib_hours) for record in world.history] == [8]


def test_stopping_the_waiting_leaves_those_that_run(world):
    running, waiting = world.run("16GiB").start(), world.run("4GiB")
    assert world.ask(say.StopWaiting(all=True)).jobs == ["2"]
    assert running.alive and "stopped by user0 while it waited" in waiting.final.message
    assert world.ask(say.StopWaiting("1")).jobs == []


def attempt(world, *blocks, status=0, user="user0", command="python train.py", **fields):
    """Runs under `auto`, and returns the limit and the request that it had."""
    runner = world.run("auto", user, command=command, **fields)
    (share,) = runner.final.job.gpus
    process = runner.start()
    process.context()
    for size in blocks:
        process.alloc(size)
    world.advance(0)
    process.kill()
    runner.release(status)
    return share.limit_bytes // MiB, share.request_bytes // MiB


MEASURED = 16384, 1024


def test_auto_borrows_at_first_and_then_has_what_that_users_command_needed(world):
    assert attempt(world, 4864 * MiB) == MEASURED
    limit, request = attempt(world, 4864 * MiB)
    assert 5120 < limit == request <= 5632
    assert attempt(world, user="user1") == attempt(world, command="python train.py --large") == MEASURED


def test_auto_is_never_below_two_gib_or_the_request_nor_above_the_card(world):
    attempt(world, 100 * MiB)
    assert attempt(world) == (2048, 2048)
    assert attempt(world, request="3GiB") == (3072, 3072)
    attempt(world, 16000 * MiB, command="large")
    assert attempt(world, command="large") == (16384, 16384)
    world.configure('[defaults]\nquota = "8GiB"')
    assert attempt(world, command="large") == MEASURED


def test_auto_learns_no_limit_from_a_run_that_failed_and_measures_again_after_a_denial(world):
    attempt(world, status=1)
    assert attempt(world, 4 * GiB) == MEASURED
    for _ in range(4):
        assert attempt(world, status=1)[0] > 4352
    attempt(world, 8 * GiB, status=1)
    assert attempt(world) == MEASURED


def test_auto_follows_the_last_three_runs(world):
    attempt(world, 8 * GiB)
    assert [attempt(world)[0] > 8192 for _ in range(4)] == [True, True, True, False]


def test_history_teaches_a_new_broker_sizes_and_ids(world):
    attempt(world, 4 * GiB)
    world.restart(lose_store=True)
    world.feed(on.Remember(world.history))
    assert 4352 < attempt(world)[0] < 5120
    assert [record.id for record in world.history] == ["1", "2"]


def test_only_so_many_commands_are_remembered_and_none_in_words(world, monkeypatch):
    monkeypatch.setattr(needs, "KEPT_COMMANDS", 2)
    for command in ("first", "second", "train --token=secret"):
        attempt(world, command=command)
    assert b"secret" not in replay._dump(world.rules.ledger, [])
    assert [attempt(world, command=command) for command in ("second", "first")] == [(2048, 2048), MEASURED]


def test_users_have_their_own_defaults_and_a_default_request_stops_no_smaller_job(make_world):
    world = make_world(config='[defaults]\nlimit = "4GiB"\n[users.user1]\nlimit = "8GiB"\nrequest = "2GiB"')
    shares = [
        world.run(limit, user).final.job.gpus[0]
        for limit, user in [(None, "user0"), (None, "user1"), ("1GiB", "user1")]
    ]
    assert [(each.limit_bytes // GiB, each.request_bytes // GiB) for each in shares] == [
        (4, 4),
        (8, 2),
        (1, 1),
    ]
    assert world.ask(say.GetQuota(), "user1").user.defaults == {"limit": "8GiB", "request": "2GiB"}


def test_unmanaged_memory_counts_in_its_users_quota_and_history(make_world):
    world = make_world([80 * GiB], config='[defaults]\nquota = "24GiB"')
    notebook = world.stranger(22 * GiB, user="user1")
    large = world.run("23GiB", "user1")
    assert "22.0 GiB of it by unmanaged processes" in large.replies[0].message
    for _ in range(5):
        small = world.run("2GiB", "user1")
        assert small.admitted, "it keeps nobody out"
        small.release()
    assert world.run("24GiB").admitted
    world.advance(3600)
    user = world.ask(say.GetQuota(), "user1").user
    assert user.quotas == [say.QuotaStatus("user", "user1", 24 * GiB, 22 * GiB, 0, 0, 22 * GiB)]
    assert (user.running_jobs, user.waiting_jobs) == (0, 1)

    notebook.kill()
    world.advance(1)
    assert large.admitted
    record = world.history[-1]
    assert (record.unmanaged, record.user, record.gpus[0].peak_bytes) == (True, "user1", 22 * GiB)
    assert record.gib_hours == pytest.approx(22, 0.001)


@pytest.mark.parametrize(("held_bytes", "starts"), [(256 * MiB, True), (2 * GiB, False)])
def test_program_with_only_a_context_can_reserve_its_whole_quota(make_world, held_bytes, starts):
    world = make_world(config='[defaults]\nquota = "8GiB"')
    program = world.stranger(held_bytes)
    reply = world.ask(say.Reserve("token", "api", "8GiB"), program)
    assert isinstance(reply, say.Reserved) == starts
    world.ask(say.Release("token"), program)


def test_desktop_counts_for_nobody(make_world):
    world = make_world(config='[defaults]\nquota = "8GiB"')
    desktop = on.Seen(77, 200 * MiB, None, 1, 1000, "user0", ("Xorg",), computes=False)
    world.feed(on.Sampled(world.uuid(0), world.now, 16 * GiB - 200 * MiB, [desktop]))
    assert world.ask(say.GetQuota()).user.quotas[0].used_bytes == 0


def test_first_run_under_auto_is_not_crashed_by_a_job_that_queues(world):
    process = world.run("auto", command="python train.py").start()
    assert process.context() is True and process.alloc(2 * GiB) is True
    world.run("16GiB", "user1")
    process.alloc(GiB)
    world.advance(20)
    assert process.result is True


def test_passing_unmanaged_process_leaves_no_history(world):
    passing = world.stranger(GiB)
    world.advance(0)
    passing.kill()
    world.advance(5)
    assert not world.history


def test_group_quota_shows_all_members_use_under_a_new_config_too(world):
    world.run("2GiB", "user2")
    world.job("8GiB", 2816 * MiB, user="user3", request="1GiB")
    world.stranger(GiB, user="user3")
    world.advance(0)
    world.configure('[defaults]\nquota = "9GiB"\n[groups.students]\nquota = "12GiB"')
    assert world.ask(say.GetQuota(), "user2").user.quotas == [
        say.QuotaStatus("user", "user2", 9 * GiB, 2 * GiB, 2 * GiB, 0, 0),
        say.QuotaStatus("group", "students", 12 * GiB, 6 * GiB, 5 * GiB, 0, GiB),
    ]


def test_running_records_show_commands_to_their_owners_and_admins_alone(world):
    world.run("12GiB", command="train --key=1")
    world.run("12GiB")
    world.stranger(GiB, user="user1")
    world.advance(0)
    world.advance(1800)
    seen = {user: world.ask(say.GetRunning(), user).jobs for user in ("user0", "user1", "root")}
    assert [(record.running, round(record.gib_hours, 2)) for record in seen["root"]] == [
        (True, 6),
        (True, 0.5),
    ]
    shown = {user: [bool(record.command) for record in records] for user, records in seen.items()}
    assert shown == {"user0": [True, False], "user1": [False, True], "root": [True, True]}
