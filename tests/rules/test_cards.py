"""What samples of the card teach: unmanaged memory, dead processes' memory, and idleness."""

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from support import GiB, MiB
from support.model.process import WAITING

IDLE = '[idle]\nafter = "1h"\n'


def test_drivers_reserve_is_nobodys_use(make_world):
    gpu = make_world(reserved_bytes=308 * MiB).status().gpus[0]
    assert (gpu.unmanaged_bytes, gpu.used_bytes, gpu.available_bytes) == (0, 0, 16076 * MiB)


@pytest.mark.parametrize("figures", [True, False])
def test_unmanaged_memory_is_never_promised(world, figures):
    world.job("4GiB", GiB)
    world.figures = figures
    world.stranger(6400 * MiB)
    status = world.status()
    assert (status.gpus[0].unmanaged_bytes, status.gpus[0].available_bytes) == (6400 * MiB, 5888 * MiB)
    assert [(each.user, each.used_bytes) for each in status.unmanaged] == [
        ("user5", 6400 * MiB if figures else None)
    ]


def test_member_under_a_foreign_pid_is_not_counted_twice(world):
    world.job("4GiB", GiB)
    world.nvml_hangs = True
    seen = [on.Seen(70001, 1280 * MiB), on.Seen(70002, GiB), on.Seen(5, 0, started=5, carries_limit=True)]
    world.feed(on.Sampled(world.uuid(0), world.now, 16 * GiB - 2304 * MiB, seen))
    world.feed(on.Sampled(world.uuid(0), world.now - 1, 0, []))  # late
    status = world.status()
    assert status.gpus[0].unmanaged_bytes == GiB
    assert [(each.pid, bool(each.note)) for each in status.unmanaged] == [(70002, False), (5, True)]


@pytest.mark.parametrize("pinned", [True, "listed"])
def test_dead_process_stays_charged_while_a_forked_child_pins_its_memory(world, pinned):
    job = world.job("4GiB", 2 * GiB)
    job.kill(pinned=pinned)
    world.job("4GiB", GiB, name="other").kill()
    world.advance(10)
    status = world.status()
    assert (status.gpus[0].available_bytes, status.gpus[0].unmanaged_bytes) == (14080 * MiB, 0)
    assert [(job.name, job.state) for job in status.jobs] == [("train", "orphaned")]
    job.kill()
    assert world.available() == 16 * GiB and world.rules.idle


def test_sibling_waits_a_moment_for_a_dead_ones_memory(world):
    job = world.job("4GiB")
    worker = job.child()
    assert worker.context() and worker.alloc(3 * GiB)
    world.ask(say.Resize("train", "3GiB"))
    worker.kill(pinned=True)
    assert job.alloc(2 * GiB) == WAITING
    world.advance(0.02)
    worker.kill()
    world.advance(0.02)
    assert job.result is True


def test_exec_counts_as_a_death(world):
    job = world.job("4GiB", GiB)
    job.blocks.clear()
    job.overhead.clear()
    world.feed(on.Disconnected(job.member, replaced=True))
    assert world.available() == 16 * GiB


def test_busy_card_is_believed_after_three_samples_agree(world):
    gpu = world.uuid(0)
    world.job("4GiB", GiB)
    world.nvml_hangs = True

    def unmanaged_after(used_bytes):
        world.feed(on.Sampled(gpu, world.now, 16 * GiB - used_bytes, [], quiet=False))
        return world.status().gpus[0].unmanaged_bytes

    assert unmanaged_after(4 * GiB) == 0  # the job may have freed it since
    assert unmanaged_after(7 * GiB) == 3 * GiB
    assert [unmanaged_after(3328 * MiB) for _ in range(3)] == [3 * GiB, 3 * GiB, 2 * GiB]


def test_idle_time_is_shown_and_unknown_is_not_idle(make_world):
    world = make_world(config=IDLE)
    idle, busy, unknown = (world.job("1GiB", name=name) for name in ("idle", "busy", "unknown"))
    stranger = world.stranger(GiB)
    idle.busy, busy.busy, stranger.busy = False, True, False
    for seconds in (0, 3599, 2, 100):
        world.advance(seconds)
    status = world.status()
    assert [each.idle_seconds for each in (*status.jobs, *status.unmanaged)] == [3701, 0, None, 3701]
    assert [(event.name, event.pid) for event in world.events if event.kind == "idle"] == [
        ("idle", None),
        (None, stranger.identity.pid),
    ]
    assert not world.terminations and unknown.alive


@pytest.mark.parametrize(
    ("settings", "survivors"),
    [
        ("", [False, True, True]),
        ("unmanaged = true", [False, True, False]),
        ("unmanaged = true\ndry_run = true", [True, True, True]),
    ],
)
def test_idle_holders_are_stopped_only_where_the_config_says_so(make_world, settings, survivors):
    reservation = '[reservations.chat]\nuser = "user0"\ndevice = 0\nrequest = "1GiB"'
    world = make_world(config=f'{IDLE}action = "stop"\n{settings}\n{reservation}')
    processes = [world.job("1GiB"), world.job("1GiB", name="chat"), world.stranger(GiB)]
    for process in processes:
        process.busy = False
    world.advance(0)
    world.advance(3600)
    assert [process.alive for process in processes] == survivors
    if survivors[0]:
        assert "would be stopped (dry run)" in world.events[-1].message
    else:
        assert world.history[0].stopped_by == "the idle policy"


def test_sample_from_before_a_death_does_not_clear_it(world):
    gpu = world.uuid(0)
    job = world.job("4GiB", 2 * GiB)
    world.job("4GiB", name="other")
    world.nvml_hangs = True
    before = on.Sampled(gpu, world.now, 16 * GiB - 256 * MiB, [], quiet=False)
    job.kill(pinned=True)
    world.feed(before)
    assert world.only_job("train").gpus[0].used_bytes == 2304 * MiB


def test_dead_memory_is_charged_less_as_it_comes_back(world):
    job = world.job("4GiB", GiB, 2 * GiB)
    job.kill(pinned=True)
    job.free(2 * GiB)
    assert world.only_job().gpus[0].used_bytes == 1280 * MiB


def test_block_on_its_way_to_the_card_does_not_hide_dead_memory_but_a_false_one_is_not_waited_for(world):
    job, dead = world.job("4GiB"), world.job("4GiB", 2 * GiB, name="dead")
    dead.kill(pinned=True)
    job.row().used += 3 * GiB
    world.advance(1)
    assert world.available() == 12 * GiB - 2304 * MiB
    dead.kill()
    world.advance(5.1)
    assert world.available() == 12 * GiB
