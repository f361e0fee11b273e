"""A driver may keep a duplicate of each imported pool's descriptor, which pins the slab in any child."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

from support import GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated

CONTEXT = 256 * MiB

# Each gives the pid of a child that lives until its parent ends.
CHILDREN = """
import threading
lifeline, _held = os.pipe()
os.set_inheritable(lifeline, True)

def fork():
    if not (pid := os.fork()):
        os.close(_held)
        os.read(lifeline, 1)
        os._exit(0)
    return pid

def spawn():
    return os.posix_spawnp("cat", ["cat"], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, lifeline, 0)])
"""
BLOCKS = "def take(size): return alloc(size)\ndef give(block): free(block)"
BUFFERS = """
import gpuquota
job = gpuquota.Client(timeout=60).reserve(limit)
buffers = []
def take(size): buffers.append(job.allocate(size)); return len(buffers) - 1
def give(index): buffers[index].free()
"""


def pins(pid):
    """The simulated driver's exported descriptors are files of this name."""
    found = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += "/ticket" in os.readlink(link)
    return found


@pytest.fixture(params=["blocks", "buffers"])
def importer(request, box):
    """Starts a process that imports slabs: through the shim, or through the Python API."""

    def start(limit):
        puppet = box.puppet(limit=limit, allocator="pool") if request.param == "blocks" else box.puppet()
        puppet.execute(BLOCKS if request.param == "blocks" else BUFFERS, limit=limit)
        puppet.execute(CHILDREN)
        return puppet

    # With no slab left, the holder and its context stay a while only for a process that has the shim.
    start.empty_bytes = 2 * CONTEXT if request.param == "blocks" else CONTEXT
    return start


@pytest.mark.parametrize("kept", [True, False])
def test_children_that_live_on_pin_no_slab(box, importer, kept):
    box.machine.set("import_keeps_descriptor", kept)
    job = importer("2GiB")
    for _ in range(3):
        block = job.take(1536 * MiB)
        assert (box.job_bytes(field="pooled_bytes"), pins(job.pid)) == (1536 * MiB, kept)
        children = [job.fork(), job.spawn()]
        job.give(block)
        wait_for_value(box.used_bytes, importer.empty_bytes)
        assert [(psutil.Process(pid).status() == "zombie", pins(pid)) for pid in children] == [(False, 0)] * 2


@pytest.mark.parametrize("after", [False, True])
def test_fork_in_the_middle_of_an_import_neither_waits_nor_pins(box, importer, after):
    job = importer("2GiB")
    job.give(job.take(32 * MiB))
    wait_for_value(box.used_bytes, importer.empty_bytes)
    with box.machine.block("cuMemPoolImportFromShareableHandle", pid=job.pid, after=after) as fault:
        job.execute("""
            got = []
            taker = threading.Thread(target=lambda: open_context() or got.append(take(1 << 30)))
            taker.start()
        """)
        wait_until(lambda: fault.hits, "the import has begun")
        assert pins(job.pid) == 1 + after
        child = job.fork()
    job.execute("taker.join(); give(got[0])")
    wait_for_value(box.used_bytes, importer.empty_bytes)
    assert pins(child) == 0


def test_child_keeps_the_programs_own_descriptors(box, importer):
    job = importer("2GiB")
    job.execute("""
        import fcntl, signal
        own = os.open("own", os.O_CREAT | os.O_RDWR)
        fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGRTMIN)
        os.set_inheritable(own, True)
    """)
    job.take(GiB)
    for pid in (job.fork(), job.spawn()):
        assert os.readlink(f"/proc/{pid}/fd/{job.evaluate('own')}") == str(box.folder / "own")


@pytest.mark.machine(gpus=[80 * GiB])
@pytest.mark.parametrize(
    ("ulimit", "slabs"),
    [
        (128, 32),
        pytest.param(1024, 256, marks=pytest.mark.slow),
        pytest.param(4096, 256, marks=pytest.mark.slow),
    ],
)
def test_slabs_take_a_quarter_of_the_descriptors_that_select_can_use(box, importer, ulimit, slabs):
    job = importer("72GiB")
    job.execute("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (n, n))", n=ulimit)
    blocks = 560 if ulimit >= 1024 else 70
    job.execute("for _ in range(blocks): take(size)", blocks=blocks, size=128 * MiB)
    assert pins(job.pid) == slabs
    assert box.used_bytes() == 2 * CONTEXT + blocks * 128 * MiB
