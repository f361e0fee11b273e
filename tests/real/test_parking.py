"""Parking on a real card. It is the last stage, since a checkpoint is reported to have hung a driver.

On simulated cards, each probe must tell the possible answers apart.
"""

import os

import pytest

from real.findings import record
from real.parking_probes import PROBES, checkpointer, filled, why_not
from real.probes import PATTERN
from real.test_probes import assert_found, case
from support import GiB, MiB, wait_until


def need_checkpoints(box):
    if reason := why_not(box):
        record("probes.json", "parking", {"not_run": reason})
        pytest.skip(reason)


def ask(box, name):
    need_checkpoints(box)
    record("probes.json", name, {"question": PROBES[name].__doc__, "answer": None})  # should it fail
    answer = PROBES[name](box)
    record("probes.json", name, {"question": PROBES[name].__doc__, "answer": answer})
    return answer


def park(box, job, **keywords):
    """Once the card's own self-test has ended, which is recorded."""

    def tested():
        gpu = box.status()["gpus"][0]
        return gpu["parking"] in ("passed", "failed") and gpu

    gpu = wait_until(tested, "the self-test of parking has ended", 70)
    record("probes.json", "parking", {"outcome": gpu["parking"], "detail": gpu["parking_detail"]})
    assert gpu["parking"] == "passed", gpu["parking_detail"]
    box.gpuquota("park", "parked", **keywords)
    assert box.job("parked")["state"] == "parked"
    wait_until(lambda: not box.machine.process_bytes(0).get(job.pid), "the card has the memory back")


@pytest.mark.real
def test_small_job_with_no_root_is_parked_and_a_launch_wakes_it(box):
    need_checkpoints(box)
    keywords = {"user": "user1"} if os.geteuid() == 0 else {}
    if keywords:
        box.share()
        box.serve(user="service")
    job = checkpointer(box, limit=2 * GiB, park_after="1h", name="parked", **keywords)
    pointer = filled(job, 16 * MiB)
    assert job.can_launch()
    park(box, job, **keywords)
    assert job.launch() == 0
    wait_until(lambda: box.job("parked")["state"] == "running", "it runs again")
    assert job.values_at(pointer) == [PATTERN]


@pytest.mark.frameworks
@pytest.mark.real
@pytest.mark.parametrize("setting", ["expandable_segments:False", "expandable_segments:True"])
def test_pytorch_job_is_parked_and_finds_its_tensors_when_it_wakes(box, setting):
    need_checkpoints(box)
    job = box.puppet(
        limit=4 * GiB, park_after="1h", name="parked", context=False, PYTORCH_CUDA_ALLOC_CONF=setting
    )
    job.execute("import torch; made = torch.rand(16 << 20); kept = made.cuda(); where = kept.data_ptr()")
    computes = "GPUQUOTA_SIM" not in box.env()  # a simulated card runs no kernels
    if computes:
        job.execute("square = kept.view(4096, 4096); product = (square @ square).cpu()")
    park(box, job)
    assert job.evaluate("kept.cpu().equal(made) and kept.data_ptr() == where")
    assert job.evaluate("made.cuda().cpu().equal(made)")
    assert not computes or job.evaluate("(square @ square).cpu().allclose(product)")
    assert box.job("parked")["parks"] == 1


@pytest.mark.real
@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", PROBES)
def test_probe_gets_an_answer(box, name):
    assert ask(box, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        case(
            "checkpoint_cycle",
            {"uid": bool, "512MiB.data_intact": True, "512MiB.card_bytes": 768 * MiB}
            | {"512MiB.nvml_lag_ms": lambda ms: ms > 10, "512MiB.host_growth_bytes": lambda n: n > 200 * MiB}
            | {"512MiB.restore_extra_bytes_at_least": lambda size: 0 <= size <= 32 * MiB},
            checkpoint_lag_ms=1000,
            checkpoint_image="full",
        ),
        case(
            "calls_under_lock",
            {"cuDriverGetVersion.blocks": False, "cuLaunchKernel.blocks": True}
            | {"cuLaunchKernel.thread_is_found": True, "cuLaunchKernel.result": 0},
            kernels="skip",
        ),
        case("exit_while_parked", {"kill.next_context": 0, "exit.ended_after_ms": lambda ms: ms is not None}),
        case("private_pool", {"Checkpoint.result": 0, "Restore.result": 1}),
        case("private_pool", {"Checkpoint.result": 801}, checkpoint_pools="refused"),
        case("private_pool", {"data_intact": True}, checkpoint_pools="survives"),
    ],
)
def test_probe_finds_what_the_simulated_driver_is_set_to_do(box, name, expected):
    assert_found(ask(box, name), expected)
    assert box.machine.checkpoint_counts().restores_without_room == 0


@pytest.mark.slow
@pytest.mark.machine(switches={"kernels": "skip"})
def test_small_job_passes_on_a_simulated_card(box):
    test_small_job_with_no_root_is_parked_and_a_launch_wakes_it(box)


@pytest.mark.slow
@pytest.mark.machine(switches={"driver": "no_checkpoint"})
def test_driver_without_the_calls_is_skipped_with_the_reason(box):
    with pytest.raises(pytest.skip.Exception, match="no checkpoint calls"):
        ask(box, "checkpoint_cycle")
