"""By default the broker's pools serve PyTorch's caching allocator, and nobody else."""

import pytest

from support import GiB, MiB, wait_for_value, wait_until

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

BLOCK = 256 * MiB

OWN_ALLOCATOR = """
#include <cuda.h>
void *take(size_t bytes, int device, void *stream) {
    (void)device, (void)stream;
    CUdeviceptr address = 0;
    return cuMemAlloc(&address, bytes) ? NULL : (void *)address;
}
void give(void *address) { cuMemFree((CUdeviceptr)address); }
"""


def pooled_bytes(box, job):
    return box.machine.imported_bytes().get(job.pid, 0)


def test_tensors_are_pooled_and_other_callers_in_the_process_are_not(box):
    job = box.puppet(limit=4 * GiB)
    job.alloc(BLOCK)  # before PyTorch is there
    job.execute("import torch; tensor = torch.empty(20 << 20, dtype=torch.uint8, device='cuda')")
    slab_bytes = pooled_bytes(box, job)
    assert slab_bytes > 20 * MiB  # so it has room that others could fall into

    library = box.compile(OWN_ALLOCATOR, "-shared", "-fPIC")
    with box.machine.count("cuMemAlloc", pid=job.pid) as direct:
        job.alloc(2 * MiB)
        job.execute(
            "assert not ctypes.CDLL('libcudart.so.13').cudaMalloc(byref(c_void_p()), c_size_t(2 << 20))"
        )
        job.execute(
            """
            own = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
            with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(own.allocator())):
                registered = torch.empty(2 << 20, dtype=torch.uint8, device="cuda")
            """,
            library=str(library),
        )
        assert (direct.calls, pooled_bytes(box, job)) == (3, slab_bytes)


def test_first_tensor_does_not_wait_for_the_self_test_and_later_ones_are_pooled(box, torch_job):
    box.is_tested = False
    job = torch_job(limit=8 * GiB)
    with box.machine.block("cuMemPoolImportPointer") as fault:
        job.free_and_total()
        wait_until(lambda: fault.hits, "the self-test hangs")
        assert job.hold(BLOCK)
        assert (pooled_bytes(box, job), box.status()["gpus"][0]["self_test"]) == (0, "running")
    wait_until(lambda: (job.hold(32 * MiB), pooled_bytes(box, job))[1], "a tensor is pooled")


def test_torch_cuda_graph_keeps_the_emptied_cache_until_its_capture_ends(box, torch_job):
    job = torch_job(limit=4 * GiB)
    job.hold(BLOCK)
    job.cache(BLOCK, 4)
    box.machine.set("trace", True)
    job.execute("""
        import time
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensors[0][:16].copy_(tensors[0][16:32])
            time.sleep(0.5)  # five times as long as an empty slab stays
    """)
    wait_for_value(lambda: pooled_bytes(box, job), BLOCK)
    calls = box.machine.calls(job.pid)
    begin, end = (next(i for i, name in enumerate(calls) if word in name) for word in ("BeginCap", "EndCap"))
    assert not {"cuMemFree_v2", "cuMemPoolDestroy"} & set(calls[begin:end])


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_pytorch_is_not_pooled_on_two_gpus_in_a_rank_on_a_card_that_suits_no_holder_or_uncached(
    box, torch_job
):
    (box.folder / "control").touch()
    parent = torch_job(limit=8 * GiB)
    one = {"CUDA_VISIBLE_DEVICES": "0"}
    for variables, expected_bytes in [
        (one, BLOCK),
        ({}, 0),
        (one | {"WORLD_SIZE": "2"}, 0),
        (one | {"LOCAL_RANK": "0"}, 0),
        (one | {"CUDA_MPS_PIPE_DIRECTORY": box.folder}, 0),
        (one | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, 0),
    ]:
        job = parent.child("fork", context=False, **variables)  # saves importing PyTorch again
        assert job.hold(BLOCK)
        assert pooled_bytes(box, job) == expected_bytes, variables
    for switch in ("mps", "exclusive"):
        box.machine.set(switch, True)
        job = parent.child("fork", context=False, CUDA_VISIBLE_DEVICES="1")  # the others are on card 0
        assert job.hold(BLOCK) and not box.machine.imported_bytes(1), switch
        job.kill()
        box.machine.set(switch, False)


def test_child_that_is_forked_while_a_thread_allocates_can_load_a_library(torch_job):
    job = torch_job(limit=4 * GiB)
    job.execute("""
        import signal, threading

        def churn():
            open_context()
            while not done:
                free(alloc(4096))

        def forked_child_loads():
            if not (pid := os.fork()):
                signal.alarm(20)
                ctypes.CDLL("libanl.so.1")
                os._exit(0)
            return os.waitpid(pid, 0)[1] == 0

        done = False
        threading.Thread(target=churn).start()
    """)
    assert job.evaluate("all(forked_child_loads() for _ in range(100))")
    job.execute("done = True")
