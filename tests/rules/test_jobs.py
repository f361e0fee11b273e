"""Which processes make a job, who may do what to it, and how it ends."""

import json

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.jobs import joining, lifecycle, members
from gpuquota.quota.rules.requests import dispatch
from gpuquota.quota.tree import default_name, mark_of
from support import GiB, MiB
from support.model.process import WAITING, Process


def test_children_join_unless_their_limit_is_another_size(world):
    root = world.job("4GiB")
    same, lost, other, twin = (root.child(limit=limit) for limit in ("4096m", None, "2GiB", "2GiB"))
    grandchild = other.child()
    assert all(process.context() for process in (same, lost, other, twin, grandchild))
    assert root.job == same.job == lost.job and other.job == grandchild.job
    assert len({root.job, other.job, twin.job}) == 3


def test_token_joins_no_other_users_job(world):
    job = world.job("4GiB")
    other = Process(world, "user1", resume=job.job, **job.variables)
    assert other.context() and other.job != job.job


def test_process_scope_gives_each_a_limit_and_uses_what_run_reserved(world):
    first = world.run("6GiB", scope="process", allocator="auto").start(scope="process")
    second = first.child()
    assert first.context() and second.context() and first.job != second.job
    assert world.available() == 4 * GiB


def test_process_with_no_limit_gets_the_default_or_a_warning(make_world):
    job = Process(make_world(config='[defaults]\nlimit = "4GiB"'), "user0", allocator="pool")
    assert job.context() and job.free_bytes() == 3840 * MiB and not job.heard
    assert job.world.only_job().name == "train"
    job = Process(make_world(), "user0", allocator="pool")
    assert job.context() and "no limit is set" in job.heard[0]


@pytest.mark.parametrize(
    "variables",
    [{"limit": ""}, {"request": "2"}, {"wait": "soon"}, {"allocator": "x"}, {"scope": "x"}, {"job": "\x1b"}],
)
def test_bad_variable_is_named(world, variables):
    job = Process(world, "user0", **{"limit": "1GiB"} | variables)
    assert job.context() is False and f"GPUQUOTA_{next(iter(variables)).upper()}" in job.heard[0]
    assert world.rules.idle


@pytest.mark.parametrize(
    ("variables", "outcome", "expected"),
    [
        ({}, "untested", True),
        ({}, "failed", False),
        ({"gpus": 2}, "passed", False),
        ({"ranked": 1}, "passed", False),
        ({"allocator": "direct"}, "passed", False),
        ({"allocator": "pool", "gpus": 2}, "passed", True),
        ({"allocator": "pool"}, "failed", None),
    ],
)
def test_who_gets_pools(world, variables, outcome, expected):
    world.feed(on.SelfTested(world.uuid(0), outcome, "the importer crashed"))
    job = world.process("1GiB", **variables)
    if expected is None:
        assert job.open() is False and "the importer crashed" in job.heard[0]
    else:
        assert job.open() and job.pool is expected


def test_buffers_count_against_their_job_and_the_callers_context_does_not(world):
    runner = world.run("4GiB", runs_command=False)
    caller = Process(world, "user0", role="buffers", job=runner.request.token)
    caller.overhead[world.uuid(0)] = 256 * MiB  # of its own making
    assert caller.alloc(4 * GiB) and caller.alloc(1) is False
    caller.hang_up()
    assert world.ask(say.GetUsage(runner.request.token)).job.gpus[0].used_bytes == 4 * GiB
    caller.free(4 * GiB)
    world.feed(on.Disconnected(caller.member))
    runner.release()
    assert world.rules.idle


def test_usage_is_of_the_callers_own_job(world):
    job = world.job("4GiB", GiB)
    assert world.ask(say.GetUsage(), job).job.gpus[0].used_bytes == 1280 * MiB
    assert world.ask(say.GetUsage(job.variables["job"]), "user1").error == "NoSuchJob"
    assert world.ask(say.Subscribe()).error == "InvalidValue"
    assert "refused nothing" in world.ask(say.Why("train")).lines[-1]


