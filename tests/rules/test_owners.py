"""Each byte has one owner: the API's contexts, a job's processes with no shim, and what the dead leave."""

import dataclasses

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules.overhead import ContextGuess, Gauge
from gpuquota.quota.tree import mark_of
from support import GiB, MiB
from support.model.process import Process
from support.model.server import Server
from support.model.sharer import Sharer

CONTEXT = 256 * MiB


def client_of(world, limit="1GiB", **fields):
    runner = world.run(limit, runs_command=False, name="api", **fields)
    return Process(world, "user0", role="buffers", job=runner.request.token)


def sizes(world, name):
    (share,) = world.only_job(name).gpus
    return share.used_bytes // MiB, share.limit_bytes // MiB, share.allowance_bytes // MiB


def amend(world, process=None, /, **fields):
    """From now on samples say this of the process, or else of the card. A function gives the value."""
    look = world.look

    def changed(thing):
        return dataclasses.replace(thing, **{k: v(thing) if callable(v) else v for k, v in fields.items()})

    def amended(gpu):
        sample, changes = look(gpu)
        if process is None:
            return changed(sample), changes
        sample.processes = [changed(s) if s.pid == process.identity.pid else s for s in sample.processes]
        return sample, changes

    world.look = amended


def shimless(world, size, *forebears, marks=(), user="user0", index=0):
    process = world.stranger(size, index, user)
    lineage = [on.Forebear(process.identity, marks), *(on.Forebear(each.identity) for each in forebears)]
    amend(world, process, lineage=tuple(lineage))
    return process


# The API's context.


def test_share_grows_by_the_apis_context_for_as_long_as_that_lasts(world):
    client = client_of(world)
    assert client.context() and client.alloc(GiB) and client.alloc(1) is False
    assert sizes(world, "api") == (1024, 1024, 256)
    assert (client.denial.used_bytes, client.denial.limit_bytes) == (GiB, GiB)
    assert "uses 1.0 GiB of its 1.0 GiB limit (blocks 1.0 GiB)" in client.denial.text
    assert (world.available(), world.status().unmanaged) == (16 * GiB - 1280 * MiB, [])

    world.restart()
    assert world.rules.silent_buffer_bytes(client.identity, world.uuid(0)) == GiB
    world.reconnect()
    assert world.rules.silent_buffer_bytes(client.identity, world.uuid(0)) == 0
    world.ask(say.Resize("api", "2GiB"))
    assert sizes(world, "api") == (1024, 2048, 256)
    assert world.ask(say.Resize("api", "16GiB")).error == "DeviceFull"
    assert client.end_context() and sizes(world, "api") == (0, 2048, 0)


@pytest.mark.parametrize("config", ["", '[defaults]\nquota = "1GiB"'])
def test_with_no_room_beside_it_the_apis_context_comes_out_of_the_limit(make_world, config):
    world = make_world(config=config)
    client = client_of(world)
    neighbour = world.job("1GiB" if config else "15GiB", user="user1")
    assert client.context() and client.alloc(GiB) is False
    assert "no room beside the limit" in client.denial.text
    assert client.alloc(GiB - CONTEXT) and sizes(world, "api") == (1024, 1024, 0)
    if not config:
        assert neighbour.alloc(15 * GiB - CONTEXT)
        neighbour.kill()
        assert client.alloc(CONTEXT) and sizes(world, "api") == (1024, 1024, 256)


def test_dead_clients_context_keeps_its_room_until_the_card_has_it_back(world):
    client = client_of(world)
    assert client.context() and client.alloc(GiB)
    client.kill(pinned=True)
    assert sizes(world, "api") == (1024, 1024, 256)
    client.kill()
    assert sizes(world, "api") == (0, 1024, 0) and "over_limit" not in world.kinds()
    assert world.only_job().gpus[0].peak_bytes == GiB


