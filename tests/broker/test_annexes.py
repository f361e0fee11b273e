"""One user's jobs in different device cgroups, as under Slurm: no broker can open all their cards."""

import json
import os
import signal
from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

pytestmark = [pytest.mark.simulated, pytest.mark.machine(gpus=[16 * GiB] * 3)]

TWINS = "another broker of the same user"


def on(cards):
    return {"GPUQUOTA_SIM_CARDS": cards, "CUDA_VISIBLE_DEVICES": "0" if cards else None}


def start(box, name, cards, way="variable", **more):
    """A job of 4 GiB that can open only those cards."""
    if way == "run":
        return box.puppet(run=["--limit", "4GiB", "--name", name], allocator="direct", **on(cards) | more)
    gpus = 1 if way == "placed" else None
    return box.puppet(limit="4GiB", name=name, allocator="direct", gpus=gpus, **on(cards) | more)


def status(box, cards):
    return json.loads(box.gpuquota("status", "--json", **on(cards)).stdout)


def known(box, cards):
    return {job["name"]: sum(gpu["used_bytes"] for gpu in job["gpus"]) for job in status(box, cards)["jobs"]}


def is_capped(job):
    """For one that has 1 GiB."""
    return job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY


@pytest.mark.parametrize("way", ["variable", "run", pytest.param("placed", marks=pytest.mark.slow)])
def test_jobs_on_cards_that_the_other_cannot_see_are_both_served(box, way):
    first = start(box, "first", "0")
    second = start(box, "second", "1", way)
    for job in (first, second):
        job.alloc(GiB)
    assert (first.stderr, second.stderr) == ("", "")
    assert [box.used_bytes(index) for index in range(3)] == [1280 * MiB, 1280 * MiB, 0]
    assert is_capped(first) and is_capped(second)
    assert second.child().try_alloc(2600 * MiB)[0] == OUT_OF_MEMORY
    assert known(box, "0") == {"first": 1280 * MiB} and known(box, "1") == {"second": 1536 * MiB}


def test_api_gets_buffers_there_and_status_outside_leads_to_it(box):
    first = start(box, "first", "0")
    second = box.puppet(context=False, **on("1"))
    second.execute("import gpuquota; job = gpuquota.Client().reserve('4GiB', name='second')")
    second.execute("kept = job.allocate('1GiB')")
    assert box.used_bytes(1) > GiB and first.stderr == second.stderr == ""
    outside = box.gpuquota("status")
    assert "first" in outside.stdout
    assert "second" in box.run("sh", "-c", outside.stderr.partition("See them with: ")[2]).stdout


def test_process_that_only_asks_nvml_sees_its_share_there(box):
    start(box, "first", "0")
    source = """
        import pynvml
        pynvml.nvmlInit()
        print(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total)
    """
    done = box.python(source, limit="2GiB", **on("1"))
    assert (done.stdout.strip(), done.stderr) == (str(2 * GiB), "")


def test_broker_with_no_job_steps_aside_and_the_history_stays_whole(box):
    for name, cards in (("first", "0"), ("second", "1")):
        box.gpuquota("run", "--limit", "1GiB", "--name", name, "--", "true", **on(cards))
    history = box.gpuquota("history").stdout
    assert "first" in history and "second" in history
    assert not Path(box.env()["GPUQUOTA_DIR"], "annexes").exists()


@pytest.mark.parametrize("way", ["variable", pytest.param("run", marks=pytest.mark.slow)])
def test_broker_steps_aside_for_one_that_has_its_cards_and_more(box, way):
    first = start(box, "first", "0", way)
    first.alloc(GiB)
    second = start(box, "second", None, way, CUDA_VISIBLE_DEVICES="1")
    wait_for_value(lambda: known(box, None), {"first": 1280 * MiB, "second": 256 * MiB})
    assert (first.stderr, second.stderr) == ("", "") and is_capped(first)


@pytest.mark.slow
def test_jobs_that_start_together_each_find_a_broker(box):
    jobs = [start(box, f"on{cards}", cards, context=False) for cards in "012012"]
    for job in jobs:
        job.send("try_open")
    assert [job.receive() for job in jobs] == [SUCCESS] * 6
    assert [len(status(box, cards)["jobs"]) for cards in "012"] == [2, 2, 2]
    assert [job.stderr for job in jobs] == [""] * 6


@pytest.mark.slow
def test_each_job_finds_its_own_store_after_both_brokers_are_killed(box):
    jobs = {cards: start(box, f"on{cards}", cards) for cards in "01"}
    for cards in jobs:
        box.gpuquota("resize", f"on{cards}", "--limit", "2GiB", **on(cards))
    for pid in [status(box, cards)["broker"]["pid"] for cards in jobs]:
        os.kill(pid, signal.SIGKILL)
    for cards in "10":
        jobs[cards].alloc(GiB)
        assert jobs[cards].try_alloc(GiB)[0] == OUT_OF_MEMORY
        assert known(box, cards) == {f"on{cards}": 1280 * MiB}


@pytest.mark.slow
def test_job_moves_on_when_the_next_broker_lacks_its_card(box):
    box.gpuquota("run", "--limit", "1GiB", "--", "true")
    first, second = start(box, "first", "0"), start(box, "second", "1")
    os.kill(status(box, None)["broker"]["pid"], signal.SIGKILL)
    for job in (first, second):
        job.alloc(GiB)
        assert is_capped(job)
    assert known(box, "1") == {"second": 1280 * MiB}


@pytest.mark.slow
def test_two_brokers_that_have_a_card_in_common_warn(box):
    first = start(box, "first", "0,1")
    second = start(box, "second", "1,2", CUDA_VISIBLE_DEVICES="1")
    wait_until(lambda: TWINS in first.stderr and TWINS in second.stderr)
    assert box.used_bytes(2) == 256 * MiB


@pytest.mark.slow
def test_hampered_broker_with_more_cards_does_not_take_turns_with_a_freer_one(box):
    box.share()
    free = start(box, "free", "0", user="service")
    nice = {"preexec_fn": lambda: os.nice(19)}
    wide = start(box, "wide", None, user="service", options=nice, CUDA_VISIBLE_DEVICES="1")
    for job in (free, wide):
        job.alloc(GiB)
    assert Path(box.env()["GPUQUOTA_DIR"], "broker.log").read_text().count("serving") == 2


def test_broker_that_was_asked_for_stays(box):
    broker = box.serve(**on("0"))
    start(box, "second", "1").alloc(GiB)
    assert status(box, "0")["broker"]["pid"] == broker.pid


def test_anothers_broker_that_lacks_the_card_says_so(box):
    box.share()
    box.serve(user="service", **on("0"))
    job = start(box, "second", "1", user="user1", context=False)
    assert job.try_open() != SUCCESS
    assert "could not open that card when it started" in job.stderr and "MIG" not in job.stderr
    done = box.gpuquota("run", "--limit", "1GiB", "--", "true", user="user1", check=False, **on("1"))
    assert done.returncode == 125 and "none of the GPUs that this process can open" in done.stderr
