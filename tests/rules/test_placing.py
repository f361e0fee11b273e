"""Which GPUs a process is to see, as the shim asks before cuInit."""

import pytest

from gpuquota.quota import kinds
from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from support import GiB
from support.model.process import WAITING, Process
from support.model.world import World

A, B, C = (World.uuid(index) for index in range(3))
AS_IT_IS = ()
QUOTA = '[users.user0]\nquota = "25GiB"'
STOP_IDLE = '[idle]\nafter = "1h"\naction = "stop"'


class Asker:
    """The shim's side of PLACE for one process. `sight` has the entries of `greeting.Sight`."""

    link, alive, calls = 0, True, ()

    def __init__(self, process, **sight):
        self.process, self.inbox, world = process, [], process.world
        entries = process.variables | {"surveyed": 1} | sight
        text = "".join(f"{key}={value}\0" for key, value in entries.items() if value is not None)
        self.ticket = world.ticket(self)
        world.feed(on.Place(self.ticket, process.peer, text.encode()))
        world.flush()

    @property
    def final(self):
        return next((step for step in self.inbox if not isinstance(step, do.Placing)), None)

    @property
    def shown(self):
        return self.final.shown

    @property
    def told(self):
        return "\n".join(getattr(step, "text", "") for step in self.inbox)


@pytest.fixture
def world(make_world):
    return make_world([16 * GiB] * 3, "[users.user1]\ngpus = 2")