def test_room_for_a_dead_clients_context_is_not_left_to_the_rest_of_its_job(world):
    runner = world.run("1GiB", runs_command=False, name="api")
    client, worker = Process(world, "user0", role="buffers", job=runner.request.token), runner.start()
    assert client.context() and client.alloc(100 * MiB) and worker.context()
    client.kill(pinned=True)
    client.overhead.clear()  # its context has gone, and a fork keeps its block
    world.advance(3)
    assert sizes(world, "api") == (256, 1024, 100)
    assert worker.alloc(GiB - CONTEXT) and worker.alloc(2 * MiB) is False


def test_estimated_context_takes_no_room_that_another_job_was_promised(world):
    world.figures, world.guess_bytes = False, CONTEXT
    borrower = world.job("8GiB", request="600MiB")
    neighbour = world.job(f"{16 * GiB - 600 * MiB}B", user="user1")
    second, third = borrower.child(), borrower.child()
    assert second.context() and third.context() is not True
    world.advance(3)
    assert third.result is False and "cannot borrow" in third.denial.text
    assert neighbour.alloc(16 * GiB - 600 * MiB - CONTEXT)


def test_apis_context_is_estimated_where_nvml_has_no_figure(world):
    world.figures = False
    client = client_of(world, "2MiB")
    assert client.context() and client.alloc(2 * MiB)
    assert sizes(world, "api") == (2, 2, 576) and world.status().unmanaged == []


@pytest.mark.parametrize("included", [True, False])
def test_clients_own_memory_is_unmanaged_and_its_buffers_are_not(world, included):
    client, gpu = client_of(world, "4GiB"), world.uuid(0)
    assert client.context() and client.alloc(3 * GiB)
    client.row().pooled = 3 * GiB
    client.overhead[gpu] += 4 * GiB * world.take(gpu, 4 * GiB)
    amend(world, client, used_bytes=CONTEXT + 4 * GiB + 3 * GiB * included)
    status = world.status()
    assert [each.used_bytes for each in status.unmanaged] == [status.gpus[0].unmanaged_bytes] == [4 * GiB]


def test_one_clients_own_memory_does_not_make_anothers_buffers_count_twice(world):
    gpu = world.uuid(0)
    for own_bytes in (0, 4 * GiB):
        client = client_of(world, "4GiB")
        assert client.context() and client.alloc(3 * GiB)
        client.row().pooled = 3 * GiB
        client.overhead[gpu] += own_bytes * world.take(gpu, own_bytes)
        amend(world, client, used_bytes=CONTEXT + own_bytes + 3 * GiB)
    assert [(each.pid, each.used_bytes) for each in world.status().unmanaged] == [
        (client.identity.pid, 4 * GiB)
    ]


def test_client_that_passed_for_its_jobs_root_after_a_lost_store_is_unmanaged_again(world):
    server = Server(world, "user0", limit="4GiB")
    server.reconnect()
    world.flush()
    child = server.start()
    assert server.program.grab(GiB, world.uuid(0)) and child.context()
    world.restart(lose_store=True)
    child.reconnect()
    world.flush()
    assert sizes(world, "run")[0] == 1536
    world.reconnect()
    assert (sizes(world, "run")[0], world.status().gpus[0].unmanaged_bytes) == (256, GiB + CONTEXT)


# The dead.


def test_job_ends_once_though_one_look_finds_its_dead_and_its_uncapped_gone(world):
    parent = world.job("2GiB", GiB)
    child = shimless(world, GiB, parent)
    assert world.status().jobs[0].gpus[0].used_bytes == 2 * GiB + CONTEXT
    parent.kill(pinned=True)
    parent.pinned = False
    child.overhead.clear()
    assert world.status().jobs == [] and world.kinds().count("ended") == 1


def test_growth_of_a_process_with_buffers_is_not_put_down_to_the_dead(world):
    dead, server, gpu = world.job("6GiB", 5 * GiB), Sharer(world), world.uuid(0)
    server.want("weights", 2 * MiB)
    server.overhead[gpu] += 6 * GiB * world.take(gpu, 6 * GiB)
    dead.kill()
    assert [job.name for job in world.status().jobs] == ["server"]
    assert world.rules.shared_bytes(gpu) == 2 * MiB


