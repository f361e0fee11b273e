"""A job that is placed at its first CUDA call, and programs that set CUDA_VISIBLE_DEVICES for themselves."""

import signal
import sys

import pytest

from gpuquota.clients.environment import library_path
from support import OUT_OF_MEMORY, SUCCESS, GiB, wait_until

pytestmark = pytest.mark.machine(gpus=[16 * GiB] * 3, switches={"cuda_order": "reversed"})

SEEN = """
def seen():
    import uuid
    must("cuInit", 0)
    found, uuids = ctypes.create_string_buffer(16), []
    for ordinal in range(get("cuDeviceGetCount", kind=c_int)):
        must("cuDeviceGetUuid", found, ordinal)
        uuids.append(f"GPU-{uuid.UUID(bytes=found.raw)}")
    return uuids
"""
PROGRAM = """
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    int count = 0;
    if (cuInit(0) || cuDeviceGetCount(&count))
        return 1;
    printf("%d %s", count, getenv("CUDA_VISIBLE_DEVICES"));
}
"""


def seen(box, puppet):
    """The cards that it has, as status numbers them."""
    puppet.execute(SEEN)
    return [[box.machine.uuid(index) for index in range(3)].index(uuid) for uuid in puppet.seen()]


def fill(box, *indexes):
    """Returns the job that has those cards."""
    return box.puppet(run=["--limit", "15GiB", "--device", ",".join(map(str, indexes))], context=False)


def test_waiting_job_is_told_of_the_idle_card_and_the_variable_gets_it(box):
    fill(box, 0, 2)
    plain = box.puppet(limit="10GiB", name="plain", context=False)
    plain.send("try_open")
    wait_until(lambda: "GPUQUOTA_GPUS=1" in plain.stderr)
    assert "GPU 1 has 16.0 GiB" in plain.stderr and "GPU 1 has" in box.gpuquota("why", "plain").stdout

    placed = box.puppet(limit="10GiB", gpus=1)
    placed.alloc(8 * GiB)
    assert seen(box, placed) == [1] and box.used_bytes(1) > 8 * GiB and placed.stderr == ""
    assert placed.evaluate("os.environ['CUDA_VISIBLE_DEVICES']") == box.machine.uuid(1)


@pytest.mark.parametrize("table", ["defaults", "users.root"])
def test_config_places_a_program_in_any_language_before_any_broker_runs(box, table):
    box.configure(f'[{table}]\ngpus = 1\ndevice_ids = "index"')
    variables = {"LD_AUDIT": library_path("libgpuquota-audit.so"), "python": sys.executable}
    done = box.run(box.compile(PROGRAM), limit="4GiB", CUDA_VISIBLE_DEVICES="0", **variables)
    assert (done.stdout, done.stderr) == ("1 2", "")


def test_default_that_is_set_after_a_broker_was_killed_places_the_next_job(box):
    broker = box.serve()
    broker.kill()
    broker.wait()
    box.configure("[defaults]\ngpus = 1")
    assert len(seen(box, box.puppet(limit="1GiB", context=False))) == 1


def test_workers_share_the_cards_whether_they_start_before_or_after(box):
    fill(box, 0)
    root = box.puppet(limit="10GiB", name="tree", gpus=2, context=False)
    early, forked = root.child(context=False), root.child("fork", context=False)
    assert seen(box, forked) == seen(box, early) == seen(box, root) == [1, 2]
    assert seen(box, root.child(context=False)) == [1, 2]
    assert seen(box, root.child(context=False, CUDA_VISIBLE_DEVICES="1")) == [2]
    assert [gpu["request_bytes"] for gpu in box.job("tree")["gpus"]] == [10 * GiB] * 2
    assert root.stderr == ""


def test_it_waits_for_any_card_through_a_restart_and_leaves_on_ctrl_c(box):
    broker, _, last = box.serve(), fill(box, 0, 2), fill(box, 1)
    late = box.puppet(limit="10GiB", gpus=1, wait="0", context=False)
    assert late.call("cuInit", 0) == OUT_OF_MEMORY and "any of GPUs 0, 1, 2" in late.stderr

    impatient, patient = (box.puppet(limit="10GiB", gpus=1, name=name, context=False) for name in "ab")
    impatient.execute("import signal; signal.signal(signal.SIGINT, lambda *_: None)")
    for puppet in (impatient, patient):
        puppet.send("call", "cuInit", 0)
        wait_until(lambda puppet=puppet: "is waiting" in puppet.stderr)
    impatient.signal(signal.SIGINT)
    assert impatient.receive() != SUCCESS
    wait_until(lambda: box.job("a")["state"] != "waiting")
    broker.kill()
    last.exit()
    assert patient.receive() == SUCCESS and seen(box, patient) == [1]


