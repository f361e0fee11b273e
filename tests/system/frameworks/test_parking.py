"""An idle PyTorch steps aside for a job that waits, and comes back when it is used."""

import psutil
import pytest

from support import GiB, MiB, tested, wait_until

pytestmark = [pytest.mark.frameworks, pytest.mark.simulated]

# The broker parks nothing that the host has no room for, though the simulated driver would not take it.
UNIT = GiB if psutil.virtual_memory().available > 20 * GiB else 128 * MiB


@pytest.mark.machine(gpus=[24 * UNIT], context_bytes=UNIT // 4)
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"], ids=["native", "expandable"])
def test_waiting_job_gets_an_idle_notebooks_memory_and_its_next_cell_finds_its_tensors(
    box, torch_job, settings
):
    box.configure('[spill]\nhost = "64GiB"')
    tested.pass_parking(box)
    notebook = torch_job(
        limit=20 * UNIT, park_after="200ms", name="notebook", PYTORCH_CUDA_ALLOC_CONF=settings
    )
    assert notebook.fill(UNIT, most=15) == 15
    notebook.cache(UNIT, 2)
    notebook.execute("import gpuquota; asked = []; gpuquota.on_pressure(lambda: asked.append(1))")

    other = box.puppet(limit=20 * UNIT)
    other.alloc(19 * UNIT)
    assert 15 * UNIT < box.job_bytes("notebook", "parked_bytes") < 16 * UNIT  # without its cache
    assert notebook.free_and_total()[1] == 20 * UNIT
    assert box.machine.checkpoint_state(notebook.pid) == "checkpointed"

    notebook.send("intact")
    other.exit()
    assert notebook.receive() == 15
    assert notebook.hold(UNIT) and notebook.evaluate("asked") == []

    notebook.execute("import torch; batch = torch.ones(9).pin_memory(); batch.to('cuda', non_blocking=True)")
    box.puppet(limit=20 * UNIT)
    notebook.exit()  # which records an event for the pinned tensor
    assert (notebook.process.wait(), box.machine.checkpoint_counts(notebook.pid).restores) == (0, 1)


@pytest.mark.machine(gpus=[4 * GiB])
def test_low_job_that_waits_inside_the_allocator_steps_aside_and_then_gets_its_tensor(box, torch_job):
    box.configure('[spill]\nhost = "64GiB"')
    tested.pass_parking(box)
    neighbour = box.puppet(limit="2GiB")
    low = torch_job(request="512MiB", limit="4GiB", on_limit="wait", priority="low", park_after="1h")
    assert low.hold(GiB)
    low.send("hold", 2 * GiB)
    wait_until(lambda: "wait" in low.stderr)

    newcomer = box.puppet(limit="2GiB")
    assert box.machine.checkpoint_state(low.pid) == "checkpointed"
    newcomer.exit()
    neighbour.exit()
    assert low.receive() and low.intact() == 2
