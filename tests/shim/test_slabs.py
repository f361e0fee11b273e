"""When slabs come and go, and that trouble with one never fails a job."""

import csv

import pytest

from support import ROOT, SUCCESS, GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated

TRACES = sorted((ROOT / "benchmarks" / "traces").glob("*.csv"))
CONTEXT = 256 * MiB


def pooled_mib(box, job):
    return box.machine.imported_bytes().get(job.pid, 0) // MiB


def test_empty_slab_goes_back_by_itself_and_at_once_for_a_sibling(box, start):
    job = start(limit="4GiB", allocator="pool")
    sibling = start(job)
    job.free(job.alloc(3 * GiB))
    wait_for_value(box.used_bytes, 3 * CONTEXT)
    box.machine.reset_peak()  # of the self-test

    with box.machine.delay("cuMemFree", 0.3, pid=job.pid):
        job.free(job.alloc(3 * GiB))
        assert sibling.mem_info()[0] == 3584 * MiB
        assert sibling.try_alloc(3584 * MiB)[0] == SUCCESS
    assert box.job()["denials"] == 0
    assert box.machine.peak_bytes() <= 4 * GiB + CONTEXT


def test_blocks_go_direct_when_too_large_or_when_a_slab_would_cost_the_job_its_last_room(box, start):
    job = start(limit="12GiB", allocator="pool")
    job.alloc(4 * GiB + 1)
    assert pooled_mib(box, job) == 0
    job.alloc(4 * GiB)
    job.alloc(2 * GiB)
    assert pooled_mib(box, job) == 6144
    job.alloc(20 * MiB)  # past half of the limit, a slab must be filled by its block
    job.alloc(64 * MiB)
    assert pooled_mib(box, job) == 6208
    assert box.job_bytes() == (256 + 4098 + 6208 + 20) * MiB


def test_room_is_kept_only_for_a_size_that_repeats(box, start):
    job = start(limit="12GiB", allocator="pool")
    job.alloc(74 * MiB)
    assert pooled_mib(box, job) == 96
    for _ in range(11):
        job.alloc(74 * MiB)
    assert pooled_mib(box, job) <= 1.05 * 12 * 74  # a slab each would take 30% more


@pytest.mark.parametrize(
    "function", ["cuMemPoolImportFromShareableHandle", "cuMemPoolSetAccess", "cuMemPoolImportPointer"]
)
def test_slab_that_cannot_be_imported_is_given_back_and_the_block_goes_direct(box, start, function):
    job = start(limit="4GiB", allocator="pool")
    job.alloc(32 * MiB)
    with box.machine.fail(function, pid=job.pid) as fault:
        block = job.alloc(GiB)
        assert fault.hits == 1
    job.write(block, b"fine")
    assert (pooled_mib(box, job), job.stderr) == (32, "")
    assert box.job_bytes() == box.used_bytes() - CONTEXT == (256 + 32 + 1024) * MiB
    wait_until(lambda: job.alloc(32 * MiB) and pooled_mib(box, job) > 32, "blocks are pooled again", 4)


@pytest.mark.parametrize(
    ("config", "variable", "expected_mib"),
    [
        ("", None, 0),
        ('[defaults]\nallocator = "pool"', None, 64),
        ('[defaults]\nallocator = "pool"', "auto", 0),
        ('[defaults]\nallocator = "direct"', "pool", 64),
    ],
)
def test_program_that_is_not_pytorch_is_pooled_only_if_its_variable_or_else_the_config_says_so(
    box, start, config, variable, expected_mib
):
    box.configure(config + '\nlimit = "1GiB"' if config else '[defaults]\nlimit = "1GiB"')
    for way in ({"limit": "1GiB"}, {"run": []}):
        job = start(allocator=variable, **way)
        job.alloc(64 * MiB)
        assert pooled_mib(box, job) == expected_mib, way


