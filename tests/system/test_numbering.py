"""Only a caller's own driver knows what its numbers mean, and which cards it can open."""

import sys

import pytest

from support import GiB

pytestmark = pytest.mark.machine(gpus=[8 * GiB, 24 * GiB], switches={"cuda_order": "reversed"})

SHOW = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
# As a program that takes the variable for numbers does: each is a card to NVML, and its position to CUDA.
BOTH_VIEWS = """
import ctypes, os, uuid, pynvml
pynvml.nvmlInit()
cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == 0
for position, number in enumerate(os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
    assert cuda.cuDeviceGetUuid(found, position) == 0
    in_nvml = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(number)))
    print(f"GPU-{uuid.UUID(bytes=found.raw)}", in_nvml)
"""


def test_run_reads_a_number_as_the_callers_cuda_does(box):
    done = box.gpuquota("run", "--limit", "12GiB", *SHOW, CUDA_VISIBLE_DEVICES="0")
    assert done.stdout.split() == [box.machine.uuid(1)]
    done = box.gpuquota(
        "run", "--limit", "1GiB", "--device", "0", *SHOW, CUDA_VISIBLE_DEVICES="0", check=False
    )
    assert done.returncode == 125 and "leaves GPU 1" in done.stderr


def test_reserve_does_too_and_leaves_cuda_unstarted(box):
    source = """
        import ctypes, os, gpuquota
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        print(*gpuquota.Client().reserve("12GiB").gpus)
        print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
    """
    assert box.python(source).stdout.split() == [box.machine.uuid(1), "3"]


def test_cuda_is_started_only_for_numbers(box):
    box.configure('[defaults]\nallocator = "direct"')
    box.serve()
    box.machine.set("trace", True)
    for visible, starts in ((None, 0), (box.machine.uuid(0)[:12], 0), ("1", 1)):
        box.gpuquota("run", "--limit", "1GiB", *SHOW, CUDA_VISIBLE_DEVICES=visible)
        assert box.machine.calls().count("cuInit") == starts


@pytest.mark.parametrize("way", ["flag", "variable", "config"])
def test_with_indexes_cuda_and_nvml_agree(box, way):
    box.configure('[users.root]\ndevice_ids = "index"' if way == "config" else "")
    flags = ["--limit", "12GiB", *["--device-ids", "index"] * (way == "flag")]
    variables = {"device_ids": "index" if way == "variable" else None, "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    done = box.gpuquota("run", *flags, "--", sys.executable, "-c", BOTH_VIEWS, **variables)
    assert (done.stdout.split(), done.stderr) == ([box.machine.uuid(1)] * 2, "")


def test_reserve_gives_indexes_in_the_order_of_its_devices(box):
    source = """
        import gpuquota, subprocess, sys
        job = gpuquota.Client().reserve("1GiB", device=[1, 0], device_ids="index")
        subprocess.run([sys.executable, "-c", sys.argv[1]], env=job.env, check=True)
    """
    assert box.python(source, BOTH_VIEWS).stdout.split() == [box.machine.uuid(n) for n in (1, 1, 0, 0)]
