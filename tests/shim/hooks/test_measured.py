"""Memory with no size argument cannot be refused. It is measured through NVML, and charged."""

import json

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.hooks import CONTEXT, LIMIT, held, pass_descriptor, start_job, used, wait_for_ledger

pytestmark = pytest.mark.simulated

STACK, HEAP = 0, 2
ATTRIBUTIONS = ["owner", "importer", "both", "nobody"]


@pytest.mark.machine(switches={"module_bytes": 100 * MiB, "function_bytes": 10 * MiB})
def test_code_is_charged_before_the_next_call_however_it_was_loaded(box, allocator):
    job = start_job(box, allocator=allocator)
    image = box.folder / "kernels.ptx"
    image.write_text("image")
    job.execute("""
        def then_free(name, *args):
            return get(name, *args), mem_info()[0]
    """)
    room = LIMIT - CONTEXT
    for name, *args in [
        ("cuModuleLoad", bytes(image)),
        ("cuModuleLoadData", b"image"),
        ("cuModuleLoadDataEx", b"image", 0, 0, 0),
        ("cuModuleLoadFatBinary", b"image"),
    ]:
        module, free_bytes = job.then_free(name, *args)
        assert free_bytes == room - 100 * MiB, name
        assert job.then_free("cuModuleGetFunction", module, b"kernel")[1] == room - 110 * MiB, name
        job.must("cuModuleUnload", module)
        assert used(job) == CONTEXT, name
    for name, source in [("cuLibraryLoadData", b"image"), ("cuLibraryLoadFromFile", bytes(image))]:
        library = job.get(name, source, 0, 0, 0, 0, 0, 0)
        kernel = job.get("cuLibraryGetKernel", library, b"kernel")
        assert job.then_free("cuKernelGetFunction", kernel)[1] == room - 110 * MiB, name
        job.must("cuLibraryUnload", library)
        assert used(job) == CONTEXT, name


@pytest.mark.slow
def test_a_repeated_look_up_is_not_measured_again(box):
    job = start_job(box, allocator="direct")
    module = job.get("cuModuleLoadData", b"image")
    samples = box.machine.count("nvmlDeviceGetComputeRunningProcesses")
    job.evaluate("[(get('cuModuleGetFunction', m, b'kernel'), mem_info()) for _ in range(500)]", m=module)
    assert 1 <= samples.calls < 50


@pytest.mark.slow
def test_the_stack_and_the_heap_are_charged_when_they_are_set(box):
    job = start_job(box, allocator="direct")
    job.must("cuCtxSetLimit", HEAP, GiB)
    with_heap = held(box, job)
    assert box.job_bytes() == with_heap > CONTEXT + GiB // 2
    job.must("cuCtxSetLimit", STACK, 4096)
    assert box.job_bytes() == held(box, job) > with_heap


