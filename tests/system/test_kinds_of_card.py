"""Cards that are not plain, healthy and discrete: what is offered on each, and what users are told."""

import json
import shutil
import socket
import sys
import urllib.request

import psutil
import pytest

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.puppet import PuppetError

CONTEXT = 256 * MiB
TWO = [16 * GiB] * 2
FLAGS = ["--limit", "4GiB"]
NOT_SUPPORTED, NO_PERMISSION = 3, 4
STOP_IDLE = '[idle]\nafter = "1s"\naction = "stop"\nunmanaged = true'


def gpu(box, index=0):
    return box.status()["gpus"][index]


def text(box, *arguments):
    done = box.gpuquota(*arguments, check=False)
    return " ".join((done.stdout + done.stderr).split())


def checks(box):
    report = json.loads(box.gpuquota("doctor", "--json", check=False).stdout)
    return [(each["check"], each["status"], each["detail"]) for each in report["checks"]]


def has(found, check, status, words):
    return any(each[:2] == (check, status) and words in each[2] for each in found)


def assert_capped(job):
    assert job.mem_info()[1] == 4 * GiB
    job.alloc(3 * GiB)
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY


def assert_never_asked_cuda(pid):
    assert not any("libcuda.so" in mapping.path for mapping in psutil.Process(pid).memory_maps())


@pytest.mark.machine(switches={"integrated": True, "host_used_bytes": 2 * GiB, "host_cache_bytes": 12 * GiB})
def test_card_with_the_hosts_memory_is_capped_and_leaves_the_host_room(box):
    box.configure("# the default headroom")
    assert gpu(box)["available_bytes"] == 13 * GiB  # with no broker
    jobs = box.puppet(limit="4GiB", allocator="pool"), box.puppet(run=FLAGS)
    for job in jobs:
        assert_capped(job)
    card = gpu(box)
    assert (card["total_bytes"], card["used_bytes"]) == (16 * GiB, 8 * GiB + 2 * CONTEXT)
    assert (card["unmanaged_bytes"], card["available_bytes"]) == (2 * GiB, 5 * GiB)
    assert box.machine.process_bytes().keys() == {job.pid for job in jobs}
    assert "size comes from CUDA and its use from the host" in text(box, "status")
    assert_never_asked_cuda(box.status()["broker"]["pid"])

    box.machine.set("host_used_bytes", 5 * GiB)
    wait_for_value(lambda: gpu(box)["available_bytes"], 2 * GiB)
    jobs[0].kill()
    wait_for_value(lambda: gpu(box)["available_bytes"], 6 * GiB)
    assert box.status()["host_budget_bytes"] == 0


@pytest.mark.simulated
def test_discrete_card_with_no_memory_figure_is_measured_by_its_processes(box):
    box.puppet().alloc(6 * GiB)
    with box.machine.fail("nvmlDeviceGetMemoryInfo", NOT_SUPPORTED, times=1 << 30):
        assert_capped(box.puppet(run=FLAGS))
        card = gpu(box)
        assert (card["available_bytes"], card["traits"]) == (6 * GiB - CONTEXT, ["no_memory_figure"])


@pytest.mark.machine(gpus=[16 * GiB, 8 * GiB], switches={"nvml": False, "cuda_order": "reversed"})
def test_with_no_nvml_jobs_are_capped_on_the_cards_that_cuda_describes(box):
    for job in box.puppet(limit="4GiB"), box.puppet(run=FLAGS):
        assert_capped(job)
    cards = box.status()["gpus"]
    assert [(card["uuid"], card["total_bytes"], card["used_bytes"]) for card in cards] == [
        (box.machine.uuid(0), 16 * GiB, None),
        (box.machine.uuid(1), 8 * GiB, None),
    ]
    assert sum(card["available_bytes"] for card in cards) == 16 * GiB
    assert "there is no NVML" in text(box, "status")
    assert_never_asked_cuda(box.status()["broker"]["pid"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "words"),
    [
        pytest.param("NVML", "no NVML", marks=pytest.mark.machine(switches={"nvml": False})),
        pytest.param("card", "the host's", marks=pytest.mark.machine(switches={"integrated": True})),
        pytest.param("card", "exclusive-process", marks=pytest.mark.machine(switches={"exclusive": True})),
        pytest.param("card", "keeps freed", marks=pytest.mark.machine(switches={"keeps_dead_pages": True})),
    ],
)
def test_doctor_names_how_a_card_is_limited_and_proves_a_limit_there(box, check, words):
    found = checks(box)
    assert has(found, check, "warning", words) and has(found, "limit", "ok", "GPU 0")
    assert not [each for each in found if each[1] == "failed"]


