"""Parking never loses a job: not to a driver's fault, a neighbour, a kill or a broker's death."""

import signal

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.dozing import deliver_until, dozer, parked, states
from support.model.process import WAITING

STAGES = ["locking", "locked", "leaving", "parked", "returning"]


def bring_to(world, job, stage):
    """With messages left on their way. Returns the answers to `park`."""
    world.prompt = False
    answers = world.send(say.Park(job.job_id))
    deliver_until(world, lambda: job.gate.stage == ("parked" if stage == "returning" else stage))
    if stage == "returning":
        job.gate.launch()
        deliver_until(world, lambda: job.gate.stage == stage)
    return answers


def go_on(world):
    world.prompt = True
    world.flush()


@pytest.mark.parametrize("lose_store", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_next_broker_picks_a_job_up_in_any_stage(world, stage, lose_store):
    job = dozer(world, "model", "12GiB")
    bring_to(world, job, stage)
    world.restart(lose_store)
    world.reconnect()
    go_on(world)
    world.advance(1)
    (share,) = world.only_job().gpus
    held = (0, 5 * GiB + 256 * MiB) if stage in ("leaving", "parked") else (5 * GiB + 256 * MiB, 0)
    assert (share.used_bytes, share.parked_bytes) == held
    assert job.gate.launch() and job.alloc(6 * GiB) is True and states(world) == {"model": "running"}


def test_parked_memory_is_known_before_its_process_has_found_the_next_broker(world):
    job = parked(world, "model", "12GiB")
    world.restart()
    assert world.status().host_parked_bytes == 5 * GiB + 256 * MiB and world.available() == 16 * GiB
    answers = world.send(say.Wake("model"))
    world.advance(100)
    assert not answers and world.only_job().reason == "waking"
    world.reconnect()
    assert answers[0].job.state == "running" and job.gate.restores == 1


def test_park_waits_for_a_process_to_find_the_next_broker(world):
    dozer(world, "model")
    world.restart()
    answers = world.send(say.Park("model"))
    world.reconnect()
    assert answers[0].job.state == "parked"


def test_broker_with_no_store_restores_only_once_it_knows_every_card(make_world):
    world = make_world([16 * GiB] * 2, '[idle]\nafter = "1h"\naction = "park"')
    job = world.job("12GiB", 8 * GiB, name="model")
    assert job.context(1) and job.alloc(8 * GiB, 1)
    world.ask(say.Park("model"))
    world.configure("")
    world.restart(lose_store=True)
    other = world.job("12GiB", 10 * GiB, index=1, user="user1")
    job.gate.is_wanted, world.prompt = True, False
    job.reconnect()
    deliver_until(world, lambda: (job.member, world.uuid(0)) in world.rows)
    job.stopped = True
    go_on(world)
    assert job.gate.stage == "parked"
    job.stopped = False
    world.advance(5)
    assert job.gate.stage == "parked"
    other.kill()
    assert job.gate.stage == "running"


@pytest.mark.parametrize("first", [0, 1])
def test_run_finds_its_parked_job_again_after_a_lost_store(world, first):
    runner = world.run("12GiB", options={"park_after": "1s"})
    job = runner.start()
    assert job.context() and job.alloc(8 * GiB) and world.ask(say.Park("run")).job.state == "parked"
    world.restart(lose_store=True)
    other = world.run("12GiB", "user1", name="other")
    for process in [runner, job][:: 1 - 2 * first]:
        process.reconnect()
        world.flush()
    assert states(world)["run"] == "parked" and runner.final.job.state == "parked"
    other.release()
    assert job.gate.launch()


@pytest.mark.parametrize("stage", STAGES)
def test_kill_in_any_stage_leaks_nothing_and_blames_no_driver(world, stage):
    job = dozer(world, "model")
    bring_to(world, job, stage)
    job.kill()
    go_on(world)
    status = world.status()
    assert (status.jobs, status.host_parked_bytes, status.gpus[0].parking) == ([], 0, "passed")
    assert status.gpus[0].available_bytes == 16 * GiB


@pytest.mark.parametrize(
    ("status", "verdict"), [(-signal.SIGSEGV, "failed"), (139, "failed"), (-9, "passed")]
)
def test_crash_in_a_step_turns_parking_off(world, status, verdict):
    runner = world.run("6GiB", options={"park_after": "1s"})
    job = runner.start()
    job.context()
    job.gate.hangs_in = "locking"
    world.send(say.Park("run"))
    job.kill()
    runner.release(status)
    assert world.status().gpus[0].parking == verdict


def test_crash_long_after_a_worker_died_in_a_step_blames_no_driver(world):
    runner = world.run("6GiB", options={"park_after": "1s"})
    worker = runner.start().child()
    worker.context()
    worker.gate.hangs_in = "locking"
    world.send(say.Park("run"))
    worker.kill()
    world.advance(60)
    runner.release(134)
    assert world.status().gpus[0].parking == "passed"


def test_job_that_was_stopped_has_its_room_proved_again_and_gains_no_longer_turn(world):
    job = parked(world, "model", "12GiB", priority="low")
    job.stopped = True
    job.gate.launch()
    world.advance(3600)
    stranger = world.stranger(12 * GiB)
    job.stopped = False
    world.advance(1)
    assert (job.gate.stage, job.gate.restores) == ("parked", 0)
    stranger.kill()
    world.advance(1)
    assert job.gate.stage == "running"
    train = world.run("12GiB")
    world.advance(200)
    assert train.admitted


def test_crash_that_the_broker_sees_turns_parking_off(world):
    job = dozer(world, "model")
    bring_to(world, job, "returning")
    job.alive = False
    world.feed(on.Died(job.identity, signal.SIGABRT))
    assert "SIGABRT" in world.park_test[1]


@pytest.mark.parametrize("stage", ["locking", "leaving"])
def test_failed_step_leaves_the_job_running_and_turns_parking_off_for_all_cards(make_world, stage):
    world = make_world([16 * GiB] * 2)
    asleep, job = parked(world, "asleep"), dozer(world, "model")
    job.gate.fails_in = stage
    assert "runs on: parking is off on GPU 0" in world.ask(say.Park("model")).message
    assert job.gate.launch() and job.alloc(100 * MiB) is True and "parking is off" in job.heard[-1]
    assert [gpu.parking for gpu in world.status().gpus] == ["failed"] * 2
    assert world.park_test == ("failed", 'it failed for job "model" (user0): the driver gave an error')
    assert asleep.gate.launch()


def test_process_that_was_parked_comes_back_when_its_sibling_could_not_be(world):
    parent = dozer(world, "model", "12GiB")
    child = parent.child()
    assert child.context() and child.alloc(GiB)
    child.gate.fails_in = "leaving"
    assert isinstance(world.ask(say.Park("model")), say.Failure)
    assert (parent.gate.stage, parent.gate.restores, child.gate.stage) == ("running", 1, "running")
    assert parent.alloc(5 * GiB) is True


def test_failed_restore_is_never_tried_again_and_gives_its_room_back(world):
    jobs = [parked(world, "first"), parked(world, "second")]
    for job in jobs:
        job.gate.fails_in = "returning"
        assert "the driver has lost process" in world.ask(say.Wake(job.job_id)).message
    world.restart()
    world.reconnect()
    world.advance(100)
    assert [job.gate.restores for job in jobs] == [1, 1] and world.available() == 16 * GiB
    assert world.kinds().count("parking_off") == 1 and "woken" not in world.kinds()
    assert "parking is off already" in world.logs[0] and world.status().host_parked_bytes == 0


@pytest.mark.parametrize("stage", ["locking", "leaving"])
def test_job_that_hangs_is_passed_over(world, stage):
    hung, other = dozer(world, "hung", "8GiB"), dozer(world, "other", "8GiB")
    hung.gate.hangs_in = stage
    world.advance(20)
    train = world.run("8GiB")
    world.advance(45)
    assert not train.admitted
    world.advance(2)
    assert train.admitted and other.gate.parks == 1
    reason = "has not answered" if stage == "locking" else "the driver has not finished in time"
    assert reason in world.only_job("hung").reason and hung.gate.launch() == (stage == "locking")


def test_nvml_that_hangs_or_fails_calls_a_park_off_and_only_delays_a_wake(world):
    asleep, job = parked(world, "asleep"), dozer(world, "model")
    world.nvml_hangs = True
    answers = world.send(say.Park("model"))
    asleep.gate.launch()
    world.advance(50)
    assert "NVML has not answered" in answers[0].message and job.gate.launch()
    world.feed(on.SampleFailed(world.uuid(0), "it has fallen off the bus"))
    assert "GPU 0 cannot be read" in world.ask(say.Park("model")).message
    world.nvml_hangs = False
    world.advance(31)
    assert asleep.gate.stage == "running"


@pytest.mark.parametrize("cause", ["call", "wake", "stop", "context", "no need"])
def test_park_is_called_off_until_the_checkpoint(world, cause):
    job = dozer(world, "model", "12GiB")
    world.advance(20)
    world.prompt, world.ignores_signals = False, True
    train = world.run("12GiB", "user1")
    deliver_until(world, lambda: world.looks)
    weighing = world.looks.pop()
    child = job.child()
    acts = {
        "call": job.gate.launch,
        "wake": lambda: world.send(say.Wake("model")),
        "stop": lambda: world.send(say.Stop("model")),
        "context": child.context,
        "no need": train.kill,
    }
    acts[cause]()
    go_on(world)
    world.looks.append(weighing)
    world.flush()
    assert (job.gate.stage, job.gate.parks, train.admitted) == ("running", 0, False)


def test_job_that_is_asking_for_memory_is_not_parked(world):
    job = dozer(world, "model", "12GiB", park_after="0", on_limit="wait", priority="low")
    assert job.alloc(8 * GiB) is WAITING
    assert not world.run("12GiB").admitted
    assert "it is asking for GPU memory" in world.ask(say.Park("model")).message


def test_neighbour_that_takes_the_room_at_the_last_moment_only_delays_the_wake(world):
    job = parked(world, "model")
    world.prompt = False
    job.gate.launch()
    deliver_until(world, lambda: world.looks)
    stranger = world.stranger(12 * GiB)
    go_on(world)
    world.advance(100)
    assert job.gate.restores == 0 and "unmanaged processes 12.0 GiB" in world.only_job().reason
    stranger.kill()
    world.advance(1)
    assert job.gate.stage == "running"


def test_room_that_the_ledger_has_and_the_card_lacks_is_waited_for(make_world, monkeypatch):
    world = make_world(config='headroom = "1GiB"')
    job = parked(world, "model")
    world.start_holder(256 * MiB)

    def refuse(step):
        world.looks.remove(step)
        world.feed(on.RoomProved(step.job, step.number, "none"))

    with monkeypatch.context() as patch:
        patch.setattr(world, "_look_for", refuse)
        job.gate.launch()
        world.advance(60)
        assert world.only_job().reason == "waiting for room to wake: none" and not world.holders
        assert sum("waiting for room to wake" in line for line in job.heard) == 1
        assert world.rules.spare_bytes(world.uuid(0)) == 10 * GiB - 128 * MiB and world.rules.is_away(
            job.member
        )
    world.advance(2)
    assert job.gate.stage == "running" and world.rules.parks_on(world.uuid(0))


def test_jobs_are_restored_one_at_a_time_and_a_hung_one_is_not_waited_for(world):
    first, second = parked(world, "first"), parked(world, "second")
    first.gate.hangs_in = "returning"
    first.gate.launch()
    assert not second.gate.launch()
    world.advance(43)
    assert second.gate.stage == "running"


def test_wake_counts_what_nvml_saw_last_and_a_margin(world):
    job = dozer(world, "model", "6GiB")
    job.overhead[world.uuid(0)] += 2 * GiB  # a module, which no sample has seen yet
    world.prompt = False
    world.send(say.Park("model"))
    go_on(world)
    other = world.job("8700MiB")  # leaves 7.5 GiB
    last = world.run("200MiB")
    assert not job.gate.launch()
    last.release()
    assert job.gate.stage == "running" and other.alive


def test_with_no_figures_all_that_may_be_the_jobs_is_counted(world):
    world.figures, world.guess_bytes = False, 256 * MiB
    job = dozer(world, "model")
    job.load_module(GiB)
    world.advance(1)
    assert world.ask(say.Park("model")).job.gpus[0].parked_bytes == 6 * GiB + 256 * MiB


def test_memory_that_nvml_goes_on_showing_becomes_unmanaged_and_the_job_still_wakes(world):
    world.lags = "for long"
    job = dozer(world, "model")
    world.send(say.Park("model"))
    assert not job.gate.launch()
    world.advance(10.1)
    world.advance(1)
    assert job.gate.stage == "running" and world.available() == 10 * GiB


def test_self_test_is_the_gate(world):
    world.park_test = "untested", "there is no room"
    job = dozer(world, "model", "12GiB")
    train = world.run("12GiB")
    answers = world.send(say.Park("model"))
    world.advance(60)
    assert "has not passed on GPU 0 yet (there is no room)" in answers[0].message
    world.advance(100)
    assert "self-test" in world.only_job("model").park_refusal and job.gate.parks == 0
    world.park_test = "failed", "the driver has no checkpoint calls"
    world.advance(1)
    assert world.kinds().count("parking_off") == 1 and not train.admitted
    assert (
        world.only_job("model").park_refusal == "parking is off on GPU 0: the driver has no checkpoint calls"
    )


def test_words_that_no_order_led_to_do_no_harm(world):
    job, plain = dozer(world, "model"), world.job("2GiB")
    for event in (
        on.Parking(job.member, "running", has_failed=True, text="a lie"),
        on.Parking(plain.member, "running"),
        on.Parking("nobody", "parked"),
        on.Weighed(job.job, 1),
        on.RoomProved("nothing", 1),
        on.ParkingTested("GPU-none", "failed"),
    ):
        world.feed(event)
    assert [gpu.parking for gpu in world.status().gpus] == ["passed"]
    assert world.only_job("train").park_after_seconds is None
    job.gate.rest()
    world.ask(say.Park("model"))
    world.feed(on.Measured(job.member, world.uuid(0), GiB))
    world.feed(on.WantContext(world.ticket(job), job.member, world.uuid(0)))
    assert "this process is parked" in job.inbox.pop().text and world.available() == 14 * GiB


def test_process_that_says_it_is_lost_hears_no_more_of_its_requests(world):
    job = dozer(world, "model", on_limit="wait")
    assert job.alloc(8 * GiB) is WAITING
    world.feed(on.Parking(job.member, "lost"))
    world.flush()
    assert job.result is False


def test_fault_in_the_rules_answers_those_who_wait_and_keeps_the_job_in_the_queue(world):
    job = parked(world, "model", "12GiB")
    other = world.run("12GiB", "user1")
    job.gate.launch()
    answers = world.send(say.Wake("model"))
    world.feed(on.Faulted("a fault", frozenset([job.job])))
    assert answers[-1].message == "a fault"
    other.release()
    world.advance(5)
    assert job.gate.stage == "running"


def test_report_that_crosses_an_order_is_no_answer_to_it(world):
    job = dozer(world, "model")
    world.prompt = False
    answers = world.send(say.Park("model"))
    job.gate.launch()
    go_on(world)
    assert answers[0].job.state == "parked"


def test_park_of_a_job_that_is_waking_follows_the_wake(make_world):
    world = make_world([16 * GiB] * 2)
    job = dozer(world, "model")
    job.open(1)
    bring_to(world, job, "returning")
    answers = world.send(say.Park("model"))
    go_on(world)
    assert (answers[0].job.state, job.gate.parks, job.gate.launches > 2) == ("parked", 2, True)


def test_wake_joins_a_call_that_has_just_begun_to_wait(world):
    job = parked(world, "model")
    world.prompt = False
    job.gate.launch()
    deliver_until(world, lambda: world.rules.ledger.queue)
    answers = world.send(say.Wake("model"))
    go_on(world)
    assert [answer.job.state for answer in answers] == ["running"]


def test_job_that_wakes_with_a_full_limit_can_use_what_it_frees(world):
    job = parked(world, "model", "6GiB", 6 * GiB - 256 * MiB)
    assert job.gate.launch() and "over_limit" not in world.kinds()
    job.free(6 * GiB - 256 * MiB)
    assert job.alloc(5 * GiB) is True and job.alloc(GiB) is False
