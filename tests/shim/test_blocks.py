"""A block behaves as the driver's own, on either backing, and costs what the card says it does."""

import random

import pytest

from support import INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

LIMIT = 4 * GiB
SIZES = [1, 511, 513, 4096, 70_000, MiB, MiB + 1, 2 * MiB, 21 * MiB + 5]
CONTEXT, MEMORY_TYPE, DEVICE_POINTER, BUFFER_ID, IS_MANAGED, ORDINAL, IPC_CAPABLE = 1, 2, 3, 7, 8, 9, 10
RANGE_START, RANGE_SIZE, MAPPED, HANDLE_TYPES, MEMPOOL = 11, 12, 13, 14, 17


def observe(job):
    """All that a program can learn about its blocks, with addresses made relative."""
    seen = {}
    context = job.get("cuCtxGetCurrent")
    keep = [job.alloc(size) for size in SIZES]  # so that no freed address is in a page that has gone
    for size in SIZES:
        block = job.alloc(size)
        last = block + size - 1
        result, base, length = job.address_range(last)
        numbers = [MEMORY_TYPE, IS_MANAGED, ORDINAL, IPC_CAPABLE, RANGE_SIZE, MAPPED, HANDLE_TYPES, MEMPOOL]
        seen[size] = {
            "alignment": block % (512 if size <= MiB else 2 * MiB),
            "range": (result, base - block, length),
            "one by one": [job.attribute(number, last) for number in numbers],
            "together": job.attributes(numbers, last),
            "addresses": job.attributes([CONTEXT, DEVICE_POINTER, RANGE_START], last)
            == (SUCCESS, [context, last, block]),
            "one id": job.attribute(BUFFER_ID, block) == job.attribute(BUFFER_ID, last),
            "inner free": job.call("cuMemFree_v2", block + 256),
            "free": job.call("cuMemFree_v2", block),
            "second free": job.call("cuMemFree_v2", block),
            "freed range": job.address_range(block)[0],
            "freed attribute": job.attribute(RANGE_START, block)[0],
            "freed attributes": job.attributes([MEMORY_TYPE, RANGE_START], block),
        }
    seen["misuse"] = [job.try_alloc(0)[0], job.call("cuMemAlloc_v2", None, MiB)]
    seen["wild"] = [job.call("cuMemFree_v2", address) for address in (0, 512, 1 << 46, (1 << 64) - 512)]
    seen["absurd"] = [job.try_alloc(size)[0] for size in (1 << 50, 1 << 63, (1 << 64) - 1)]
    for block in keep:
        job.free(block)
    job.must("cuCtxSetCurrent", 0)
    seen["no context"] = [job.try_alloc(MiB)[0], job.call("cuMemGetInfo_v2", None, None)]
    job.must("cuCtxSetCurrent", context)
    return seen


def test_every_answer_about_a_block_is_the_drivers_own(box, start, allocator):
    expected = observe(start())
    assert expected[4096]["second free"] == INVALID_VALUE and expected[4096]["addresses"]
    job = start(limit=LIMIT, allocator=allocator)
    at_start = job.mem_info()
    assert observe(job) == expected
    assert job.mem_info() == (box.about(at_start[0]), LIMIT)

    ids = []
    for size in (4096, 4096, 4 * MiB, 4 * MiB):  # each takes the place of the last
        block = job.alloc(size)
        ids.append(job.attribute(BUFFER_ID, block)[1])
        assert bool(box.job_bytes(field="pooled_bytes")) == (allocator == "pool")
        job.free(block)
    assert len(set(ids)) == 4


CHURN = """
def churn(seed, steps):
    import random
    chance, live = random.Random(seed), {}
    for step in range(steps):
        if live and chance.random() < 0.45:
            block = chance.choice(list(live))
            size, mark = live.pop(block)
            assert read(block, 1) + read(block + size - 1, 1) == 2 * mark
            free(block)
        else:
            size, mark = int(2 ** chance.uniform(0, 25)), bytes([step % 256])
            block = alloc(size)
            assert all(block + size <= other or other + live[other][0] <= block for other in live)
            write(block, mark)
            write(block + size - 1, mark)
            live[block] = size, mark
    return list(live)
"""


