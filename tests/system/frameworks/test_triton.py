"""Triton and torch.compile really compile, load and launch a kernel. It computes nothing here."""

import pytest

from support import GiB, MiB
from system.frameworks.scripts import PROGRAMS, finish, start_python

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.simulated,
    pytest.mark.machine(switches={"kernels": "skip", "module_bytes": 64 * MiB}),
]


@pytest.mark.parametrize(("how", "allocator"), [("triton", "pool"), ("compile", "direct")])
def test_compiled_kernel_is_launched_and_its_code_and_results_count(box, how, allocator):
    caches = {"TRITON_CACHE_DIR": box.folder / "triton", "TORCHINDUCTOR_CACHE_DIR": box.folder / "inductor"}
    launches = box.machine.count("cuLaunchKernel*")
    process, report = start_python(
        box, PROGRAMS / "triton_job.py", how, 128 * MiB, limit="1GiB", allocator=allocator, **caches
    )

    # The context and the input leave room for five results, and the kernel's module takes that of one.
    assert report["results"] == 4 <= launches.calls  # torch.compile also launches to tune
    assert report["total_bytes"] == GiB and report["equal"]
    assert 'job "triton_job" was refused 128 MiB' in process.stderr_text
    holder_bytes = box.context_bytes if allocator == "pool" else 0
    assert box.used_bytes() - holder_bytes == box.job_bytes() == (256 + 64 + 5 * 128) * MiB
    finish(process)
