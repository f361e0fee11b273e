"""A fault in the rules loses nothing: one answer, the ledger as it was, and a report that can be replayed."""

import base64
import inspect
import itertools
import json
import os
import pickle
import random
import sys
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuquota.quota import messages as say
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import invariants, machine, recovery, replay, settling
from gpuquota.quota.rules.jobs import admission, lifecycle, members
from gpuquota.quota.rules.memory import buffers, demands, pressure
from gpuquota.quota.rules.records import restoring, saving
from gpuquota.quota.rules.requests import dispatch, report, reserving
from gpuquota.quota.rules.state import undo
from gpuquota.quota.rules.state.model import User
from support import GiB, MiB
from support.model import chaos
from support.model import world as model
from support.model.process import WAITING
from support.model.sharer import Sharer
from support.model.snapshot import snapshot

CAUSE = "the broker met an internal error (KeyError: 'planted')"


@pytest.fixture
def world(make_world):
    return make_world(recovers=True)


@pytest.fixture
def plant(monkeypatch, world):
    """Makes a function raise after it has done its work, whenever `when` holds for its arguments."""

    def plant(module, name, when=lambda *_: True):
        sound = getattr(module, name)

        def faulty(*arguments):
            is_due = when(*arguments)
            result = sound(*arguments)
            if is_due:
                raise KeyError("planted")
            return result

        monkeypatch.setattr(module, name, faulty)

    yield plant
    monkeypatch.undo()


def states(world):
    return {job.name: job.state for job in world.rules.status().jobs}


@pytest.mark.parametrize(
    "place", [(lifecycle, "own"), (admission, "_admit"), (report, "job_status"), (saving, "save")]
)
def test_reserve_that_meets_a_fault_is_answered_once_and_leaves_no_trace(world, plant, monkeypatch, place):
    world.job("8GiB", GiB)
    world.nvml_hangs = True
    world.rules.ledger.cards[world.uuid(0)].sampled_at = world.now + 1  # so that it is admitted at once
    before = snapshot(world.rules.ledger), dict(world.store), list(world.events)
    plant(*place)
    replies = world.send(say.Reserve("token", "new", "4GiB"))
    assert (snapshot(world.rules.ledger), world.store, world.events) == before
    monkeypatch.undo()
    world.nvml_hangs = False
    world.advance(5)
    (failure,) = replies
    assert CAUSE in failure.message and world.available() == 8 * GiB


class Saboteur(invariants.CheckedRules):
    """Before it handles an event, it tries it with an exception at a random call, and checks the undoing."""

    chance, faults = random.Random(0), 0

    def handle(self, event, now):
        if self.chance.random() < 0.3:
            self._sabotage(event, now)
        return super().handle(event, now)

    def _sabotage(self, event, now):
        world, calls_left = self.ledger.rows, int(self.chance.expovariate(1 / 150))
        before, granted = snapshot(self.ledger), {key: row.granted for key, row in world.rows.items()}

        def trace(frame, *_):
            nonlocal calls_left
            if frame.f_code.co_name == "_instructions":  # the last chance: after all that it changes
                return lambda frame, what, _: what == "return" and {}["planted"]
            calls_left -= 1
            # The first calls only begin the turn, and Python ignores an error in a generator's clean-up.
            if calls_left < -3 and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                raise KeyError("planted")

        previous = sys.gettrace()
        with pytest.raises(machine.Fault) as caught:
            sys.settrace(trace)
            machine.Rules.handle(self, event, now)
        sys.settrace(previous)
        assert snapshot(self.ledger) == before
        for member, gpu, _ in caught.value.turn.taken_back:
            world.rows[member, gpu].granted = granted[member, gpu]
        assert {key: row.granted for key, row in world.rows.items()} == granted
        Saboteur.faults += 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_event_that_is_cut_short_anywhere_leaves_the_ledger_as_it_was(monkeypatch, seed):
    sound = chaos.play(seed, acts=700, audits=False)
    monkeypatch.setattr(model, "CheckedRules", Saboteur)
    Saboteur.chance, Saboteur.faults = random.Random(seed), 0
    sabotaged = chaos.play(seed, acts=700, audits=False)
    assert Saboteur.faults > 50
    assert (sabotaged.events, sabotaged.history, sabotaged.store) == (
        sound.events,
        sound.history,
        sound.store,
    )


