"""NVIDIA's own runtime and libraries work through the shim, and their memory is caught.

Starting a framework is slow, so each runs all its workloads once for each backing and once with no
limit, and the tests read what those runs saw.
"""

import importlib.util
import time
from pathlib import Path

import pytest

from harness import GiB, MiB
from harness.puppet import PuppetError
from real.findings import record
from real.workloads import BLOCK_BYTES

WORKLOADS = {
    "torch": ["training", "graphs", "triton_kernel", "compiled", "collective"],
    "cupy": ["cupy_arithmetic"],
    "jax": ["jax_arithmetic"],
}
# The card's count of a context is a little above NVML's figure for its process.
SLACK_BYTES = 64 * MiB

_runs = {}


def start(box, **variables):
    puppet = box.puppet(context=False, **variables)
    puppet.execute("sys.path.insert(0, folder); from workloads import *", folder=str(Path(__file__).parent))
    return puppet


def outcome(call, *arguments):
    try:
        return {"value": call(*arguments)}
    except PuppetError as error:
        return {"error": str(error)[-4000:]}


def run_uncapped(box, framework):
    puppet = start(box)
    results = {name: outcome(getattr(puppet, name), "cuda") for name in WORKLOADS[framework]}
    puppet.kill()
    return {"results": results}


def run_capped(box, framework, allocator, workloads):
    limit_bytes = min(6 * GiB, box.card_bytes // 2)
    puppet = start(box, limit=limit_bytes, allocator=allocator)
    run = {"limit_bytes": limit_bytes}
    run["results"] = {name: outcome(getattr(puppet, name), "cuda") for name in workloads}

    def job_bytes_on_the_card():
        """Less the context of the broker's holder, which is there if the job has a slab."""
        return box.used_bytes() - (box.context_bytes if box.job_bytes(field="pooled_bytes") else 0)

    # What a library took by a path that is not hooked is charged only once it has been measured.
    deadline = time.monotonic() + 10
    run["uncharged_bytes_at_first"] = job_bytes_on_the_card() - box.job_bytes()
    while (gap := job_bytes_on_the_card() - box.job_bytes()) > SLACK_BYTES and time.monotonic() < deadline:
        time.sleep(0.1)
    run["uncharged_bytes"] = gap
    run["status"] = box.job()

    run["refused"] = outcome(getattr(puppet, f"fill_{framework}"), limit_bytes // BLOCK_BYTES + 1)
    run["card_bytes_when_full"] = job_bytes_on_the_card()
    run["pooled_bytes_when_full"] = box.job_bytes(field="pooled_bytes")
    run["stderr"] = puppet.stderr[-4000:]
    puppet.kill()
    return run


def once(framework, name, run):
    if importlib.util.find_spec(framework) is None:
        record("frameworks.json", framework, {"not_run": "it is not installed"})
        pytest.skip(f"{framework} is not installed")
    key = f"{framework}/{name}"
    if key not in _runs:
        try:
            _runs[key] = run()
        except AssertionError as error:  # kept, so that each later test does not wait for it again
            _runs[key] = {"error": str(error)[-4000:]}
        record("frameworks.json", key, _runs[key])
    assert "error" not in _runs[key], _runs[key]["error"]
    return _runs[key]


def capped(box, framework, allocator):
    return once(framework, allocator, lambda: run_capped(box, framework, allocator, WORKLOADS[framework]))


def assert_caught(run):
    assert run["uncharged_bytes"] <= SLACK_BYTES
    assert run["refused"] == {"value": True}
    assert run["limit_bytes"] // 2 < run["card_bytes_when_full"] <= run["limit_bytes"] + SLACK_BYTES


@pytest.mark.real
@pytest.mark.parametrize("framework", WORKLOADS)
def test_all_that_a_framework_takes_is_charged_and_capped(box, framework, allocator):
    run = capped(box, framework, allocator)
    assert_caught(run)
    if framework != "jax":  # it takes its memory by cuMemCreate, which is never pooled
        assert bool(run["pooled_bytes_when_full"]) == (allocator == "pool")


@pytest.mark.real
@pytest.mark.parametrize(
    ("framework", "workload"), [(framework, name) for framework, names in WORKLOADS.items() for name in names]
)
def test_result_equals_the_uncapped_run(box, framework, workload, allocator):
    expected = once(framework, "uncapped", lambda: run_uncapped(box, framework))["results"][workload]
    assert "value" in expected, f"it fails without gpuquota too:\n{expected['error']}"
    assert capped(box, framework, allocator)["results"][workload] == expected


@pytest.mark.simulated
@pytest.mark.frameworks
def test_check_of_the_memory_passes_where_no_kernel_runs(box):
    run = run_capped(box, "torch", "pool", ["training"])
    assert "runs no kernels" in run["results"]["training"]["error"] or "CUDNN" in run["stderr"]
    assert_caught(run)


@pytest.mark.simulated
@pytest.mark.frameworks
def test_workloads_are_repeatable_on_the_cpu(box):
    puppet = start(box, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    for name in ("training", "triton_kernel", "compiled", "collective"):
        workload = getattr(puppet, name)
        assert workload("cpu") == workload("cpu")