def test_status_for_metrics_has_nobodys_arguments(world):
    world.job("4GiB", GiB)
    (job,) = world.rules.status().jobs
    assert (job.name, job.command, job.gpus[0].used_bytes) == ("train", None, 1280 * MiB)


def test_run_keeps_its_grant_to_the_end_and_leaves_a_record(world):
    runner = world.run("4GiB")
    command = runner.start()
    assert command.context() and command.alloc(GiB) and command.end_context()
    world.advance(1800)
    assert world.available() == 12 * GiB
    command.kill()
    record = runner.release(3).record
    assert (record.exit_status, record.gpus[0].peak_bytes) == (3, 1280 * MiB)
    assert record.gib_hours == pytest.approx(2, 0.001) and world.history == [record]
    assert runner.release().record is None


def test_reservation_is_its_own_processs(world):
    runner = world.run("4GiB")
    token = runner.request.token
    assert [
        world.ask(body).error for body in (runner.request, say.Release(token), say.Started(token, 5))
    ] == [
        "NotPermitted",
        "NotPermitted",
        "NoSuchJob",
    ]
    assert world.ask(say.Started(token, 5), runner) == say.Done()
    waiting = world.run("16GiB")
    again = world.send(waiting.request, waiting)
    runner.release()
    assert "sent again" in waiting.final.message and isinstance(again[-1], say.Reserved)


def test_orphans_stay_charged_until_they_are_stopped(world):
    parent = world.process("4GiB")
    child = parent.child()
    assert child.context() and child.alloc(3 * GiB)
    parent.kill()
    status = world.only_job()
    assert (status.state, status.gpus[0].used_bytes) == ("orphaned", 3328 * MiB)
    assert world.ask(say.Stop("train")) == say.Stopped(["1"], [])
    assert world.available() == 16 * GiB and world.history[0].stopped_by == "user0"


def test_stop_spares_run_and_reports_what_has_not_ended(world):
    runner, waiting = world.run("16GiB"), world.run("16GiB")
    assert "Give an id: 1, 2" in world.ask(say.Stop("run")).message and not world.terminations
    replies = world.send(say.Stop("run", 1.0, all=True))
    assert "stopped by user0 while it waited" in waiting.final.message
    command = runner.start()  # too late
    world.advance(6.1)
    assert replies == [say.Stopped(["1", "2"], ["1"])] and runner.alive and not command.alive
    for body in (say.Stop(), say.Stop("1", -1.0)):
        assert world.ask(body).error == "InvalidValue"
    assert world.ask(say.Stop(all=True), "user4") == say.Stopped([], [])


def test_only_owner_and_admins_act_on_a_job_or_see_its_arguments(make_world):
    world = make_world(config='admins = ["user1"]')
    world.job("4GiB", name="\x1b[2J")
    world.stranger(GiB, user="user0")
    for body in (say.Resize("1", "1GiB"), say.Reclaim("1"), say.Stop("1")):
        assert world.ask(body, "user2").error == "NotPermitted"
    assert world.ask(say.Why("\x1b[2J"), "user2").error == "NoSuchJob"
    assert world.ask(say.Why("\x1b[2J")).lines[0].startswith(r'job "\x1b[2J"')
    seen = {user: repr(world.status(user)) for user in ("user0", "user1", "user2")}
    assert {user: text.count("secret") for user, text in seen.items()} == {"user0": 2, "user1": 2, "user2": 0}
    assert world.status("user2").unmanaged[0].command == "python" and "secret" not in repr(world.events)
    assert world.ask(say.Resize("1", "1GiB"), "user1").job.gpus[0].limit_bytes == GiB