def claims(world):
    return [16 - world.available(index) // GiB for index in range(3)]


def test_job_gets_cards_with_room_and_keeps_them_while_a_process_that_asked_lives(world):
    world.job("12GiB")
    root = world.process("10GiB", asked_gpus=2)
    assert Asker(root, surveyed=None).final.needs_survey and claims(world) == [12, 0, 0]
    first, second = root.child(), root.child(device_ids="index")
    assert Asker(first).shown == (B, C) and claims(world) == [12, 10, 10]
    answer = Asker(second).final
    assert (answer.given, answer.shown, answer.as_numbers) == ((B, C), (B, C), True)
    assert first.context(1) is True and first.end_context(1) is True
    first.kill()
    world.restart()
    assert claims(world) == [12, 10, 10]
    second.kill()
    assert claims(world) == [12, 0, 0]


@pytest.mark.parametrize("is_back_in_time", [True, False])
def test_job_that_waits_for_its_cards_keeps_its_place_through_a_restart(make_world, is_back_in_time):
    world = make_world()
    running, first = world.job("12GiB"), world.process("10GiB", asked_gpus=1)
    assert Asker(first).final is None
    second = world.run("10GiB")
    world.restart()
    world.reconnect()
    asker = Asker(first) if is_back_in_time else None
    running.kill()
    assert (asker or Asker(first)).shown == (A,) and not second.admitted


def test_job_that_only_an_observer_is_left_in_is_placed_anew(world):
    root = world.process("10GiB", asked_gpus=1)
    assert Process(world, "user0", root, "observer", **root.variables).open() is True
    worker = root.child()
    assert Asker(worker).shown == (A,)
    worker.kill()
    world.job("12GiB")
    assert Asker(root.child()).shown == (B,)


def test_all_who_wait_are_answered_together_and_the_last_to_hang_up_leaves_the_queue(world):
    full = world.run("16GiB", gpus=3)
    root = world.process("1GiB", name="late", asked_gpus=1)
    askers = [Asker(root), Asker(root.child())]
    assert "is waiting for 1.0 GiB on any of GPUs 0, 1, 2" in askers[0].told
    for asker, state in zip(askers, ("waiting", "running"), strict=True):
        world.feed(on.Unplace(asker.process.identity, asker.ticket))
        assert world.only_job("late").state == state
    askers = [Asker(root), Asker(root.child())]
    full.kill()
    assert [asker.shown for asker in askers] == [(A,)] * 2


@pytest.mark.parametrize(
    ("limit", "variables", "words", "is_full"),
    [
        ("1GiB", {"asked_gpus": 1, "wait": "0"}, "could not have 1.0 GiB", True),
        ("17GiB", {"asked_gpus": 1}, "can never fit", True),
        ("1GiB", {"asked_gpus": 2, "visible": "1"}, "CUDA_VISIBLE_DEVICES leaves 1", True),
        ("1GiB", {"asked_gpus": "x"}, "GPUQUOTA_GPUS: ", False),
    ],
)
def test_refusal_names_its_cause(world, limit, variables, words, is_full):
    world.run("16GiB", gpus=3)
    denial = Asker(world.process(limit, **variables)).final
    assert words in denial.text and denial.card_full == is_full


def test_default_is_for_its_users_and_gives_way_to_what_the_process_sees(world):
    assert Asker(world.process("1GiB")).shown == AS_IT_IS
    unlimited = Asker(world.process(None, "user1"))
    assert len(unlimited.shown) == 2 and "no limit is set" in unlimited.told
    assert Asker(world.process("1GiB", "user1"), visible="0", shown=C).shown == (C,)
    assert Asker(world.process("1GiB", "user1"), visible="7", shown="").shown == AS_IT_IS
    assert Asker(world.process("1GiB", "user1"), visible=A, given=A).shown == AS_IT_IS
    assert "set GPUQUOTA_GPUS=3" in Asker(world.process("1GiB", "user1"), visible="0,1,2").told


def test_neither_a_monitor_nor_the_owner_of_a_job_is_placed_by_default(world):
    owner, monitor = world.process("1GiB", "user1"), world.process("1GiB", "user1")
    world.send(say.Reserve("token", "api", "1GiB"), owner)
    monitor.peer = on.Peer(monitor.identity, *world.account("user1"), ("/usr/bin/nvidia-smi",))
    assert Asker(owner).shown == Asker(monitor).shown == AS_IT_IS


def test_worker_whose_launcher_hands_out_the_cards_is_left_alone(world):
    assert Asker(world.process("1GiB", asked_gpus=2).child(), visible="1").shown == AS_IT_IS


def test_job_that_is_on_its_cards_already_stays_there_after_a_lost_store(world):
    root = world.process("1GiB", asked_gpus=1)
    assert Asker(root, visible="2").shown == (C,) and root.context(2) is True
    world.restart(lose_store=True)
    world.reconnect()
    assert Asker(root.child(asked_gpus=2)).shown == AS_IT_IS
    assert Asker(root.child()).shown == (C,)


def test_process_in_a_job_that_has_begun_without_cards_places_it(world):
    root = world.process("1GiB")
    assert root.open() is True
    assert Asker(root.child(asked_gpus=1)).shown == (A,)


@pytest.mark.parametrize(
    ("given", "variable", "expected", "is_told"),
    [
        (f"{C},{B}", "0", (C,), False),
        (f"{C},{B}", "1, 0", (B, C), False),
        (f"{C},{B}", B[:8], (B,), False),
        (f"{C},{B}", None, (C, B), False),
        (f"{C},{B}", "0,1,2", (C, B), True),
        (f"{C},{B}", A, (C, B), True),
        ("2,1", "1", ("1",), False),
        ("2,1", "0,1", ("2", "1"), False),
    ],
)
def test_program_picks_only_among_its_jobs_cards(world, given, variable, expected, is_told):
    world.send(say.Reserve("token", "train", "1GiB", devices=["2", "1"]), world.process(None))
    asker = Asker(world.process("1GiB", job="token"), given=given, visible=variable, surveyed=None)
    assert asker.shown == expected and ("was given GPUs 2, 1" in asker.told) == is_told


def test_worker_that_has_not_seen_the_placement_reads_numbers_as_the_machines(world):
    root = world.process("1GiB", asked_gpus=2)
    assert Asker(root, visible="1,2").shown == (B, C)
    assert Asker(root.child(), visible="1").shown == (B,)
    astray = Asker(root.child(), visible="0", given=f"{A},{B},{C}")
    assert astray.shown == (B, C) and "stays there" in astray.told
    assert Asker(root.child(), cards=A).shown == AS_IT_IS


def test_placed_job_is_shown_peers_to_spill_to(world):
    root = world.process("1GiB", asked_gpus=1, spill="peer:1GiB")
    assert Asker(root).shown == (A, B)
    assert Asker(root.child(), given=f"{A},{B}", visible=f"{A},{B}", surveyed=None).shown == (A, B)


def test_job_that_chose_a_bad_card_is_told_of_a_better(make_world):
    world = make_world([8 * GiB, 16 * GiB, 16 * GiB])
    world.job("16GiB", index=1)
    for index in (0, 1):
        process = world.process("10GiB", wait="0")
        assert process.context(index) is False
        assert "GPU 2 has 16.0 GiB available" in process.heard[-1] and "GPUQUOTA_GPUS=1" in process.heard[-1]


def test_job_that_strays_from_its_card_is_told_of_the_variable(world):
    world.job("16GiB")
    world.send(say.Reserve("token", "train", "1GiB", devices=["1"]), world.process(None))
    process = world.process("1GiB", job="token")
    assert process.context(0) is False and "If the program sets CUDA_VISIBLE_DEVICES" in process.heard[-1]


def test_default_counts_only_cards_that_the_job_could_have_together(make_world):
    default = "[defaults]\ngpus = 3\n"
    mig = make_world([16 * GiB] * 3, default, traits={0: [kinds.MIG]})
    mixed = make_world([8 * GiB, 16 * GiB, 16 * GiB], default)
    lost, rationed = (make_world([16 * GiB] * 3, default + more) for more in ("", QUOTA))
    lost.nvml_hangs = True
    lost.feed(on.SampleFailed(A, "GPU is lost"))
    for world, expected in ((mig, (B, C)), (mixed, (B, C)), (lost, (B, C)), (rationed, (A, B))):
        process = world.process("10GiB")
        asker = Asker(process, visible="0,1,2")
        world.advance(1.01)
        assert asker.shown == expected and not asker.told
        process.kill()
        runner = world.run("10GiB")
        world.advance(1.01)
        assert tuple(map(World.uuid, runner.indexes)) == expected
    assert "MIG is on" in mig.run("1GiB", gpus=3).final.message


def test_sweep_that_names_its_cards_is_not_placed_by_default(make_world):
    world = make_world([16 * GiB] * 3, "[defaults]\ngpus = 1")
    root = world.process("4GiB")
    for index in range(2):
        worker = root.child()
        asker = Asker(worker, visible=str(index))
        assert asker.shown == AS_IT_IS and not asker.told and worker.context(index) is True
    assert claims(world) == [4, 4, 0]


@pytest.mark.parametrize(
    ("variable", "given", "expected", "is_told"),
    [
        ("2", None, AS_IT_IS, False),
        ("2", B, AS_IT_IS, False),
        ("2", "1", AS_IT_IS, False),
        ("0", B, (B,), False),
        ("1,2", B, (B,), True),
        ("7", B, (B,), True),
    ],
)
def test_choice_of_other_cards_beats_the_default(make_world, variable, given, expected, is_told):
    world = make_world([16 * GiB] * 3, "[defaults]\ngpus = 1")
    root = world.process("4GiB")
    assert Asker(root, visible="1").shown == (B,)
    asker = Asker(root.child(), visible=variable, given=given)
    assert (asker.shown, "stays there" in asker.told) == (expected, is_told)


def test_numbers_that_a_worker_has_from_a_job_above_its_own_are_not_its_list(world):
    root = world.process("2GiB", asked_gpus=1, device_ids="index")
    assert Asker(root, visible="2", given="0").shown == (C,)
    assert Asker(root.child(), visible="2", given="0", surveyed=None).final.needs_survey
    early = Asker(root.child(), visible="2", given="0")
    assert early.shown == (C,) and not early.told
    assert Asker(root.child(), visible="0", given="2").shown == ("2",)
    confined = Asker(root.child(), visible="0", given="1", cards=f"{B},{C}")
    assert confined.shown == ("1",) and not confined.told


def test_placed_job_that_holds_nothing_is_not_stopped_and_waits_for_its_card_later(make_world):
    world = make_world([16 * GiB] * 3, STOP_IDLE)
    process = world.process("10GiB", asked_gpus=1)
    assert Asker(process).shown == (A,)
    for seconds in (0, 3601):
        world.advance(seconds)
    assert claims(world) == [0, 0, 0] and not world.terminations
    assert "has used none of its promised 10.0 GiB" in world.events[-1].message
    world.restart()
    other = world.job("12GiB")
    assert Asker(process.child()).shown == (A,)
    assert process.context() is WAITING and "CUDA_VISIBLE_DEVICES" not in process.heard[-1]
    other.kill()
    assert process.result is True and claims(world) == [10, 0, 0]


@pytest.mark.parametrize(("count", "first_seconds"), [(1, 3000), (2, 4000)])
def test_placed_job_is_stopped_only_for_time_in_which_it_held_memory(make_world, count, first_seconds):
    world = make_world([16 * GiB] * 3, STOP_IDLE)
    process = world.process("10GiB", asked_gpus=count)
    process.busy = False
    Asker(process)
    for seconds in (0, first_seconds):
        world.advance(seconds)
    assert claims(world)[:count] == [10] * count and process.context() is True
    for seconds in (0, 3000):
        world.advance(seconds)
    assert process.alive
    world.advance(601)
    assert not process.alive


@pytest.mark.parametrize(("seen", "names_the_card"), [(1, False), (2, False), (3, True)])
def test_advice_names_no_card_that_the_process_may_be_unable_to_open(world, seen, names_the_card):
    world.job("16GiB")
    process = world.process("4GiB", wait="0", gpus=seen)
    assert process.context() is False and "GPUQUOTA_GPUS=1" in process.heard[-1]
    assert ("GPU 1 has" in process.heard[-1]) == names_the_card


def test_observer_has_a_share_of_every_card_and_nothing_free_where_the_job_cannot_be(make_world):
    world = make_world([8 * GiB, 24 * GiB, 24 * GiB], traits={2: [kinds.MIG]})

    def observer(job):
        return Process(world, "user0", job, "observer", **job.variables)

    for job in world.process("12GiB"), world.run("12GiB").start():
        monitor = observer(job)
        assert all(monitor.open(index) is True for index in range(3)) and not monitor.heard
        assert [world.shown[monitor.job, gpu].limit_bytes // GiB for gpu in (A, B, C)] == [8, 12, 12]
        assert [monitor.free_bytes(index) // GiB for index in range(3)] == [0, 12, 0]
        assert job.context(0) is False and "can never fit" in job.heard[-1]
    hopeless = observer(world.process("30GiB"))
    assert hopeless.open() is False and "can never fit" in hopeless.heard[-1]
