"""What a card's traits leave of it for jobs."""

import pytest

from gpuquota.quota import kinds, released
from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB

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
