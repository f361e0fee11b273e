"""One job's limit: credit, contexts and denials."""

import sys

import pytest

from gpuquota.quota import messages as say
from gpuquota.quota.rules import inputs as on
from gpuquota.quota.rules import instructions as do
from gpuquota.quota.rules.invariants import BrokenInvariant, CheckedRules
from gpuquota.quota.rules.machine import Rules
from support import GiB, MiB
from support.model.process import WAITING
from support.model.world import World


def test_limit_is_reached_to_the_byte_and_the_denial_says_what_to_do(world):
    job = world.job("4GiB", 3 * GiB)
    assert job.free_bytes() == 768 * MiB
    assert job.alloc(2 * GiB) is False
    assert job.heard == [
        'gpuquota: job "train" was refused 2.0 GiB on GPU 0: it uses 3.2 GiB of its 4.0 GiB limit '
        "(context 256 MiB, blocks 3.0 GiB).\n"
        "          Raise it with: gpuquota resize train --limit 6GiB\n"
        "          If it has ended, start it with --limit 6GiB or GPUQUOTA_LIMIT=6GiB."
    ]
    assert (job.denial.limit_bytes, job.denial.used_bytes, job.denial.card_full) == (
        4 * GiB,
        3328 * MiB,
        False,
    )
    assert (job.alloc(768 * MiB), job.alloc(1, quiet=True), job.alloc(20 * GiB)) == (True, False, False)
    assert "No limit would be enough" in job.heard[-1]
    assert world.only_job().denials == 2
    assert world.kinds() == ["admitted", "denied", "denied"]


def test_denial_names_the_other_processes_and_the_slabs(world):
    job = world.job("4GiB", GiB, name="a b; rm")
    job.row().pooled, job.row().stranded = GiB, 100 * MiB
    sibling = job.child()
    assert sibling.context() and sibling.alloc(2 * GiB)
    assert job.alloc(GiB) is False
    assert (
        "(context 256 MiB, blocks 924 MiB, unused parts of slabs 100 MiB, its other processes 2.2 GiB)"
        in job.heard[0]
    )
    assert "resize 1 --limit 5GiB" in job.heard[0] and "GPUQUOTA_ALLOCATOR=direct" in job.heard[0]


def test_stopped_process_loses_its_unspent_credit_to_a_sibling(world):
    job = world.job("4GiB", GiB)
    job.stopped = True
    sibling = job.child()
    assert sibling.context() and sibling.alloc(2560 * MiB)
    assert sibling.alloc(1) is False


@pytest.mark.parametrize("answers", [True, False])
def test_sibling_is_asked_to_trim_and_waited_for_a_second_at_most(world, answers):
    job = world.job("4GiB", 3 * GiB)
    job.row().cached, job.stopped = 3 * GiB, not answers
    job.on_pressure = lambda: job.free(3 * GiB)
    sibling = job.child()
    sibling.context()
    assert sibling.alloc(GiB) == (True if answers else WAITING)
    world.advance(1.01)
    assert sibling.result is answers


def test_peak_is_of_the_job_and_not_the_sum_of_its_processes_peaks(world):
    job = world.job("4GiB", 2 * GiB)
    sibling = job.child()
    sibling.context()
    job.free(2 * GiB)
    assert sibling.alloc(2 * GiB)
    assert world.only_job().gpus[0].peak_bytes == 2560 * MiB


@pytest.mark.parametrize(("request_size", "siblings"), [(None, 0), (None, 3), ("1GiB", 0)])
def test_fewer_than_one_allocation_in_ten_asks_the_broker(make_world, request_size, siblings):
    world = make_world([80 * GiB])
    job = world.job("80GiB", request=request_size)
    processes = [job] + [job.child() for _ in range(siblings)]
    assert all(process.context() for process in processes[1:])
    before = world.round_trips
    for number in range(300):
        assert processes[number % len(processes)].alloc((2, 20, 20, 600)[number % 7 % 4] * MiB)
    assert world.round_trips - before < 30


@pytest.mark.parametrize("one_job", [False, True])
def test_grant_does_the_same_work_among_three_times_as_many_processes(one_job):
    """Counted in lines of Python, which the load on the machine cannot change."""

    class Unchecked(CheckedRules):
        handle = Rules.handle

    def lines_for_a_grant(count):
        world = World([1024 * GiB], rules=Unchecked)
        first = world.job("900GiB" if one_job else "4GiB", request=None if one_job else "1GiB")
        for _ in range(count):
            last = first.child() if one_job else world.process("4GiB", request="1GiB")
            assert last.context()
        event = on.WantCredit(0, last.member, world.uuid(0), last.row().granted + MiB, MiB)
        lines = []

        def trace(*_):
            lines.append(1)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        steps = world.rules.handle(event, world.now)
        sys.settrace(previous)
        assert steps[-1] == do.Allow(0)
        return len(lines)

    assert lines_for_a_grant(120) == lines_for_a_grant(40)


def test_limit_below_a_context_names_the_measured_cost(make_world):
    world = make_world(context_bytes=414 * MiB)
    for _ in range(2):  # unknown, then known
        job = world.process("200MiB")
        assert job.context() is False
        assert len(job.heard) == 1 and "refused a context of 414 MiB" in job.heard[0]
    assert not {"over_limit", "pressure"} & set(world.kinds())
    assert world.available() == 16 * GiB


