"""Spilling to peers and to the host: caps, guarantees, quotas, death and restarts."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.inputs import HOST
from gpuquota.quota.values import Spill, parse_spill
from support import GiB, MiB
from support.model.process import WAITING


@pytest.fixture
def world(make_world):
    """Two cards of 8 GiB, in a machine with 64 GiB."""
    return make_world([8 * GiB] * 2)


def spilled(world, name=None):
    share = world.only_job(name).gpus[0]
    return share.spilled_bytes - share.host_spilled_bytes, share.host_spilled_bytes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("peer:8GiB,host:16GiB", Spill(8 * GiB, 16 * GiB)),
        (" Host : 0.5g , PEER:512Mi ", Spill(512 * MiB, 512 * MiB)),
        ("host:1G", Spill(0, GiB)),
    ],
)
def test_spellings(text, expected):
    assert parse_spill(text) == parse_spill(str(expected)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("peer", "with its size"),
        ("8GiB", "with its size"),
        ("peer:1,5GiB", "no unit"),
        ("peer:1G,", "with its size"),
        ("disk:1G", "Write peer or host"),
        ("host:1G,host:2G", "twice"),
        ("host:0", "zero"),
        ("peer:50%", "not a unit"),
    ],
)
def test_bad_setting_names_its_fault(text, words):
    with pytest.raises(InvalidValue, match=words):
        parse_spill(text)


def test_each_tier_is_capped_for_all_processes_together_and_the_denial_says_so(world):
    job = world.job("2GiB", GiB, spill="peer:3GiB,host:2GiB")
    child = job.child()
    assert child.context() and job.spill(2 * GiB, 1) and child.spill(GiB, 1) and child.spill(GiB, HOST)
    assert (job.spill(1, 1), job.spill(GiB + 1, HOST), job.room_bytes) == (False, False, GiB)
    assert (spilled(world), world.available(1), job.free_bytes()) == ((3 * GiB, GiB), 5 * GiB, 512 * MiB)
    status = world.status()
    assert (status.gpus[1].spilled_bytes, status.gpus[1].unmanaged_bytes) == (3 * GiB, 0)
    assert (status.host_spilled_bytes, status.host_budget_bytes, status.unmanaged) == (GiB, 32 * GiB, [])
    assert world.rules.spilled_bytes(job.member, world.uuid(1)) == 2 * GiB

    assert job.alloc(2 * GiB) is False
    assert (
        "Nor can it spill: it has spilled 3.0 GiB of its 3.0 GiB peer cap; "
        "it has spilled 1.0 GiB of its 2.0 GiB host cap." in job.heard[0]
    )
    assert job.unspill(2 * GiB, 1) and child.unspill(GiB, HOST)
    assert (spilled(world), world.available(1), world.only_job().denials) == ((GiB, 0), 7 * GiB, 1)


def test_spilling_is_off_by_default_and_a_child_cannot_turn_it_on(world):
    job = world.job("2GiB")
    child = job.child(spill="host:1GiB")
    assert child.context() and not child.spill(MiB, HOST) and not job.spill(MiB, 1)
    assert "GPUQUOTA_SPILL has no effect" in child.heard[0]


def test_request_that_makes_no_sense_is_not_granted(world):
    job = world.job("2GiB", spill="peer:1GiB")
    assert not job.spill(MiB, 0) and not job.spill(MiB, 7)
    (answer,) = world.rules.handle(on.WantSpill(1, job.member, world.uuid(1), HOST, MiB), world.now)
    assert isinstance(answer, do.Refuse)
    outsider = world.process("2GiB", spill="peer:1GiB")
    assert outsider.open() and not outsider.spill(MiB, 1)


def test_guest_takes_unspent_credit_but_no_guarantee_or_reservation(make_world):
    world = make_world([8 * GiB] * 2, '[reservations.chat]\nuser = "user0"\ndevice = 1\nrequest = "1GiB"')
    neighbour = world.job("7GiB", 3 * GiB, request="3GiB", index=1, user="user1")
    neighbour.free(3 * GiB, 1)
    job = world.job("2GiB", spill="peer:8GiB", name="chat")
    assert (job.spill(5 * GiB, 1), job.room_bytes, job.spill(4 * GiB, 1)) == (False, 4 * GiB, True)
    assert neighbour.alloc(2816 * MiB, 1)


def test_peer_counts_against_the_users_quota_and_the_host_against_the_machines_budget(make_world):
    world = make_world([8 * GiB] * 2, '[defaults]\nquota = "5GiB"\n[spill]\nhost = "3GiB"')
    job = world.job("2GiB", spill="peer:8GiB,host:8GiB")
    other = world.job("2GiB", spill="host:8GiB", user="user1")
    assert job.spill(3 * GiB, 1) and other.spill(2 * GiB, HOST) and job.spill(GiB, HOST)
    assert not (job.spill(MiB, 1) or job.spill(MiB, HOST) or job.alloc(2 * GiB))
    assert "5.0 GiB of a 5.0 GiB quota in use; jobs have spilled 3.0 GiB of this machine's" in job.heard[0]
    other.kill()
    assert job.spill(2 * GiB, HOST)


def test_job_that_waits_for_the_peer_stops_new_spills_and_has_the_guest_asked(world):
    job = world.job("2GiB", spill="peer:8GiB")
    assert job.spill(4 * GiB, 1)
    waiter = world.process("6GiB", user="user1")
    assert waiter.context(1) is WAITING
    assert not (job.spill(MiB, 1) or job.alloc(2 * GiB))
    assert "another job waits for GPU 1" in job.heard[0] and job.pressures == [4 * GiB]
    assert job.unspill(4 * GiB, 1) and waiter.result is True


def test_dead_guests_memory_stays_charged_until_the_card_has_it_back_also_over_a_restart(world):
    job = world.job("2GiB", spill="peer:8GiB,host:1GiB")
    assert job.spill(4 * GiB, 1) and job.spill(GiB, HOST)
    job.kill(pinned=True)
    world.restart()
    status = world.status()
    assert (status.gpus[1].spilled_bytes, status.host_spilled_bytes) == (4 * GiB, 0)
    job.kill()
    assert (world.available(1), world.status().jobs) == (8 * GiB, [])


@pytest.mark.parametrize("lose_store", [False, True])
def test_new_broker_learns_what_is_spilled(world, lose_store):
    job = world.job("2GiB", spill="peer:4GiB,host:1GiB")
    assert job.spill(3 * GiB, 1) and job.spill(GiB, HOST)
    world.restart(lose_store)
    assert world.available(1) == 5 * GiB
    world.reconnect()
    assert (spilled(world), world.available(1)) == ((3 * GiB, GiB), 5 * GiB)
    assert (job.spill(GiB, 1), job.spill(MiB, 1), job.spill(MiB, HOST)) == (True, False, False)


def test_peer_that_has_gone_is_dropped_from_the_store(world):
    job = world.job("2GiB", spill="peer:4GiB")
    assert job.spill(GiB, 1)
    del world.sizes[world.uuid(1)]
    world.restart()
    assert spilled(world) == (0, 0) and not world.logs


def test_claim_to_hold_memory_takes_no_promise_and_passes_no_cap(world):
    world.job("6GiB", index=1, user="user1", name="neighbour")
    job = world.job("2GiB", spill="peer:4GiB,host:1GiB")
    for place in (world.uuid(1), HOST):
        world.rules.handle(on.WantSpill(1, job.member, world.uuid(0), place, 2**64 - 1, True), world.now)
    assert spilled(world, "train") == (2 * GiB, GiB)


def test_sample_from_before_a_free_does_not_make_the_memory_unmanaged(world):
    job = world.job("2GiB", spill="peer:8GiB")
    assert job.spill(6 * GiB, 1)
    stale, _ = world.look(world.uuid(1))
    stale.processes = []
    assert job.unspill(6 * GiB, 1)
    world.feed(stale)
    assert job.spill(8 * GiB, 1)


def test_run_is_given_the_fewest_peers_that_it_can_reach(make_world):
    world = make_world([8 * GiB, 4 * GiB, 16 * GiB, 6 * GiB])

    def peers(spill, **fields):
        runner = world.run("1GiB", devices=["0"], spill=spill, **fields)
        runner.release()
        warned = [reply.message for reply in runner.replies if isinstance(reply, say.Waiting)]
        return [world.index(uuid) for uuid in runner.final.peers] or warned

    assert (peers("host:1G"), peers("peer:16G"), peers("peer:17G")) == ([], [2], [2, 3])
    assert peers("peer:1G", visible="0,1") == [1]
    world.feed(on.CardFound(world.uuid(0), 0, "Model", 8 * GiB, 0, frozenset({world.uuid(2)})))
    assert peers("peer:1G") == [3]
    assert "can reach no other GPU" in peers("peer:1G", visible="0,2")[0]
