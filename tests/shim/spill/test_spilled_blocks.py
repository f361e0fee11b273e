"""Spilled blocks in real processes. The witness for a peer is that card's own count."""

import signal

import pytest

from support import INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

two_cards = pytest.mark.machine(gpus=[8 * GiB] * 2)
CONTEXT, MEMORY_TYPE, DEVICE_ORDINAL, RANGE_START, RANGE_SIZE = 1, 2, 9, 11, 12
ON_DEVICE = 2


@pytest.fixture
def full_job(box):
    """Starts a job whose share of the first card is spent on one block of 1 GiB, `job.first`."""
    box.configure('[spill]\nhost = "16GiB"')

    def start(spill, **variables):
        variables = {"allocator": "direct", "name": "spiller"} | variables
        job = box.puppet(limit=box.context_bytes + GiB + box.slack_bytes, spill=spill, **variables)
        box.fit_limit(GiB)
        job.first = job.alloc(GiB)
        return job

    return start


def spilled(box):
    """To peers, and to the host."""
    share = box.job("spiller")["gpus"][0]
    return share["spilled_bytes"] - share["host_spilled_bytes"], share["host_spilled_bytes"]


@two_cards
def test_blocks_go_to_the_peer_then_the_host_and_to_the_gpu_as_soon_as_it_has_room(box, full_job, allocator):
    job = full_job("peer:2GiB,host:1GiB", allocator=allocator)
    assert job.stderr == ""
    blocks = [job.alloc(GiB) for _ in range(3)]
    assert (box.used_bytes(1), spilled(box)) == (2 * GiB, (2 * GiB, GiB))
    assert job.mem_info() == (0, box.context_bytes + GiB)
    assert job.stderr.count("blocks spill to") == 2 and box.job()["denials"] == 0
    table = box.gpuquota("status").stdout
    for words in ("2.0 GiB spilled to other GPUs", "2.0 GiB of it spilled here", "host: 1.0 GiB of a budget"):
        assert words in table
    assert box.status()["unmanaged"] == [] and box.status()["gpus"][1]["available_bytes"] == 6 * GiB

    assert job.try_alloc(2 * MiB)[0] == job.try_alloc(1)[0] == job.try_alloc(2**64 - 1)[0] == OUT_OF_MEMORY
    assert "Nor can it spill" in job.stderr
    job.free(job.first)
    job.free(blocks.pop(0))
    assert job.out("cuMemAllocManaged", GiB + 2 * MiB, 1)[0] == OUT_OF_MEMORY
    job.alloc(GiB)
    assert (box.used_bytes(1), spilled(box)) == (GiB, (GiB, GiB))
    assert job.out("cuMemAllocManaged", GiB, 1)[0] == OUT_OF_MEMORY  # though the peer has room for it

    job.signal(signal.SIGKILL)
    wait_for_value(lambda: box.status()["jobs"], [])
    status = box.status()
    assert (box.used_bytes(1), status["gpus"][1]["available_bytes"]) == (0, 8 * GiB)
    assert status["host_spilled_bytes"] == 0