@pytest.mark.simulated
def test_random_blocks_never_overlap_and_the_charge_is_what_the_card_holds(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator, name="job")
    job.execute(CHURN)
    live = job.churn(7, 1500)
    holder_bytes = box.context_bytes if allocator == "pool" else 0
    wait_until(lambda: box.job_bytes() == box.used_bytes() - holder_bytes, "the ledger equals the card")
    random.Random(1).shuffle(live)
    for block in live:
        job.free(block)
    assert job.mem_info()[0] == LIMIT - box.context_bytes
    wait_for_value(box.used_bytes, box.context_bytes + holder_bytes)


@pytest.mark.simulated
def test_small_blocks_share_pages_up_to_the_last_byte_of_the_limit(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator)
    job.alloc(3838 * MiB)
    halves = [job.alloc(MiB), job.alloc(MiB)]
    assert job.mem_info()[0] == 0
    assert job.try_alloc(1)[0] == OUT_OF_MEMORY
    assert box.machine.process_bytes()[job.pid] == LIMIT
    job.free(halves.pop())
    job.alloc(MiB)


def test_block_of_the_reported_free_size_succeeds_whatever_came_before(box, start, allocator):
    job = start(limit=LIMIT + 12345, allocator=allocator)
    blocks = [job.alloc(size) for size in [20 * MiB, 3000, 2 * MiB, 50 * MiB] * 6]
    for block in blocks[::2]:
        job.free(block)
    job.free(job.alloc(GiB))
    job.alloc(1)  # must not land in the slab that has just been emptied
    free_bytes = job.mem_info()[0]
    assert free_bytes > LIMIT - box.context_bytes - 700 * MiB
    job.alloc(free_bytes)
    assert job.mem_info()[0] == 0
    assert job.try_alloc(box.job_bytes(field="stranded_bytes") + 2 * MiB)[0] == OUT_OF_MEMORY
    assert ("direct" in job.stderr) == (allocator == "pool")


@pytest.mark.parametrize("size", [4096, 8 * MiB])
def test_place_is_not_used_again_while_earlier_work_may_touch_it(start, allocator, size):
    job = start(limit=LIMIT, allocator=allocator)
    job.alloc(size)
    stream, block = job.get("cuStreamCreate", 1), job.alloc(size)
    job.write_later(block, b"old", stream)
    job.free(block)
    again = job.alloc(size)
    assert again == block or allocator == "direct"
    job.write(again, b"new")
    job.must("cuStreamSynchronize", stream)
    assert job.read(again, 3) == b"new"


def test_job_over_a_lowered_limit_sees_nothing_free_and_cannot_take_back_what_it_frees(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator, name="job")
    block = job.alloc(2 * GiB)
    box.gpuquota("resize", "job", "--limit", "1GiB")
    assert job.mem_info() == (0, GiB)
    assert job.evaluate("free(block) or try_alloc(2 << 30)[0]", block=block) == OUT_OF_MEMORY
    assert job.mem_info() == (box.about(GiB - box.context_bytes), GiB)


GLOBAL, RELAXED = 0, 2


