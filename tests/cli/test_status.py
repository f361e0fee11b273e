"""`gpuquota status`, for people and for programs."""

import json
import os
import signal

import pytest

from gpuquota.cli.views.report import render
from gpuquota.cli.views.table import Style
from gpuquota.quota import messages
from support import GiB, MiB, wait_for_value, wait_until
from support.box import GPUQUOTA

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b\n\u202e%s{0}"


def words(text, first):
    """The line that has the word `first`, with single spaces."""
    return next(" ".join(line.split()) for line in text.splitlines() if first in line.split())


@pytest.mark.simulated
def test_status_shows_jobs_the_queue_and_unmanaged_processes(box):
    job = box.puppet(limit="8GiB", name="train", allocator="direct")
    job.alloc(3 * GiB)
    job.try_alloc(8 * GiB)
    stranger = box.puppet()
    stranger.alloc(512 * MiB)
    box.start(GPUQUOTA, "run", "--limit", "12GiB", "--name", "next", "--", "true")
    wait_for_value(lambda: [len(box.status()[key]) for key in ("jobs", "unmanaged")], [2, 1])
    wait_for_value(lambda: box.status()["gpus"][0]["unmanaged_bytes"], 768 * MiB)

    status = box.status()
    assert status["schema"] == 1 and set(status["broker"]) >= {"pid", "version"}
    gpu, train, waiting = status["gpus"][0], box.job("train"), box.job("next")
    assert (gpu["uuid"], gpu["total_bytes"], gpu["used_bytes"]) == (box.machine.uuid(0), 16 * GiB, 4 * GiB)
    assert (train["pids"], train["denials"], train["reason"]) == ([job.pid], 1, None)
    assert waiting["state"] == "waiting" and waiting["reason"]
    assert (status["unmanaged"][0]["pid"], status["unmanaged"][0]["used_bytes"]) == (stranger.pid, 768 * MiB)

    shown = box.gpuquota("status", limit="nonsense")
    assert shown.stderr == "" and shown.stdout.isascii() and "\x1b" not in shown.stdout
    assert "4.0 GiB of 16.0 GiB used" in shown.stdout and "1 denial" in shown.stdout
    assert (
        words(shown.stdout, "train") == f"{train['id']} train {train['user']} 3.2 GiB 3.2 GiB 8.0 GiB 8.0 GiB"
    )
    assert words(shown.stdout, "next").startswith(f"{waiting['id']} next {train['user']} 12.0 GiB")
    assert words(shown.stdout, str(stranger.pid)).endswith("768 MiB")
    assert max(map(len, shown.stdout.splitlines())) <= 80


@pytest.mark.slow
def test_names_stay_text_in_every_command_and_locale(box):
    events = box.start(GPUQUOTA, "events")
    wait_until(lambda: events.stderr_text)
    name = f"日本{HOSTILE}\udcff"
    box.puppet(run=["--limit", "1GiB", "--name", name], context=False)
    for arguments in (["status"], ["status", "--json"], ["why", name], ["resize", name, "--limit", "2GiB"]):
        for encoding in ("utf-8", "ascii"):
            shown = box.gpuquota(*arguments, PYTHONIOENCODING=encoding).stdout
            assert "x1b[2J" in shown and shown.replace("\n", "").isprintable()
    assert box.gpuquota("why", HOSTILE, check=False).stderr.replace("\n", "").isprintable()
    wait_until(lambda: "resized" in events.stdout_text)
    assert events.stdout_text.replace("\n", "").isprintable()


def test_with_no_broker_it_shows_the_cards_and_says_what_to_do(box):
    stranger = box.puppet()
    done = box.gpuquota("status")
    assert "GPU 0" in done.stdout and f"pid {stranger.pid}" in done.stdout
    assert "no broker is running" in done.stderr and "gpuquota serve" in done.stderr
    status = box.status()
    assert (status["broker"], status["jobs"]) == (None, [])
    assert status["gpus"][0]["used_bytes"] == box.used_bytes()

    elsewhere = box.gpuquota("status", "--json", dir=box.folder / "absent", check=False)
    assert elsewhere.returncode == 1 and "absent" in elsewhere.stderr
    gpu = json.loads(elsewhere.stdout)["gpus"][0]
    assert (gpu["used_bytes"], gpu["available_bytes"]) == (box.used_bytes(), None)