@pytest.mark.parametrize("tier", [pytest.param("peer", marks=two_cards), "host"])
def test_spilled_pointer_works_as_any_other(box, full_job, tier):
    job = full_job(f"{tier}:1GiB")
    block, small, second = job.alloc(3 * MiB + 5), job.alloc(100), job.alloc(MiB)
    assert sum(spilled(box)) == 6 * MiB and small % 512 == second % 512 == 0
    for pointer in (block, small, second):
        job.must("cuMemsetD8_v2", pointer, 7, 100)
        job.write(pointer, pointer.to_bytes(8))
    for pointer in (block, small, second):
        job.must("cuMemcpyDtoD_v2", job.first, pointer, 100)
        assert job.read(job.first, 100) == pointer.to_bytes(8) + b"\7" * 92

    context = job.get("cuCtxGetCurrent")
    expected = {CONTEXT: context, MEMORY_TYPE: ON_DEVICE, DEVICE_ORDINAL: 0}
    expected |= {RANGE_START: block, RANGE_SIZE: 3 * MiB + 5}
    assert {number: job.get("cuPointerGetAttribute", number, block + MiB) for number in expected} == expected
    assert job.get("cuMemGetAddressRange_v2", 0, second + 5) == second
    assert job.evaluate("call('cuIpcGetMemHandle', bytes(64), at)", at=block) == INVALID_VALUE
    assert "cannot be shared through cuIpc" in job.stderr

    # A free waits for the copy that is still reading the block.
    stream, host = job.get("cuStreamCreate", 0), job.get("cuMemAllocHost_v2", 8)
    job.must("cuMemcpyDtoHAsync_v2", host, block, 8, stream)
    frees = [job.call("cuMemFree_v2", pointer) for pointer in (block + 512, block, block, small, small)]
    assert frees == [INVALID_VALUE, SUCCESS, INVALID_VALUE, SUCCESS, INVALID_VALUE]
    assert job.evaluate("ctypes.string_at(at, 8)", at=host) == block.to_bytes(8)
    assert sum(spilled(box)) == 2 * MiB
    job.must("cuMemFreeAsync", second, stream)
    assert sum(spilled(box)) == 0


