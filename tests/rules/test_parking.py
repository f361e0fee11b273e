"""Who is parked, for whom, and when it has its room again."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.bounds import MAX_PENDING_PER_USER
from gpuquota.quota.rules.inputs import HOST
from support import GiB, MiB
from support.model.dozing import dozer, parked, states, why
from support.model.process import WAITING
from support.model.server import Neighbour
from support.model.sharer import Sharer

CONTEXT = 256 * MiB


def test_idle_job_stays_until_someone_needs_its_room(world):
    notebook = dozer(world, "notebook", "15GiB", 14 * GiB)
    world.advance(100)
    assert world.run("1GiB", name="small").admitted and notebook.gate.parks == 0
    assert world.run("8GiB", "user1", name="train").admitted
    job = world.only_job("notebook")
    assert (job.state, job.parks, job.idle_seconds, job.park_after_seconds) == ("parked", 1, 100, 10)
    assert (job.gpus[0].used_bytes, job.gpus[0].parked_bytes) == (0, 14 * GiB + CONTEXT)
    assert job.reason == "parked, with 14.2 GiB in host memory, until its next GPU call"
    assert world.status().host_parked_bytes == 14 * GiB + CONTEXT and world.available() == 7 * GiB
    assert notebook.heard == [
        'gpuquota: job "notebook" is parked for job "train" (user1), with 14.2 GiB in host memory. '
        "Its next GPU call wakes it."
    ]


def test_job_is_parked_only_after_its_time_and_a_call_starts_that_anew(world):
    notebook = dozer(world, "notebook", "15GiB")
    train = world.run("8GiB")
    world.advance(9)
    notebook.gate.launch()
    notebook.gate.rest()
    world.advance(9.9)
    assert not train.admitted
    assert 'job "notebook" (user0) may be parked once idle for 10s.' in world.ask(say.Why("run")).lines
    assert "It may be parked after 10s with no GPU call." in why(world, notebook)
    world.advance(0.2)
    assert train.admitted


def test_call_waits_for_room_and_goes_ahead_of_jobs_that_have_not_started(world):
    notebook = parked(world, "notebook", "12GiB", wait="0")
    train, later = world.run("10GiB", name="train"), world.run("10GiB", "user1", name="later")
    world.advance(5)
    assert not notebook.gate.launch()
    world.advance(3600)
    assert world.only_job("notebook").reason.startswith("parked, and waiting for 12.0 GiB on GPU 0")
    assert "is parked, and waiting for 12.0 GiB" in notebook.heard[-1]
    assert "is number 1 of 2 in the queue" in why(world, notebook)
    assert not world.run("5GiB", name="filler").admitted
    train.release()
    assert notebook.gate.stage == "running" and not later.admitted
    assert world.only_job("notebook").gpus[0].used_bytes == 5 * GiB + CONTEXT
    assert notebook.alloc(6 * GiB) is True
    notebook.kill()
    (record,) = (each for each in world.history if each.name == "notebook")
    assert (record.parks, round(record.parked_seconds)) == (1, 3605) and record.gib_hours < 0.01


def test_ctrl_c_takes_a_parked_job_out_of_the_queue(world):
    notebook = parked(world, "notebook", "12GiB")
    train = world.run("10GiB")
    notebook.gate.launch()
    notebook.gate.rest()
    train.release()
    assert states(world) == {"notebook": "parked"}


def test_longest_idle_go_first_and_no_more_than_are_needed(world):
    for name, limit in (("oldest", "2GiB"), ("large", "8GiB"), ("recent", "6GiB")):
        dozer(world, name, limit, GiB)
        world.advance(20)
    assert world.run("7GiB", name="first").admitted
    assert [name for name, state in states(world).items() if state == "parked"] == ["large"]
    assert world.run("3GiB", name="second").admitted
    assert [name for name, state in states(world).items() if state == "parked"] == ["oldest", "large"]


def test_nobody_is_parked_if_that_would_not_be_enough(world):
    idle = dozer(world, "idle")
    world.job("8GiB", name="busy")
    train = world.run("12GiB")
    world.advance(100)
    assert not train.admitted and idle.gate.parks == 0


def test_job_that_may_not_wait_still_waits_for_a_park_and_for_nvml(world):
    world.lags = "for long"
    first, second = dozer(world, "first", "8GiB"), dozer(world, "second", "8GiB")
    world.advance(20)
    train = world.run("8GiB", wait_seconds=0)
    world.advance(5)
    assert not train.final and (first.gate.parks, second.gate.parks) == (1, 0)
    assert "jobs are being parked for it" in world.only_job("run").reason
    assert not first.gate.launch() and not world.status().unmanaged
    first.gate.lingers = False
    world.advance(1)
    assert train.admitted


def test_waking_job_parks_another_and_says_so_once_a_minute(world):
    first = parked(world, "first", "12GiB", park_after="0")
    second = dozer(world, "second", "12GiB", park_after="0")
    for caller, other in [(first, second), (second, first)] * 3:
        world.advance(0.01)
        assert caller.gate.launch() and other.gate.stage == "parked"
        caller.gate.rest()
    assert world.kinds().count("woken") == 6 and len(first.heard) == len(second.heard) == 1


def test_short_wait_for_a_neighbour_to_fall_idle_is_not_announced(world):
    first = parked(world, "first", "12GiB")
    dozer(world, "second", "12GiB", park_after="5s")
    assert not first.gate.launch()
    world.advance(5.1)
    assert first.gate.stage == "running" and "waiting" not in world.kinds()


def test_wake_that_must_wait_for_a_plain_job_lets_others_swap_and_is_first_afterwards(make_world):
    world = make_world([24 * GiB])
    large, first = parked(world, "large", "20GiB"), parked(world, "first", "9GiB")
    plain, second = world.job("8GiB", name="plain"), dozer(world, "second", "9GiB")
    assert not large.gate.launch() and not first.gate.launch()
    world.advance(11)
    assert (first.gate.stage, large.gate.stage) == ("running", "parked")
    plain.kill()
    second.gate.launch()
    world.advance(11)
    assert large.gate.restores == 1


def test_job_with_max_wakes_to_the_guarantee_that_it_had(world):
    job = parked(world, "all", "max", 2 * GiB)
    other = world.run("8GiB")
    assert not job.gate.launch()
    other.release()
    assert world.only_job().gpus[0].request_bytes == 16 * GiB and job.alloc(13 * GiB) is True


def test_job_wakes_with_what_a_lowered_quota_leaves_it(world):
    job = parked(world, "model", "12GiB", 2 * GiB)
    world.configure('[defaults]\nquota = "8GiB"')
    assert job.gate.launch() and job.alloc(5 * GiB) is True and job.alloc(GiB) is False
    world.configure("")
    assert world.available() == 4 * GiB


def test_busy_low_job_steps_aside_for_a_normal_one_and_goes_on_afterwards(world):
    low = dozer(world, "low", "12GiB", park_after="1h", priority="low")
    low.gate.launch()
    other_low = world.run("8GiB", "user2", name="other", options={"priority": "low"})
    assert low.gate.parks == 0
    urgent = world.run("12GiB", "user1")
    assert urgent.admitted and not low.gate.launch()
    world.advance(7200)
    urgent.release()
    assert low.gate.stage == "running" and not other_low.admitted


def test_busy_jobs_take_turns_of_three_times_their_transfers(world):
    first = dozer(world, "first", "12GiB", park_after="2s")
    first.gate.launch()
    second = world.process("12GiB", name="second", park_after="2s")
    assert second.context() is WAITING
    first.gate.hangs_in = "leaving"
    world.advance(2.01)
    assert first.gate.stage == "leaving"
    world.advance(4)
    first.gate.hangs_in = None
    world.flush()
    assert second.result is True and not first.gate.launch()
    world.advance(2.01)
    assert first.gate.stage == "running" and not second.gate.launch()
    world.advance(11.9)
    assert first.gate.stage == "running"
    world.advance(0.2)
    assert (first.gate.stage, second.gate.stage) == ("parked", "running")


@pytest.mark.parametrize(
    "fields",
    [{}, {"options": {"park_after": "1s", "priority": "low"}}, {"options": {"park_after": "1s"}, "id": "7"}],
)
def test_busy_job_gives_no_turn_to_a_plain_a_lower_or_a_submitted_job(world, fields):
    busy = dozer(world, "busy", "12GiB", park_after="1s")
    busy.gate.launch()
    other = world.run("12GiB", **fields)
    world.advance(100)
    assert not other.final and busy.gate.parks == 0


def test_idle_policy_lets_new_jobs_be_parked_but_never_busy_ones(make_world):
    world = make_world(config='[idle]\nafter = "1m"\naction = "park"')
    first = dozer(world, "first", "12GiB", park_after=None)
    first.busy = False
    assert first.pool is False
    world.advance(1)
    world.advance(61)
    assert first.heard[-1].endswith("and may be parked.")
    second = world.job("12GiB", name="second")
    assert not first.gate.launch()
    world.advance(3600)
    assert second.gate.parks == 0


def test_idle_policy_spares_reserved_and_held_jobs_and_a_dry_run_spares_all(make_world):
    policy = '[idle]\nafter = "1m"\naction = "park"\n'
    world = make_world(config=policy + '[reservations.chat]\nuser = "user0"\ndevice = 0\nrequest = "2GiB"')
    world.job("2GiB", name="chat")
    world.run("2GiB", hold=True)
    world.configure(policy + "dry_run = true")
    job = world.job("2GiB")
    job.busy = False
    world.advance(1)
    world.advance(61)
    assert [each.park_after_seconds for each in world.status().jobs] == [None] * 3
    assert job.heard[-1].endswith("and could be parked (dry run).")


def test_reserved_room_is_not_cleared_for_another_job(make_world):
    world = make_world(config='[reservations.chat]\nuser = "user0"\ndevice = 0\nrequest = "6GiB"')
    chat = dozer(world, "chat")
    world.job("6GiB")
    other = world.run("6GiB")
    world.advance(100)
    assert not other.admitted and chat.gate.parks == 0


def test_call_that_borrows_has_an_idle_job_parked(world):
    notebook = dozer(world, "notebook", "12GiB")
    borrower = world.job("16GiB", request="1GiB")
    assert borrower.alloc(8 * GiB) is False
    world.advance(20)
    notebook.gate.hangs_in = "leaving"
    assert borrower.alloc(8 * GiB) is WAITING
    assert 'job "notebook" (user0) is being parked for job "train" (user0).' in why(world, borrower)
    notebook.gate.hangs_in = None
    world.flush()
    assert borrower.result is True and notebook.gate.stage == "parked"


def test_borrower_is_asked_before_anyone_is_parked_and_has_its_loan_back_when_it_wakes(world):
    borrower = dozer(world, "borrower", "16GiB", 12 * GiB, request="1GiB")
    world.advance(20)
    train = world.run("8GiB")
    world.advance(1.9)
    assert borrower.pressures and borrower.gate.parks == 0
    world.advance(0.2)
    assert train.admitted and not borrower.gate.launch()
    train.release()
    assert borrower.gate.stage == "running" and world.only_job().gpus[0].used_bytes == 12 * GiB + CONTEXT


def test_low_borrower_whose_call_waits_steps_aside_and_gets_its_block_later(world):
    low = dozer(world, "low", "16GiB", 8 * GiB, "1h", request="1GiB", priority="low", on_limit="wait")
    other = world.job("6GiB", name="other")
    assert low.alloc(4 * GiB) is WAITING
    urgent = world.run("8GiB", "user1")
    world.advance(3)
    assert urgent.admitted and low.result is WAITING
    urgent.release()
    other.kill()
    assert low.result is True and low.gate.restores == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_when_all_wait_one_is_parked_and_nobody_is_refused(world, restarts):
    old = dozer(world, "old", "16GiB", 7 * GiB, "1h", request="1GiB", on_limit="wait")
    world.advance(3)
    young = world.job("16GiB", 7 * GiB, name="young", request="1GiB", on_limit="wait")
    old.gate.hangs_in = "leaving"
    assert old.alloc(5 * GiB) is WAITING and young.alloc(5 * GiB) is WAITING
    if restarts:
        world.restart()
        world.reconnect()
    old.gate.hangs_in = None
    world.advance(1)
    assert young.result is True and states(world)["old"] == "parked"
    young.kill()
    assert old.result is True and "denied" not in world.kinds()


def test_quota_is_made_room_in_from_any_card(make_world):
    world = make_world([16 * GiB] * 2, '[defaults]\nquota = "10GiB"')
    stranger, own = dozer(world, "stranger", user="user1"), dozer(world, "own")
    world.advance(20)
    assert world.run("6GiB", devices=["1"]).admitted
    assert (stranger.gate.parks, own.gate.parks) == (0, 1)


def test_job_of_two_processes_and_two_cards_leaves_and_returns_whole(make_world):
    world = make_world([16 * GiB] * 2)
    runner = world.run("12GiB", gpus=2, options={"park_after": "1s"})
    ranks = [runner.start(), runner.start()]
    for index, rank in enumerate(ranks):
        assert rank.context(index) and rank.alloc(8 * GiB, index)
    ranks[0].gate.rest()
    other = world.run("10GiB", "user1", name="other")
    world.advance(60)
    assert not other.admitted
    ranks[1].gate.rest()
    world.advance(1.1)
    assert other.admitted and world.card_free_bytes(world.uuid(0)) == world.card_free_bytes(world.uuid(1))
    assert "parked" in [reply.kind for reply in runner.replies if isinstance(reply, say.Event)]
    assert not ranks[0].gate.launch() and not ranks[1].gate.launch()
    other.release()
    assert [rank.gate.restores for rank in ranks] == [1, 1]


def test_promise_that_was_never_used_is_parked_and_a_first_context_wakes_it(world):
    runner = world.run("12GiB", options={"park_after": "1s"})
    other = world.run("12GiB", "user1", name="other")
    world.advance(9)
    assert not other.admitted
    world.advance(2)
    assert other.admitted
    command = runner.start()
    assert command.context() is WAITING
    world.advance(2)
    assert "parked, and waiting" in command.heard[-1]
    other.release()
    assert command.result is True and states(world) == {"run": "running"}


def test_new_process_keeps_its_place_when_the_parked_one_dies(world):
    parent = parked(world, "job", "12GiB")
    other, child = world.run("12GiB", "user1", name="other"), parent.child()
    assert child.context() is WAITING
    parent.kill()
    other.release()
    assert child.result is True and states(world) == {"job": "orphaned"}


def test_park_and_wake_are_answered_when_they_are_done(world):
    job = dozer(world, "model", "12GiB", park_after="1h")
    world.lags = True
    answers = world.send(say.Park("model"))
    assert job.gate.stage == "parked" and not answers
    world.advance(0.1)
    assert answers[0].job.state == world.ask(say.Park("model")).job.state == "parked"
    assert 'job "model" is parked, with 5.2 GiB in host memory' in why(world, job)
    other = world.run("12GiB", "user1")
    first = world.send(say.Wake("model"))
    second = world.send(say.Wake("model"))
    assert "parked, and waiting" in first[0].message and "parked, and waiting" in second[0].message
    other.release()
    assert first[-1].job.state == second[-1].job.state == world.ask(say.Wake("model")).job.state == "running"
    assert job.gate.parks == 1


def test_park_needs_consent_the_right_and_memory(world):
    world.job("12GiB", name="plain")
    assert "Start it with --park-after" in world.ask(say.Park("plain")).message
    assert world.ask(say.Wake("plain")).job.state == "running"
    waiting = world.process("12GiB", name="late", park_after="1s")
    waiting.context()
    assert world.ask(say.Park(waiting.job_id), "user1").error == "NotPermitted"
    assert world.ask(say.Park("late")).message.endswith("it has no GPU memory")


def test_callers_that_have_gone_are_bounded_and_the_rest_hear_of_the_end(world):
    job = parked(world, "model", "12GiB")
    world.run("12GiB", "user1")
    callers = [world.send(say.Wake("model")) for _ in range(MAX_PENDING_PER_USER + 1)]
    assert "too many requests" in callers[0][-1].message
    assert world.ask(say.Stop("model")).remaining == [] and not job.alive
    assert callers[-1][-1].message == 'job "model" has ended'


def test_parked_job_is_not_resized_past_its_card(make_world):
    world = make_world([8 * GiB, 16 * GiB])
    job = parked(world)
    assert "can never fit" in world.ask(say.Resize("model", "12GiB")).message
    assert world.ask(say.Resize("model", "7GiB")).job.state == "parked"
    assert job.gate.launch() and job.alloc(GiB) is True


def _share(world):
    sharer = Sharer(world, "user0")
    sharer.variables["job"] = world.processes[0].variables["job"]
    sharer.connect()
    sharer.want("weights", GiB, False)


def _own_buffers(world):
    heap = world.processes[0].child()
    heap.role = "buffers"
    assert heap.context() is True


def _uncapped(world):
    Neighbour(world, "user0", world.processes[0]).grab(MiB, world.uuid(0))
    world.advance(1)


def _older_shim(world):
    child = world.processes[0].child()
    child.can_wait = False
    child.context()


def _managed(world):
    world.processes[0].gate.obstacle = "it has managed\x1b memory"
    world.processes[0].gate.rest()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (_share, "it has a shared buffer"),
        (_own_buffers, "it has buffers of the Python API"),
        (_uncapped, "is uncapped"),
        (_older_shim, "was not started for parking"),
        (_managed, "it has managed"),
        (lambda world: world.processes[0].spill(GiB, HOST), "it has spilled memory"),
        (lambda world: world.processes[0].hang_up(), "is not connected"),
        (lambda world: setattr(world, "host_problem", "the host has too little"), "the host has too little"),
        (
            lambda world: world.configure('[spill]\nhost = "5GiB"'),
            "5.0 GiB of the 5.0 GiB host budget is left",
        ),
        (lambda world: world.configure('[defaults]\nquota = "5GiB"'), "more than its quota"),
        (lambda world: world.stranger(5 * GiB), "12.0 GiB to wake, more than jobs can have of GPU 0"),
    ],
)
def test_whatever_is_in_doubt_is_refused_with_its_reason_and_runs_on(world, spoil, reason):
    job = dozer(world, "model", "12GiB", spill="host:1GiB")
    spoil(world)
    assert reason in world.ask(say.Park("model")).message
    status = world.only_job("model")
    assert reason in status.park_refusal and reason in status.reason and "\x1b" not in status.reason
    assert "cannot be parked: " in why(world, job) and status.state == "running"
    assert job.gate.launch() and job.gate.parks == 0 and world.kinds().count("not_parked") == 1


def test_waiting_job_is_told_why_another_is_not_parked_and_gets_in_once_it_can_be(world):
    job = dozer(world, "model", "12GiB")
    _managed(world)
    train = world.run("12GiB")
    world.advance(100)
    assert any("cannot be parked: it has managed" in line for line in world.ask(say.Why("run")).lines)
    job.gate.obstacle = ""
    job.gate.report()
    world.flush()
    assert train.admitted and world.kinds().count("not_parked") == 1


def test_job_with_hold_or_on_a_card_that_is_not_plain_is_refused(make_world):
    world = make_world([16 * GiB] * 2, traits={1: ["mps"]})
    world.run("2GiB", name="held", hold=True, options={"park_after": "1s"})
    world.job("2GiB", index=1, park_after="1s")
    assert (
        "--hold" in world.ask(say.Park("held")).message
        and "under MPS" in world.ask(say.Park("train")).message
    )
    assert [(gpu.parking, bool(gpu.parking_detail)) for gpu in world.status().gpus] == [
        ("passed", False),
        ("untested", True),
    ]


def test_parked_and_spilled_memory_share_the_hosts_budget(make_world):
    world = make_world(config='[spill]\nhost = "8GiB"')
    first, second = dozer(world, "first"), dozer(world, "second")
    world.advance(20)
    whole = world.run("16GiB")
    assert not whole.admitted and first.gate.parks == second.gate.parks == 0
    whole.release()
    assert world.run("8GiB", name="half").admitted
    spiller = world.job("1GiB", spill="host:4GiB")
    assert spiller.spill(3 * GiB, HOST) is False and spiller.spill(2 * GiB, HOST) is True
    assert not world.run("4GiB", name="more").admitted
    assert "host budget is left" in world.only_job("second").reason
