"""Nothing that the next broker needs is left out of the store, and reading status changes nothing."""

import dataclasses
import random

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.invariants import BrokenInvariant
from gpuquota.quota.rules.machine import Rules
from gpuquota.quota.rules.memory import demands
from gpuquota.quota.rules.records import formats, saving
from gpuquota.quota.rules.state import model
from support import GiB, MiB
from support.model import chaos
from support.model.snapshot import snapshot

# A new field goes in its record, or here.
ANOTHER_NAME = {
    "Job": "phase reserved_gpus",
    "Waiter": "cards",
    "Account": "expected",
    "SharedBuffer": "card",
}
WORKED_OUT_AGAIN = {
    "Job": "claimed_bytes quotas host_bytes members idle_warned idle_reported",
    "Share": """job card charged_bytes claim_bytes in_rows_bytes over_limit frozen pressed_at idle_since
        reservation accounts active demands ballast shown is_guest due_at grew_at served_at goes_first""",
    "Waiter": "job obstacle behind kept_out announced_at wakes is_stuck cleared",
    "Member": "key allocator wait_seconds connected gpu_count askings uses guests standing",
    "Account": """member share has_row demand_count asked_bytes touched_at reading charge_bytes in_row_bytes
        written spill_obstacles denied relieving_until waking_bytes""",
    "User": "claimed_bytes jobs names member_count unmanaged_bytes needs buffers",
    "SharedBuffer": "quotas is_held is_leaving made_at dropped_at",
}


@pytest.mark.parametrize("name", WORKED_OUT_AGAIN)
def test_every_field_is_stored_or_known_not_to_be(name):
    fields = {field.name for field in dataclasses.fields(getattr(model, name))}
    stored = set(getattr(formats, name.removeprefix("Shared")).__struct_fields__)
    assert fields - stored == {*WORKED_OUT_AGAIN[name].split(), *ANOTHER_NAME.get(name, "").split()}


def midst_of_history(seed):
    chance = random.Random(seed)
    acts = chaos.Chaos(chance.choice, prompt=True)
    for name in chance.choices(list(chaos.WEIGHTS), list(chaos.WEIGHTS.values()), k=600):
        getattr(acts, name)()
    acts.rush()
    return acts.world


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_restored_ledger_saves_as_the_records_that_it_came_from(seed, monkeypatch):
    world = midst_of_history(seed)
    for buffer in world.status().buffers:  # one that no job uses ends with its broker
        if not buffer.jobs:
            world.send(say.Remove(buffer.name, buffer.user), "root")
    stored = dict(world.store)
    assert sum(key.startswith("job/") for key in stored) > 2
    monkeypatch.setattr("gpuquota.quota.rules.settling.settle", lambda ledger: None)
    rules = Rules(world.config, None, None, 0.0, "new")
    for gpu, size in world.sizes.items():
        rules.handle(on.CardFound(gpu, world.index(gpu), "Model", size, 0), world.now + 100)
    rules.handle(on.Restore(stored), world.now + 100)
    assert saving.save_all(rules.ledger) == stored


def test_change_that_is_not_saved_breaks_an_invariant(make_world, monkeypatch):
    world, note = make_world(), demands.note_denial
    job = world.job("4GiB")

    def forgetful(ledger, *arguments):
        note(ledger, *arguments)
        ledger.unsaved.clear()

    with monkeypatch.context() as patch, pytest.raises(BrokenInvariant, match="the store has a fresh save"):
        patch.setattr(demands, "note_denial", forgetful)
        job.alloc(5 * GiB)
    world.restart()


def test_peak_and_gib_hours_of_a_borrower_survive_a_restart(world):
    job = world.job("9GiB", request="1GiB")
    world.advance(3600)
    assert job.alloc(9 * GiB - 256 * MiB)
    world.advance(3600)
    world.restart()
    job.kill()
    (record,) = world.history
    assert (record.gpus[0].peak_bytes, record.gib_hours) == (9 * GiB, pytest.approx(1 + 9))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_reading_status_changes_nothing(seed):
    world = midst_of_history(seed)
    for process in world.processes:
        if process.alive and not process.calls and process.rows:
            process.alloc(2 * MiB, world.index(next(iter(process.rows))))
    before = snapshot(world.rules.ledger), repr(world.rows)
    assert world.rules.status().jobs
    assert (snapshot(world.rules.ledger), repr(world.rows)) == before


def test_borrower_keeps_its_unspent_credit_and_status_counts_it_as_available(make_world):
    world = make_world(config='[reservations.train]\nuser = "user0"\ndevice = 0\nrequest = "4GiB"')
    job = world.job("12GiB", 2 * GiB, request="1GiB")
    granted_bytes, stored = job.row().granted, dict(world.store)
    assert granted_bytes > 8 * GiB
    (gpu,) = world.status().gpus
    assert (gpu.granted_bytes, gpu.reserved_bytes, gpu.available_bytes) == (2304 * MiB, 1792 * MiB, 12 * GiB)
    assert (job.row().granted, world.store) == (granted_bytes, stored)
    assert world.run("12GiB").admitted


def test_record_with_an_option_of_a_later_release_opens(world):
    job = world.job("4GiB", GiB, wait="5s")
    key = f"job/{job.job}"
    assert b'"options":{"wait":"5000ms"}' in world.store[key]
    world.store[key] = world.store[key].replace(b'"wait"', b'"later":"x","wait"')
    world.restart()
    assert not world.logs and world.rules.ledger.jobs[job.job].options.wait == 5
