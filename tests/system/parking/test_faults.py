"""Parking on a host that is short of memory, with a driver that fails, and with kills at every step."""

import contextlib
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpuquota.quota import wire
from support import GiB, MiB, tested, wait_for_value, wait_until
from support.box import GPUQUOTA
from support.puppet import PROGRAM, Puppet
from support.raw import RawControl, folder_of, holders, is_alive, raw_control

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

BLOCK = 4 * GiB
CONTEXT = 256 * MiB
PATTERN = b"as it was left"
STEPS = ["Lock", "Checkpoint", "Restore", "Unlock"]
STAGES = [*STEPS, "parked"]
CONSENT = {"limit": "5GiB", "park_after": "1h", "name": "job"}


def send(control, kind, **fields):
    """As today's clients do: the first release's are never told that a job is parked."""
    control.socket.send_json({"id": 1, "version": 1, "reads_unknown": True, "body": {"type": kind, **fields}})
    return control


def status(box):
    with contextlib.closing(RawControl(folder_of(box))) as control:
        return send(control, "getstatus").receive()["status"]


class Scene:
    """A broker, and a job with a block that it has written to."""

    def __init__(self, box):
        self.box, self.machine = box, box.machine
        box.configure('[spill]\nhost = "4096GiB"\n')
        tested.pass_parking(box)

    def start(self, **variables):
        self.serve()
        return self.fill(self.box.puppet(**CONSENT | variables))

    def serve(self, *wrapper):
        self.broker = broker = self.box.start(*wrapper, GPUQUOTA, "serve")
        wait_until(lambda: "serving" in broker.stderr_text, "the broker serves")

    def fill(self, job, size_bytes=BLOCK):
        self.job, self.pointer = job, job.alloc(size_bytes)
        job.write(self.pointer, PATTERN)
        return job

    def ask(self, what):
        """Returns the connection on which the answer will come."""
        return send(raw_control(self.box), what, job="job")

    def park(self):
        answer = self.ask("park").receive()
        assert answer["type"] == "jobreply", answer
        assert answer["job"]["state"] == "parked"

    def refusal(self):
        answer = self.ask("park").receive()
        assert answer["type"] == "failure", answer
        self.assert_intact()
        return answer["message"]

    def call(self):
        self.job.send("read", self.pointer, len(PATTERN))

    def assert_intact(self):
        self.call()
        assert self.job.receive() == PATTERN

    def run_into(self, stage, plant):
        """Has the job reach a fault in that step. From the restore on, a call of it is waiting."""
        if stage not in ("Lock", "Checkpoint"):
            self.park()
        if stage == "parked":
            return None
        fault = plant(f"cuCheckpointProcess{stage}", pid=self.job.pid)
        self.call() if stage in ("Restore", "Unlock") else self.ask("park")
        wait_until(lambda: fault.hits, f"it has reached {stage}")
        return fault

    def gpu(self):
        return status(self.box)["gpus"][0]

    def listed(self):
        return next((job for job in status(self.box)["jobs"] if job["name"] == "job"), {})

    def await_running(self):
        def figures():
            job, gpu = self.listed(), self.gpu()
            used = [(share["used_bytes"], share["parked_bytes"]) for share in job.get("gpus", ())]
            return job.get("state"), used, gpu["unmanaged_bytes"], status(self.box)["host_parked_bytes"]

        wait_for_value(figures, ("running", [(BLOCK + CONTEXT, 0)], 0, 0))

    def assert_nothing_is_left(self):
        def left():
            told = status(self.box)
            taken_bytes = self.box.card_bytes - told["gpus"][0]["available_bytes"]
            on_card = taken_bytes, self.box.used_bytes(), told["host_parked_bytes"]
            return told["jobs"], on_card, holders(self.broker.pid)

        wait_for_value(left, ([], (0, 0, 0), []))
        assert self.machine.checkpoint_counts().restores_without_room == 0
        assert "Traceback" not in self.broker.stderr_text


@pytest.fixture
def scene(box):
    return Scene(box)


def unshare(*flags):
    command = ["unshare", *flags]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("namespaces cannot be made here")
    return command


# The host.


