"""`submit`, `logs` and `wait`, and the other commands on submitted jobs."""

import json
import os
import sqlite3
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from support import GiB, wait_until
from support.box import GPUQUOTA
from support.submitted import ALLOCATOR

pytestmark = pytest.mark.simulated
slow = pytest.mark.slow


def home_of(box):
    (folder,) = Path(box.env()["GPUQUOTA_STATE_DIR"]).glob("queue-*")
    return folder


def history(box, **keywords):
    return json.loads(box.gpuquota("history", "--json", **keywords).stdout)["jobs"]


def test_job_runs_where_and_how_it_was_submitted_and_the_runner_then_leaves(box, queue):
    queue.submit(queue.held(), SECRET="the first's")  # which starts the runner
    (place := box.folder / "a place").mkdir()
    line = 'pwd; echo "$WORD ${SECRET-unset} $GPUQUOTA_LIMIT" >&2; umask; printf "\\377"; exit 3'
    job = queue.submit(line, WORD="it's", options={"cwd": place, "umask": 0o027})
    failed = queue.wait(job)
    assert (failed.returncode, "failed with status 3" in failed.stderr) == (1, True)
    assert queue.logs(job) == f"{place}\nit's unset 2GiB\n0027\n\ufffd"
    assert [(each["id"], each["exit_status"]) for each in history(box)] == [(job, 3)]
    home = home_of(box)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home, *home.rglob("*")))
    queue.release()
    wait_until(lambda: not queue.processes("guard", "runner", "keeper"), "all have left")
    assert not any(b"the first's" in path.read_bytes() for path in home.glob("queue.db*"))


def test_rows_can_be_explained_resized_prioritized_and_stopped(box, queue):
    first = queue.submit(queue.held(), limit="16GiB")
    ids = queue.sweep([f"echo {n} $GPUQUOTA_LIMIT >> order" for n in range(14)], "9GiB", ["--name", "sweep"])
    box.python(
        """
        import sys, gpuquota
        client, (first, *ids) = gpuquota.Client(), sys.argv[1:]
        assert [job.id for job in client.status().jobs] == [first, *ids]
        assert "behind 13 of your jobs" in client.why(ids[13])
        assert client.resize(ids[12], "10GiB").limit_bytes == 10 << 30
        for bad in (lambda: client.resize(ids[12], "17GiB"), lambda: client.stop("sweep")):
            try:
                bad()
            except gpuquota.Error as error:
                assert "can never fit" in str(error) or "14 jobs go by" in str(error)
            else:
                raise AssertionError
        client.prioritize(ids[0], "low")
        assert client.stop(ids[11]) + client.stop(ids[1]) == [ids[11], ids[1]]
        """,
        first,
        *ids,
    )
    assert "high priority" in box.gpuquota("prioritize", ids[13], "high").stdout
    wait_until(lambda: "1 of" in box.gpuquota("why", ids[13]).stdout, "the broker has it")
    queue.release()
    assert queue.wait().returncode == 1
    rest = [f"{n} 9GiB" for n in range(2, 11)]
    assert queue.lines("order") == ["13 9GiB", *rest, "12 10GiB", "0 9GiB"]
    records = history(box)
    assert sorted(each["id"] for each in records) == sorted([first, *ids])
    assert {each["id"] for each in records if each["stopped_by"]} == {ids[1], ids[11]}


@slow
def test_forty_jobs_finish_after_their_terminal_has_closed(box, queue):
    box.python(
        """
        import os, pty, sys
        pid, terminal = pty.fork()
        if pid == 0:
            os.execvp("bash", ["bash", "--norc", "-i"])
        open("sweep", "w").write("".join(f"{sys.argv[2]}; echo {n} >> done\\n" for n in range(39)))
        submit = f"{sys.argv[1]} submit --limit 4GiB"
        os.write(terminal, f"{submit} --file sweep; {submit} sh -c 'echo 39 >> done'\\n".encode())
        os.write(terminal, b"echo $((6*7))x\\n")
        seen = b""
        while b"42x" not in seen:
            seen += os.read(terminal, 4096)
        os.close(terminal)
        assert os.waitpid(pid, 0)[1] != 0
        """,
        GPUQUOTA,
        queue.held(),
    )
    queue.began(times=4)
    queue.release()
    wait_until(lambda: len(queue.lines("done")) == 40, "all have run, with no command to help them")
    assert queue.wait().returncode == 0
    assert sorted(map(int, queue.lines("done"))) == list(range(40))


