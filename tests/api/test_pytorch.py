"""The Python API under the CUDA build of PyTorch."""

import pytest

import gpuquota
from support import GiB, MiB, wait_for_value

pytestmark = pytest.mark.frameworks


def test_torch_takes_a_buffer_with_no_copy(box, program):
    owner = program()
    owner.execute("""
        import torch
        job = client.reserve("2GiB")
        stream = torch.cuda.Stream()
        buffer = job.allocate("1GiB", stream=stream)
        torch.cuda.synchronize()
        write_later(buffer.ptr, b"ordered", stream.cuda_stream)
        tensor = torch.from_dlpack(buffer)
    """)
    assert owner.evaluate("bytes(tensor[:7].cpu().tolist())") == b"ordered"
    owner.execute("other = torch.as_tensor(buffer, device='cuda')")
    assert owner.evaluate("tensor.data_ptr() == other.data_ptr() == buffer.ptr")
    assert owner.evaluate("tensor.numel(), torch.cuda.memory_reserved()") == (GiB, 0)

    owner.execute(
        "tensor.view(torch.float32)[-3:].copy_(torch.tensor([1.0, 2.0, 3.0])); del other; buffer.free()"
    )
    assert owner.evaluate("tensor.view(torch.float32)[-3:].tolist()") == [1, 2, 3]
    assert box.job_bytes() == GiB
    owner.execute("del tensor")
    wait_for_value(box.job_bytes, 0)

    owner.execute("survivor = torch.from_dlpack(job.allocate('1GiB')); client.close()")
    owner.exit()
    assert (owner.process.wait(), owner.stderr) == (0, "")


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("allocator", "settings"),
    [
        ("direct", None),
        ("pool", None),
        ("auto", "expandable_segments:True"),
        ("auto", "backend:cudaMallocAsync"),
    ],
)
def test_fit_batch_finds_the_exact_largest_batch(program, allocator, settings):
    job = program(limit="8GiB", allocator=allocator, PYTORCH_CUDA_ALLOC_CONF=settings)
    job.execute("""
        import torch
        weights = torch.empty(GiB, dtype=torch.uint8, device="cuda")
        def step(batch):
            inputs = torch.empty(batch, 1, 100, 100, 100, device="cuda")
            return inputs, torch.empty(batch, 32, 100, 100, 100, device="cuda")
    """)
    room_bytes = 8 * GiB - 256 * MiB - GiB
    sample_bytes = 33 * 100**3 * 4
    assert room_bytes % sample_bytes > 64 * MiB  # so the allocator's rounding does not decide it
    assert job.evaluate("gpuquota.fit_batch(step, start=70)") == room_bytes // sample_bytes
    assert job.evaluate("gpuquota.fit_batch(step, start=5)") == room_bytes // sample_bytes
    assert job.evaluate("torch.cuda.memory_allocated()") == GiB

    error = job.failure("gpuquota.fit_batch(lambda n: torch.empty(n, 2 * GiB, device='cuda'), start=2)")
    assert isinstance(error, gpuquota.QuotaExceeded)
    assert (error.requested_bytes, error.limit_bytes) == (8 * GiB, 8 * GiB)
    assert "needs at least 9." in str(error)
