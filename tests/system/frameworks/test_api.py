"""The Python API in a PyTorch program."""

import pytest

from support import GiB, MiB, wait_until

pytestmark = pytest.mark.frameworks


def test_buffer_becomes_a_tensor_with_no_copy_and_lives_as_long_as_it(box, torch_job):
    job = torch_job()
    job.execute("""
        import gpuquota
        reservation = gpuquota.Client().reserve(limit="2GiB")
        stream = torch.cuda.Stream()
        buffer = reservation.allocate("1GiB", stream=stream)
        views = [torch.from_dlpack(buffer), torch.as_tensor(buffer, device="cuda")]
        views[0][-3:].copy_(torch.tensor([1, 2, 3], dtype=torch.uint8))
    """)
    address = job.evaluate("buffer.ptr")
    assert job.evaluate("[(view.data_ptr(), view.numel()) for view in views]") == [(address, GiB)] * 2
    assert job.read(address + GiB - 3, 3) == b"\1\2\3"
    assert job.reserved_bytes() == 0

    job.execute("del views[1]; buffer.free()")
    assert job.evaluate("views[0][-3:].tolist()") == [1, 2, 3]
    assert box.used_bytes() > GiB
    job.execute("del views")
    wait_until(lambda: box.used_bytes() < 2 * box.context_bytes + 128 * MiB, "the buffer is back on the card")


def test_limit_set_in_code_before_the_import_caps_torch(box):
    printed = box.python("""
        import gpuquota
        gpuquota.limit("2GiB")
        import torch
        print(torch.cuda.mem_get_info()[1])
        try:
            torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print(gpuquota.usage().limit_bytes)
    """).stdout
    assert printed.split() == [str(2 * GiB)] * 2


@pytest.mark.simulated
def test_kernel_fails_with_a_message_rather_than_leave_stale_bytes(torch_job):
    with pytest.raises(AssertionError, match="the simulated GPU runs no kernels"):
        torch_job(limit="2GiB").evaluate("torch.ones(4, device='cuda').tolist()")
