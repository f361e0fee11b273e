"""What a card's traits leave of it for jobs."""

import pytest

from gpuquota.quota import kinds, released
from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.server import Server

TWO = (16 * GiB,) * 2


def become(world, *traits, index=0):
    world.feed(on.CardFound(world.uuid(index), index, "Model", 16 * GiB, 0, traits=frozenset(traits)))
    world.flush()


@pytest.mark.parametrize("trait", [kinds.MIG, kinds.PROHIBITED, kinds.DENIED])
def test_card_that_is_refused_turns_its_queue_away_and_leaves_its_jobs_alone(world, trait):
    job, waiting = world.job("12GiB"), world.run("8GiB")
    world.nvml_hangs = True  # the broker sends no sample of such a card
    become(world, trait)
    assert f"GPU 0 cannot be used: {kinds.TRAITS[trait].meaning}" in waiting.final.message
    card = world.status().gpus[0]
    assert (card.available_bytes, card.traits, card.notes, card.allocator) == (0, [trait], [], "direct")
    assert isinstance(world.ask(say.Resize("train", "10GiB")), say.JobReply) and job.alloc(9 * GiB)
    world.nvml_hangs = False
    become(world)
    assert world.available() == 6 * GiB


def test_card_that_has_never_been_read_is_not_waited_for_nor_named_as_a_choice(make_world):
    world = make_world(TWO)
    world.nvml_hangs = True
    world.feed(on.CardFound(world.uuid(1), 1, "unknown", 0, 0))
    world.feed(on.SampleFailed(world.uuid(1), "GPU is lost"))
    assert "GPU 1 cannot be read (GPU is lost)" in world.run("1GiB", devices=["1"]).final.message
    first, second = world.run("75%", request="12GiB"), world.run("8GiB")
    world.advance(1.01)  # for a fresh sample
    assert first.admitted and "waiting for 8.0 GiB on GPU 0:" in second.replies[0].message
    told = released.readable(say.StatusReply(world.rules.status())).status
    assert [gpu.total_bytes for gpu in told.gpus] == [16 * GiB, 1]
    world.nvml_hangs = False
    become(world, index=1)
    assert second.indexes == [1]


def test_exclusive_card_has_one_job_which_goes_on_borrowing_while_another_waits(world):
    become(world, kinds.EXCLUSIVE)
    job, waiting = world.job("8GiB", request="1GiB"), world.run("1GiB")
    world.advance(3)
    assert 'exclusive mode, and taken (held by job "train"' in waiting.replies[0].message
    assert job.alloc(7 * GiB) and world.available() == 0 and "pressure" not in world.kinds()
    job.kill()
    assert waiting.admitted


def test_job_that_wants_two_exclusive_cards_is_not_passed_for_ever(make_world):
    world = make_world(TWO)
    for index in range(2):
        become(world, kinds.EXCLUSIVE, index=index)
    first, both = world.run("1GiB"), world.run("1GiB", gpus=2)
    passed = []
    for _ in range(5):
        passed.append((small := world.run("1GiB")).admitted)
        small.release()
    assert passed == [True] * 3 + [False] * 2
    first.release()
    assert both.admitted


@pytest.mark.parametrize(("computes", "available_bytes"), [(True, 0), (False, 15 * GiB)])
def test_exclusive_card_is_taken_by_a_context_and_not_by_a_desktop(world, computes, available_bytes):
    become(world, kinds.EXCLUSIVE)
    world.feed(
        on.Sampled(world.uuid(0), world.now, 15 * GiB, [on.Seen(9, GiB, started=9, computes=computes)])
    )
    assert world.rules.status().gpus[0].available_bytes == available_bytes


def test_reservation_on_an_exclusive_card_is_of_all_of_it(make_world):
    world = make_world(config='[reservations.chat]\nuser = "user0"\ndevice = 0\nrequest = "1GiB"')
    become(world, kinds.EXCLUSIVE)
    assert "reservations for other jobs" in world.run("1GiB").final.message
    assert world.run("1GiB", name="chat").admitted


def test_holder_leaves_a_card_that_becomes_exclusive(world):
    world.start_holder(256 * MiB)
    become(world, kinds.EXCLUSIVE)
    assert not any(world.holders.values()) and world.available() == 16 * GiB


