"""TensorFlow, which is built for CUDA 12 and sizes a pool of its own from what is free."""

import pytest

from support import GiB, MiB, wait_for_value
from system.frameworks.installed import prefix, searching, start_script
from system.frameworks.scripts import PROGRAMS, finish

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.simulated,
    pytest.mark.machine(switches={"host_functions": "prompt"}),
]

BLOCK = 64 * MiB
ON_CARD = ["/job:localhost/replica:0/task:0/device:GPU:0"]


@pytest.fixture
def libraries(box):
    """TensorFlow uses no GPU unless it can open these. They could not run here, so empty ones will do."""
    folder = box.folder / "empty"
    folder.mkdir()
    for name in [
        "cublas.so.12",
        "cublasLt.so.12",
        "cudnn.so.9",
        "cufft.so.11",
        "cusolver.so.11",
        "cusparse.so.12",
    ]:
        box.run("cc", "-shared", "-x", "c", "/dev/null", "-o", folder / f"lib{name}")
    return searching(box, folder)


def test_tensorflow_sizes_its_pool_from_its_limit_and_is_refused_past_that(box, libraries):
    process, report = start_script(box, "tensorflow", BLOCK, limit="1GiB", **libraries)

    # It leaves alone 225 of the 768 MiB that are free, and the rest holds eight blocks.
    assert "device:GPU:0 with 543 MB memory" in process.stderr_text
    # Once that is full this version grows it all the same, until the driver refuses: three more.
    assert 'job "tensorflow_job" was refused' in process.stderr_text
    assert "Failed copying input tensor" in report["refusal"]
    assert (report["devices"], report["equal"]) == (ON_CARD, [True] * 11)
    assert box.machine.peak_bytes() == box.job_bytes() == GiB
    finish(process)
    wait_for_value(box.used_bytes, 0)


def test_stand_in_runtime_suits_a_program_built_with_cuda_12s_headers(box):
    (wheel,) = prefix("tensorflow").glob("lib/*/site-packages/nvidia/cuda_runtime")
    program = box.folder / "cuda12"
    linked = [f"-L{wheel}/lib", "-l:libcudart.so.12", f"-Wl,--disable-new-dtags,-rpath,{wheel}/lib"]
    headers = ["-isystem", wheel / "include", "-idirafter", wheel.with_name("cu13") / "include"]  # for crt/
    box.run("cc", "-Wall", "-Werror", *headers, PROGRAMS / "cuda12.c", "-o", program, *linked)
    assert box.gpuquota("run", "--limit", "1GiB", "--", program).stdout.splitlines() == [
        f"runtime 12090, total {GiB}, capability 8.0, 64 multiprocessors, bus 1, {163 << 10} shared, pools 1",
        "prefetched: cudaSuccess, to no device: cudaErrorInvalidDevice",
        "past the limit: cudaErrorMemoryAllocation",
    ]
