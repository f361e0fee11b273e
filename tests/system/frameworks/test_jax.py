"""JAX, which sizes a pool of its own from the card's total."""

import json

import pytest

from support import GiB, MiB, wait_for_value
from system.frameworks.installed import KEEP_BYTECODE, python, start_script
from system.frameworks.scripts import PROGRAMS, finish

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.simulated,
    pytest.mark.machine(switches={"host_functions": "prompt"}),
]

BLOCK = 64 * MiB


def test_jax_takes_three_quarters_of_its_limit(box):
    process, report = start_script(box, "jax", BLOCK, limit="1280MiB")
    assert (report["platform"], report["pool_bytes"]) == ("gpu", 960 * MiB)
    assert report["equal"] == [True] * 15 and "RESOURCE_EXHAUSTED" in report["refusal"]
    assert box.machine.peak_bytes() == box.job_bytes() == box.context_bytes + 960 * MiB
    assert "gpuquota" not in process.stderr_text
    finish(process)
    wait_for_value(box.used_bytes, 0)


@pytest.mark.parametrize("kind", ["bfc", "platform", "cuda_async"])
def test_jax_that_is_told_to_take_more_is_refused_at_its_limit(box, kind):
    limit = box.context_bytes + 4 * BLOCK + BLOCK // 4
    greedy = {"ALLOCATOR": kind, "PREALLOCATE": "false", "MEM_FRACTION": "8"}
    settings = {f"XLA_PYTHON_CLIENT_{name}": value for name, value in greedy.items()}
    process, report = start_script(box, "jax", BLOCK, limit=limit, **settings)
    assert report["equal"] == [True] * 4 and "RESOURCE_EXHAUSTED" in report["refusal"]
    assert limit - BLOCK < box.machine.peak_bytes() <= limit
    assert 'job "jax_job" was refused' in process.stderr_text
    finish(process)


def test_jax_needs_no_setting_under_the_sim_command(box):
    command = [python("jax"), PROGRAMS / "jax_job.py", BLOCK]
    done = box.gpuquota(
        "sim",
        "--gpus",
        "1GiB",
        "--context",
        "64MiB",
        "--",
        "env",
        "GPUQUOTA_LIMIT=25%",
        *command,
        **KEEP_BYTECODE,
    )
    report = json.loads(done.stdout)
    assert (report["pool_bytes"], report["equal"]) == (GiB // 4 * 3 // 4, [True] * 3)
