"""`gpuquota run`: admission, placement, and what it tells the command."""

import json
import signal
import sys

import pytest

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.box import GPUQUOTA

SHOW_GPUS = ("--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")


def queue(box, *flags):
    """Starts a `run` that has to wait, and returns once it has said so."""
    process = box.start(GPUQUOTA, "run", *flags, "--", "echo", "started")
    wait_until(lambda: "wait" in process.stderr_text, "it says why it waits")
    return process


def test_the_job_is_admitted_before_its_command_and_kept_to_its_end(box):
    job = box.puppet(run=["--limit", "2GiB", "--request", "1GiB", "--name", "kept"], context=False)
    status = box.job("kept")
    assert status["state"] == "running"
    assert (status["gpus"][0]["limit_bytes"], status["gpus"][0]["request_bytes"]) == (2 * GiB, GiB)
    job.open_context()
    assert job.mem_info()[1] == 2 * GiB
    assert job.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY
    job.must("cuDevicePrimaryCtxRelease_v2", 0)
    assert box.status()["gpus"][0]["granted_bytes"] == GiB
    job.exit()
    assert job.process.wait() == 0
    wait_for_value(lambda: box.status()["jobs"], [])


@pytest.mark.slow
def test_variables_are_defaults_and_a_nested_run_is_a_job_of_its_own(box):
    def jobs(*arguments, **variables):
        status = json.loads(box.gpuquota("run", *arguments, GPUQUOTA, "status", "--json", **variables).stdout)
        return {
            j["name"]: (j["gpus"][0]["limit_bytes"], j["gpus"][0]["request_bytes"]) for j in status["jobs"]
        }

    outer = {"limit": "4GiB", "request": "3GiB", "name": "outer"}
    inner = ("--", GPUQUOTA, "run", "--limit", "1GiB", "--")
    assert jobs(*inner, **outer) == {"outer": (4 * GiB, 3 * GiB), "gpuquota": (GiB, GiB)}
    assert jobs("--limit", "5GiB", "--name", "flag", "--", **outer) == {"flag": (5 * GiB, 3 * GiB)}
    assert jobs("--limit", "5GiB", "--", limit="nonsense") == {"gpuquota": (5 * GiB, 5 * GiB)}


@pytest.mark.simulated
@pytest.mark.slow
def test_with_a_limit_for_each_process_run_keeps_no_share_of_its_own(box):
    first = box.puppet(run=["--limit", "50%", "--scope", "process", "--wait", "10s", "--allocator=direct"])
    second = first.child()
    for process in (first, second):
        process.alloc(8 * GiB - box.context_bytes)
    assert box.used_bytes() == 16 * GiB


def test_its_own_failures_have_their_own_statuses_and_start_nothing(box):
    (box.folder / "data").write_text("not a program")
    (box.folder / "foreign").write_text("#!/no/such/shell\n")
    (box.folder / "foreign").chmod(0o755)
    touch = ("--", "touch", "started")
    for arguments, variables, status, cause in [
        (("--limit", "4096", *touch), {}, 125, "no unit"),
        (touch, {"limit": "1,5GiB"}, 125, "GPUQUOTA_LIMIT"),
        (touch, {}, 125, "limit"),
        (("--limit", "1GiB"), {}, 125, "no command"),
        (("--limit", "1GiB", "--request", "2GiB", *touch), {}, 125, "request"),
        (("--limit", "1TiB", *touch), {}, 125, "can never fit"),
        (("--limit", "1GiB", "--device", "63", *touch), {}, 125, "63"),
        (("--limit", "1GiB", *touch), {"dir": box.folder / "absent"}, 125, "absent"),
        (("--limit", "1GiB", "--", "./data"), {}, 126, "Permission denied"),
        (("--limit", "1GiB", "--", "no-such-program"), {}, 127, "command not found"),
        (("--limit", "1GiB", "--", "./foreign"), {}, 127, "interpreter"),
    ]:
        done = box.gpuquota("run", *arguments, check=False, **variables)
        assert (done.returncode, done.stdout) == (status, ""), done
        assert done.stderr.startswith("gpuquota: ") and cause in done.stderr, done
        assert "Traceback" not in done.stderr
    assert not (box.folder / "started").exists()
    assert box.status()["jobs"] == []


@pytest.mark.machine(switches={"driver": "none", "nvml": False})
def test_with_no_driver_only_a_command_that_wants_a_gpu_is_told(box):
    done = box.gpuquota("run", "--limit", "1GiB", "--", "echo", "fine")
    assert (done.stdout, done.stderr) == ("fine\n", "")
    done = box.gpuquota("run", "--limit", "1GiB", "--gpus", "1", "--", "echo", "fine", check=False)
    assert (done.returncode, done.stdout) == (125, "") and "driver" in done.stderr


