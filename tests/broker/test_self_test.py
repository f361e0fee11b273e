"""The pool self-test: who runs it, who waits for it, and what is kept of its verdict."""

import json
from pathlib import Path

import psutil
import pytest

from gpuquota.quota.wire import Flag, Kind
from support import SUCCESS, GiB, MiB, mps, wait_for_value, wait_until
from support.raw import holders, raw_shim, status

LIMIT = 4 * GiB

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def untested(box):
    box.is_tested = False


def outcome(box, index=0):
    return status(box)["gpus"][index]["self_test"]


def restart(box, broker):
    broker.terminate()
    broker.wait()
    return box.serve()


def test_serve_tests_a_card_once_for_each_driver_and_leaves_nothing_on_it(box):
    imports = box.machine.count("cuMemPoolImportPointer")
    broker = box.serve()
    wait_for_value(lambda: (outcome(box), holders(broker.pid), box.used_bytes()), ("passed", [], 0))
    broker = restart(box, broker)
    assert (outcome(box), imports.calls) == ("passed", 3)

    (stored,) = Path(box.env()["GPUQUOTA_STATE_DIR"]).glob("self-test-*")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"driver": "1.0"}))
    restart(box, broker)
    wait_for_value(lambda: (outcome(box), imports.calls), ("passed", 6))


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_broker_that_a_job_started_tests_only_that_jobs_card(box):
    box.puppet(limit=LIMIT, CUDA_VISIBLE_DEVICES="0", allocator="direct")
    box.puppet(limit=LIMIT, CUDA_VISIBLE_DEVICES="1")
    wait_for_value(lambda: outcome(box, 1), "passed")
    assert outcome(box, 0) == "untested"


def test_first_block_of_a_job_that_asks_for_pools_waits_for_the_verdict(box):
    box.puppet(limit=LIMIT, allocator="pool").alloc(GiB)
    assert (box.job_bytes(field="pooled_bytes"), outcome(box)) == (GiB, "passed")
    assert box.used_bytes() == (256 + 256 + 1024) * MiB


@pytest.mark.parametrize(
    ("switch", "value", "finding"),
    [
        ("pool_ipc", "refused", "cuMemPoolCreate"),
        ("importer_survives_exporter", False, "importer"),
        ("killed_importer_releases", False, "after its importer was killed"),
        ("free_under_fork_releases", False, "forked child"),
    ],
)
@pytest.mark.slow
def test_failure_is_stored_too_and_refuses_only_a_job_that_insists_on_pools(box, switch, value, finding):
    box.machine.set(switch, value)
    broker = box.serve()
    box.puppet(limit=LIMIT).alloc(GiB)
    wait_for_value(lambda: outcome(box), "failed")
    wait_for_value(box.used_bytes, 1280 * MiB)

    pools = box.machine.count("cuMemPoolCreate")
    restart(box, broker)
    card = status(box)["gpus"][0]
    assert finding in card["self_test_detail"] and card["allocator"] == "direct"
    insistent = box.puppet(limit=LIMIT, allocator="pool", context=False)
    assert insistent.try_open() != SUCCESS
    assert "direct" in insistent.stderr and pools.calls == 0


@pytest.mark.machine(switches={"pool_ipc": "refused"})
def test_job_that_insists_on_pools_is_refused_even_if_it_is_the_first(box):
    job = box.puppet(limit=LIMIT, allocator="pool", context=False)
    assert job.try_open() != SUCCESS
    assert "self-test" in job.stderr


@pytest.mark.slow
def test_failure_that_a_busy_card_could_explain_is_stored_and_the_next_broker_tries_again(box):
    with box.machine.fail("cuMemAllocFromPoolAsync"):
        broker = box.serve()
        wait_for_value(lambda: outcome(box), "failed")
    assert "failed" in box.gpuquota("serve", "--check").stdout
    restart(box, broker)
    wait_for_value(lambda: outcome(box), "passed")


