"""The holder, and the ballast of --hold."""

import signal

import pytest

from gpuquota.quota.wire import Flag, Kind
from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.raw import holders, raw_shim, status

LIMIT = 4 * GiB

pytestmark = pytest.mark.simulated


def card(box):
    return status(box)["gpus"][0]


def pooled_bytes(box):
    return sum(gpu["pooled_bytes"] for job in status(box)["jobs"] for gpu in job["gpus"])


def test_holder_takes_only_unpromised_memory_and_leaves_for_a_job_that_needs_its_room(box):
    broker = box.serve()
    job = box.puppet(limit=LIMIT, allocator="pool")
    kept = job.alloc(GiB)
    job.write(kept, b"kept")
    assert card(box)["broker_bytes"] == 256 * MiB
    (holder,) = holders(broker.pid)
    assert (holder.name(), holder.cmdline()[0]) == ("gpuquota-holder",) * 2  # nvidia-smi shows the second

    box.puppet(limit=12 * GiB, allocator="direct").alloc(12 * GiB - 256 * MiB)
    job.alloc(2816 * MiB)
    assert (box.used_bytes(), pooled_bytes(box), holders(broker.pid)) == (16 * GiB, GiB, [])
    assert job.read(kept, 4) == b"kept"


def test_slab_comes_cleared(box):
    job = box.puppet(limit=LIMIT, allocator="pool")
    job.alloc(GiB)
    box.machine.set("fresh_memory", "garbage")  # only now: the self-test would fill gigabytes
    pointer = job.alloc(32 * MiB)
    assert pooled_bytes(box) > GiB and job.read(pointer + 31 * MiB, 4096) == bytes(4096)


def test_slab_needs_credit_stays_charged_whatever_the_page_says_and_only_its_owner_returns_it(box):
    box.serve()
    owner = raw_shim(box).join(limit="1GiB", name="owner", allocator="pool")
    assert owner.ask(Kind.SLAB, size=64 * MiB).kind == Kind.DENIED
    assert owner.charge(GiB).kind == Kind.OK
    for size in (0, MiB, 8 * GiB):
        assert owner.ask(Kind.SLAB, size=size).kind == Kind.REFUSED
    slab = owner.ask(Kind.SLAB, size=768 * MiB)
    handle = owner.ask(Kind.SLAB, size=2 * MiB, flags=Flag.VMM)
    assert slab.has_fd and handle.has_fd
    assert owner.ask(Kind.SLAB, size=256 * MiB).kind == Kind.DENIED

    owner.row.used = 0
    assert box.job_bytes("owner") == 770 * MiB

    stranger = raw_shim(box)
    stranger.ask(Kind.HELLO, b"limit=1GiB\0job=other\0name=other\0", flags=Flag.OBSERVER)
    assert stranger.ask(Kind.OPEN).kind == Kind.OK
    stranger.ask(Kind.RETURN, slab=slab.frame.slab)
    assert box.used_bytes() == (256 + 770) * MiB
    assert owner.ask(Kind.RETURN, slab=slab.frame.slab).kind == Kind.OK
    assert box.used_bytes() == (256 + 2) * MiB


@pytest.mark.slow
def test_held_request_is_safe_from_a_greedy_neighbour_and_from_its_holders_death(box, allocator):
    broker = box.serve()
    job = box.puppet(run=["--limit", "4GiB", "--hold", "--allocator", allocator], context=False)
    assert box.used_bytes() == LIMIT
    (first,) = holders(broker.pid)
    first.send_signal(signal.SIGKILL)
    wait_until(lambda: first.pid not in box.machine.process_bytes() and box.used_bytes() == LIMIT)

    greedy = box.puppet()
    greedy.alloc(greedy.mem_info()[0])
    job.open_context()
    for _ in range(15):
        job.alloc(256 * MiB)
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY
    job.exit()
    wait_for_value(box.used_bytes, 12 * GiB)
    wait_for_value(lambda: holders(broker.pid), [])


IPC = """
class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]

def share(pointer):
    must("cuIpcGetMemHandle", byref(handle := Handle()), pointer)
    return bytes(handle)

def attach(handle):
    return get("cuIpcOpenMemHandle_v2", Handle.from_buffer_copy(handle), 1)
"""


@pytest.mark.parametrize("charged", ["owner", "both"])
@pytest.mark.parametrize("ending", ["free", "kill"])
@pytest.mark.slow
def test_slab_that_a_sibling_has_attached_is_charged_once_until_it_lets_go(box, ending, charged):
    box.machine.set("nvml_charges", charged)
    guest = box.puppet(limit=LIMIT, allocator="pool")
    owner = guest.child()
    for process in (owner, guest):
        process.execute(IPC)
    pointer = owner.alloc(GiB)
    owner.write(pointer, b"shared")
    attached = guest.attach(owner.share(pointer))
    guest.get("cuModuleLoadData", b"module")  # 8 MiB, and a measurement
    assert guest.mem_info()[0] == LIMIT - 1544 * MiB

    owner.free(pointer) if ending == "free" else owner.kill()
    contexts_bytes = (512 if ending == "free" else 256) * MiB
    assert guest.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
    wait_for_value(box.job_bytes, contexts_bytes + 1032 * MiB)
    assert guest.read(attached, 6) == b"shared"
    guest.must("cuIpcCloseMemHandle", attached)
    wait_for_value(box.job_bytes, contexts_bytes + 8 * MiB)
    assert box.used_bytes() <= contexts_bytes + (256 + 8) * MiB