@pytest.mark.parametrize("has_heir", [True, False])
def test_with_no_figures_the_dead_stay_charged_only_if_they_left_a_child(world, has_heir):
    world.figures = False
    dead, gpu = world.job("6GiB", 5 * GiB), world.uuid(0)
    amend(
        world, heirless=lambda _: {d.process for d in world.rules.lingering(gpu, world.now) if not has_heir}
    )
    world.stranger(4 * GiB)
    dead.kill()
    assert len(world.status().jobs) == 1
    world.advance(2.1)
    status = world.status()
    assert (len(status.jobs), status.gpus[0].unmanaged_bytes) == ((1, 0) if has_heir else (0, 4 * GiB))


def test_dead_process_that_nvml_lists_stays_charged_and_a_new_program_under_its_pid_is_not_it(world):
    listed, replaced = world.job("4GiB", GiB, name="listed"), world.job("4GiB", GiB)
    amend(world, heirless={listed.identity, replaced.identity})
    listed.kill(pinned="listed")
    world.feed(on.Disconnected(replaced.member, replaced=True))
    assert [job.name for job in world.status().jobs] == ["listed"]


def test_dead_process_that_nvml_lists_is_not_unmanaged_too(world):
    dead, gpu = world.job("4GiB", GiB), world.uuid(0)
    world.nvml_hangs = True
    world.feed(on.Sampled(gpu, world.now, 14 * GiB, []))  # something that NVML did not list, and has gone
    dead.kill(pinned="listed")
    world.nvml_hangs = False
    assert (sizes(world, "train")[0], world.status().gpus[0].unmanaged_bytes) == (1280, 0)


def test_dead_process_is_not_charged_what_nvml_shows_with_another(world):
    first, second = world.job("4GiB", GiB, 2 * GiB, name="first"), world.job("4GiB", GiB, name="second")
    for dead in (first, second):
        dead.kill(pinned="listed")
    first.blocks[world.uuid(0)].remove(2 * GiB)
    assert (sizes(world, "first")[0], sizes(world, "second")[0]) == (1280, 1280)


def test_figure_of_a_dead_process_counts_once_for_its_blocks_and_its_spill(make_world):
    world = make_world(cards=(16 * GiB,) * 2)
    dead = world.job("4GiB", spill="peer:4GiB")
    assert dead.spill(2 * GiB, 1) and dead.alloc(2 * GiB, 1)
    dead.kill(pinned="listed")
    dead.spilled.clear()
    assert world.available(1) == 14 * GiB


# Processes with no shim.


def test_process_with_no_shim_is_charged_to_the_job_of_its_nearest_forebear(world):
    runner = world.run("4GiB")
    root = runner.start()
    inner = world.job("2GiB", name="inner")
    first = shimless(world, GiB, root, runner)
    shimless(world, 512 * MiB, first)
    shimless(world, 300 * MiB, inner, root, user="user1")
    outside = shimless(world, 100 * MiB, runner)
    world.advance(1)
    assert (sizes(world, "run")[0], sizes(world, "inner")[0]) == (1536, 556)
    status = world.status()
    assert [(each.pid, each.used_bytes) for each in status.unmanaged] == [(outside.identity.pid, 100 * MiB)]
    assert status.gpus[0].available_bytes == 10 * GiB - 100 * MiB
    told = [reply.pid for reply in runner.replies if isinstance(reply, say.Event)]
    assert len(told) == 2 and told[0] == first.identity.pid
    assert sum("with no limit in force" in text for text in inner.heard) == 1

    world.restart()
    world.reconnect()
    first.kill()
    assert sizes(world, "run")[0] == 512 and world.kinds().count("uncapped") == 3


def test_mark_of_a_job_counts_only_for_its_own_user(world):
    job = world.job("4GiB")
    marks = 7, mark_of(job.variables["job"])
    world.job("1GiB", user="user1", name="other")
    shimless(world, GiB, marks=marks)
    for user in ("user1", "user2"):
        shimless(world, 2 * GiB, marks=marks, user=user)
    assert (sizes(world, "train")[0], world.status().gpus[0].unmanaged_bytes) == (1280, 4 * GiB)


