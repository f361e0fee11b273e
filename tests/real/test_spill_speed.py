"""Measures how much slower a spilled block is. On a simulated card it only shows that the measuring works."""

import pytest

from real.findings import record
from support import MiB
from support.real_machine import every_uuid

TIMING = """
import statistics, time

def gib_per_second(size, name, *args):
    def seconds():
        start = time.perf_counter()
        must(name, *args)
        must("cuCtxSynchronize")
        return time.perf_counter() - start

    seconds()
    return size / 2**30 / statistics.median(seconds() for _ in range(5))
"""


@pytest.mark.parametrize("tier", ["host", pytest.param("peer", marks=pytest.mark.real)])
def test_slowdown_of_a_spilled_block(box, request, tier):
    size = 1024 * MiB if request.config.getoption("--gpu") else 4 * MiB  # far beyond any card's cache
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(every_uuid())} if tier == "peer" else {}
    limit = box.context_bytes + 2 * size + size // 2
    job = box.puppet(limit=limit, spill=f"{tier}:{size}B", allocator="direct", **variables)
    if tier == "peer" and not any(job.out("cuDeviceCanAccessPeer", 0, peer)[1] for peer in range(1, 16)):
        record("spill.json", tier, None)
        pytest.skip("the first GPU can reach no other")
    scratch, on_gpu, spilled = (job.alloc(size) for _ in range(3))
    assert box.job_bytes(field="spilled_bytes") == size

    job.execute(TIMING)
    speeds = {}
    for value, (where, block) in enumerate({"gpu": on_gpu, "spilled": spilled}.items(), 1):
        speeds[where] = {
            "write": job.gib_per_second(size, "cuMemsetD8_v2", block, value, size),
            "read": job.gib_per_second(size, "cuMemcpyDtoD_v2", scratch, block, size),
        }
        assert job.read(scratch + size - 4, 4) == bytes([value] * 4)
    slowdown = {way: speeds["gpu"][way] / speeds["spilled"][way] for way in ("write", "read")}
    record("spill.json", tier, {"block_bytes": size, "gib_per_second": speeds, "slowdown": slowdown})
