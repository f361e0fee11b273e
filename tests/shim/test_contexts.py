"""Every kind of context is charged while it lives, and takes its blocks with it."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value

pytestmark = pytest.mark.simulated

LIMIT = 4 * GiB


def charged_mib(box):
    return sum(gpu["used_bytes"] for job in box.status()["jobs"] for gpu in job["gpus"]) // MiB


def held_mib(box, job):
    return (box.machine.process_bytes().get(job.pid, 0) + box.machine.imported_bytes().get(job.pid, 0)) // MiB


def test_only_calls_that_succeed_move_the_charge(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator, context=False)
    charges = []
    with box.machine.fail("cuDevicePrimaryCtxRetain", pid=job.pid):
        assert job.try_open() == OUT_OF_MEMORY
    charges.append(charged_mib(box))
    for step in (job.open_context, job.open_context, lambda: job.alloc(GiB)):
        step()
        charges.append(charged_mib(box))
    job.must("cuDevicePrimaryCtxRelease_v2", 0)
    charges.append(charged_mib(box))
    with box.machine.fail("cuDevicePrimaryCtxRelease", pid=job.pid):
        assert job.call("cuDevicePrimaryCtxRelease_v2", 0) != SUCCESS
    charges.append(charged_mib(box))
    job.must("cuDevicePrimaryCtxRelease_v2", 0)
    assert [*charges, charged_mib(box)] == [0, 256, 256, 1280, 1280, 1280, 0]
    assert held_mib(box, job) == 0


@pytest.mark.parametrize("reset", ["cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2"])
@pytest.mark.machine(switches={"reset_context_has_device": True})
def test_reset_frees_every_block_and_the_job_goes_on(box, start, allocator, reset):
    job = start(limit=LIMIT, allocator=allocator)
    blocks = [job.alloc(size) for size in (GiB, 20 * MiB, 100, 5000)]
    job.must(reset, 0)
    assert (charged_mib(box), held_mib(box, job)) == (0, 0)
    assert job.try_alloc(MiB)[0] != SUCCESS

    job.open_context()
    assert all(job.call("cuMemFree_v2", block) != SUCCESS for block in blocks)
    assert job.mem_info()[0] == 3840 * MiB
    job.alloc(100)
    assert charged_mib(box) == held_mib(box, job) == (288 if allocator == "pool" else 258)


def test_each_context_of_the_programs_own_takes_only_its_own_blocks_along(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator, context=False)
    job.must("cuInit", 0)
    contexts, blocks = [], []
    for name, arguments in [("_v2", [0, 0]), ("_v3", [None, 0, 0, 0]), ("_v4", [None, 0, 0])]:
        contexts.append(job.get(f"cuCtxCreate{name}", *arguments))
        blocks.append(job.alloc(128 * MiB))
        job.write(blocks[-1], name.encode())
    assert charged_mib(box) == held_mib(box, job) == 3 * 384

    job.must("cuCtxDestroy_v2", contexts[0])
    assert charged_mib(box) == held_mib(box, job) == 2 * 384
    assert job.read(blocks[2], 3) == b"_v4"
    assert job.get("cuCtxGetCurrent") == contexts[2]
    job.get("cuCtxAttach", 0)
    job.must("cuCtxDetach", contexts[2])
    assert charged_mib(box) == 2 * 384
    job.must("cuCtxDetach", contexts[2])
    assert charged_mib(box) == held_mib(box, job) == 384
    job.must("cuCtxDestroy", contexts[1])
    assert (charged_mib(box), held_mib(box, job)) == (0, 0)


def test_context_that_does_not_fit_is_refused_and_one_that_does_displaces_an_empty_slab(
    box, start, allocator
):
    job = start(limit=GiB, allocator=allocator)
    primary, block = job.get("cuCtxGetCurrent"), job.alloc(640 * MiB)
    assert job.out("cuCtxCreate_v2", 0, 0)[0] == OUT_OF_MEMORY
    assert "context" in job.stderr
    assert job.get("cuCtxGetCurrent") == primary
    assert charged_mib(box) == held_mib(box, job) == 896
    job.execute("free(block); get('cuCtxCreate_v2', 0, 0)", block=block)
    assert charged_mib(box) == 512


@pytest.mark.machine(gpus=[16 * GiB, 8 * GiB])
def test_card_smaller_than_the_limit_can_be_looked_at_but_not_used(start):
    job = start(limit=12 * GiB)
    assert [job.get("cuDeviceTotalMem_v2", ordinal) for ordinal in (0, 1)] == [12 * GiB, 8 * GiB]
    assert job.stderr == ""
    assert job.try_open(1) != SUCCESS
    assert "8.0 GiB" in job.stderr


GREEN = """
def make_green():
    resource = ctypes.create_string_buffer(4096)
    must("cuDeviceGetDevResource", 0, resource, 1)
    return get("cuGreenCtxCreate", get("cuDevResourceGenerateDesc", resource, 1), 0, 1)
"""


def test_green_context_brings_its_primary_which_owns_its_blocks(box, start, allocator):
    job = start(limit=LIMIT, allocator=allocator, context=False)
    job.must("cuInit", 0)
    job.execute(GREEN)
    first, second = job.make_green(), job.make_green()
    job.must("cuCtxSetCurrent", job.get("cuCtxFromGreenCtx", first))
    job.alloc(GiB)
    assert charged_mib(box) == held_mib(box, job) == 256 + 2 * 4 + 1024
    job.must("cuCtxSetCurrent", 0)
    job.must("cuGreenCtxDestroy", first)
    wait_for_value(lambda: charged_mib(box), 256 + 4 + 1024)
    job.must("cuGreenCtxDestroy", second)
    assert (charged_mib(box), held_mib(box, job)) == (0, 0)


HIDDEN = r"""
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **words) {
    /* By its offset in the driver, as a library's private path would reach it. */
    Dl_info driver;
    long offset;
    CUcontext context;
    CUdeviceptr block;
    size_t free_bytes, total_bytes;
    if (count != 2 || sscanf(words[1], "%lx", &offset) != 1 || cuInit(0)) return 1;
    dladdr(dlsym(RTLD_DEFAULT, "cuGetErrorName"), &driver);
    CUresult (*retain)(CUcontext *, CUdevice) = (void *)((char *)driver.dli_fbase + offset);
    if (retain(&context, 0) || cuCtxSetCurrent(context) || cuMemAlloc(&block, 512 << 20)) return 2;
    if (cuMemGetInfo(&free_bytes, &total_bytes)) return 3;
    printf("%zu %d ", free_bytes >> 20, cuMemAlloc(&block, 512 << 20));
    if (cuDevicePrimaryCtxRelease(0) || cuDevicePrimaryCtxRetain(&context, 0)) return 4;
    if (cuCtxSetCurrent(context)) return 4;
    if (cuMemGetInfo(&free_bytes, &total_bytes)) return 5;
    printf("%zu", free_bytes >> 20);
}
"""


def test_context_that_was_made_out_of_sight_is_charged_when_first_used(box):
    symbols = box.run("nm", "-D", box.machine.library_folder / "libcuda.so.1").stdout.splitlines()
    offset = next(line.split()[0] for line in symbols if line.endswith(" cuDevicePrimaryCtxRetain"))
    program = box.compile(HIDDEN, "-D_GNU_SOURCE")
    assert box.gpuquota("run", "--limit", "1GiB", "--", program, offset).stdout == f"256 {OUT_OF_MEMORY} 768"