def test_capture_survives_new_slabs_frees_denials_and_returns(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator)
    stream, busy = job.get("cuStreamCreate", 1), job.get("cuStreamCreate", 1)
    job.alloc(2 * MiB)
    early = job.alloc(2 * MiB)
    job.write_later(early, b"old", busy)
    job.free(job.alloc(GiB))  # its slab goes back before the denial

    job.must("cuStreamBeginCapture_v2", stream, GLOBAL)
    job.execute("must('cuThreadExchangeStreamCaptureMode', byref(c_int(mode)))", mode=RELAXED)
    job.free(early)
    assert job.call("cuMemFree_v2", early) == INVALID_VALUE
    late, large = job.alloc(2 * MiB), job.alloc(512 * MiB)
    assert late != early or allocator == "direct"
    job.free(large)
    assert job.try_alloc(LIMIT)[0] == OUT_OF_MEMORY
    job.mem_info()
    job.must("cuMemsetD8Async", late, 1, 16, stream)
    job.execute("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)

    most_bytes = box.context_bytes + 32 * MiB + box.slack_bytes
    wait_until(lambda: box.job_bytes() <= most_bytes, "what was freed meanwhile is back")


@pytest.mark.machine(gpus=[16 * GiB] * 2)
@pytest.mark.parametrize("peers", [True, False])
def test_block_can_be_copied_to_another_gpu(box, start, allocator, peers):
    box.machine.set("peer_access", peers)
    job = start(limit=LIMIT, allocator=allocator)
    first, source = job.get("cuCtxGetCurrent"), job.alloc(MiB)
    job.write(source, b"across")
    job.open_context(1)
    second, target = job.get("cuCtxGetCurrent"), job.alloc(MiB)
    if peers:
        job.must("cuCtxEnablePeerAccess", first, 0)
        assert job.read(source, 6) == b"across"
    job.must("cuMemcpyPeer", target, second, source, first, 6)
    assert job.read(target, 6) == b"across"
    assert bool(box.job_bytes(field="pooled_bytes")) == (allocator == "pool" and peers)

    job.free(source)  # from the other GPU's context
    wait_for_value(lambda: box.job()["gpus"][0]["used_bytes"], box.context_bytes)


def test_sibling_opens_a_shared_block_at_no_cost(box, start, allocator):
    owner = start(limit=LIMIT, allocator=allocator)
    reader = start(owner)
    owner.alloc(4 * MiB)
    blocks = [owner.alloc(4 * MiB), owner.alloc(4 * MiB)]
    owner.write(blocks[1], b"shared")
    used_bytes = box.job_bytes()

    opened = [reader.open_shared(owner.share(block)) for block in (*blocks, blocks[1])]
    assert [result for result, _ in opened] == [SUCCESS] * 3
    first, second, second_again = (address for _, address in opened)
    assert second == second_again
    assert reader.address_range(second + 5) == (SUCCESS, second, 4 * MiB)
    assert reader.call("cuMemFree_v2", second) != SUCCESS
    assert owner.open_shared(owner.share(blocks[0]))[0] != SUCCESS
    reader.must("cuIpcCloseMemHandle", first)
    reader.must("cuIpcCloseMemHandle", second)
    assert reader.read(second, 6) == b"shared"
    reader.write(second, b"answer")
    assert box.job_bytes() == box.about(used_bytes)

    reader.must("cuIpcCloseMemHandle", second)
    assert reader.call("cuIpcCloseMemHandle", second) != SUCCESS
    assert owner.read(blocks[1], 6) == b"answer"
    reader.open_shared(owner.share(blocks[0]))
    reader.must("cuDevicePrimaryCtxRelease_v2", 0)  # closes it too
    owner.must("cuDevicePrimaryCtxRelease_v2", 0)
    wait_until(lambda: box.used_bytes() <= box.context_bytes + box.slack_bytes, "only the holder is left")


def test_another_job_of_the_user_opens_a_block_and_a_pooled_ones_exporter_is_told_who_cannot(
    box, start, allocator
):
    owner, reader = start(limit=LIMIT, allocator=allocator, name="owner"), start(limit=LIMIT, name="reader")
    block = owner.alloc(64 * MiB)
    owner.write(block, b"shared")
    used_bytes = box.job_bytes("reader")
    result, opened = reader.open_shared(owner.share(block))
    assert (result, reader.read(opened, 6), reader.stderr) == (SUCCESS, b"shared", "")
    assert box.job_bytes("reader") == box.about(used_bytes)
    assert (start().open_shared(owner.share(block))[0] == SUCCESS) == (allocator == "direct")
    assert owner.stderr.count("GPUQUOTA_ALLOCATOR=direct") == (allocator == "pool")


@pytest.mark.simulated
def test_by_default_anyone_opens_the_block_of_a_program_that_is_not_pytorch(start):
    owner = start(limit=LIMIT)
    handle = owner.share(owner.alloc(64 * MiB))
    assert [start(limit=limit).open_shared(handle)[0] for limit in (GiB, None)] == [SUCCESS] * 2
    assert owner.stderr == ""


@pytest.mark.simulated
def test_another_user_cannot_open_a_pooled_block_and_is_told_why(box, start):
    box.share()
    box.serve(user="service")
    owner, stranger = start(limit=GiB, allocator="pool", user="user1"), start(limit=GiB, user="user2")
    assert stranger.open_shared(owner.share(owner.alloc(64 * MiB)))[0] != SUCCESS
    assert "same user" in stranger.stderr


@pytest.mark.simulated
def test_job_that_outlives_a_blocks_owner_pays_for_its_slab(box, start):
    owner, reader = start(limit=LIMIT, allocator="pool"), start(limit=LIMIT, name="reader")
    _, opened = reader.open_shared(owner.share(owner.alloc(GiB)))
    owner.kill()
    wait_for_value(lambda: box.job_bytes("reader"), box.context_bytes + GiB)
    reader.must("cuIpcCloseMemHandle", opened)
    wait_for_value(box.used_bytes, box.context_bytes)
    wait_for_value(box.job_bytes, box.context_bytes)
