"""A holder that is slow to end: for slabs, ballast and shared buffers alike, the next starts after it."""

import asyncio
import sys
from types import SimpleNamespace

import psutil
import pytest

from gpuquota.broker.cards.observer import OwnUse
from gpuquota.broker.pools.restarter import Restarter, Words
from support import GiB, MiB, wait_for_value, wait_until
from support.raw import holders

pytestmark = pytest.mark.simulated

# A real broker whose killed holders do not end for as long as a file exists, as in a driver that is stuck.
BROKER = """
import os, time
from gpuquota.broker.pools.child import Child
from gpuquota.cli.main import main
wait = Child._wait
def slow_wait(child):
    open("dying", "w").close()
    while os.path.exists("stuck"):
        time.sleep(0.01)
    wait(child)
Child._wait = slow_wait
main(["serve"])
"""


@pytest.fixture
def broker(box):
    broker = box.start(sys.executable, "-c", BROKER)
    wait_until(lambda: "serving" in broker.stderr_text, "the broker serves")
    return broker


@pytest.fixture
def owner(box, broker):
    owner = box.puppet()
    owner.execute("import gpuquota; client = gpuquota.Client()")
    return owner


def kill_slowly(box, broker):
    """Returns what lets the holder end."""
    (holder,) = holders(broker.pid)
    (stuck := box.folder / "stuck").touch()
    holder.kill()
    wait_until((box.folder / "dying").exists)
    wait_for_value(holder.status, psutil.STATUS_ZOMBIE)

    def let_it_end():
        stuck.unlink()
        wait_until(lambda: "died" in broker.stderr_text)

    return let_it_end


@pytest.mark.slow
def test_blocks_go_direct_until_the_last_holder_has_ended(box, broker):
    job = box.puppet(limit=4 * GiB, allocator="pool")
    job.alloc(GiB)
    let_it_end = kill_slowly(box, broker)
    job.alloc(512 * MiB)
    assert (box.job_bytes(field="pooled_bytes"), holders(broker.pid)) == (GiB, [])
    let_it_end()
    assert "the holder of GPU 0 died. Jobs keep their slabs\n" in broker.stderr_text
    wait_until(lambda: job.alloc(32 * MiB) and holders(broker.pid))


@pytest.mark.slow
def test_shared_buffer_is_refused_until_the_last_holder_has_ended(box, broker, owner):
    owner.execute("job = client.reserve('1GiB'); first = job.allocate('1GiB', name='first')")
    let_it_end = kill_slowly(box, broker)
    with pytest.raises(Exception, match="could not be made: the process that makes it died"):
        owner.execute("job.allocate('1GiB', name='second')")
    assert holders(broker.pid) == []
    let_it_end()
    assert "the holder of shared buffers on GPU 0 died. They keep their data\n" in broker.stderr_text
    owner.execute("second = job.allocate('1GiB', name='second')")
    assert box.used_bytes() == box.context_bytes + 2 * GiB


@pytest.mark.slow
def test_ballast_is_taken_again_only_when_the_last_holder_has_ended(box, broker, owner):
    owner.execute("first = client.reserve('2GiB', hold=True)")
    let_it_end = kill_slowly(box, broker)
    second = box.gpuquota("run", "--limit", "1GiB", "--hold", "--", "true")
    assert "could be held on GPU 0 (the process that holds it died). It will be retried" in second.stderr
    assert holders(broker.pid) == []
    let_it_end()
    assert "the ballast's holder on GPU 0 died\n" in broker.stderr_text
    wait_for_value(box.used_bytes, box.context_bytes + 2 * GiB)


def test_holders_end_is_heard_before_anyone_can_see_it_and_so_before_the_next_starts():
    async def restart_twice():
        heard = []
        watch = SimpleNamespace(card=SimpleNamespace(uuid="", index=0), own=OwnUse())
        restarter = Restarter(watch, Words("", ""), heard.append)
        for _ in range(2):
            child = restarter.running()
            restarter.kill()
            while not child.ended.done():
                await asyncio.sleep(0)  # so this runs ahead of the future's callbacks
            assert (heard.pop(), restarter.child) == (child, None)

    asyncio.run(restart_twice())