@pytest.mark.machine(switches={"kernels": "skip", "launch_stack_bytes": 4096})
@pytest.mark.slow
def test_what_an_unhooked_launch_takes_is_found_by_the_watch(box):
    job = start_job(box, allocator="direct")
    function = job.get("cuModuleGetFunction", job.get("cuModuleLoadData", b"image"), b"kernel")
    before = used(job)
    job.must("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
    assert held(box, job) > before
    wait_for_ledger(box, held(box, job))
    assert used(job) == held(box, job)


@pytest.mark.machine(switches={"graph_exec_bytes": 64 * MiB})
@pytest.mark.slow
def test_an_executable_graph_is_charged_for_itself(box):
    job = start_job(box, allocator="direct")
    executable = job.instantiate(job.graph()[0])
    assert used(job) == held(box, job) == CONTEXT + 64 * MiB
    job.must("cuGraphExecDestroy", executable)
    assert used(job) == CONTEXT


@pytest.mark.parametrize("attribution", ATTRIBUTIONS)
@pytest.mark.slow
def test_a_slab_counts_once_and_hides_no_module_whomever_nvml_charges(box, attribution):
    box.machine.set("nvml_charges", attribution)
    job = start_job(box, allocator="pool")
    job.alloc(GiB)
    assert box.job_bytes(field="pooled_bytes") == GiB
    job.get("cuModuleLoadData", b"image")
    assert used(job) == box.job_bytes() == CONTEXT + GiB + 8 * MiB


@pytest.mark.parametrize("attribution", ATTRIBUTIONS)
@pytest.mark.slow
def test_shared_memory_counts_for_its_maker_alone_whomever_nvml_charges(box, attribution):
    box.machine.set("nvml_charges", attribution)
    maker, reader = (start_job(box, name=name, allocator="direct") for name in ("maker", "reader"))
    descriptor = pass_descriptor(box, maker, maker.export_handle(maker.create(GiB, shareable=True)), reader)
    reader.map_handle(reader.import_handle(descriptor), GiB)
    reader.get("cuModuleLoadData", b"image")
    assert (used(reader), used(maker)) == (CONTEXT + 8 * MiB, CONTEXT + GiB)


@pytest.mark.machine(switches={"module_bytes": 512 * MiB})
def test_a_job_that_code_takes_over_its_limit_gets_no_more_and_is_told_why(box, allocator):
    job = start_job(box, allocator=allocator, name="heavy")
    events = box.start(GPUQUOTA, "events", "--json")
    pointer = job.alloc(3584 * MiB)
    job.write(pointer, b"intact")
    wait_until(lambda: job.try_alloc(GiB) and events.stdout_text, "events are being printed")

    module = job.get("cuModuleLoadData", b"image")
    assert job.mem_info() == (0, LIMIT)
    assert box.job_bytes() == CONTEXT + 4096 * MiB
    assert {job.try_create(2 * MiB)[0], job.try_async(MiB)[0], job.try_alloc(64 * MiB)[0]} == {OUT_OF_MEMORY}
    assert job.read(pointer, 6) == b"intact"
    assert "over its limit" in box.gpuquota("status").stdout
    wait_until(lambda: "over_limit" in [json.loads(line)["kind"] for line in events.stdout_text.splitlines()])

    job.must("cuModuleUnload", module)
    assert job.try_create(2 * MiB)[0] == SUCCESS
    wait_for_value(lambda: "over its limit" in box.gpuquota("status").stdout, False)


@pytest.mark.parametrize(
    "switch",
    [
        "nvml_process_bytes=unavailable",
        "nvml_process_bytes=zero",
        "nvml_process_bytes=unlisted",
        "nvml_pids=foreign",
    ],
)
@pytest.mark.slow
def test_with_no_figure_from_nvml_status_says_that_it_estimates(box, switch):
    box.machine.set(*switch.split("="))
    job = start_job(box, allocator="direct")
    (share,) = box.job()["gpus"]
    assert share["estimated"] is True
    assert CONTEXT <= share["used_bytes"] == used(job) <= GiB
    assert "estimate" in box.gpuquota("status").stdout
    assert job.try_create(LIMIT - CONTEXT + 2 * MiB)[0] == OUT_OF_MEMORY
    job.create(GiB)
    assert used(job) == share["used_bytes"] + GiB


def test_looking_up_the_same_kernels_again_costs_no_measurement(box):
    broker = box.serve()
    job = start_job(box, allocator="direct")
    job.execute("""
        module = get("cuModuleLoadData", b"image")

        def steps(count):
            for _ in range(count):
                for number in range(600):
                    get("cuModuleGetFunction", module, b"%d" % number + b"x" * (number * number % 211))
                mem_info()
    """)
    job.steps(1)
    with box.machine.count("nvmlDeviceGetComputeRunningProcesses", pid=broker.pid) as looks:
        job.steps(60)
        assert looks.calls < 30  # the broker also looks once a second by itself