def test_one_users_flood_is_refused_and_others_are_served(world, monkeypatch):
    monkeypatch.setattr(lifecycle, "MAX_JOBS_PER_USER", 2)
    monkeypatch.setattr(joining, "MAX_MEMBERS_PER_USER", 2)
    monkeypatch.setattr(dispatch, "MAX_PENDING_PER_USER", 2)
    monkeypatch.setattr(members, "MAX_DEMANDS_PER_MEMBER", 1)
    job, waiting = world.job("8GiB"), world.process("9GiB")
    assert waiting.context() == WAITING
    assert "the most allowed" in world.run("1GiB").final.message
    assert (extra := job.child()).context() is False and "the most allowed" in extra.heard[0]
    (refusal,) = world.rules.handle(on.WantContext(0, waiting.member, world.uuid(0)), world.now)
    assert isinstance(refusal, do.Refuse)
    assert [world.ask(say.Reclaim("1")) for _ in range(3)][-1].error == "NotPermitted"
    assert world.run("1GiB", user="user1").admitted and world.status("user1")


def test_gpus_that_a_job_only_asked_about_are_not_listed(make_world):
    world = make_world([16 * GiB] * 3)
    job = world.process("4GiB")
    assert job.open(0) and job.open(2) and job.context(1)
    assert [gpu.index for gpu in world.only_job().gpus] == [1]
    job.kill()
    assert [gpu.index for gpu in world.history[0].gpus] == [1]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/bin/sweep.sh secret", "sweep"),
        ("python -X dev -um pkg.train secret", "pkg.train"),
        ("python --check-hash-based-pycs never --version -- a/b.py", "b"),
        ("python -c secret", "python"),
        ("python - secret", "python"),
        ("python -u", "python"),
        ("bash jobs/train.sh secret", "train"),
        ("env TOKEN=secret python eval.py secret", "eval"),
        ("env -u secret python eval.py", "env"),
        ("bash -c secret", "bash"),
        ("bash", "bash"),
        ("", "job"),
    ],
)
def test_default_name_never_comes_from_a_programs_arguments(command, name):
    assert default_name(command.split()) == name


def test_child_with_a_smaller_limit_drops_a_request_that_is_above_it(world):
    root = world.job("8GiB", request="3GiB")
    small, large = root.child(limit="2GiB"), root.child(limit="4GiB")
    assert small.context() is True and large.context() is True
    requests = [job["gpus"][0]["request_bytes"] for job in world.rules.status()["jobs"]]
    assert requests == [3 * GiB, 2 * GiB, 3 * GiB]


def test_reports_read_as_their_json_does():
    broker = say.BrokerStatus(40, "0.1.0")
    assert dict(broker) == {"pid": 40, "version": "0.1.0", "warnings": []}
    with pytest.raises(KeyError):
        broker["keys"]


def test_mark_of_a_fork_tells_tokens_apart_and_fits_a_resource_limit():
    marks = {mark_of(token) for token in ("slurm-1", "slurm-2", "0" * 32, "f" * 128, "\udcff")}
    assert len(marks) == 5 and all(1 << 62 <= mark < 1 << 63 for mark in marks)


def test_broker_that_may_not_signal_leaves_that_to_the_owner_and_tells_nobody_else_the_token(make_world):
    world = make_world(config='admins = ["user1"]')
    world.feed(on.HostFound(64 * GiB, only_uid=999))
    job, _ = world.job("16GiB"), world.run("16GiB")
    assert "only user0 or root can stop job 1" in world.ask(say.Stop("1"), "user1").message
    assert world.ask(say.Stop("2"), "user1") == say.Stopped(["2"], [])  # it only waits
    world.terminations.clear()
    (order,) = map(json.loads, world.ask(say.Stop("1")).orders)
    assert (order["processes"], order["token"]) == ([list(job.identity)], job.variables["job"])
    assert not world.terminations


def test_jobs_id_is_known_by_its_key(world):
    job = world.job("4GiB")
    assert [world.rules.job_id(key) for key in (job.job, "none")] == ["1", None]
