"""A new broker picks up where the old one was killed."""

import json

import pytest

from gpuquota.quota import messages as say
from support import GiB, MiB
from support.model.process import WAITING


def test_ledger_is_the_same_and_waiting_jobs_keep_their_place(world):
    job = world.job("4GiB", 2 * GiB)
    world.ask(say.Resize("train", "10GiB"))
    world.job("2GiB", GiB, name="dead").kill(pinned=True)
    first = world.process("12GiB", name="first")
    first.context()
    second = world.run("12GiB", name="second")
    before = world.status()

    world.restart()
    for process in (second, job, first):
        process.reconnect()
        world.flush()
    assert world.status() == before
    job.kill()
    assert (first.result, second.admitted) == (True, False)
    assert world.run("1GiB").final.job.id == "5"


def test_silent_process_counts_at_its_grant_and_no_other_job_waits_for_it(world):
    silent = world.job("4GiB", GiB)
    world.restart()
    assert world.job("12GiB", 11 * GiB, name="new")
    sibling = silent.child()
    assert sibling.context() == WAITING
    world.advance(2.01)
    assert sibling.result is False
    assert silent.alloc(2 * GiB) and not silent.connected
    assert sibling.context() == WAITING
    world.reconnect()
    assert sibling.result is True


def test_job_admitted_while_its_run_was_away_is_told_when_it_asks_again(world):
    blocker, waiting, late = world.job("16GiB"), world.run("16GiB"), world.run("16GiB", wait_seconds=5)
    world.restart()
    blocker.kill()
    world.advance(6)
    assert not waiting.admitted
    world.reconnect()
    assert waiting.admitted and not late.admitted


def test_lost_store_is_made_up_for_from_the_processes(world):
    runner = world.run("8GiB", hold=True)
    command, job = runner.start(), world.job("8GiB", 2 * GiB)
    assert command.context()
    world.restart(lose_store=True)
    assert world.status().gpus[0].unmanaged_bytes == 2560 * MiB
    for process in (command, job, runner):
        process.reconnect()
        world.flush()
    gpu = world.status().gpus[0]
    assert (gpu.unmanaged_bytes, gpu.granted_bytes) == (0, 16 * GiB)
    assert (job.alloc(6 * GiB), job.alloc(5 * GiB), command.alloc(7 * GiB)) == (False, True, True)


def test_returning_process_takes_its_waiting_sibling_out_of_the_queue(world):
    job = world.job("12GiB", 8 * GiB)
    world.restart(lose_store=True)
    sibling = job.child()
    assert sibling.context() == WAITING
    world.reconnect()
    assert sibling.result is True


def test_false_claim_on_returning_takes_nothing_that_is_promised(world):
    honest, liar = world.job("12GiB"), world.job("1GiB", user="user1", name="liar")
    liar.hang_up()
    liar.blocks[world.uuid(0)].append(15 * GiB)
    world.nvml_hangs = True
    world.reconnect()
    liar.blocks.clear()
    assert liar.row().granted <= GiB and honest.alloc(11 * GiB)
    assert world.status().gpus[0].granted_bytes <= 16 * GiB


@pytest.mark.parametrize("damage", [b"\xff", b"{}", b'{"version": 2}'])
def test_unreadable_record_is_dropped_loudly_and_the_rest_is_kept(world, damage):
    job, _ = world.job("4GiB", GiB), world.job("4GiB", name="other")
    world.store[f"job/{job.job}"] = damage
    world.restart()
    assert len(world.logs) == 2 and [job.name for job in world.status().jobs] == ["other"]
    world.reconnect()
    assert world.only_job("train").gpus[0].used_bytes == 1280 * MiB


def test_jobs_on_a_card_that_has_gone_do_not_keep_a_broker_from_starting(make_world):
    world = make_world([16 * GiB] * 2)
    job, waiting = world.job("16GiB", index=1), world.run("1GiB", devices=["1"])
    assert json.loads(world.store[f"card/{world.uuid(1)}"])["context_bytes"] == 256 * MiB
    del world.sizes[world.uuid(1)]
    world.restart()
    waiting.reconnect()
    world.flush()
    assert "there is no GPU" in waiting.final.message and world.only_job().pids == [job.identity.pid]


def test_job_that_turns_out_to_hold_one_gpu_stops_waiting_for_another(make_world):
    world = make_world([16 * GiB] * 2)
    job = world.job("4GiB")
    world.stranger(14 * GiB, index=1)
    world.restart(lose_store=True)
    sibling = job.child()
    assert sibling.context(1) == WAITING
    world.reconnect()
    assert sibling.result is False


def test_returning_job_gets_its_request_back_as_room_appears(world):
    runner = world.run("12GiB")
    job = runner.start()
    assert job.context() and job.alloc(GiB)
    world.restart(lose_store=True)
    newcomer = world.job("14GiB", name="new")
    for process in (job, runner):
        process.reconnect()
        world.flush()
    assert job.alloc(4 * GiB) is False
    newcomer.kill()
    assert world.available() == 4 * GiB and job.alloc(10 * GiB)


def test_release_by_an_owner_that_has_not_claimed_its_job_again_ends_it(world):
    owner = world.process("4GiB")
    member = owner.child()
    member.open()
    world.ask(say.Resize("train", "2GiB"))
    member.kill()
    assert len(world.status().jobs) == 1
    world.ask(say.Release(owner.variables["job"]), owner)
    assert world.status().jobs == []