@slow
def test_small_job_far_down_the_line_uses_the_room_that_the_first_cannot(box, queue):
    queue.submit(queue.held(), limit="10GiB")
    queue.sweep(["true"] * 50, "9GiB")
    assert queue.wait(queue.submit("true", limit="3GiB")).returncode == 0
    assert len(queue.processes("keeper")) <= 2
    assert "Stopped 50 jobs" in box.gpuquota("stop", "--all", "--waiting").stdout
    assert box.job()["state"] == "running"


@slow
def test_job_after_another_starts_only_on_its_success(box, queue):
    good, bad = queue.submit(queue.held(then="touch made")), queue.submit(queue.held(then="false"))
    second = queue.submit("test -e made", flags=["--after", good])
    both = queue.submit("touch never", flags=["--after", good, "--after", bad])
    last = queue.submit("touch never", flags=["--after", both])
    assert f"waiting for job {good} to succeed" in box.gpuquota("why", second).stdout
    queue.release()
    assert queue.wait(good, second).returncode == 0
    assert f"the failure of job {both}" in queue.wait(last).stderr
    assert not (box.folder / "never").exists()
    late = box.gpuquota("submit", "--limit", "1GiB", "--after", bad, "true", check=False)
    assert (late.returncode, late.stdout, "failed with status 1" in late.stderr) == (1, "", True)


def test_job_that_dies_of_a_denial_is_retried_with_a_larger_limit(box, queue):
    job = queue.submit(box.compile(ALLOCATOR), "9", limit="2GiB", flags=["--retries", "3"])
    assert queue.wait(job).returncode == 0
    first, second = history(box)
    assert (first["id"], first["exit_status"], second["id"], second["exit_status"]) == (job, 1, job, 0)
    assert 9 * GiB + box.context_bytes < second["gpus"][0]["limit_bytes"] < 11 * GiB
    assert "tried again (1 of 3), with a limit of" in queue.logs(job)


@slow
def test_retries_end_and_never_ask_for_more_than_could_be_had(box, queue):
    job = queue.submit(box.compile(ALLOCATOR), "20", limit="12GiB", flags=["--retries", "2"])
    assert queue.wait(job).returncode == 1
    assert [each["gpus"][0]["limit_bytes"] for each in history(box)] == [12 * GiB, 16 * GiB, 16 * GiB]


@slow
def test_job_that_is_stopped_or_out_of_time_is_not_retried(box, queue):
    late = queue.submit(queue.held("late"), flags=["--retries", "2", "--time-limit", "1s"])
    stopped = queue.submit(f"trap 'exit 0' TERM; {queue.held()}", flags=["--retries", "2"])
    queue.began()
    box.gpuquota("stop", stopped)
    done = queue.wait(late, stopped)
    assert (done.returncode, done.stderr.count("was stopped by")) == (1, 2)
    assert "time limit" in queue.logs(late)
    assert (len(queue.lines("late.began")), len(queue.lines("gate.began"))) == (1, 1)
    assert "has ended already" in box.gpuquota("stop", stopped, check=False).stderr


@slow
def test_jobs_give_up_when_their_wait_is_over_unless_they_fit(box, queue):
    assert queue.wait(*queue.sweep(["true"] * 12, "1GiB", ["--wait", "0"])).returncode == 0
    queue.submit(queue.held(), limit="16GiB")
    ids = queue.sweep(["touch never"] * 12, flags=["--wait", "300ms"])
    assert "12 of 12 jobs did not succeed" in queue.wait(*ids).stderr
    assert not (box.folder / "never").exists()


@slow
def test_logs_follows_a_job_from_before_its_start_to_its_end(box, queue):
    queue.submit(queue.held("first"), limit="16GiB")
    job = queue.submit(f"echo one; {queue.held(then='echo two')}")
    follower = box.start(GPUQUOTA, "logs", "-f", job)
    wait_until(lambda: "has not started" in follower.stderr_text)
    queue.release("first")
    wait_until(lambda: follower.stdout_text == "one\n")
    queue.release()
    assert (follower.wait(), follower.stdout_text) == (0, "one\ntwo\n")


@slow
def test_pressure_runs_a_submitted_jobs_hook_in_its_folder(box, queue):
    job = queue.submit(queue.held(), flags=["--on-pressure", "echo $GPUQUOTA_PRESSURE_JOB > asked"])
    queue.began()
    box.gpuquota("reclaim", job)
    wait_until(lambda: queue.lines("asked") == [job])


def test_python_submits_waits_and_reads_logs(box, queue):
    box.python(
        """
        import sys, gpuquota
        client = gpuquota.Client()
        held = client.submit(sys.argv[1], limit="1GiB", retries=2)
        words = ["sh", "-c", "echo $A; pwd; kill $$"]
        job = client.submit(words, limit="1GiB", after=held, env={"A": "b"}, cwd="/")
        try:
            client.wait([job], 0.05)
        except TimeoutError:
            open("gate", "w").close()
        assert client.wait([held, job], 30) == {held: 0, job: -15}
        assert len(open("gate.began").readlines()) == 1  # a success is not retried
        assert client.logs(job) == "b\\n/\\n"
        assert client.wait() == {held: 0, job: -15}
        later = client.submit(["true"], limit="1GiB")
        assert client.wait() == {later: 0}
        """,
        queue.held(),
    )