@pytest.mark.parametrize("device_ids", ["uuid", "index"])
def test_script_that_sets_the_variable_stays_on_its_card(box, device_ids):
    flags = ["--limit", "10GiB", "--device-ids", device_ids]
    jobs = [box.puppet(run=flags, context=False) for _ in range(3)]
    for job, value in zip(jobs, ("0", "0", "5"), strict=True):
        job.execute("os.environ['CUDA_VISIBLE_DEVICES'] = value", value=value)
        job.open_context()
        job.alloc(8 * GiB)
    assert [seen(box, job) for job in jobs] == [[0], [1], [2]]
    assert all(job.evaluate("os.environ['CUDA_VISIBLE_DEVICES']").isdigit() for job in jobs[:2])
    assert [len(job["gpus"]) for job in box.status()["jobs"]] == [1, 1, 1]
    assert [job.stderr.count("has set CUDA_VISIBLE_DEVICES") for job in jobs] == [0, 0, 1]


def test_child_with_a_limit_of_its_own_still_chooses_its_card(box):
    parent = box.puppet(run=["--limit", "1GiB", "--device", "0"], context=False)
    assert seen(box, parent.child(context=False, limit="2GiB", CUDA_VISIBLE_DEVICES="0")) == [2]


def test_limit_takes_the_number_as_a_keyword(box):
    fill(box, 0, 2)
    job = box.puppet(context=False)
    job.execute("import gpuquota; gpuquota.limit('4GiB', gpus=1, device_ids='index')")
    assert seen(box, job) == [1] and job.evaluate("os.environ['CUDA_VISIBLE_DEVICES']") == "1"


def test_default_does_not_hide_the_card_of_a_job_that_the_program_reserves(box):
    box.configure('[defaults]\ngpus = 1\nlimit = "1GiB"')
    source = "import gpuquota; gpuquota.Client().reserve('4GiB', device=2).allocate('1MiB')"
    box.python(source, limit="1GiB")


@pytest.mark.parametrize(("count", "words"), [("two", "GPUQUOTA_GPUS: "), ("4", "this machine has 3")])
def test_number_that_cannot_be_had_is_explained(box, count, words):
    job = box.puppet(limit="1GiB", gpus=count, context=False)
    assert job.try_open() != SUCCESS and words in job.stderr


def test_job_in_a_device_cgroup_gets_a_card_that_it_can_open(box):
    box.serve()
    assert seen(box, box.puppet(limit="1GiB", gpus=1, GPUQUOTA_SIM_CARDS="2")) == [2]
    assert seen(box, box.puppet(run=["--limit", "1GiB"], GPUQUOTA_SIM_CARDS="1")) == [1]
    confined = {"GPUQUOTA_SIM_CARDS": "1", "CUDA_VISIBLE_DEVICES": "0"}  # as Slurm leaves it
    job = box.puppet(run=["--limit", "1GiB", "--device-ids", "index"], **confined)
    assert seen(box, job) == [1] and job.evaluate("os.environ['CUDA_VISIBLE_DEVICES']") == "0"


def test_early_worker_of_a_nested_job_does_not_take_the_outer_jobs_numbers_for_its_own(box):
    parent = box.puppet(run=["--limit", "1GiB", "--device", "0", "--device-ids", "index"], context=False)
    child = parent.child(context=False, limit="2GiB", gpus=1, CUDA_VISIBLE_DEVICES="2")
    early = child.child(context=False)
    assert seen(box, child) == seen(box, early) == [2]
    assert seen(box, child.child(context=False, CUDA_VISIBLE_DEVICES="0")) == [2] and parent.stderr == ""


def test_sweep_gets_the_cards_that_it_names_under_the_default(box):
    box.configure("[defaults]\ngpus = 1")
    root = box.puppet(limit="4GiB", context=False)
    assert [seen(box, root.child(CUDA_VISIBLE_DEVICES=number)) for number in "02"] == [[2], [0]]
    assert root.stderr == ""


def test_advice_names_no_card_outside_the_jobs_device_cgroup(box):
    fill(box, 0)
    job = box.puppet(limit="4GiB", wait="0", context=False, GPUQUOTA_SIM_CARDS="0")
    assert job.try_open() != SUCCESS and "sees only 1 of the 3" in job.stderr and "GPU 1" not in job.stderr
