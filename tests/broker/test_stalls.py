"""A file system that hangs, as a network home does, delays no job for long."""

import signal
import subprocess
from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.raw import folder_of, raw_control, raw_shim, status

pytestmark = pytest.mark.simulated


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("stall") / "stall.so"
    source = Path(__file__).parent / "programs/stall.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path, "-ldl"], check=True)
    return path


@pytest.fixture
def flag(box):
    box.on_close((box.folder / "stalled").unlink, missing_ok=True)
    return box.folder / "stalled"


@pytest.fixture
def stalling(box, library, flag):
    """The variables under which a path hangs for as long as `flag` exists."""
    preload = f"{library}:{box.env()['LD_PRELOAD']}"
    return lambda path: {"LD_PRELOAD": preload, "STALL_FLAG": flag, "STALL_PATH": path}


def warnings(box):
    return " ".join(status(box)["broker"]["warnings"])


def limits(box):
    return {job["name"]: job["gpus"][0]["limit_bytes"] for job in status(box)["jobs"]}


@pytest.mark.slow
def test_grants_go_on_while_the_store_hangs_and_it_catches_up(box, stalling, flag):
    broker = box.serve(**stalling(box.env()["GPUQUOTA_STATE_DIR"]))
    flag.touch()
    job = box.puppet(limit=2 * GiB, name="job", allocator="pool")
    job.alloc(GiB)
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    assert "has stalled" in warnings(box)
    raw_control(box).ask("resize", job="job", limit="3GiB")
    box.gpuquota("run", "--limit", "1GiB", "--name", "meanwhile", "--", "true")
    assert "does not answer" in box.gpuquota("history", check=False).stderr

    flag.unlink()
    wait_for_value(lambda: warnings(box), "")
    job.signal(signal.SIGSTOP)
    broker.kill()
    broker.wait()
    box.serve()
    assert limits(box) == {"job": 3 * GiB}
    assert "meanwhile" in box.gpuquota("history").stdout


def test_answer_waits_for_the_store_until_that_counts_as_stalled(box, stalling, flag):
    box.serve(**stalling(box.env()["GPUQUOTA_STATE_DIR"]))
    control = raw_control(box)
    flag.touch()
    assert control.ask("reserve", token="token", name="job", limit="1GiB")["type"] == "reserved"
    assert "has stalled" in warnings(box)  # so it had waited, and given up, before it answered


@pytest.mark.slow
def test_self_test_passes_and_the_broker_ends_while_the_store_hangs(box, stalling, flag):
    box.is_tested = False
    box.configure('[defaults]\nallocator = "direct"')
    broker = box.serve(**stalling(box.env()["GPUQUOTA_STATE_DIR"]))
    flag.touch()
    box.puppet(limit=2 * GiB, allocator="pool").alloc(GiB)
    assert box.job_bytes(field="pooled_bytes") == GiB
    broker.terminate()
    assert broker.wait() == 0


@pytest.mark.slow
def test_job_starts_its_broker_while_the_whole_home_hangs(box, stalling, flag):
    home = box.folder / "home"
    home.mkdir()
    (home / "config.toml").write_text('headroom = "5GiB"')
    files = {"state_dir": home, "config": home / "config.toml"}
    first = box.serve(**files)
    raw_control(box).ask("reserve", token="token", name="earlier", limit="1GiB")
    first.terminate()
    first.wait()

    flag.touch()
    assert "has not answered" in box.gpuquota("serve", check=False, **files, **stalling(home)).stderr
    job = box.puppet(limit=2 * GiB, name="job", allocator="direct", **files, **stalling(home))
    job.alloc(GiB)
    wait_until(lambda: "has stalled" in job.stderr and "the defaults apply" in job.stderr)

    flag.unlink()
    wait_for_value(lambda: warnings(box), "")
    assert status(box)["gpus"][0]["capacity_bytes"] == 11 * GiB
    job.signal(signal.SIGSTOP)
    box.serve(**files)
    assert limits(box) == {"job": 2 * GiB}


@pytest.mark.slow
def test_reload_of_a_config_that_hangs_is_applied_when_it_answers(box, stalling, flag):
    broker = box.serve(**stalling(box.env()["GPUQUOTA_CONFIG"]))
    box.configure('headroom = "5GiB"')
    flag.touch()
    broker.send_signal(signal.SIGHUP)
    wait_until(lambda: "the old one stays in force" in warnings(box))
    box.puppet(limit=GiB, allocator="direct").alloc(512 * MiB)
    flag.unlink()
    wait_for_value(lambda: (status(box)["gpus"][0]["capacity_bytes"], warnings(box)), (11 * GiB, ""))


@pytest.mark.slow
def test_jobs_are_served_while_the_folder_with_the_log_hangs(box, stalling, flag):
    job = box.puppet(limit=GiB, allocator="direct", **stalling(folder_of(box)))
    flag.touch()
    assert job.try_alloc(GiB)[0] == OUT_OF_MEMORY
    wait_until(lambda: "broker.log) has stalled" in warnings(box))
    raw_shim(box).join(limit="1GiB", name="meanwhile").charge(2 * MiB)
    assert "meanwhile" in limits(box)
    flag.unlink()
    wait_until(lambda: "meanwhile" in Path(folder_of(box), "broker.log").read_text() and not warnings(box))
