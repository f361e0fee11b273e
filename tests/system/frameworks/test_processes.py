"""PyTorch jobs of several processes: shared tensors, loader workers and torchrun."""

import pytest

from support import GiB, MiB, wait_for_value, wait_until
from system.frameworks.scripts import PROGRAMS, finish, start_python

pytestmark = pytest.mark.frameworks


def test_cuda_tensor_passes_to_a_spawned_worker_with_no_copy(box, allocator):
    process, report = start_python(box, PROGRAMS / "pass_tensor.py", limit="3GiB", allocator=allocator)

    assert (report["worker_sum"], report["parent_sum"]) == (499500, -499500)
    assert report["worker_total_bytes"] == 3 * GiB
    assert {process.pid, report["worker_pid"]} <= set(box.job()["pids"])
    assert bool(box.job_bytes(field="pooled_bytes")) == (allocator == "pool")

    finish(process)
    wait_until(lambda: box.used_bytes() < box.context_bytes // 2, "the card is empty")


def test_loader_workers_forked_before_and_after_cuda_cost_the_job_nothing(box, torch_job, allocator):
    job = torch_job(limit="2GiB", allocator=allocator)
    assert job.load_batches("fork")
    assert job.hold(256 * MiB)
    used_bytes = box.job_bytes()

    assert job.load_batches("fork")
    assert box.job_bytes() == box.about(used_bytes)
    assert job.intact() == 1
    assert job.stderr == ""

    job.exit()
    wait_until(lambda: box.used_bytes() < box.context_bytes // 2, "the card is empty")


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_ranks_of_torchrun_share_one_limit_for_each_gpu(box):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1"]
    done = box.folder / "done"
    process, ranks = start_python(
        box, *torchrun, PROGRAMS / "rank.py", done, limit="2GiB", GLOO_SOCKET_IFNAME="lo"
    )

    # Ranks 0 and 2 have a context each on the first card, and rank 1 has the second to itself.
    assert (ranks[0]["blocks"] + ranks[2]["blocks"], ranks[1]["blocks"]) == (6, 7)
    assert [rank["total_bytes"] for rank in ranks] == [2 * GiB] * 3
    assert [box.used_bytes(0), box.used_bytes(1)] == [2 * GiB] * 2
    assert {rank["pid"] for rank in ranks} <= set(box.job()["pids"])
    assert box.job_bytes(field="pooled_bytes") == 0

    done.touch()
    finish(process)
    wait_for_value(lambda: [box.used_bytes(0), box.used_bytes(1)], [0, 0])
