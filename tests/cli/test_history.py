"""`gpuquota history`, over a real broker's store."""

import contextlib
import json
import sqlite3
import time
from pathlib import Path

import pytest

from support import GiB, MiB, wait_for_value

pytestmark = pytest.mark.simulated


def history(box, *flags, **variables):
    return json.loads(box.gpuquota("history", "--json", *flags, **variables).stdout)


def test_ended_jobs_keep_their_figures_over_a_restart_and_a_wasteful_limit_is_marked(box):
    broker, began = box.serve(), time.monotonic()
    roomy = box.puppet(run=["--limit", "12GiB", "--name", "roomy\x1b[2J", "--allocator", "direct"])
    roomy.alloc(GiB)
    roomy.exit()
    roomy.process.wait()
    hours = (time.monotonic() - began) / 3600
    refused = box.puppet(run=["--limit", "8GiB", "--name", "refused"])
    refused.try_alloc(8 * GiB)
    refused.kill()
    refused.process.wait()
    wait_for_value(lambda: box.status()["jobs"], [])
    broker.kill()
    broker.wait()

    found = history(box)
    assert [
        (job["gpus"][0]["peak_bytes"], job["denials"], job["exit_status"], job["advised_limit_bytes"])
        for job in found["jobs"]
    ] == [(1280 * MiB, 0, 0, 2 * GiB), (256 * MiB, 1, -9, None)]
    assert 0 < found["jobs"][0]["gib_hours"] < 12 * hours
    text = box.gpuquota("history").stdout
    assert (
        text.count("far above") == 1 and "2GiB would do" in text and "SIGKILL" in text and "90 days" in text
    )
    assert "\x1b" not in text


def test_filters_and_sums_hold_over_many_pages(box):
    box.serve().terminate()
    wait_for_value(lambda: box.status()["broker"], None)
    noon = (time.time() // 86400 - 10) * 86400 + 43200
    day = time.strftime("%Y-%m-%d", time.gmtime(noon))
    path = next(Path(box.env()["GPUQUOTA_STATE_DIR"]).rglob("store.sqlite3"))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        # 300 jobs end in the same instant, which is more than a page. One is past the retention.
        for n, ended in enumerate([noon - 86400] * 150 + [noon] * 300 + [time.time(), noon - 100 * 86400]):
            job = {"id": str(n), "name": "j", "user": f"user{n % 2}", "uid": n % 2, "submitted_at": ended}
            job |= {"ended_at": ended, "waited_seconds": 2, "denials": 1, "exit_status": None}
            record = json.dumps(job | {"gib_hours": 0.5 + n % 2, "gpus": []})
            database.execute("INSERT INTO history VALUES (?, ?, ?)", (ended, n % 2, record))

    assert [job["id"] for job in history(box)["jobs"]] == [str(n) for n in range(451)]
    users = history(box, "--since", day, "--until", "1d", TZ="UTC")["users"]
    assert [dict(list(user.items())[:5]) for user in users] == [
        {"user": "user1", "jobs": 150, "gib_hours": 225, "waited_seconds": 300, "denials": 150},
        {"user": "user0", "jobs": 150, "gib_hours": 75, "waited_seconds": 300, "denials": 150},
    ]
    assert len(history(box, "--user", "user1", "--until", day, TZ="UTC")["jobs"]) == 75
    assert history(box, "--user", "' OR 1 --")["jobs"] == []
    text = box.gpuquota("history").stdout
    assert (text.count(" j x75 "), text.count(" j x150 "), text.count(" j  ")) == (2, 2, 1)
    assert box.gpuquota("history", "--all").stdout.count(" j  ") == 451


@pytest.mark.parametrize(
    "flags", [["--since", "yesterday"], ["--until", "2026-13-01"], ["--since=1h", "--until=2h"]]
)
def test_bad_time_is_wrong_usage(box, flags):
    done = box.gpuquota("history", *flags, check=False)
    assert done.returncode == 2 and ("is not a time" in done.stderr or "earlier than" in done.stderr)