def test_process_that_asks_hears_the_cause_and_can_ask_again(world, plant, monkeypatch):
    job = world.job("4GiB", request="1GiB")
    plant(members, "want")
    assert job.alloc(2 * GiB) is False and CAUSE in job.heard[-1]
    monkeypatch.undo()
    assert job.alloc(2 * GiB) is True


def test_credit_that_a_failed_event_took_back_is_in_the_page_again(world, plant):
    job = world.job("8GiB", GiB)
    granted_bytes = job.row().granted
    plant(dispatch, "_reclaim")
    assert CAUSE in world.ask(say.Reclaim("train")).message
    assert job.row().granted == granted_bytes == 8 * GiB - 256 * MiB


def test_waiting_job_that_cannot_be_served_is_told_and_the_queue_moves_on(world, plant):
    blocker = world.job("16GiB")
    cursed, process, sound = (
        world.run("4GiB", name="cursed"),
        world.process("4GiB", name="cursed"),
        world.run("4GiB"),
    )
    assert process.context() == WAITING
    plant(admission, "_admit", lambda ledger, waiter, *_: waiter.job.name == "cursed")
    blocker.kill()
    assert CAUSE in cursed.final.message and process.result is False and CAUSE in process.heard[-1]
    assert sound.admitted and world.available() == 12 * GiB


@pytest.mark.parametrize("how", ["release", "stop", "context"])
def test_job_that_makes_room_is_not_held_up_by_one_that_cannot_be_served(world, plant, how):
    blocker = world.job("16GiB") if how == "context" else world.run("16GiB", runs_command=False)
    cursed = world.run("4GiB", name="cursed")
    plant(admission, "_admit")
    if how == "context":
        assert blocker.end_context() is True
    else:
        reply = blocker.release() if how == "release" else world.ask(say.Stop("run"))
        assert isinstance(reply, say.Released | say.Stopped)
    assert CAUSE in cursed.final.message and world.available() == 16 * GiB


def test_stop_whose_own_answer_meets_a_fault_stops_nothing(world, plant):
    job = world.job("4GiB")
    plant(dispatch, "_outcome")
    assert CAUSE in world.ask(say.Stop("train")).message and job.alive


def test_release_that_meets_a_fault_is_answered_once_and_still_happens(world, plant, monkeypatch):
    runner, sharer = world.run("4GiB"), Sharer(world)
    sharer.want("weights", GiB)
    plant(reserving, "release")
    plant(buffers, "_let_go")
    replies = world.send(say.Release(runner.request.token), runner)
    sharer.let_go(*sharer.uses)
    world.advance(3)
    assert world.available() == 11 * GiB
    monkeypatch.undo()
    world.advance(1.1)
    assert world.available() == 16 * GiB and len(replies) == 1 and CAUSE in replies[0].message


def test_stored_record_that_meets_a_fault_is_dropped_and_the_others_are_kept(world, plant):
    world.job("2GiB", name="cursed"), world.job("2GiB")
    world.ask(say.Resize("train", "6GiB"))
    plant(restoring, "_load_job", lambda ledger, data: b"cursed" in data)
    world.restart()
    world.reconnect()
    found = [(job.id, job.name, job.gpus[0].limit_bytes) for job in world.status().jobs]
    assert found == [("2", "train", 6 * GiB), ("3", "cursed", 2 * GiB)] and CAUSE in world.logs[0]


def test_store_that_cannot_be_restored_at_all_counts_as_lost_and_no_id_comes_twice(world, plant, monkeypatch):
    world.job("2GiB")
    with monkeypatch.context() as patch:
        patch.setattr(lifecycle, "tidy", None)
        world.restart()
    world.reconnect()
    world.restart()
    assert [job.id for job in world.status().jobs] == ["2"] and world.available() == 14 * GiB


def test_each_fault_has_its_report_even_if_both_end_in_the_same_line(world, plant):
    world.job("4GiB")
    plant(report, "_share")
    for limit in ("5GiB", "6GiB"):
        assert CAUSE in world.ask(say.Resize("train", limit)).message
    assert CAUSE in world.run("1GiB").final.message
    assert len(world.reports) == 2