@pytest.mark.machine(gpus=[16 * GiB, 16 * GiB, 8 * GiB])
def test_the_command_sees_only_the_gpus_that_it_was_given(box):
    def given(*flags, **variables):
        uuids = box.gpuquota("run", *flags, *SHOW_GPUS, **variables).stdout.strip().split(",")
        return [[box.machine.uuid(index) for index in range(3)].index(uuid) for uuid in uuids]

    assert given("--limit", "4GiB", CUDA_VISIBLE_DEVICES="1") == [1]
    assert sorted(given("--limit", "12GiB", "--gpus", "2")) == [0, 1]
    assert given("--limit", "4GiB", "--device", f"2,{box.machine.uuid(0)}") == [2, 0]
    hidden = box.gpuquota("run", "--limit", "1GiB", *SHOW_GPUS, CUDA_VISIBLE_DEVICES="", check=False)
    assert hidden.returncode == 125 and "CUDA_VISIBLE_DEVICES" in hidden.stderr

    job = box.puppet(run=["--limit", "25%", "--device", "2,1", "--allocator", "direct"])
    assert job.mem_info()[1] == 2 * GiB
    assert [box.used_bytes(index) for index in range(3)] == [0, 0, box.context_bytes]


@pytest.mark.simulated
def test_a_waiting_run_leaves_the_queue_on_timeout_interrupt_or_stop(box):
    first = box.puppet(run=["--limit", "12GiB", "--name", "first"], context=False)
    late = box.gpuquota("run", "--limit", "8GiB", "--wait", "200ms", "--", "echo", "started", check=False)
    assert (late.returncode, late.stdout) == (125, "") and "first" in late.stderr

    for number in (signal.SIGINT, signal.SIGTERM):
        interrupted = queue(box, "--limit", "8GiB")
        interrupted.send_signal(number)
        assert interrupted.wait() == -number and "Traceback" not in interrupted.stderr_text
    stopped = queue(box, "--limit", "8GiB", "--name", "stopped")
    box.gpuquota("stop", "stopped")
    assert (stopped.wait(), stopped.stdout_text) == (125, "")
    assert box.job()["name"] == "first"

    patient = queue(box, "--limit", "8GiB")
    first.exit()
    assert (patient.wait(), patient.stdout_text) == (0, "started\n")


@pytest.mark.simulated
@pytest.mark.slow
def test_grant_and_place_outlive_the_broker(box):
    broker = box.serve()
    running = box.puppet(run=["--limit", "12GiB", "--name", "running"], context=False)
    earlier = queue(box, "--limit", "10GiB", "--name", "earlier")
    later = queue(box, "--limit", "10GiB", "--name", "later")
    before = [(job["id"], job["name"], job["state"]) for job in box.status()["jobs"]]
    earlier.send_signal(signal.SIGSTOP)  # so that the later job is the first to find the new broker
    broker.end()
    box.serve()
    wait_until(lambda: "gone away" in later.stderr_text)
    earlier.send_signal(signal.SIGCONT)
    assert [(job["id"], job["name"], job["state"]) for job in box.status()["jobs"]] == before

    events = box.start(GPUQUOTA, "events", "--json")
    wait_until(lambda: events.stderr_text)
    running.open_context()
    assert running.mem_info()[1] == 12 * GiB
    running.exit()
    assert (running.process.wait(), earlier.wait(), later.wait()) == (0, 0, 0)

    def admitted():
        seen = map(json.loads, events.stdout_text.splitlines())
        return [event["name"] for event in seen if event["kind"] == "admitted"]

    wait_for_value(admitted, ["earlier", "later"])


@pytest.mark.simulated
@pytest.mark.slow
def test_a_held_request_is_on_the_card_before_the_command_starts(box):
    job = box.puppet(run=["--limit", "4GiB", "--hold"], context=False)
    assert box.used_bytes() >= 4 * GiB
    greedy = box.puppet()
    greedy.alloc(greedy.mem_info()[0])
    job.open_context()
    job.alloc(4 * GiB - box.context_bytes)


@pytest.mark.simulated
def test_the_pressure_command_runs_when_another_job_waits(box):
    script = 'echo "pid $GPUQUOTA_PRESSURE_PID wanted $GPUQUOTA_PRESSURE_BYTES"; exit 3'
    job = box.puppet(
        run=["--limit", "14GiB", "--request", "1GiB", "--allocator=direct", "--on-pressure", script]
    )
    block = job.alloc(12 * GiB)
    waiting = queue(box, "--limit", "8GiB")
    wait_until(lambda: "failed with status 3" in job.stderr, "the command has run")
    wanted_bytes = 12 * GiB + box.context_bytes + 8 * GiB - 16 * GiB
    assert int(job.stderr.partition(f"pid {job.pid} wanted ")[2].split()[0]) >= wanted_bytes
    assert job.process.stdout_text == ""
    job.free(block)
    assert waiting.wait() == 0


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_measure_prints_the_peak_and_a_limit_that_is_enough(box):
    def work(job):
        job.free(job.alloc(3000 * MiB))
        job.alloc(100 * MiB)
        job.exit()
        assert job.process.wait() == 0
        return job.stderr

    report = work(box.puppet(run=["--measure", "--device", "1"]))
    assert "peaked at 3.2 GiB on GPU 1, context included" in report  # 3256 MiB
    assert "Ask for: --limit 3584MiB" in report  # a tenth more, in steps of 64 MiB
    assert work(box.puppet(run=["--limit", "3584MiB"])) == ""

    short = box.puppet(run=["--measure", "--limit", "1GiB"])
    assert short.try_alloc(GiB)[0] == OUT_OF_MEMORY
    short.exit()
    short.process.wait()
    assert "may need more" in short.stderr and "Ask for" not in short.stderr

    done = box.gpuquota("run", "--measure", "--", sys.executable, "-c", "exit(4)", check=False)
    assert done.returncode == 4 and "used no GPU memory" in done.stderr
