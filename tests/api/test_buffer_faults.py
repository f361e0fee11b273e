"""Buffers when the link breaks and the broker lives on, and when the driver fails a call that gives back."""

import pytest

import gpuquota
from support import GiB, MiB, wait_for_value, wait_until

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

BREAK = """
import socket, stat

def break_link():
    for fd in map(int, os.listdir("/proc/self/fd")):
        if os.path.exists(f"/proc/self/fd/{fd}") and stat.S_ISSOCK(os.fstat(fd).st_mode):
            with socket.socket(fileno=os.dup(fd)) as each:
                if each.type == socket.SOCK_SEQPACKET:
                    return each.shutdown(socket.SHUT_RDWR)
    raise AssertionError("there is no link")

def link_threads():
    return {thread.ident for thread in threading.enumerate() if thread.name == "gpuquota-link"}
"""


@pytest.fixture
def start(box, program):
    def start(allocator="pool"):
        box.serve(sim_tag="broker")
        owner = program(context=True, sim_tag="owner")
        owner.execute(BREAK)
        owner.execute("job = client.reserve('2GiB', allocator=allocator)", allocator=allocator)
        return owner

    return start


def buffer_bytes(box):
    return box.used_bytes() - box.context_bytes - box.status()["gpus"][0]["broker_bytes"]


def wait_until_all_is_back(box):
    wait_for_value(lambda: (box.status()["jobs"], buffer_bytes(box)), ([], 0))


@pytest.mark.parametrize("freed", ["while it is broken", "once it is remade"])
def test_slab_goes_back_over_a_link_that_was_remade_to_the_same_broker(box, start, freed):
    owner = start()
    owner.execute("first = job.allocate('1536MiB'); old = link_threads(); break_link()")
    if freed == "once it is remade":
        wait_until(lambda: owner.evaluate("link_threads().isdisjoint(old)"))
    owner.execute("first.free(); second = job.allocate('1536MiB')")
    wait_for_value(lambda: (buffer_bytes(box), box.job_bytes()), (1536 * MiB, 1536 * MiB))


@pytest.mark.parametrize(("allocator", "name"), [("direct", None), ("pool", None), ("pool", "weights")])
def test_job_that_is_closed_while_its_link_is_broken_ends_though_its_process_lives(
    box, start, allocator, name
):
    owner = start(allocator)
    owner.execute("buffer = job.allocate('1GiB', name=name); break_link(); job.close()", name=name)
    wait_until_all_is_back(box)


SLOW_READER = """
from gpuquota.clients.buffers.link import Session
receive, may_notice = Session._receive, threading.Event()
Session._receive = lambda session: receive(session) or not may_notice.wait()
"""


def test_job_that_is_closed_before_its_thread_has_noticed_the_broken_link_ends(box, start):
    owner = start("direct")
    owner.execute(SLOW_READER)
    owner.execute("buffer = job.allocate('1GiB'); break_link()")
    assert box.job_bytes() == GiB  # the broker has seen the link end while the buffer was held
    owner.execute("job.close(); may_notice.set()")
    wait_until_all_is_back(box)


def test_job_that_is_closed_before_the_holder_has_freed_its_slab_ends(box, start):
    owner = start()
    owner.execute("buffer = job.allocate('1GiB')")
    with box.machine.delay("cuMemPoolDestroy", 2.6, tag="broker"):  # longer than a free waits
        owner.execute("job.close()")
        wait_until_all_is_back(box)


@pytest.mark.parametrize(
    ("allocator", "function"),
    [
        ("direct", "cuMemUnmap"),
        ("direct", "cuMemRelease"),
        ("pool", "cuMemFree*"),
        ("pool", "cuMemPoolDestroy"),
    ],
)
def test_slab_that_the_driver_will_not_free_stays_charged(box, start, allocator, function):
    owner = start(allocator)
    with box.machine.fail(function, result=999, tag="owner", times=None):
        owner.execute("job.allocate('1536MiB').free()")
    wait_for_value(lambda: (buffer_bytes(box), box.job_bytes()), (1536 * MiB, 1536 * MiB))
    assert isinstance(owner.failure("job.allocate('1536MiB')"), gpuquota.QuotaExceeded)


def test_block_that_cannot_be_made_ready_for_its_stream_goes_back(box, start):
    owner = start()
    with box.machine.fail("cuStreamGetCtx*", result=999, tag="owner", nth=2):
        assert "cuStreamGetCtx failed" in str(owner.failure("job.allocate('1GiB', new_stream())"))
    wait_for_value(lambda: (buffer_bytes(box), box.job_bytes()), (0, 0))
    owner.execute("buffer = job.allocate('2GiB')")
    assert buffer_bytes(box) == 2 * GiB


def test_allocation_that_outlived_its_link_leaves_nothing_to_the_garbage_collector(box, start):
    owner = start()
    owner.execute("import gc; gc.disable(); job.allocate('32MiB').free()")
    pages = "sum('gpuquota-credit' in line for line in open('/proc/self/maps'))"
    with box.machine.block("cuMemPoolCreate", tag="broker") as making:
        owner.execute("made = []; threading.Thread(target=lambda: made.append(job.allocate('1GiB'))).start()")
        wait_until(lambda: making.hits, "the holder is making the slab")
        owner.execute("break_link()")
    wait_until(lambda: owner.evaluate("len(made)"))
    owner.execute("made.clear()")
    wait_for_value(lambda: (buffer_bytes(box), owner.evaluate(pages)), (0, 1), 10)