def test_job_gets_no_more_while_an_uncapped_process_has_it_over_its_limit(world):
    job = world.job("2GiB")
    child = shimless(world, 4 * GiB, job)
    assert world.available() == 12 * GiB - CONTEXT
    assert job.alloc(2 * MiB) is False and "uncapped processes 4.0 GiB" in job.denial.text
    child.overhead.clear()
    world.advance(1)
    assert job.alloc(2 * GiB - CONTEXT) and world.only_job().pids == [job.identity.pid]
    assert world.only_job().gpus[0].peak_bytes == 4 * GiB + CONTEXT


def test_uncapped_process_is_charged_on_each_card_that_it_uses(make_world):
    world = make_world(cards=(16 * GiB,) * 2)
    child = shimless(world, GiB, world.job("4GiB"))
    child.overhead[world.uuid(1)] = 2 * GiB
    assert [share.used_bytes for share in world.only_job().gpus] == [GiB + CONTEXT, 2 * GiB]
    child.overhead[world.uuid(1)] = 0
    assert (world.available(1), sizes(world, "train")[0]) == (16 * GiB, 1280)


def test_what_an_uncapped_process_has_opened_of_its_job_counts_once(world):
    job = world.job("4GiB", 2 * GiB)
    amend(world, shimless(world, CONTEXT, job), used_bytes=2 * GiB + CONTEXT)
    assert (sizes(world, "train")[0], world.status().gpus[0].unmanaged_bytes) == (2560, 0)


def test_with_no_figure_an_uncapped_process_is_charged_one_context(world):
    job = world.job("4GiB")
    world.figures = False
    shimless(world, GiB, job)
    status = world.status()
    assert (status.jobs[0].gpus[0].used_bytes, status.jobs[0].gpus[0].estimated) == (2 * CONTEXT, True)
    assert status.gpus[0].unmanaged_bytes == GiB - CONTEXT


def test_memory_that_a_shim_never_saw_is_its_jobs_once(world):
    job, gpu = world.process("4GiB"), world.uuid(0)
    assert job.open()
    job.overhead[gpu] += GiB * world.take(gpu, GiB)  # as by Vulkan
    world.advance(1)
    assert sizes(world, "train")[0] == 1024
    assert job.context() and sizes(world, "train")[0] == 1280
    assert world.status().gpus[0].unmanaged_bytes == 0


def test_uncapped_process_does_not_take_its_job_past_the_queue(world):
    world.job("15GiB", name="first")
    waiting = world.process("4GiB")
    waiting.context()
    shimless(world, CONTEXT, waiting)
    assert (world.only_job("train").state, world.status().gpus[0].unmanaged_bytes) == ("waiting", CONTEXT)


# Guesses.


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        ([], None),
        ([10, 4000], None),
        ([1756], None),
        ([900, 904], 900),
        ([556, 256], 256),
        ([100, 256, 256], 256),
        ([256] * 9 + [400] * 3, 400),
    ],
)
def test_no_single_observation_of_a_context_is_final(observed, expected):
    guess = ContextGuess([])
    for size in observed:
        guess.observe(size * MiB)
    assert guess.size_bytes == (expected and expected * MiB)


def test_guess_falls_to_what_the_card_has_room_for_and_rises_only_on_firm_evidence():
    guess, gauge = ContextGuess([]), Gauge(contexts=2)
    assert not gauge.follow(guess)
    guess.observe(556 * MiB)
    assert gauge.follow(guess) and not gauge.follow(guess)
    for most in (2000, 256, 0):
        guess.bound(most * MiB)
    assert gauge.follow(guess) and gauge.overhead_bytes == 512 * MiB
    assert not gauge.follow(ContextGuess([400 * MiB]))
    guess.observe(800 * MiB, is_sure=True)
    assert gauge.follow(guess) and gauge.overhead_bytes == 1600 * MiB