@two_cards
def test_capture_survives_a_spill_and_its_free_and_a_reset_frees_the_rest(box, full_job):
    job = full_job("peer:4GiB")
    job.alloc(GiB), job.alloc(100)
    stream = job.get("cuStreamCreate", 0)
    job.must("cuStreamBeginCapture_v2", stream, 2)  # relaxed, as PyTorch is around its allocations
    job.free(job.alloc(GiB))
    assert box.used_bytes(1) == 2 * GiB + 2 * MiB
    job.evaluate("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)
    wait_for_value(lambda: box.used_bytes(1), GiB + 2 * MiB)
    job.must("cuDevicePrimaryCtxReset_v2", 0)
    assert box.used_bytes(1) == box.status()["gpus"][1]["granted_bytes"] == 0


@two_cards
def test_block_larger_than_the_limit_is_split_where_no_place_takes_it_whole(box, full_job):
    job = full_job("peer:1GiB,host:2GiB")
    job.free(job.first)
    assert job.try_alloc(4 * GiB + 1)[0] == OUT_OF_MEMORY
    block = job.alloc(3 * GiB)
    assert (box.used_bytes(0), box.used_bytes(1)) == (box.context_bytes + GiB, GiB)
    assert spilled(box) == (GiB, GiB)
    for seam in (block + GiB, block + 2 * GiB):
        job.write(seam - 4, seam.to_bytes(8))
    assert all(job.read(at - 4, 8) == at.to_bytes(8) for at in (block + GiB, block + 2 * GiB))
    job.free(block)
    assert (box.used_bytes(0), box.used_bytes(1), spilled(box)) == (box.context_bytes, 0, (0, 0))


@two_cards
def test_neighbours_guarantee_on_the_peer_is_untouched(box, full_job):
    job = full_job("peer:8GiB")
    neighbour = box.puppet(limit="6GiB", allocator="direct", CUDA_VISIBLE_DEVICES="1")
    job.alloc(2 * GiB)
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY
    assert "Nor can it spill: GPU 1 has 0 MiB available" in job.stderr
    neighbour.alloc(6 * GiB - box.context_bytes)
    assert box.used_bytes(1) == 8 * GiB


@two_cards
def test_spill_is_not_charged_to_the_jobs_own_share_of_the_peer(box, full_job):
    job = full_job("peer:4GiB")
    job.open_context(1)
    job.open_context(0)
    block = job.alloc(3 * GiB)
    job.open_context(1)
    job.must("cuMemsetD8_v2", block, 1, 8)
    job.must("cuCtxSetLimit", 0, 1024)  # has the broker measure the process there
    assert job.mem_info()[0] == GiB
    assert [share["used_bytes"] for share in box.job()["gpus"]] == [
        box.context_bytes + GiB,
        box.context_bytes,
    ]


@pytest.mark.machine(gpus=[8 * GiB] * 2, switches={"peer_access": False})
@pytest.mark.parametrize(
    ("run", "words"), [(None, "cannot reach the memory"), ([], "can reach no other GPU")]
)
def test_unreachable_peer_is_skipped_and_the_user_is_told(box, full_job, run, words):
    job = full_job("peer:4GiB,host:1GiB", run=run)
    job.alloc(GiB)
    assert words in job.stderr
    assert spilled(box) == (0, GiB)


@pytest.mark.machine(gpus=[4 * GiB, 8 * GiB, 16 * GiB])
def test_run_shows_the_peer_after_the_jobs_own_gpu(box):
    def shown(*flags, **variables):
        command = (
            "run",
            "--limit",
            "1GiB",
            "--device",
            "1",
            *flags,
            "--",
            "printenv",
            "CUDA_VISIBLE_DEVICES",
        )
        uuids = box.gpuquota(*command, **variables).stdout.strip().split(",")
        return [[box.machine.uuid(index) for index in range(3)].index(uuid) for uuid in uuids]

    assert shown("--spill", "host:1GiB") == [1]
    assert shown("--spill", "peer:8GiB") == [1, 2]
    assert shown(spill="peer:8GiB", CUDA_VISIBLE_DEVICES="0,1") == [1, 0]
    refused = box.gpuquota("run", "--limit", "1GiB", "--spill", "peer:8", "--", "true", check=False)
    assert refused.returncode == 125 and "it has no unit" in refused.stderr


@two_cards
@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"])
def test_driver_that_fails_a_spill_leaves_nothing_charged(box, full_job, call):
    job = full_job("peer:1GiB")
    with box.machine.fail(call, INVALID_VALUE):
        assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert "could not spill to CUDA device 1" in job.stderr
    assert (box.used_bytes(1), spilled(box)) == (0, (0, 0))
    job.alloc(GiB)


@two_cards
@pytest.mark.parametrize("store", ["kept", "lost"])
def test_spill_survives_the_broker(box, full_job, store):
    broker = box.serve()
    job = full_job("peer:2GiB,host:1GiB")
    freed, kept, _ = (job.alloc(GiB) for _ in range(3))
    job.write(kept, b"kept")
    broker.end()
    job.free(freed)
    box.serve(**({"state_dir": box.folder / "elsewhere"} if store == "lost" else {}))
    wait_until(lambda: box.status()["jobs"], "the job is back")
    wait_for_value(lambda: spilled(box), (GiB, GiB))
    wait_for_value(lambda: box.status()["gpus"][1]["available_bytes"], 7 * GiB)
    job.alloc(GiB)
    assert (job.try_alloc(2 * MiB)[0], job.read(kept, 4)) == (OUT_OF_MEMORY, b"kept")


CHURN = """
from concurrent.futures import ThreadPoolExecutor

def churn(context):
    must("cuCtxSetCurrent", context)
    intact = 0
    for turn in range(40):
        blocks = {alloc(size): os.urandom(8) for size in (8, 600 << 10, 3 << 20)}
        for pointer, mark in blocks.items():
            write(pointer, mark)
        for pointer, mark in blocks.items():
            intact += read(pointer, 8) == mark
            free(pointer)
    return intact

def churn_in_threads(count):
    with ThreadPoolExecutor(count) as threads:
        return sum(threads.map(churn, [get("cuCtxGetCurrent")] * count))
"""


@two_cards
def test_threads_spill_side_by_side_within_the_caps(box, full_job):
    job = full_job("peer:8MiB,host:1GiB")
    job.execute(CHURN)
    assert job.churn_in_threads(4) == 4 * 40 * 3
    assert 0 < box.machine.peak_bytes(1) <= 8 * MiB
    assert (box.used_bytes(1), spilled(box)) == (0, (0, 0))
