"""NVIDIA's own runtime and libraries work through the shim, and their memory is caught."""

import importlib.util

import pytest

from real import findings
from real.framework_runs import FILE, WORKLOADS, Run, slack_bytes, start
from support.real_machine import describe_card

FIRST_SECONDS = 90  # for a workload with no limit, which meets cold disks and empty compiler caches
LEAST_SECONDS = 30
SLOWDOWN = 2

# PyTorch comes first under each allocator, and `auto` is what a user gets.
RUNS = [
    *((framework, allocator) for framework in WORKLOADS for allocator in ("uncapped", "direct")),
    *((framework, allocator) for framework in WORKLOADS for allocator in ("auto", "pool")),
]


def uncapped_results(box, framework):
    """Found once for each kind of card: another may round differently."""
    found = findings.recall(FILE).get(f"{framework}/uncapped", {})
    if found.get("card") == describe_card() and found.get("is_complete"):
        return found["results"]
    return run_uncapped(box, framework)


def run_uncapped(box, framework):
    run = Run(box, framework, "uncapped", describe_card())
    run.work(dict.fromkeys(WORKLOADS[framework], FIRST_SECONDS))
    run.end()
    run.note(is_complete=True)
    return run.found["results"]


def assert_caught(box, found, is_pooled):
    assert found["refused"].get("value") is True, found["refused"]
    assert max(found.get("uncharged_bytes", 0), found["uncharged_bytes_when_full"]) <= slack_bytes(box)
    assert (
        found["limit_bytes"] // 2 < found["card_bytes_when_full"] <= found["limit_bytes"] + slack_bytes(box)
    )
    assert is_pooled in (None, bool(found["pooled_bytes_when_full"]))


def check_uncapped(box, framework):
    failed = {name: result for name, result in run_uncapped(box, framework).items() if "value" not in result}
    if failed and "GPUQUOTA_SIM" in box.env() and "copies" not in failed:
        pytest.skip(f"a simulated card runs no kernels, which these need: {', '.join(failed)}")
    assert not failed, f"these fail without gpuquota, so they can show nothing: {', '.join(failed)}"


def check_capped(box, framework, allocator):
    expected = {
        name: result for name, result in uncapped_results(box, framework).items() if "value" in result
    }
    if not expected:
        pytest.skip("it fails without gpuquota too")
    patience = {name: max(LEAST_SECONDS, SLOWDOWN * result["seconds"]) for name, result in expected.items()}
    run = Run(box, framework, allocator, describe_card())
    if run.work(patience):
        run.fill(max(patience.values()))

    results = run.found["results"]
    wrong = [name for name in expected if results.get(name, {}).get("value") != expected[name]["value"]]
    assert not wrong, f"not as without gpuquota: {', '.join(wrong)}. See {FILE}: {results}"
    # JAX takes its memory by cuMemCreate, which is never pooled, or by cuMemAlloc in older releases.
    is_pooled = {"direct": False, "auto": framework == "torch", "pool": None if framework == "jax" else True}
    assert_caught(box, run.found, is_pooled[allocator])


@pytest.mark.real
@pytest.mark.timeout(200)
@pytest.mark.parametrize(("framework", "allocator"), RUNS)
def test_framework_gives_the_same_results_and_is_capped(box, framework, allocator):
    if importlib.util.find_spec(framework) is None:
        findings.record(FILE, framework, {"not_run": "it is not installed"})
        assert framework != "torch", "run the suite with a Python that has PyTorch"
        pytest.skip(f"{framework} is not installed")
    if allocator == "uncapped":
        check_uncapped(box, framework)
    else:
        check_capped(box, framework, allocator)


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("REAL_CARD_RESULTS", str(tmp_path))


@pytest.mark.simulated
@pytest.mark.frameworks
@pytest.mark.usefixtures("results")
def test_check_of_the_memory_passes_where_no_kernel_runs(box):
    run = Run(box, "torch", "pool", "simulated")
    assert run.work({"copies": 90, "training": 90})
    run.fill(90)
    assert run.found["results"]["copies"]["value"] == (1 << 20) * ((1 << 20) - 1) // 2
    assert "runs no kernels" in run.found["results"]["training"]["error"] or "CUDNN" in run.found["stderr"]
    assert_caught(box, run.found, is_pooled=True)


@pytest.mark.simulated
@pytest.mark.usefixtures("results")
def test_workload_that_hangs_or_crashes_costs_no_other_and_a_hang_is_not_repeated(box, monkeypatch):
    def start_with_workloads(box, **variables):
        puppet = start(box, **variables)
        puppet.execute("""
            def before(device): return 1
            def hangs(device): call("cuDriverGetVersion", byref(c_int()))
            def crashes(device): os.kill(os.getpid(), 9)
            def after(device): return 2
        """)
        puppet.evaluate("bool(driver())")
        return puppet

    monkeypatch.setattr("real.framework_runs.start", start_with_workloads)
    hang = box.machine.block("cuDriverGetVersion", tag="workloads")
    box.machine.env["GPUQUOTA_SIM_TAG"] = "workloads"
    for allocator in ("uncapped", "direct"):
        assert Run(box, "some", allocator, "simulated").work(
            {"before": 30, "hangs": 1, "crashes": 30, "after": 30}
        )
    assert not Run(box, "some", "pool", "simulated").work({"hangs": 1, "after": 30})

    assert hang.hits == 1
    first, second, third = (
        findings.recall(FILE)[f"some/{name}"]["results"] for name in ("uncapped", "direct", "pool")
    )
    assert first["hangs"]["timed_out"] == 1 and "no answer" in first["crashes"]["error"]
    assert second["hangs"] == {"not_run": "it timed out in some/uncapped"}
    assert [run[name]["value"] for run in (first, second) for name in ("before", "after")] == [1, 2, 1, 2]
    assert list(third) == ["hangs"]


@pytest.mark.simulated
@pytest.mark.frameworks
def test_workloads_are_repeatable_on_the_cpu(box):
    puppet = start(box, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    for name in ("copies", "training", "triton_kernel", "compiled", "collective"):
        workload = getattr(puppet, name)
        assert workload("cpu") == workload("cpu")