def test_report_can_be_replayed_by_code_that_is_mended(world, monkeypatch):
    world.job("4GiB", GiB)
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "_reclaim", None)
        world.ask(say.Reclaim("train"))
    assert "Pressure(" in "".join(invariants.play(*replay.read(log_of(world))))


def test_fault_that_comes_once_costs_no_job_its_place(world, plant):
    blocker, waiting = world.job("16GiB"), world.run("4GiB")
    calls = itertools.count()
    plant(admission, "_admit", lambda *_: next(calls) == 0)
    blocker.kill()
    assert waiting.admitted and len(world.reports) == 1


def test_step_that_always_fails_answers_all_who_wait_for_it_and_holds_up_no_other(world, plant, monkeypatch):
    running, dying = world.job("8GiB", name="running"), world.job("8GiB", name="dying")
    line = [world.run("9GiB") for _ in range(recovery.MAX_SINGLED_OUT + 4)]
    plant(admission, "_consider")
    dying.kill()
    assert all(CAUSE in runner.final.message for runner in line)
    assert running.alloc(7 * GiB) and [job.name for job in world.status().jobs] == ["running"]
    late = world.run("1GiB")
    world.advance(5.1)
    assert CAUSE in late.final.message and len(world.reports) == 1
    monkeypatch.undo()
    assert world.run("8GiB").admitted


def test_fault_in_a_step_that_nobody_waits_for_holds_up_nobody(world, plant):
    blocker, waiting = world.job("16GiB"), world.run("4GiB")
    plant(pressure, "squeeze")
    blocker.kill()
    assert waiting.admitted and world.run("4GiB").admitted and world.available() == 8 * GiB


def test_step_rests_if_those_who_wait_cannot_even_be_told(world, plant, monkeypatch):
    blocker, waiting = world.job("16GiB"), world.run("4GiB")
    plant(lifecycle, "dequeue")
    blocker.kill()
    assert waiting.final is None and states(world) == {"run": "waiting"}
    monkeypatch.undo()
    world.advance(5.1)
    assert waiting.admitted


def test_each_kind_of_wait_ends_with_the_cause(world, plant):
    borrower, sharer, other = world.job("12GiB", 10 * GiB, request="1GiB"), Sharer(world), Sharer(world)
    asker = world.job("12GiB", request="1GiB", name="asker")
    assert sharer.attach("weights") == other.attach("index") == asker.alloc(8 * GiB) == WAITING
    world.holder_hangs = True
    holding = world.run("1GiB", hold=True)
    world.nvml_hangs = True
    status = world.send(say.GetStatus())
    plant(demands, "serve")
    plant(buffers, "_serve", lambda ledger, wish: wish.asked.name == "weights")
    plant(dispatch, "_outcome")
    plant(settling.hold, "is_moving", lambda ledger, share: ledger.turn.step == "owners")
    world.feed(on.Tick())
    world.flush()
    assert asker.result is False and CAUSE in asker.heard[-1]
    assert CAUSE in sharer.result.message and other.result == WAITING
    assert CAUSE in holding.final.message and CAUSE in status[0].message
    assert states(world)["train"] == "running" and borrower.row().used == 10 * GiB


def test_death_that_meets_a_fault_is_entered_once_it_can_be(world, plant, monkeypatch):
    job, waiting = world.job("16GiB"), world.run("4GiB")
    plant(members, "died")
    job.kill()
    world.advance(3)
    assert states(world) == {"train": "running", "run": "waiting"}
    monkeypatch.undo()
    world.advance(1.1)
    assert waiting.admitted and states(world) == {"run": "running"}


def test_tick_that_cannot_be_entered_does_not_spin(world, plant, monkeypatch):
    world.job("16GiB")
    waiting = world.run("4GiB", wait_seconds=1)
    plant(machine.Rules, "_instructions")
    before = world.event_count
    world.advance(10)
    assert world.event_count - before < 15
    monkeypatch.undo()
    world.advance(1.1)
    assert "within 1s" in waiting.final.message


def test_fault_in_every_step_and_every_answer_ends_all_the_same(world, plant):
    plant(pressure, "squeeze")
    plant(settling, "give_up")
    world.feed(on.Tick())
    assert len(world.reports) == 2  # one for each


