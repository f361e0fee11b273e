"""Processes that gpuquota does not manage, beside jobs that it does."""

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until

pytestmark = pytest.mark.simulated


@pytest.mark.machine(gpus=[24449 * MiB])
def test_program_that_takes_nearly_all_it_sees_gets_its_share_and_no_more(box, allocator):
    box.puppet().alloc((977 - 256) * MiB)
    greedy = box.puppet(limit="8GiB", allocator=allocator)
    free_bytes, total_bytes = greedy.mem_info()
    assert (free_bytes, total_bytes) == (7936 * MiB, 8 * GiB)
    greedy.alloc(free_bytes - 300 * MiB)
    assert greedy.try_alloc(302 * MiB)[0] == OUT_OF_MEMORY

    gpu = box.status()["gpus"][0]
    assert gpu["unmanaged_bytes"] == pytest.approx(977 * MiB, abs=MiB)  # the card counts in 2 MiB pages
    assert 7892 * MiB <= box.used_bytes() - gpu["unmanaged_bytes"] - gpu["broker_bytes"] <= 8 * GiB


@pytest.mark.parametrize("hold", [True, False])
def test_only_hold_keeps_a_request_from_a_neighbour_that_takes_everything(box, allocator, hold):
    job = box.puppet(run=["--limit", "8GiB", "--allocator", allocator] + ["--hold"] * hold)
    if hold:
        wait_until(lambda: box.job_bytes(field="held_bytes") == 7936 * MiB)
    neighbour = box.puppet()
    neighbour.alloc(neighbour.mem_info()[0])
    assert box.used_bytes() == box.card_bytes

    results = [job.try_alloc(size * MiB)[0] for size in (100, 4096, 3740)]
    assert results == [SUCCESS if hold else OUT_OF_MEMORY] * 3
    assert job.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY


def test_default_limit_caps_a_shim_with_none_and_a_plain_process_is_listed_as_unmanaged(box):
    box.configure('[defaults]\nlimit = "4GiB"')
    assert box.puppet(allocator="direct").mem_info()[1] == 4 * GiB
    assert box.puppet(run=[]).mem_info()[1] == 4 * GiB
    plain = box.puppet()
    plain.alloc(6 * GiB)
    status = box.status()
    assert [(each["pid"], each["user"] is None, each["used_bytes"]) for each in status["unmanaged"]] == [
        (plain.pid, False, 6400 * MiB)
    ]
    assert not any(plain.pid in job["pids"] for job in status["jobs"])


@pytest.mark.machine(reserved_bytes=308 * MiB)
def test_drivers_reserve_is_nobodys_use(box):
    box.serve()
    gpu = box.status()["gpus"][0]
    assert (gpu["unmanaged_bytes"], gpu["available_bytes"]) == (0, 16076 * MiB)


def test_job_waits_for_an_unmanaged_process_to_end(box):
    box.serve()
    plain = box.puppet()
    plain.alloc(10240 * MiB - box.context_bytes)
    job = box.puppet(limit="8GiB", context=False)
    job.send("open_context")
    wait_until(lambda: "unmanaged processes 10.0 GiB" in job.stderr)
    assert box.status()["gpus"][0]["available_bytes"] == 6144 * MiB
    assert "6.0 GiB available" in box.gpuquota("why", box.job()["id"]).stdout

    plain.exit()
    job.receive()
    wait_for_value(lambda: box.job()["state"], "running")


def test_idle_job_is_stopped_where_the_config_says_so(box):
    box.configure('[idle]\nafter = "2s"\naction = "stop"')
    plain, job = box.puppet(), box.puppet(limit="1GiB")
    wait_until(lambda: not job.alive(), "the idle job is stopped")
    assert plain.alive() and box.status()["unmanaged"][0]["idle_seconds"] >= 1
