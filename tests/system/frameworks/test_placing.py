"""PyTorch counts its GPUs through NVML and os.environ, before CUDA starts and after."""

import signal
import sys

import pytest

from support import GiB, wait_until

pytestmark = [pytest.mark.frameworks, pytest.mark.machine(gpus=[16 * GiB] * 3)]


@pytest.mark.parametrize(
    ("first", "visible"), [("device_count", None), ("device_count", "2,1,0"), ("is_available", None)]
)
def test_placed_job_counts_only_its_own_cards(box, torch_job, first, visible):
    box.puppet(run=["--limit", "15GiB", "--device", "0,2"], context=False)
    job = torch_job(limit="4GiB", gpus=1, CUDA_VISIBLE_DEVICES=visible)
    assert job.evaluate(f"torch.cuda.{first}()") == 1
    assert job.evaluate("os.environ['CUDA_VISIBLE_DEVICES']") == box.machine.uuid(1)
    if first == "device_count":  # which must leave the program free to fork
        assert job.child("fork").mem_info()[1] == 4 * GiB
    job.execute("kept = torch.empty(1 << 30, dtype=torch.uint8, device='cuda')")
    assert job.evaluate("torch.cuda.device_count()") == 1 and box.used_bytes(1) > GiB


def test_script_that_names_a_card_that_it_was_not_given_counts_its_own(box, torch_job):
    job = torch_job(run=["--limit", "4GiB", "--device", "1"])
    job.execute("os.environ['CUDA_VISIBLE_DEVICES'] = '4,5'")
    assert job.evaluate("torch.cuda.device_count()") == 1


def test_ctrl_c_while_the_count_waits_for_room_reaches_the_program(box):
    box.puppet(run=["--limit", "15GiB", "--gpus", "3"], context=False)
    job = box.start(
        sys.executable, "-c", "import torch; print(torch.cuda.device_count())", limit="4GiB", gpus=1
    )
    wait_until(lambda: "is waiting" in job.stderr_text, "it waits", 60)
    job.send_signal(signal.SIGINT)
    assert (job.wait(), job.stdout_text) == (-signal.SIGINT, "")
    assert job.stderr_text.endswith("KeyboardInterrupt\n")
