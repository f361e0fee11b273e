"""`quota` and `history` as accounts: whose memory it is, who may see a command, and CSV."""

import contextlib
import csv
import io
import json
import re
import sqlite3
import time
from pathlib import Path

import pytest

from gpuquota.quota.rules.state.tuning import SHORTEST_UNMANAGED_SECONDS
from support import GiB, MiB, raw, wait_for_value, wait_until
from support.box import GPUQUOTA

pytestmark = pytest.mark.simulated


def told(box, command, *flags, **keywords):
    return json.loads(box.gpuquota(command, "--json", *flags, **keywords).stdout)


def store_history(box, *changes):
    """Puts records, as the first release wrote them but for the changes, into a store with no broker."""
    broker = box.serve()
    broker.terminate()
    broker.wait()
    path = next(Path(box.env()["GPUQUOTA_STATE_DIR"]).rglob("store.sqlite3"))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for number, change in enumerate(changes):
            job = {"id": str(number), "name": "train", "user": "root", "uid": 0, "submitted_at": 0}
            job |= {"ended_at": 1, "waited_seconds": 2, "denials": 0, "exit_status": 0, "gib_hours": 1}
            job |= {"gpus": []} | change
            for key in ("submitted_at", "ended_at"):
                job[key] += time.time() - 86400
            database.execute("INSERT INTO history VALUES (?, ?, ?)", (job["ended_at"], 0, json.dumps(job)))


@pytest.mark.slow
@pytest.mark.machine(gpus=[48 * GiB])
def test_unmanaged_memory_counts_in_its_users_quotas_and_history(box):
    box.share()
    box.configure("""
        [users.user0]
        quota = "24GiB"
        limit = "3GiB"
        [groups.lab]
        quota = "40GiB"
    """)
    box.serve(user="service")
    stranger = box.puppet(user="user0")
    stranger.alloc(22 * GiB - box.context_bytes)

    def use(user):
        quotas = told(box, "quota", user=user)["quotas"]
        return [(q["name"], q["quota_bytes"], q["used_bytes"], q["unmanaged_bytes"]) for q in quotas]

    lab = ("lab", 40 * GiB, 22 * GiB, 22 * GiB)
    wait_for_value(lambda: use("user0"), [("user0", 24 * GiB, 22 * GiB, 22 * GiB), lab])
    assert use("user1") == [("user1", None, 0, 0), lab]
    text = " ".join(box.gpuquota("quota", user="user0").stdout.split())
    assert "user user0 24.0 GiB 22.0 GiB 2.0 GiB 0 MiB 0 MiB 22.0 GiB" in text and "limit 3GiB" in text

    asking = box.start(GPUQUOTA, "run", "--limit", "23GiB", "--", "true", user="user0")
    wait_until(lambda: "quota" in asking.stderr_text and "unmanaged" in asking.stderr_text)
    assert asking.poll() is None and told(box, "quota", user="user0")["waiting_jobs"] == 1

    def held_seconds():
        return sum(each["ended_at"] - each["submitted_at"] for each in told(box, "history")["unmanaged"])

    wait_until(lambda: held_seconds() > SHORTEST_UNMANAGED_SECONDS)
    stranger.exit()
    assert asking.wait() == 0
    found = told(box, "history", user="user1")
    (process,), (user,) = found["unmanaged"], found["users"]
    assert (process["id"], process["running"], process["command"]) == (f"pid-{stranger.pid}", False, None)
    assert process["gpus"][0]["peak_bytes"] == 22 * GiB
    assert (user["user"], user["unmanaged_gib_hours"]) == ("user0", process["gib_hours"])
    assert 0 < process["gib_hours"] <= 22 * (process["ended_at"] - process["submitted_at"] + 0.01) / 3600
    assert user["total_gib_hours"] == pytest.approx(user["gib_hours"] + process["gib_hours"])
    assert re.search(rf"pid-{stranger.pid} .* 22.0 GiB .*\n +unmanaged", box.gpuquota("history").stdout)


@pytest.mark.slow
def test_only_its_owner_and_admins_see_a_jobs_command(box):
    box.share()
    box.configure('admins = ["user2"]')
    broker = box.serve(user="service")
    box.gpuquota("run", "--limit", "1GiB", "--", "true", "--key=secret1", user="user0")
    box.start(GPUQUOTA, "run", "--limit", "1GiB", "--", "sh", "-c", "sleep 600", "secret2", user="user0")
    wait_until(lambda: told(box, "history")["running"])

    for user, secrets in (("user0", 2), ("user2", 2), ("user1", 0)):
        for flags in ([], ["--json"], ["--csv"]):
            assert box.gpuquota("history", *flags, user=user).stdout.count("secret") == secrets
    assert "secret" not in broker.stderr_text