@pytest.mark.machine(gpus=[psutil.virtual_memory().total // GiB * GiB + 8 * GiB])
def test_job_that_the_host_has_no_memory_for_runs_on(box, scene):
    scene.serve()
    scene.fill(box.puppet(**CONSENT | {"limit": box.card_bytes - GiB}), box.card_bytes - 2 * GiB)
    assert "left, and it needs" in scene.refusal()
    assert "left, and it needs" in scene.listed()["park_refusal"]
    assert scene.machine.checkpoint_counts().checkpoints == 0


@pytest.mark.parametrize(
    ("kind", "field", "flag"), [(resource.RLIMIT_AS, "vms", "-v"), (resource.RLIMIT_DATA, "data", "-d")]
)
def test_job_runs_on_until_its_ulimit_has_room(scene, kind, field, flag):
    job = scene.start()
    used_bytes = getattr(psutil.Process(job.pid).memory_info(), field)
    resource.prlimit(job.pid, kind, (used_bytes + 2 * GiB, resource.RLIM_INFINITY))
    assert f"its ulimit {flag} has" in scene.refusal()
    resource.prlimit(job.pid, kind, (used_bytes + 6 * GiB, resource.RLIM_INFINITY))
    scene.park()
    scene.assert_intact()


def test_job_runs_on_until_its_memory_cgroup_has_room(box, scene):
    """The broker sees a folder of this test's in place of the machine's cgroups."""
    mounts = [each for each in psutil.disk_partitions(all=True) if each.fstype.startswith("cgroup")]
    first_version = [each for each in mounts if "memory" in each.opts.split(",")]
    mounts = first_version or [each for each in mounts if each.fstype == "cgroup2"]
    if not mounts:
        pytest.skip("no cgroups are mounted here")
    (folder := box.folder / "cgroups").mkdir()
    (limit := folder / ("memory.limit_in_bytes" if first_version else "memory.max")).write_text(f"{2 * GiB}")
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    scene.serve(*unshare("--mount"), "sh", "-c", script, "sh", folder, mounts[0].mountpoint)
    scene.fill(box.puppet(**CONSENT))
    assert "its memory cgroup has 2.0 GiB left, and it needs 4.3 GiB" in scene.refusal()
    limit.write_text(f"{5 * GiB}")
    scene.park()
    scene.assert_intact()


def test_system_broker_tests_the_card_and_parks_one_users_job_for_another(box):
    root = box.own_system()
    box.serve_system(root)
    first = box.puppet(user="user0", limit="10GiB", park_after="0.1s")
    first.write(pointer := first.alloc(BLOCK), PATTERN)
    second = box.puppet(user="user1", limit="10GiB", park_after="0.1s", wait="60s")
    assert box.machine.checkpoint_state(first.pid) == "checkpointed"
    assert first.read(pointer, len(PATTERN)) == PATTERN
    assert box.machine.checkpoint_state(second.pid) == "checkpointed"


@pytest.mark.parametrize("nvml", [{}, {"nvml_process_bytes": "unavailable"}], ids=["figures", "no figures"])
def test_job_in_a_container_is_parked_and_woken(box, scene, nvml):
    for switch, value in nvml.items():
        box.machine.set(switch, value)
    scene.serve()
    container = unshare("--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup")
    job = Puppet(box, lambda address: box.start(*container, sys.executable, PROGRAM, address, **CONSENT))
    job.open_context()
    scene.fill(job)
    scene.park()
    assert box.used_bytes() == 0
    scene.assert_intact()
    scene.await_running()


# The driver.


@pytest.mark.parametrize("step", STEPS)
def test_error_in_a_step_turns_parking_off_for_this_broker_and_the_next(scene, step):
    job = scene.start()
    scene.run_into(step, lambda name, **scope: scene.machine.fail(name, 304, **scope))
    wait_until(lambda: "parking is off on GPU 0" in scene.broker.stderr_text)
    if step in ("Lock", "Checkpoint"):
        assert "parking is off" in scene.refusal()
        scene.await_running()
    else:
        wait_until(job.answered, "its call does not wait for ever")
    assert scene.machine.checkpoint_counts().restores <= 1
    job.kill()
    scene.assert_nothing_is_left()
    scene.broker.end()
    scene.serve()
    assert scene.gpu()["parking"] == "failed" and '"job"' in scene.gpu()["parking_detail"]


@pytest.mark.parametrize("step", STEPS)
def test_crash_in_a_step_turns_parking_off(scene, step):
    scene.start()
    scene.run_into(step, scene.machine.crash)
    scene.assert_nothing_is_left()
    assert scene.gpu()["parking"] == "failed" and "SIG" in scene.gpu()["parking_detail"]


@pytest.mark.parametrize("step", STEPS)
def test_hang_in_a_step_holds_up_no_other_job_and_loses_none(box, scene, step):
    job = scene.start()
    with scene.run_into(step, scene.machine.block):
        other = box.puppet(limit="8GiB", allocator="direct")
        assert other.alloc(7 * GiB) and not job.answered()
    if step in ("Restore", "Unlock"):
        assert job.receive() == PATTERN
    scene.assert_intact()


# Kills.


@pytest.mark.parametrize("how", ["kill", "stop"])
@pytest.mark.parametrize("stage", STAGES)
def test_job_that_is_ended_leaves_nothing_and_parking_on(scene, stage, how):
    job = scene.start()
    scene.run_into(stage, scene.machine.block)
    job.signal(signal.SIGKILL) if how == "kill" else scene.ask("stop")
    scene.assert_nothing_is_left()
    assert not job.alive() and scene.gpu()["parking"] == "passed"


@pytest.mark.parametrize("store", ["kept", "lost"])
@pytest.mark.parametrize("stage", STAGES)
def test_job_outlives_its_broker_and_is_restored_once(box, scene, stage, store):
    job = scene.start(PYTHON="")
    fault = scene.run_into(stage, scene.machine.block)
    scene.broker.send_signal(signal.SIGSTOP)  # until its store is gone, and its successor may start
    for path in Path(box.env()["GPUQUOTA_STATE_DIR"]).glob("store.sqlite3*") if store == "lost" else ():
        path.unlink()
    scene.broker.end()
    scene.serve()
    wait_until(lambda: scene.listed().get("pids"), "the job has found the new broker")
    if fault:
        fault.remove()
    if stage in ("Checkpoint", "parked"):
        wait_for_value(lambda: status(box)["host_parked_bytes"], BLOCK + CONTEXT)
    if stage in ("Restore", "Unlock"):
        assert job.receive() == PATTERN
    scene.assert_intact()
    scene.await_running()
    counts = scene.machine.checkpoint_counts()
    assert (counts.checkpoints, counts.restores) == (stage != "Lock",) * 2
    job.exit()
    scene.assert_nothing_is_left()


def test_parked_process_that_becomes_another_program_gives_up_its_memory(box, scene):
    job = scene.start()
    scene.park()
    job.send("evaluate", "os.execv('/bin/sleep', ['sleep', '600'])")
    wait_for_value(lambda: status(box)["host_parked_bytes"], 0)
    assert job.alive()


def test_parked_process_that_closes_its_descriptors_is_still_woken(box, scene):
    job = scene.start()
    scene.park()
    job.execute("""
        import contextlib, stat
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(fd).st_mode) and fd not in _channels:
                    os.close(fd)
    """)
    scene.assert_intact()
    scene.await_running()


# The card.


def test_neighbour_that_has_taken_the_room_delays_a_wake(box, scene):
    job = scene.start()
    scene.park()
    neighbour = box.puppet()
    pointer = neighbour.alloc(13 * GiB)
    scene.call()
    wait_until(lambda: "wait" in job.stderr, "it is told why it waits")
    assert not job.answered() and scene.machine.checkpoint_counts().restores == 0
    neighbour.free(pointer)
    assert job.receive() == PATTERN


def test_job_that_was_stopped_does_not_restore_into_room_that_has_gone(box, scene):
    job = scene.start()
    scene.park()
    other = box.puppet(limit=box.card_bytes - GiB)
    other.alloc(GiB)
    scene.call()
    wait_until(lambda: "waiting for" in scene.listed()["reason"])
    psutil.Process(job.pid).suspend()
    psutil.Process(other.pid).kill()
    wait_until(lambda: scene.listed()["gpus"][0]["used_bytes"], "the restore has been ordered")
    stale_at = time.monotonic() + wire.RESTORE_FRESH_MS / 1000
    neighbour = box.puppet()
    pointer = neighbour.alloc(13 * GiB)
    wait_until(lambda: time.monotonic() > stale_at)
    psutil.Process(job.pid).resume()
    wait_until(lambda: "unmanaged" in scene.listed()["reason"], "it is back in the queue")
    assert scene.machine.checkpoint_counts().restores == 0
    neighbour.free(pointer)
    assert job.receive() == PATTERN


def test_room_goes_to_nobody_while_nvml_lags(box, scene):
    scene.machine.set("checkpoint_lag_ms", 3_600_000)
    scene.machine.set("lag_holds_memory", True)
    job = scene.start(park_after="0")
    other = box.puppet(limit="13GiB", park_after="0", context=False)
    other.send("open_context")
    wait_until(lambda: scene.listed()["state"] == "parked")
    scene.call()
    wait_until(lambda: "waiting for" in scene.listed()["reason"])
    assert not (other.answered() or job.answered() or scene.gpu()["unmanaged_bytes"])
    scene.machine.set("checkpoint_lag_ms", 0)
    other.receive()
    assert job.receive() == PATTERN
    assert scene.machine.checkpoint_counts().restores_without_room == 0


def test_wake_waits_while_the_driver_has_less_room_than_nvml_says(scene):
    job = scene.start()
    scene.park()
    with scene.machine.fail("cuMemCreate", times=None):
        scene.call()
        wait_until(lambda: "the driver cannot give" in (scene.listed()["reason"] or ""))
        assert scene.machine.checkpoint_counts().restores == 0
    assert job.receive() == PATTERN


def test_proof_of_room_is_not_unmanaged_and_leaves_a_held_job_its_ballast(box, scene):
    job = scene.start()
    box.puppet(run=["--limit", "2GiB", "--hold"])
    scene.park()
    wait_for_value(box.used_bytes, 2 * GiB)
    with scene.machine.block("cuMemRelease") as held:
        scene.call()
        wait_until(lambda: held.hits)
        looks = scene.machine.count("nvmlDeviceGetComputeRunningProcesses*")
        wait_until(lambda: looks.calls > 2)
        assert box.used_bytes() > 2 * GiB + BLOCK and scene.gpu()["unmanaged_bytes"] == 0
    assert job.receive() == PATTERN
    assert box.used_bytes() == 2 * GiB + BLOCK + CONTEXT


@pytest.mark.parametrize("fault", ["fail", "block"])
def test_nvml_alone_decides_when_the_holder_cannot_work(scene, fault):
    scene.start()
    scene.park()
    getattr(scene.machine, fault)("cuMemCreate", *[999] * (fault == "fail"))
    scene.assert_intact()
    assert "NVML alone decides" in scene.broker.stderr_text


def test_nvmls_late_figures_are_not_taken_for_the_jobs_overhead(box, scene):
    job = scene.start()
    scene.park()
    looks = scene.machine.count("nvmlDeviceGetComputeRunningProcesses*")
    with scene.machine.block("cuCheckpointProcessRestore", midway=True) as held:
        scene.call()
        wait_until(lambda: held.hits)
        first = looks.calls
        wait_until(lambda: looks.calls > first + 2)
    assert job.receive() == PATTERN
    assert scene.listed()["gpus"][0]["overhead_bytes"] == CONTEXT
    job.get("cuModuleLoadData", b"x")
    overhead_bytes = box.used_bytes() - BLOCK
    assert overhead_bytes > CONTEXT
    wait_for_value(lambda: scene.listed()["gpus"][0]["overhead_bytes"], overhead_bytes)


def test_broker_that_a_job_started_leaves_after_it(box, scene):
    job = scene.fill(box.puppet(broker_idle="0.1s", **CONSENT))
    broker = psutil.Process(status(box)["broker"]["pid"])
    family = [broker, *wait_until(broker.children, "a holder is ready for a wake")]
    assert box.used_bytes() == BLOCK + CONTEXT
    job.exit()
    wait_until(lambda: not any(map(is_alive, family)))