def test_host_keeps_room_on_a_card_that_is_its_memory_and_takes_no_spill(make_world):
    world = make_world(config="# the default headroom")
    become(world, kinds.INTEGRATED, kinds.UNMEASURED)
    status = world.status()
    assert (status.gpus[0].available_bytes, status.host_budget_bytes) == (15 * GiB, 0)
    assert status.gpus[0].used_bytes is None and len(status.gpus[0].notes) == 2
    assert status.gpus[0].self_test_detail == "the card's memory is the host's"
    world.configure('headroom = "2GiB"\n[spill]\nhost = "1GiB"')
    assert (world.available(), world.status().host_budget_bytes) == (14 * GiB, GiB)


def reserve(server):
    server.reconnect()
    server.world.flush()
    return server


def test_unmanaged_process_that_has_an_exclusive_card_may_reserve_there(world):
    become(world, kinds.EXCLUSIVE)
    server = Server(world, "user0", limit="1GiB")
    assert server.program.grab(0, world.uuid(0))
    waiting = world.run("1GiB")
    assert reserve(server).admitted and not waiting.admitted
    assert server.open_heap().alloc(GiB) is True
    server.kill()
    assert waiting.admitted


@pytest.mark.parametrize("has_another_card", [False, True])
def test_capped_process_does_not_wait_for_an_exclusive_card_that_it_has(make_world, has_another_card):
    world = make_world(TWO[: 1 + has_another_card], traits={0: [kinds.EXCLUSIVE]})
    if has_another_card:
        world.job("16GiB", index=1)
    server = Server(world, "user0", "2GiB", limit="1GiB")
    assert server.program.context() is True
    final = reserve(server).final
    assert final is None if has_another_card else "would wait for itself" in final.message


def test_capped_process_does_not_wait_for_an_exclusive_card_that_it_has_reserved(world):
    become(world, kinds.EXCLUSIVE)
    server = reserve(Server(world, "user0", "2GiB", limit="1GiB"))
    assert server.admitted and server.program.context() is False
    assert "would wait for itself" in server.program.heard[-1]


def test_process_waits_for_an_exclusive_card_that_its_worker_has(world):
    become(world, kinds.EXCLUSIVE)
    server = Server(world, "user0", "2GiB", limit="1GiB")
    worker = server.program.child()
    assert worker.context() is True and reserve(server).final is None
    worker.kill()
    assert server.admitted


def test_jobs_of_one_launcher_take_turns_on_an_exclusive_card(world):
    become(world, kinds.EXCLUSIVE)
    launcher = world.process(None)
    first, second = (world.send(say.Reserve(token, token, "1GiB"), launcher) for token in ("a", "b"))
    assert isinstance(first[-1], say.Reserved) and isinstance(second[-1], say.Waiting)
    world.send(say.Release("a"), launcher)
    assert isinstance(second[-1], say.Reserved)


def test_request_that_leaves_the_host_nothing_of_its_own_memory_is_refused(world):
    become(world, kinds.INTEGRATED)
    world.nvml.process_bytes = "unlisted"  # as ordinary programs are
    host = world.stranger(3 * GiB)
    assert "own use leaves 13.0 GiB. Ask for less, or for max" in world.run("100%").final.message
    for limit, request in (("max", None), ("100%", "1GiB")):
        runner = world.run(limit, request=request)
        assert runner.admitted
        runner.release()
    first, patient = world.run("12GiB"), world.run("14GiB")
    assert "The host's own use leaves only 13.0 GiB" in patient.replies[0].message
    assert "host's own use" not in world.run("2GiB").replies[0].message
    first.release()
    host.kill()
    world.advance(1)
    assert patient.admitted


def test_process_on_a_card_that_was_lost_before_the_broker_began_is_told_of_another(make_world):
    world = make_world()
    world.nvml_hangs = True
    process = world.process("1GiB")
    assert process.open() is True and process.open(7) is False and "does not serve" in process.heard[-1]
    world.feed(on.CardFound(world.uuid(1), 1, "unknown", 0, 0))
    world.feed(on.SampleFailed(world.uuid(1), "GPU is lost"))
    assert process.open(7) is False
    assert "probably GPU 1. That cannot be read (GPU is lost)" in process.heard[-1]
    assert "GPU 0 has 16.0 GiB available" in process.heard[-1]