def test_self_test_that_hangs_holds_up_no_slab_request_under_auto_and_gives_way_to_a_job(box):
    with box.machine.block("cuMemPoolImportPointer") as fault:
        box.serve()
        wait_until(lambda: fault.hits, "the self-test hangs")
        assert {psutil.Process(pid).cmdline()[0] for pid in box.machine.process_bytes()} == {
            "gpuquota-self-test"
        }
        job = raw_shim(box).join(limit="1GiB")
        job.charge(64 * MiB)
        job.send(Kind.SLAB, size=64 * MiB, id=1)
        job.send(Kind.MEASURE, id=2)  # takes a look at the card, so only a longer wait would let it overtake
        first = job.receive()
        assert (first.frame.id, first.kind, outcome(box)) == (1, Kind.DENIED, "running")
        box.puppet(limit=15 * GiB, allocator="direct").alloc(15 * GiB - 256 * MiB)
    assert outcome(box) == "untested"


def test_shim_of_the_first_release_is_offered_pools_only_if_it_asks_for_them(box):
    """It would pool every caller's blocks."""
    box.serve()
    for allocator in ("auto", "pool"):
        job = raw_shim(box)
        job.hello(limit="1GiB", allocator=allocator)
        assert bool(job.ask(Kind.OPEN).frame.flags & Flag.POOL) == (allocator == "pool")


@pytest.mark.machine(switches={"exclusive": True})
def test_socket_of_a_dead_mps_daemon_does_not_open_an_exclusive_card(box):
    control = mps.control_socket(box)
    box.serve(CUDA_MPS_PIPE_DIRECTORY=box.folder)
    assert box.status()["gpus"][0]["traits"] == ["mps"]
    control.setblocking(False)
    with pytest.raises(BlockingIOError):  # the daemon has not been disturbed
        control.accept()
    control.close()
    wait_for_value(lambda: box.status()["gpus"][0]["traits"], ["exclusive"])


def test_nothing_is_tested_unasked_under_mps_or_where_the_default_is_direct(box):
    starts = box.machine.count("cuInit")
    mps.control_socket(box)
    broker = box.serve(CUDA_MPS_PIPE_DIRECTORY=box.folder)
    assert "not run: the card is under MPS" in box.gpuquota("status").stdout
    box.configure('[defaults]\nallocator = "direct"')
    broker = restart(box, broker)
    assert (outcome(box), holders(broker.pid), starts.calls) == ("untested", [], 0)


@pytest.mark.machine(context_bytes=414 * MiB, switches={"nvml_process_bytes": "unavailable"})
def test_with_no_figures_for_processes_the_test_steps_aside_for_the_first_context_and_runs_again(box):
    with box.machine.block("cuMemPoolImportPointer") as fault:
        box.serve()
        wait_until(lambda: fault.hits, "the self-test is on the card")
        box.puppet(limit=LIMIT, allocator="direct")
    assert box.job_bytes() == 414 * MiB
    wait_for_value(lambda: outcome(box), "passed")


@pytest.mark.machine(switches={"exclusive": True})
def test_exclusive_card_gets_no_context_of_the_brokers_even_for_a_job_that_asks_for_pools(box):
    contexts = box.machine.count("cuDevicePrimaryCtxRetain")
    box.serve()
    box.puppet(limit=LIMIT, allocator="pool").alloc(GiB)
    assert (contexts.calls, box.used_bytes()) == (1, GiB + 256 * MiB)
    assert "not run: the card is exclusive" in box.gpuquota("status").stdout


@pytest.mark.machine(switches={"pool_ipc": "refused"})
def test_job_that_awaits_the_verdict_gets_it_though_another_makes_the_first_context(box):
    insistent = box.puppet(limit=LIMIT, allocator="pool", context=False)
    with box.machine.block("cuDevicePrimaryCtxRetain", times=1) as fault:
        insistent.send("try_open")
        wait_until(lambda: fault.hits, "the self-test has begun")
        box.puppet(limit=LIMIT, allocator="direct")
    assert insistent.receive() != SUCCESS and "self-test" in insistent.stderr
