"""The limit holds, by the card's own count, with either backing."""

import signal
import sys

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

LIMIT = 4 * GiB


def whole_pages(size):
    return size - size % (2 * MiB)


def holder_bytes(box, allocator):
    return box.context_bytes if allocator == "pool" else 0


def test_context_counts_and_the_rest_can_be_had_to_the_byte(box, allocator):
    job = box.puppet(limit=LIMIT, allocator=allocator)
    free_bytes, total_bytes = job.mem_info()
    assert (free_bytes, total_bytes) == (box.about(whole_pages(LIMIT - box.context_bytes)), LIMIT)

    pointer = job.alloc(free_bytes)
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY
    assert box.job_bytes() == box.about(box.context_bytes + free_bytes)
    assert box.job()["denials"] == 1

    job.free(pointer)
    wait_for_value(job.mem_info, (box.about(free_bytes), LIMIT))


@pytest.mark.simulated
def test_full_job_holds_exactly_its_limit_on_the_card(box, allocator):
    job = box.puppet(limit=LIMIT, allocator=allocator)
    job.alloc(3840 * MiB)
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY
    assert box.used_bytes() in (LIMIT, LIMIT + holder_bytes(box, allocator))


@pytest.mark.machine(context_bytes=414 * MiB)
def test_context_cost_is_measured_not_assumed(box, allocator):
    assert box.puppet(limit=LIMIT, allocator=allocator).mem_info() == (3682 * MiB, LIMIT)


@pytest.mark.simulated
@pytest.mark.parametrize("how", ["spawn", "fork"])
def test_processes_of_a_job_share_one_limit(box, allocator, how):
    first = box.puppet(limit=LIMIT, allocator=allocator, context=False)
    second = first.child(how)
    first.open_context()
    first.alloc(3072 * MiB)

    assert second.try_alloc(1024 * MiB)[0] == OUT_OF_MEMORY
    assert second.try_alloc(512 * MiB)[0] == SUCCESS
    assert box.job_bytes() == LIMIT
    assert {first.pid, second.pid} <= set(box.job()["pids"])
    assert box.used_bytes() <= LIMIT + holder_bytes(box, allocator)


@pytest.mark.parametrize("how", ["spawn", "fork"])
def test_process_scope_gives_each_child_a_limit_of_its_own(box, allocator, how):
    parent = box.puppet(limit=LIMIT, allocator=allocator, scope="process", context=False)
    for child in [parent.child(how), parent.child(how)]:
        child.alloc(3 * GiB)
        assert child.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert len(box.status()["jobs"]) == 2


def test_child_with_another_size_is_a_job_of_its_own_but_not_with_another_spelling(box):
    parent = box.puppet(limit="4GiB")
    same, other = parent.child(limit="4096MiB"), parent.child(limit="2GiB")
    assert (same.mem_info()[1], other.mem_info()[1]) == (4 * GiB, 2 * GiB)
    jobs = sorted(sorted(job["pids"]) for job in box.status()["jobs"])
    assert jobs == sorted([sorted([parent.pid, same.pid]), [other.pid]])


def test_child_of_a_parent_with_no_context_is_capped(box, allocator):
    runner = box.puppet(limit=LIMIT, allocator=allocator, context=False).child()
    assert runner.try_alloc(6 * GiB)[0] == OUT_OF_MEMORY


@pytest.mark.simulated
def test_driver_and_nvml_all_report_the_share(box, allocator):
    job = box.puppet(limit=LIMIT, allocator=allocator)
    job.alloc(GiB)
    job.execute("""
        import pynvml
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        views = [pynvml.nvmlDeviceGetMemoryInfo(card, v) for v in (None, pynvml.nvmlMemory_v2)]
    """)
    assert job.mem_info() == (2816 * MiB, LIMIT)
    assert job.get("cuDeviceTotalMem_v2", 0) == LIMIT
    assert job.evaluate("[(v.total, v.free, v.used) for v in views]") == [(LIMIT, 2816 * MiB, 1280 * MiB)] * 2


def test_neighbour_does_not_move_what_a_job_sees_free(box, allocator):
    job, neighbour = (box.puppet(limit=LIMIT, allocator=allocator) for _ in range(2))
    free_bytes = whole_pages(LIMIT - box.context_bytes)
    assert job.mem_info()[0] == box.about(free_bytes)
    neighbour.alloc(3 * GiB)
    assert job.mem_info()[0] == box.about(free_bytes)
    job.alloc(GiB)
    assert job.mem_info()[0] == box.about(free_bytes - GiB)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_ended_job_gives_everything_back(box, allocator, ending):
    job = box.puppet(limit=LIMIT, allocator=allocator)
    for size in (2 * GiB, 100 * MiB, 4096):
        job.alloc(size)
    assert box.used_bytes() > 2 * GiB
    assert bool(box.job_bytes(field="pooled_bytes")) == (allocator == "pool")

    job.exit() if ending == "exit" else job.signal(signal.SIGKILL)
    wait_until(lambda: box.used_bytes() < box.context_bytes // 2, "the card is empty")
    wait_for_value(lambda: box.status()["jobs"], [])


def test_jobs_that_do_not_fit_wait_in_order_and_say_why(box):
    size = box.card_bytes * 6 // 10
    running = box.puppet(limit=size, name="running")
    waiting = []
    for name in ("first", "second"):
        waiting.append(box.puppet(limit=size, name=name, context=False))
        waiting[-1].send("open_context")
        wait_until(lambda: "wait" in waiting[-1].stderr)
        assert box.job(name)["state"] == "waiting" and box.job(name)["reason"]

    running.exit()
    waiting[0].receive()
    assert not waiting[1].answered()
    waiting[0].exit()
    waiting[1].receive()


CUDA_PYTHON = """
from cuda.bindings import driver as cu
cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
blocks = 0
while cu.cuMemAlloc(256 << 20)[0] == cu.CUresult.CUDA_SUCCESS:
    blocks += 1
print(blocks, cu.cuMemGetInfo()[2], flush=True)
import signal; signal.pause()
"""

C_PROGRAM = r"""
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    CUcontext context;
    CUdeviceptr block;
    size_t free_bytes, total_bytes;
    int blocks = 0;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    while (cuMemAlloc(&block, 256 << 20) == CUDA_SUCCESS) blocks++;
    if (cuMemGetInfo(&free_bytes, &total_bytes)) return 1;
    printf("%d %zu\n", blocks, total_bytes);
    fflush(stdout);
    pause();
}
"""


@pytest.mark.parametrize("language", ["python", "c"])
def test_program_that_takes_all_it_can_gets_its_limit(box, allocator, language):
    if language == "python":
        job = box.start(sys.executable, "-c", CUDA_PYTHON, limit="2GiB", allocator=allocator)
    else:
        program = box.compile(C_PROGRAM)
        job = box.start("gpuquota", "run", "--limit", "2GiB", "--allocator", allocator, "--", program)
    wait_until(lambda: job.stdout_text or job.poll() is not None)

    counts = [(2 * GiB - box.context_bytes + sign * box.slack_bytes) // (256 * MiB) for sign in (-1, 1)]
    assert job.stdout_text in [f"{blocks} {2 * GiB}\n" for blocks in counts], job.stderr_text
    held_bytes = int(job.stdout_text.split()[0]) * 256 * MiB
    assert held_bytes < box.used_bytes() <= 2 * GiB + holder_bytes(box, allocator) + box.slack_bytes