def test_guess_about_a_context_refuses_nobody(world):
    assert world.job("300MiB").free_bytes() == 44 * MiB


def test_full_job_is_refused_a_context_before_it_is_made(world):
    sibling = world.job("4GiB", 3700 * MiB).child()
    changes = world.changes
    assert sibling.context() is False
    assert world.changes == changes and "refused a context of 256 MiB" in sibling.heard[0]


def test_module_past_the_limit_stops_growth_until_the_job_is_back_under(world):
    job = world.job("4GiB", 3 * GiB, 700 * MiB)
    assert job.load_module(300 * MiB)
    assert "over its limit on GPU 0: it uses 4.2 GiB of 4.0 GiB" in world.only_job().reason
    assert "over its limit" in world.ask(say.Why("train")).lines[0]
    assert world.kinds().count("over_limit") == 1 and job.pressures == [232 * MiB]
    job.free(700 * MiB)
    assert job.free_bytes() == 468 * MiB
    assert (job.alloc(700 * MiB), job.alloc(468 * MiB)) == (False, True)
    assert world.only_job().reason is None


def test_with_no_figure_from_nvml_a_context_is_estimated_and_status_says_so(world):
    world.figures = False
    job = world.job("4GiB")
    share = world.only_job().gpus[0]
    assert (share.estimated, share.used_bytes) == (True, 576 * MiB)
    assert job.alloc(4 * GiB) is False and "context (estimated) 576 MiB" in job.heard[0]
    assert world.job("300MiB", name="small").free_bytes() == 150 * MiB


def test_job_gives_up_a_card_with_its_last_context(world):
    job = world.job("4GiB", GiB)
    job.end_context()
    assert world.available() == 16 * GiB
    assert job.alloc(GiB, quiet=True) is False
    assert job.alloc(GiB) is True  # cuMemCreate needs no context
    world.advance(3)
    assert world.available() == 12 * GiB
    job.free(GiB)
    world.advance(3)
    assert world.available() == 16 * GiB


@pytest.mark.parametrize("garbage", [0, 2**64 - 1])
def test_garbage_in_a_page_harms_no_other_job(world, garbage):
    liar = world.job("8GiB", GiB, request="4GiB", name="liar")
    row = liar.row()
    row.used = row.peak = row.pooled = row.stranded = row.cached = garbage
    world.advance(1)
    share = world.only_job("liar").gpus[0]
    assert max(share.used_bytes, share.peak_bytes, share.pooled_bytes) <= 4 * GiB
    assert world.job("11GiB", 10 * GiB, user="user1")


def test_requests_about_unknown_things_are_refused_or_ignored(world):
    job, gpu = world.job("4GiB"), world.uuid(0)
    observer = job.child()
    observer.role = "observer"
    observer.open()
    for event in [
        on.Open(0, "nobody", gpu),
        on.Open(0, job.member, "GPU-other"),
        on.WantContext(0, "nobody", gpu),
        on.WantCredit(0, observer.member, gpu, 1, 1),
        on.Measured(job.member, "GPU-other", 1, 0, 1),
    ]:
        assert [type(step) for step in world.rules.handle(event, world.now)] == [do.Refuse]
    for event in [
        on.Measured("nobody", gpu, 1),
        on.Measured(observer.member, gpu, 1),
        on.Trimmed("nobody", gpu),
        on.Disconnected("nobody"),
        on.Died(on.Process(5, 5)),
        on.Held("nothing", gpu, 1),
        on.BrokerUse("GPU-other", 1),
    ]:
        assert world.rules.handle(event, world.now) == []


def test_many_workers_reach_their_limit_together(world):
    job = world.job("4GiB")
    workers = [job] + [job.child() for _ in range(11)]
    assert all(worker.context() for worker in workers[1:])
    assert sum(worker.alloc(16 * MiB) for _ in range(6) for worker in workers) == 1024 // 16


def test_broken_invariant_comes_with_its_history():
    world = World()
    job = world.job("4GiB")
    world.rules.ledger.cards[world.uuid(0)].claimed_bytes += 1
    with pytest.raises(BrokenInvariant, match=r"(?s)claims add up.*WantContext.*Allow.*WantCredit"):
        job.alloc(8 * GiB)


def test_block_that_is_about_to_be_refused_is_no_peak(world):
    job = world.job("8GiB", 3 * GiB)
    job.row().used += 8 * GiB  # its request is on the way when the card is sampled
    world.advance(1)
    job.row().used -= 8 * GiB
    assert job.alloc(8 * GiB) is False
    assert world.only_job().gpus[0].peak_bytes == 3328 * MiB


def test_a_denial_advises_only_what_can_work(make_world):
    world = make_world(config='[defaults]\nquota = "4608MiB"')
    job = world.job("2GiB")
    assert job.alloc(4 * GiB) is False and job.heard[-1].count("--limit 4608MiB") == 2
    assert job.alloc(5 * GiB) is False
    assert "user0 has a quota of 4.5 GiB" in job.heard[-1] and "resize" not in job.heard[-1]
    tiny = world.process("200MiB")
    assert tiny.context() is False and tiny.heard[-1].endswith("Start the job with 1GiB or more.")
