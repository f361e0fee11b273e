"""The queue beside other jobs, and from shells and programs that are set up in other ways."""

import fcntl
import re
import shlex
import signal
from pathlib import Path

import pytest

from support import wait_until
from support.box import GPUQUOTA

pytestmark = [pytest.mark.simulated, pytest.mark.slow]


def home_of(box):
    (folder,) = Path(box.env()["GPUQUOTA_STATE_DIR"]).glob("queue-*")
    return folder


def test_job_may_run_a_program_that_the_jobs_before_it_have_yet_to_make(box, queue):
    ids = queue.sweep([queue.held(then="cp /bin/echo made"), "true"], flags=["--name", "a\nb"])
    flags = ["--after", "\n".join(ids)]
    later = [queue.submit("./made", "one", flags=flags), *queue.sweep(["./made two"], flags=flags)]
    assert "not found" in box.gpuquota("submit", *flags, "pyhton", limit="1GiB", check=False).stderr
    queue.release()
    assert queue.wait("a\nb", "\n".join(later)).returncode == 0
    assert [queue.logs(job) for job in later] == ["one\n", "two\n"]


def test_submitted_job_that_waits_for_all_does_not_wait_for_itself(box, queue):
    child = "gpuquota submit -- sh -c 'exit 3'"
    driver = queue.submit(queue.held(then=f"{child}; gpuquota wait --all; echo status $?"))
    last = queue.submit("true", flags=["--after", driver])
    queue.release()
    wait_until(lambda: queue.logs(driver).endswith("status 1\n"))
    assert queue.logs(driver).count("gpuquota: ") == 1
    assert queue.wait(driver, last).returncode == 0


def test_scope_of_the_shell_around_submit_is_not_the_jobs(box, queue):
    job = queue.submit("echo ${GPUQUOTA_SCOPE-unset}", scope="process")
    source = "import gpuquota; print(gpuquota.Client().submit('true', limit='1GiB'))"
    assert queue.wait(job, box.python(source, scope="process").stdout.strip()).returncode == 0
    assert queue.logs(job) == "unset\n"
    typed = box.gpuquota("submit", "--limit", "1GiB", "--scope", "process", "true", check=False)
    assert "cannot be process" in typed.stderr


def test_python_takes_the_cards_from_the_jobs_environment_and_refuses_a_bad_one(box, queue):
    box.python(
        """
        import os, pathlib, gpuquota
        client, program = gpuquota.Client(), pathlib.Path("/bin/true")
        for env, cause in (
            ({"CUDA_VISIBLE_DEVICES": "1"}, "CUDA_VISIBLE_DEVICES leaves 0"),
            ({"SEED": 3}, "env['SEED']"),
            ({"A=": ""}, "env['A=']"),
        ):
            try:
                client.submit(program, limit="1GiB", env=os.environ | env)
            except gpuquota.Error as error:
                assert cause in str(error), error
            else:
                raise AssertionError(env)
        job = client.submit(program, limit="1GiB", env=os.environ | {"CUDA_VISIBLE_DEVICES": "0"})
        assert client.wait() == {job: 0}
        """
    )


def test_job_of_run_is_reached_by_its_id_whatever_the_queue_holds(box, queue):
    other = box.start(GPUQUOTA, "run", "--limit", "1GiB", "sh", "-c", queue.held("other"))
    queue.began("other")
    job_id = box.job()["id"]
    namesake = queue.submit(queue.held(), flags=["--name", job_id])
    queue.began()
    assert "job of `run`" in queue.wait("99").stderr
    assert box.gpuquota("stop", job_id).stdout == f"Stopped job {job_id}.\n"
    assert other.wait() == -signal.SIGTERM
    queue.release()
    assert queue.wait(namesake).returncode == 0

    wait_until(lambda: not queue.processes("runner", "keeper"))
    (home_of(box) / "queue.db").write_text("damaged" * 1000)
    other = box.start(GPUQUOTA, "run", "--limit", "1GiB", "sh", "-c", queue.held("again"))
    queue.began("again")
    box.gpuquota("resize", "sh", "--limit", "2GiB")
    assert "not a database" in box.gpuquota("stop", "sh").stderr
    assert other.wait() == -signal.SIGTERM


def test_waiting_jobs_id_never_reaches_a_job_that_has_it_for_a_name(box, queue):
    first = queue.submit(queue.held())
    job = queue.submit("true", flags=["--after", first])
    namesake = queue.submit(queue.held("namesake"), flags=["--name", job])
    queue.began("namesake")
    assert f"waiting for job {first}" in box.gpuquota("why", job).stdout
    assert box.gpuquota("prioritize", job, "low").stdout.startswith(f"Job {job} ")
    assert box.gpuquota("stop", job).stdout == f"Stopped job {job}.\n"
    assert (box.job(job)["id"], box.job(job)["priority"]) == (namesake, "normal")


def test_submit_that_is_interrupted_too_late_names_its_job(box, queue):
    queue.wait(queue.submit("true"))
    wait_until(lambda: not queue.processes("guard", "runner"))
    with open(home_of(box) / "runner.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so the runner is slow to start
        submit = box.start("env", "--default-signal", GPUQUOTA, "submit", "true", limit="1GiB")
        wait_until(lambda: queue.processes("runner"))
        submit.send_signal(signal.SIGINT)
        assert submit.wait() == 130
    (job,) = re.findall(r"job (\d+) is in the queue", submit.stderr_text)
    assert queue.wait(job).returncode == 0


def test_user_is_told_what_the_runner_has_from_an_earlier_submit_and_the_cure_works(box, queue):
    box.share()
    box.serve(user="service")
    submit = f"gpuquota submit --limit 1GiB -- sh -c {shlex.quote(queue.held(then='nice; ulimit -n'))}"
    first = box.run("sh", "-c", f"ulimit -n 200; nice -n 19 {submit}", user="user0")
    assert "runner" not in first.stderr
    flags = ("--limit", "1GiB", "--after", first.stdout.strip())
    second = box.gpuquota("submit", *flags, "sh", "-c", "nice; ulimit -n", user="user0")
    assert "with nice 19 and lower ulimits" in second.stderr
    box.run("sh", "-c", second.stderr.partition("alone: ")[2], user="user0")
    queue.release()
    assert queue.wait(user="user0").returncode == 0
    assert queue.logs(first.stdout.strip(), user="user0").endswith("19\n200\n")
    assert queue.logs(second.stdout.strip(), user="user0") == box.run("sh", "-c", "nice; ulimit -n").stdout