def log_of(world):
    return "".join(f"error: {line}\n" for _, lines in world.reports for line in lines)


def test_report_replays_the_events_that_led_there_and_shows_nobodys_arguments(world, plant):
    world.job("4GiB", GiB, name="old")
    world.run("1GiB", command="train --token=secret")
    world.stranger(GiB)
    world.restart()
    world.reconnect()
    job = world.job("8GiB", 2 * GiB, request="1GiB")
    assert "secret" in str(world.status())
    plant(dispatch, "_reclaim", lambda ledger, event, job: ledger.used_bytes(*job.shares.values()) > 3 * GiB)
    assert job.alloc(GiB)
    world.ask(say.Reclaim("train"))
    log = log_of(world)
    assert "body=Reclaim(job='train')" in log and "WantCredit(" in log
    ledger, turns = replay.read(log)
    assert not ledger.jobs and isinstance(turns[0].event, on.HostFound)
    packed = "".join(line.split()[-1] for line in log.splitlines() if " replay " in line)
    assert "secret" not in log and b"secret" not in zlib.decompress(base64.b64decode(packed))
    with pytest.raises(machine.Fault, match="planted") as caught:
        list(invariants.play(ledger, turns))
    assert caught.value.turn.event.body == say.Reclaim("train")
    assert len(ledger.jobs) == 3


@pytest.mark.parametrize("seed", range(3))
def test_report_from_the_midst_of_any_history_leads_to_the_same_ledger(seed):
    chance = random.Random(seed)
    acts = chaos.Chaos(chance.choice, prompt=False)
    weights = chaos.WEIGHTS | {"crash": 0}
    for name in chance.choices(list(weights), list(weights.values()), k=1200):
        getattr(acts, name)()
    rules = acts.world.rules
    turns = list(rules.turns)
    ledger, turns = replay.read(" " + " ".join(replay.lines(rules.ledger, [*turns, turns[-1]])))
    assert 20 < len(turns) < acts.world.event_count
    list(invariants.play(ledger, turns[:-1]))
    replayed, real = (saving.save_all(each) for each in (ledger, rules.ledger))
    assert {key: json.loads(data) | {"command": ""} for key, data in replayed.items()} == {
        key: json.loads(data) | {"command": ""} for key, data in real.items()
    }


@pytest.mark.slow
def test_report_of_a_crowd_is_within_the_logs_bounds(make_world):
    world = make_world([1024 * GiB], rules=type("Unchecked", (machine.Rules,), {"require": lambda *_: None}))
    for _ in range(400):
        world.job("1GiB")
    lines = list(replay.lines(world.rules.ledger, list(world.rules.turns)))
    assert replay.SHOWN_EVENTS + 1 < len(lines) < 500 and max(map(len, lines)) < 4096
    assert len(replay.read(" " + " ".join(lines))[0].jobs) > 300


class Stowaway:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (None, "no report number 1"),
        (pickle.dumps([1] * 9)[:-3], "cut short"),
        (pickle.dumps(Stowaway()), "not one of the rules' classes"),
        (b"cgpuquota.quota.rules.replay\n_Loader\n.", "not one of the rules' classes"),
    ],
)
def test_log_with_no_sound_report_is_refused(data, expected):
    log = f"error: replay 1/1: {base64.b64encode(zlib.compress(data)).decode()}" if data else "serving"
    with pytest.raises(InvalidValue, match=expected):
        replay.read(log)


@given(st.lists(st.tuples(st.sampled_from(["set", "pop", "update", "clear"]), st.integers(0, 3)), max_size=8))
@settings(derandomize=True, database=None, deadline=None)
def test_any_changes_to_a_dict_are_undone_with_its_order(moves):
    user = User(0, "user0", names={"1": 1, "0": 0})
    changes = undo.begin()
    for move, number in moves:
        arguments = {"set": (str(number), 9), "pop": (str(number), None), "update": ({str(number): 8},)}
        getattr(user.names, move.replace("set", "__setitem__"))(*arguments.get(move, ()))
    undo.end()
    undo.revert(changes)
    assert list(user.names.items()) == [("1", 1), ("0", 0)]