UNSERVED = {
    "mig": ({"mig": "gpu0"}, "MIG is on"),
    "mig and denied": ({"mig": "gpu0", "mig_denies_queries": True}, "MIG is on"),
    "prohibited": ({"prohibited": "gpu0"}, "prohibited"),
    "no permission": ({"no_permission": "gpu0"}, "no permission"),
    "lost": ({"lost_gpu": 0}, "lost"),
}
each_unserved = pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=name, marks=pytest.mark.machine(gpus=TWO, switches=switches))
        for name, (switches, words) in UNSERVED.items()
    ],
)


@each_unserved
def test_card_that_cannot_be_served_is_listed_and_never_offered(box, words):
    def assert_listed():
        first, second = box.status()["gpus"]
        assert (first["index"], first["available_bytes"], second["problem"]) == (0, 0, None)
        assert words in first["problem"] and words in text(box, "status")

    assert_listed()  # with no broker
    box.puppet(run=["--limit", "50%", "--request", "1GiB"])
    assert (box.used_bytes(0), box.used_bytes(1)) == (0, CONTEXT)
    assert_listed()
    cause = "this process cannot open GPU 0" if "permission" in words else words
    assert cause in text(box, "run", *FLAGS, "--device", "0", "--", "true")


@pytest.mark.slow
@each_unserved
def test_doctor_metrics_and_the_check_show_a_card_that_cannot_be_served(box, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    box.serve("--metrics", port)
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics"
    )
    lines = [line for line in page.read().decode().splitlines() if line.startswith("gpuquota_gpu_readable")]
    assert [(f'gpu="{n}"' in line, line.split()[-1]) for n, line in enumerate(lines)] == [
        (True, "0.0"),
        (True, "1.0"),
    ]
    found = checks(box)
    status = "failed" if words == "lost" else "warning"
    assert has(found, "MIG" if "MIG" in words else "card", status, words) and has(
        found, "limit", "ok", "GPU 1"
    )
    assert words in text(box, "serve", "--check")


@pytest.mark.machine(switches={"mig": True})
def test_job_that_has_only_a_mig_instance_is_told_why_it_gets_nothing(box):
    job = box.puppet(limit="4GiB", context=False)
    assert job.try_open() and "MIG is on" in job.stderr and not box.used_bytes()


@pytest.mark.simulated
def test_card_that_may_not_be_asked_about_mig_is_not_offered(box):
    with box.machine.fail("nvmlDeviceGetMigMode", NO_PERMISSION, times=1 << 30):
        assert "check that MIG is off" in text(box, "run", *FLAGS, "--", "true")


@pytest.mark.machine(gpus=TWO, switches={"mig": "gpu1", "mig_denies_queries": True})
def test_kind_is_followed_while_the_broker_runs(box):
    box.serve()
    job = box.puppet(limit="4GiB", allocator="pool")
    job.alloc(GiB)
    assert len(box.machine.process_bytes()) == 2
    box.machine.set("exclusive", "gpu0")
    box.machine.set("mig", False)
    wait_for_value(lambda: [card["available_bytes"] for card in box.status()["gpus"]], [0, 16 * GiB])
    wait_for_value(lambda: list(box.machine.process_bytes()), [job.pid])  # the holder has left

    box.machine.set("prohibited", True)
    wait_until(lambda: all("prohibited" in (card["problem"] or "") for card in box.status()["gpus"]))
    job.alloc(2 * GiB)
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY


@pytest.mark.machine(gpus=TWO, switches={"exclusive": True})
def test_exclusive_cards_take_one_job_each_and_no_holder(box):
    jobs = [box.puppet(run=[*FLAGS, "--allocator", "pool"]) for _ in range(2)]
    for job in jobs:
        job.alloc(GiB)
    assert sorted(pid for n in range(2) for pid in box.machine.process_bytes(n)) == sorted(
        j.pid for j in jobs
    )
    assert [card["available_bytes"] for card in box.status()["gpus"]] == [0, 0]
    third = box.puppet(limit="4GiB", context=False)
    third.send("try_open")
    wait_until(lambda: "exclusive mode, and taken" in third.stderr)
    for job in jobs:
        job.exit()
    assert third.receive() == 0


@pytest.mark.machine(gpus=TWO, switches={"exclusive": True})
def test_exclusive_card_is_taken_by_an_unmanaged_process_but_shared_under_mps(box):
    box.puppet()
    assert gpu(box)["available_bytes"] == 0  # with no broker
    assert box.puppet(run=FLAGS).pid in box.machine.process_bytes(1)
    box.machine.set("mps", "gpu0")
    wait_for_value(lambda: gpu(box)["traits"], ["mps"])
    assert box.puppet(run=FLAGS).pid in box.machine.process_bytes(0)