def test_empty_slabs_stay_until_a_capture_ends_unless_a_block_needs_their_room(box, start):
    job = start(limit="4GiB", request="1GiB", allocator="pool")
    stream = job.get("cuStreamCreate", 1)
    job.execute("""
        def empty_cache_and_capture(size, stream):
            free(alloc(size))
            must("cuStreamBeginCapture_v2", stream, 2)
    """)
    box.machine.set("trace", True)

    def destroyed_during_capture():
        calls = box.machine.calls(job.pid)
        return "cuMemPoolDestroy" in calls[len(calls) - calls[::-1].index("cuStreamBeginCapture_v2") :]

    # On a busy machine the slab may have gone before the capture begins.
    while not (job.empty_cache_and_capture(2 * GiB, stream) or pooled_mib(box, job)):
        job.execute("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)
    job.alloc(64 * MiB)  # a new slab would otherwise send the empty ones back first
    box.gpuquota("reclaim", box.job()["id"], check=False)
    assert (pooled_mib(box, job), destroyed_during_capture()) == (2048 + 64, False)
    job.execute("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)
    wait_for_value(lambda: pooled_mib(box, job), 64)

    job.empty_cache_and_capture(2 * GiB, stream)
    assert job.try_alloc(3 * GiB)[0] == SUCCESS
    job.execute("must('cuStreamEndCapture', stream, byref(c_void_p()))", stream=stream)


@pytest.mark.machine(gpus=[1024 * GiB])  # so that 64 slabs could take every address
def test_many_slabs_leave_addresses_for_the_programs_own_pool(box, start):
    job = start(limit="4GiB", allocator="pool")
    blocks = [job.alloc(32 * MiB) for _ in range(70)]
    assert job.out("cuMemAllocAsync", MiB, 0)[0] == SUCCESS
    assert pooled_mib(box, job) == 60 * 32
    job.free(blocks[0])
    wait_for_value(lambda: pooled_mib(box, job), 59 * 32)
    wait_until(lambda: job.alloc(32 * MiB) and pooled_mib(box, job) == 60 * 32, "blocks are pooled again", 4)


REPLAY = """
def replay(steps):
    live = {}
    for block, size in steps:
        if size:
            result, live[block] = try_alloc(size)
            if result:
                return False
        else:
            free(live.pop(block))
    return True
"""


def read_trace(path):
    with path.open() as lines:
        rows = csv.DictReader(lines)
        return [(row["id"], int(row["bytes"]) if row["op"] == "alloc" else 0) for row in rows]


def asked_bytes(steps):
    """After each step."""
    live, totals = {}, []
    for block, size in steps:
        live[block] = size
        totals.append(sum(live.values()))
    return totals


def test_there_are_traces():
    assert len(TRACES) == 6


@pytest.mark.machine(gpus=[256 * GiB])
@pytest.mark.parametrize(
    "path",
    [path if "notebook" in path.name else pytest.param(path, marks=pytest.mark.slow) for path in TRACES],
    ids=lambda path: path.name.split(".")[0],
)
def test_real_models_allocations_waste_little(box, start, path):
    steps = read_trace(path)
    asked = asked_bytes(steps)
    job = start(limit="160GiB", allocator="pool")
    live, poolable_bytes, pooled_bytes = {}, 0, 0
    with box.machine.count("cuMemAlloc", pid=job.pid) as direct:
        for at, (block, size) in enumerate(steps):
            before = direct.calls
            live[block] = job.alloc(size) if size else job.free(live[block])
            if size <= 4 * GiB:
                poolable_bytes += size
                pooled_bytes += size * (direct.calls == before)
            if not size and (at + 1 == len(steps) or steps[at + 1][1]):
                bound = 2 * CONTEXT + asked[at] + 512 * MiB
                wait_until(lambda: box.used_bytes() <= bound, "at most 512 MiB lies idle")  # noqa: B023
    assert box.machine.peak_bytes() - 2 * CONTEXT <= 1.05 * max(asked)
    assert pooled_bytes >= 0.9 * poolable_bytes
    job.kill()

    tight = start(limit=int(1.03 * (max(asked) + CONTEXT)), allocator="pool")
    tight.execute(REPLAY)
    assert tight.replay(steps), tight.stderr