def test_running_job_is_listed_apart_and_counts_only_in_the_new_totals(box):
    box.puppet(run=["--limit", "8GiB", "--name", "long"]).alloc(GiB)
    found = told(box, "history")
    (job,), (user,) = found["running"], found["users"]
    assert (found["jobs"], job["name"], job["advised_limit_bytes"]) == ([], "long", None)
    assert job["gpus"][0]["peak_bytes"] >= 1280 * MiB
    assert (user["jobs"], user["gib_hours"], user["running_jobs"]) == (0, 0, 1)
    assert user["total_gib_hours"] == user["running_gib_hours"] == job["gib_hours"] > 0
    assert re.search(rf"{job['id']} +running +long ", box.gpuquota("history").stdout)
    assert told(box, "history", "--until", "1s")["running"] == []


def test_attempts_are_one_job_and_an_id_that_is_used_again_is_another(box):
    store_history(
        box,
        {"id": "7", "ended_at": 10, "exit_status": 1},
        {"id": "7", "ended_at": 20},
        {"id": "7", "submitted_at": 30, "ended_at": 40},
        {"id": "pid-9", "ended_at": 50, "unmanaged": True},
    )
    found = told(box, "history")
    assert [(job["id"], job["attempt"]) for job in found["jobs"]] == [("7", 1), ("7", 2), ("7", 1)]
    assert [(u["jobs"], u["gib_hours"], u["total_gib_hours"]) for u in found["users"]] == [(2, 3, 4)]
    assert re.findall("attempt.*", box.gpuquota("history").stdout) == ["attempt 1; tried again", "attempt 2"]

    first_release = raw.raw_control(box)
    first_release.send("gethistory")
    assert [job["id"] for job in first_release.receive()["jobs"]] == ["7"] * 3


def test_no_name_or_command_becomes_a_formula_or_breaks_a_row_of_csv(box):
    written = {
        "=1+1": "'=1+1",
        "+1": "'+1",
        "-1": "'-1",
        "@SUM(A1)": "'@SUM(A1)",
        " =1": "' =1",
        "\uff1d1": "'\uff1d1",
        "\t=1": "\\t=1",
        "a;=1": "a;'=1",
        'a;"=1"': 'a;\'"=1"',
        'a,"b"\r\n=1': 'a,"b"\\r\\n=1',
        "train --lr=1e-3 日本": "train --lr=1e-3 日本",
    }
    fields = ("name", "user", "command", "stopped_by")
    store_history(box, *(dict.fromkeys(fields, text) | {"exit_status": -9} for text in written))
    text = box.gpuquota("history", "--csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    assert len(text.splitlines()) == 1 + len(written)
    for field in fields:
        assert [row[field] for row in rows] == list(written.values())
    assert {(row["exit_status"], row["signal"], row["gib_hours"]) for row in rows} == {
        ("", "SIGKILL", "1.00000000")
    }
    assert [job["name"] for job in told(box, "history")["jobs"]] == list(written)


def test_runs_on_different_days_do_not_fold_and_the_last_30_are_listed(box):
    store_history(box, *({"submitted_at": n * 600, "ended_at": n * 600 + 1} for n in range(35)))
    text = box.gpuquota("history").stdout
    assert text.count(" train ") == 30 and "The last 30 of 35" in text


@pytest.mark.machine(gpus=[16 * GiB] * 2)
def test_status_shows_how_busy_each_card_is(box):
    job = box.puppet(limit="2GiB")
    box.machine.set_busy(job.pid)
    wait_for_value(lambda: [gpu["utilization"] for gpu in box.status()["gpus"]], [50, 0])
    assert re.findall(r"GPU (\d) .* (\d+)% busy", box.gpuquota("status").stdout) == [("0", "50"), ("1", "0")]


@pytest.mark.machine(switches={"utilization": "unsupported"})
def test_utilization_that_nvml_does_not_give_is_unknown(box):
    box.serve()
    assert box.status()["gpus"][0]["utilization"] is None and "busy" not in box.gpuquota("status").stdout