def survives_the_idle_policy(box, job, witness):
    """The witness is idle on another card. Once it has been stopped, so would the job have been."""
    wait_until(lambda: not witness.alive(), "the idle job is stopped")
    return job.alive() and box.job("busy")["idle_seconds"] is None


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.machine(gpus=TWO, switches=switches))
        for name, switches in {
            "mps": {"mps": "gpu0"},
            "no samples": {"utilization": "empty"},
            "foreign samples": {"utilization": "foreign"},
        }.items()
    ],
)
def test_busy_job_is_not_stopped_where_its_work_is_not_put_down_to_it(box, name):
    box.configure(STOP_IDLE)
    job = box.puppet(limit="4GiB", name="busy", context=False)
    job.must("cuInit", 0)
    box.machine.set_busy(job.pid)
    job.open_context()
    witness = box.puppet(limit="4GiB", CUDA_VISIBLE_DEVICES="1")
    assert survives_the_idle_policy(box, job, witness), name
    assert (box.job_bytes("busy"), gpu(box)["unmanaged_bytes"]) == (CONTEXT, 0)


@pytest.mark.machine(gpus=TWO, switches={"mps": "gpu0"})
def test_mps_server_is_neither_charged_for_its_clients_nor_stopped_as_idle(box):
    box.configure(STOP_IDLE)
    server = box.start(shutil.copy(shutil.which("sleep"), box.folder / "nvidia-cuda-mps-server"), "600")
    box.machine.set("mps_server_pid", server.pid)
    job = box.puppet(limit="4GiB", name="busy")
    job.alloc(2 * GiB)
    assert survives_the_idle_policy(box, job, box.puppet(limit="4GiB", CUDA_VISIBLE_DEVICES="1"))
    assert server.poll() is None and gpu(box)["available_bytes"] == 12 * GiB


@pytest.mark.machine(switches={"keeps_dead_pages": True})
def test_pages_that_the_system_keeps_after_a_death_are_offered_and_live_ones_are_not(box):
    neighbour, dead = box.puppet(), box.puppet()
    neighbour.alloc(2 * GiB - CONTEXT)
    dead.alloc(12 * GiB)
    dead.kill()
    for _ in range(2):  # the second finds a job's pages
        job = box.puppet(run=["--limit", "14GiB", "--wait", "30s"])
        job.alloc(14 * GiB - CONTEXT)
        assert gpu(box)["available_bytes"] == 0
        job.kill()
    wait_for_value(lambda: box.status()["jobs"], [])


@pytest.mark.machine(switches={"exclusive": True})
def test_unmanaged_process_that_has_an_exclusive_card_reserves_and_allocates_there(box):
    process = box.puppet()
    process.execute("import gpuquota; job = gpuquota.Client().reserve('1GiB', timeout=30)")
    process.execute("buffer = job.allocate('512MiB')")
    assert box.machine.process_bytes() == {process.pid: CONTEXT + 512 * MiB} and process.stderr == ""


@pytest.mark.machine(switches={"exclusive": True})
def test_capped_process_that_has_an_exclusive_card_is_refused_a_second_job_at_once(box):
    with pytest.raises(PuppetError, match="would wait for itself"):
        box.puppet(limit="2GiB").execute("import gpuquota; gpuquota.Client().reserve('1GiB', timeout=30)")


@pytest.mark.machine(switches={"integrated": True, "host_used_bytes": 2 * GiB})
def test_all_of_the_hosts_memory_is_refused_at_once(box):
    assert "own use leaves 14.0 GiB" in text(box, "run", "--limit", "100%", "--", "true")
    job = box.puppet(limit="100%", context=False)
    assert job.try_open() and "own use leaves 14.0 GiB" in job.stderr


@pytest.mark.machine(gpus=TWO, switches={"lost_gpu": 0})
def test_program_that_takes_a_lost_card_is_told_of_the_loss_and_of_the_other(box):
    job = box.puppet(limit="4GiB", context=False)
    assert job.try_open() and "GPU is lost" in job.stderr and "GPU 1 has 16.0 GiB" in job.stderr


@pytest.mark.machine(gpus=[8 * GiB, 24 * GiB, 24 * GiB], switches={"mig": "gpu2"})
def test_monitor_in_a_job_is_not_warned_of_cards_that_the_job_was_not_given(box):
    done = box.gpuquota("run", "--limit", "12GiB", "--", sys.executable, "-m", "gpustat", "--json")
    assert [card["memory.total"] for card in json.loads(done.stdout)["gpus"]] == [8192, 12288, 12288]
    assert done.stderr == ""