@slow
def test_bad_input_is_refused_at_once_and_queues_nothing(box, queue):
    (box.folder / "sweep").write_text("touch never\necho 'open\n")
    for words, cause in {
        "--limit 1GiB": "no command to run",
        "--limit 1GiB -- pyhton x": '"pyhton": command not found',
        "--limit 1GiB -- ./sweep": "cannot be executed",
        "--limit 17GiB -- true": "can never fit",
        "--limit 1GiB --after 99 -- true": 'no job with the id or name "99"',
        "--limit 1GiB --retries x -- true": "not a number of retries",
        "--limit 1GiB --file sweep": "line 2 of sweep",
        "--limit 1GiB --file none": "none cannot be read: No such file",
        "--limit 1GiB --file sweep -- true": "only one of",
    }.items():
        done = box.gpuquota("submit", *words.split(), check=False)
        assert done.returncode and not done.stdout and cause in done.stderr, (words, done)
    assert not box.status()["jobs"] and not history(box) and not queue.processes("runner")
    assert "no job with" in queue.wait("1").stderr


@slow
def test_full_disk_refuses_a_sweep_whole_and_loses_no_job(box, queue):
    if os.geteuid() != 0:
        pytest.skip("only root can mount a small disk")
    script = f"""
        mkdir disk; mount -t tmpfs -o size=1m tmpfs disk; export XDG_STATE_HOME=$PWD/disk
        unset GPUQUOTA_STATE_DIR
        first=$(gpuquota submit --limit 16GiB -- sh -c '{queue.held(then="exit 5")}')
        second=$(gpuquota submit --limit 1GiB -- touch ran)
        cat /dev/zero > disk/filler
        yes 'touch never' | head -3000 | gpuquota submit --limit 1GiB --file - && exit 9
        touch gate; gpuquota status > /dev/null; rm disk/filler
        gpuquota wait $second && ! gpuquota wait --all
    """
    box.serve()
    done = box.run("unshare", "-m", "bash", "-c", script)
    assert "disk is full. Make room" in done.stderr and "failed with status 5" in done.stderr
    assert (done.stdout, (box.folder / "ran").exists(), (box.folder / "never").exists()) == ("", True, False)


@slow
def test_old_jobs_and_logs_are_pruned_and_a_later_format_is_left_alone(box, queue):
    old, recent = queue.sweep(["echo old", "echo recent"])
    queue.wait()
    wait_until(lambda: not queue.processes("runner"))
    with closing(sqlite3.connect(home_of(box) / "queue.db", isolation_level=None)) as database:
        for job, days in ((old, 31), (recent, 29)):
            database.execute("UPDATE jobs SET ended_at = ? WHERE id = ?", (time.time() - days * 86400, job))
        queue.wait(queue.submit("true"))
        assert queue.logs(recent) == "recent\n" and not (home_of(box) / "logs" / f"{old}.log").exists()
        assert "30 days" in box.gpuquota("logs", old, check=False).stderr
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in queue.wait().stderr


@slow
def test_users_of_the_system_broker_run_as_themselves_and_are_told_of_systemd(box, queue):
    root = box.own_system()
    (drop_ins := root / "etc/systemd/logind.conf.d").mkdir(parents=True, exist_ok=True)
    (drop_ins / "kill.conf").write_text("[Login]\nKillUserProcesses=yes\nKillExcludeUsers=user1\n")
    box.serve_system(root)
    command = ("submit", "--limit", "9GiB", "--retries", "1", "sh", "-c", "id -un; exec sleep 600")
    first, second = (box.gpuquota(*command, user=user) for user in ("user0", "user1"))
    assert "loginctl enable-linger" in first.stderr and "linger" not in second.stderr
    job, other = first.stdout.strip(), second.stdout.strip()
    wait_until(lambda: queue.logs(job, user="user0") == "user0\n")
    assert box.gpuquota("logs", job, user="user1", check=False).returncode == 1
    assert (
        "denied"
        in box.run("ls", box.folder / "user0/.local/state/gpuquota", user="user1", check=False).stderr
    )
    wait_until(lambda: len(box.status()["jobs"]) == 2)
    for each, user in ((other, "user1"), (job, "user0")):
        box.gpuquota("stop", each)
        assert "was stopped by root" in queue.wait(each, user=user).stderr