@pytest.mark.machine(reserved_bytes=308 * MiB)
def test_before_the_first_job_it_shows_what_would_be_admitted(box):
    def figures():
        gpu = box.status()["gpus"][0]
        return gpu["granted_bytes"], gpu["unmanaged_bytes"], gpu["available_bytes"]

    assert figures() == (0, 0, 16076 * MiB)
    box.configure('headroom = "1GiB"')
    box.puppet().alloc(GiB)
    assert figures() == (0, 1280 * MiB, 13772 * MiB)

    broker = box.serve()
    assert figures() == (0, 1280 * MiB, 13772 * MiB)
    box.puppet(run=["--limit", "4GiB"], context=False)
    broker.kill()
    broker.wait()
    assert figures() == (None, None, None)


def test_a_closed_or_full_stdout_gives_no_traceback(box):
    done = box.run("sh", "-c", "gpuquota status >&- && gpuquota integrate ray >&-")
    assert "error" not in done.stderr
    done = box.run("sh", "-c", "gpuquota --help >/dev/full", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "No space left" in done.stderr


@pytest.mark.machine(switches={"driver": "none", "nvml": False})
def test_with_no_driver_it_gives_that_one_reason(box):
    done = box.gpuquota("status", check=False)
    assert (done.returncode, done.stdout, done.stderr.count("gpuquota: ")) == (1, "", 1)
    assert "no NVIDIA driver" in done.stderr


def test_a_reader_that_leaves_early_is_no_error(box):
    box.serve()
    reader, writer = os.pipe()
    os.close(reader)
    for arguments in (["status"], ["status", "--json"], ["events"]):
        process = box.start(GPUQUOTA, *arguments, options={"stdout": writer})
        assert process.wait() in (0, -signal.SIGPIPE) and "Error" not in process.stderr_text
    os.close(writer)


def test_every_note_fits_80_columns_and_wide_names_line_up():
    gpu = messages.GpuStatus(
        0, "GPU-a", "Card", 20 * GiB, 9 * GiB, 7 * GiB, 256 * MiB, GiB, 10 * GiB, "direct"
    )
    gpu.self_test, gpu.self_test_detail = "failed", "no pool can be shared"
    share = messages.ShareStatus("GPU-a", 8 * GiB, 4 * GiB, 5 * GiB, 2 * GiB, 0, 6 * GiB)
    share.stranded_bytes, share.estimated, share.overhead_bytes = 96 * MiB, True, 512 * MiB
    small = messages.ShareStatus("GPU-a", 4 * GiB, 4 * GiB, 768 * MiB, 0, 0, 768 * MiB)
    jobs = [
        messages.JobStatus("1", "train", "user0", "orphaned", None, [10], 2, 7500, [share]),
        messages.JobStatus("2", "日本語", "user1", "running", None, [11], 0, None, [small]),
    ]
    command = "/opt/conda/envs/vision/bin/python serve.py --model /data/models/large/latest"
    stranger = messages.UnmanagedStatus(977, "user2", command, "GPU-a", None, 90, HOSTILE[:10])
    status = messages.Status(1, messages.BrokerStatus(40, "0.1.0"), [gpu], jobs, [stranger])
    assert list(render(status, Style())) == [
        "GPU 0  Card",
        "  [#######+++..........]  7.0 GiB of 20.0 GiB used, 10.0 GiB available",
        "  9.0 GiB granted; 1.0 GiB unmanaged; 256 MiB for the broker",
        "  allocator direct: the pool self-test failed (no pool can be shared)",
        "  JOB  NAME    USER       USED     PEAK  REQUEST    LIMIT",
        "  1    train   user0  ~5.0 GiB  6.0 GiB  4.0 GiB  8.0 GiB",
        "    orphaned; idle for 2h05m; 2 denials; 1.0 GiB borrowed; 2.0 GiB pooled;",
        "    96 MiB stranded in slabs; context estimated at 512 MiB",
        "  2    日本語  user1   768 MiB  768 MiB  4.0 GiB  4.0 GiB",
        "  UNMANAGED  COMMAND                               USER   USED",
        "  pid 977    python serve.py --model /data/mod...  user2     ?",
        "    idle for 1m30s; \\x1b]0;title\\x07",
        "",
        "2 running, 0 waiting. Broker 0.1.0, pid 40.",
    ]
