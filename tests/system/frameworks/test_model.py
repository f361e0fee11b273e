"""An unchanged script moves distilgpt2, for which PyTorch reserves 350 MiB, to the card."""

import pytest

from support import GiB, MiB, wait_for_value
from system.frameworks.scripts import PROGRAMS, finish, start_python

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

WEIGHTS = 77  # 12 in each of 6 layers, 2 embeddings, the last norm's 2, and the head


@pytest.fixture(scope="module")
def model():
    from huggingface_hub import snapshot_download

    return snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])


def test_model_that_fits_runs_and_every_weight_reads_back_equal(box, model, allocator):
    # The variable alone must choose the pool.
    chosen = {"allocator": "direct"} if allocator == "direct" else {}
    box.serve()
    process, report = start_python(box, PROGRAMS / "load_model.py", model, limit="1GiB", **chosen)

    assert report == {"reserved_bytes": 350 * MiB, "devices": ["cuda"], "equal": [True] * WEIGHTS}
    assert "gpuquota" not in process.stderr_text
    (share,) = box.job("load_model")["gpus"]
    if allocator == "pool":
        assert share["pooled_bytes"] >= 350 * MiB
        assert box.machine.imported_bytes()[process.pid] == share["pooled_bytes"]
        assert box.used_bytes() - box.context_bytes == share["used_bytes"] <= GiB
    else:
        assert share["pooled_bytes"] == 0
        assert box.used_bytes() == share["used_bytes"] == (256 + 350) * MiB

    finish(process)
    wait_for_value(box.used_bytes, 0)


def test_model_that_does_not_fit_gets_out_of_memory_and_a_neighbour_notices_nothing(box, model, allocator):
    neighbour = box.puppet(limit="4GiB", allocator="direct", name="neighbour")
    block = neighbour.alloc(GiB)
    neighbour.write(block, b"the neighbour's")
    box.machine.reset_peak()

    process, report = start_python(
        box, PROGRAMS / "load_model.py", model, limit="512MiB", allocator=allocator
    )

    assert "total capacity of 512.00 MiB" in report["out_of_memory"]
    assert report["went_on"] and report["equal"] == [True] * WEIGHTS
    assert 'job "load_model" was refused' in process.stderr_text
    holder_bytes = box.context_bytes if allocator == "pool" else 0
    if allocator == "direct":  # the pools' self-test has contexts and a slab of its own
        assert box.machine.peak_bytes() <= (1280 + 512) * MiB
    assert box.used_bytes() <= (1280 + 512) * MiB + holder_bytes
    assert box.job_bytes("load_model", "peak_bytes") <= 512 * MiB

    assert neighbour.mem_info() == (2816 * MiB, 4 * GiB)
    assert neighbour.read(block, 15) == b"the neighbour's"
    neighbour.alloc(2816 * MiB)
    assert neighbour.stderr == "" and box.job("neighbour")["denials"] == 0
    finish(process)
