"""PyTorch spills under its native and expandable allocators, but only once it has dropped its cache."""

import pytest

from support import GiB, MiB, wait_for_value

pytestmark = pytest.mark.frameworks

BLOCK = 320 * MiB  # whole pages for either allocator


@pytest.mark.parametrize("settings", [None, "expandable_segments:True"])
@pytest.mark.parametrize(
    "tier", [pytest.param("peer", marks=pytest.mark.machine(gpus=[8 * GiB] * 2)), "host"]
)
def test_tensors_spill_after_the_cache_is_dropped(box, torch_job, settings, tier):
    box.configure('[spill]\nhost = "16GiB"')
    room = 4 * BLOCK + 16 * MiB
    limit = box.context_bytes + room + box.slack_bytes
    job = torch_job(limit=limit, spill=f"{tier}:{3 * BLOCK}B", PYTORCH_CUDA_ALLOC_CONF=settings)
    job.execute("torch.cuda.Stream(); free_and_total()")  # these are part of what the context costs
    limit = box.fit_limit(room)

    def spilled_bytes():
        size = box.job_bytes(field="spilled_bytes")
        assert tier == "host" or box.used_bytes(1) == size
        return size

    # Each time the share is full of blocks that were cached for another stream, and so cannot be used.
    for _ in range(2):
        job.execute("with torch.cuda.stream(torch.cuda.Stream()): cache(size, 4)", size=BLOCK)
        assert job.hold(BLOCK)
        assert (job.reserved_bytes(), spilled_bytes()) == (BLOCK, 0)
        job.drop()
        job.empty_cache()
    assert "gpuquota" not in job.stderr and box.job()["denials"] == 0

    assert job.fill(BLOCK) == 7
    assert job.intact() == 7 and spilled_bytes() == 3 * BLOCK
    assert job.free_and_total()[0] <= 16 * MiB and job.free_and_total()[1] == limit
    assert job.evaluate("get('cuPointerGetAttribute', 9, tensors[-1].data_ptr())") == 0  # its device
    assert job.stderr.count("blocks spill to") == box.job()["denials"] == 1

    # What PyTorch does not allocate itself, as with cuBLAS, is not refused first. Nor is a capture.
    job.execute("del tensors[5:]; empty_cache()")
    job.free(job.alloc(BLOCK))
    job.begin_capture(BLOCK)
    assert job.end_capture_and_replay() and spilled_bytes() >= 2 * BLOCK

    job.execute("import torch_calls; del torch_calls.graph, torch_calls.copied; drop(); empty_cache()")
    assert spilled_bytes() == 0
    # An expandable segment has no addresses for it, and PyTorch would crash if it got the memory.
    beyond_its_addresses = (limit + box.slack_bytes) * 9 // 8 + 64 * MiB
    assert job.hold(6 * BLOCK) if settings is None else not job.hold(max(6 * BLOCK, beyond_its_addresses))
    assert job.hold(BLOCK)


def test_every_tensor_spills_with_the_cache_turned_off(box, torch_job):
    box.configure('[spill]\nhost = "16GiB"')
    parent = torch_job(limit=box.context_bytes + box.slack_bytes + 64 * MiB, spill="host:8GiB")
    turn_off = "torch.cuda.init(); torch.cuda.memory.caching_allocator_enable(False)"
    for variables, prelude in [
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, ""),
        ({"PYTORCH_NO_HIP_MEMORY_CACHING": "1"}, ""),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, turn_off),
        ({}, turn_off),
    ]:
        job = parent.child("fork", context=False, **variables)  # saves importing PyTorch again
        job.execute(prelude)
        assert job.fill(BLOCK, most=4) == job.intact() == 4, variables
        job.execute("for _ in range(2): torch.cuda.caching_allocator_alloc(size)", size=BLOCK)
        assert box.job_bytes(field="spilled_bytes") == 6 * BLOCK and job.reserved_bytes() == 0
        if variables:
            job.exit()
            wait_for_value(box.used_bytes, 0)

    job.execute("drop(); torch.cuda.memory.caching_allocator_enable(True); cache(32 << 20, 2)")
    assert job.hold(48 * MiB) and job.reserved_bytes() == 48 * MiB  # the cache is dropped first again
    assert box.job()["denials"] == 0
