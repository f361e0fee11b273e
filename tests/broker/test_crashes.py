"""Whatever dies or hangs, the others run on, capped, with their data."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until
from support.raw import folder_of, holders, raw_control, status, used_by_name

LIMIT = 4 * GiB


def crash(box, broker, *jobs):
    """Kills the broker, with the jobs stopped so that none starts another by itself."""
    for job in jobs:
        job.signal(signal.SIGSTOP)
    broker.kill()
    broker.wait()


def resume(*jobs):
    for job in jobs:
        job.signal(signal.SIGCONT)


def ledger(box):
    fields = ("limit_bytes", "request_bytes", "used_bytes")
    return {
        job["name"]: (job["id"], job["state"], job["pids"], [[gpu[f] for f in fields] for gpu in job["gpus"]])
        for job in status(box)["jobs"]
    }


@pytest.mark.simulated
@pytest.mark.parametrize("victims", ["broker", "holder", "holder and broker"])
def test_pooled_job_outlives_a_kill_with_its_data_its_charge_and_its_limit(box, victims):
    broker = box.serve()
    job = box.puppet(limit=LIMIT, name="job", allocator="pool")
    pointer = job.alloc(GiB)
    job.write(pointer + GiB - 8, b"precious")
    assert box.job_bytes(field="pooled_bytes") == GiB
    (holder,) = holders(broker.pid)

    if "holder" in victims:
        holder.kill()
    if "broker" in victims:
        broker.kill()  # the job starts the next when it needs one
    wait_for_value(box.machine.process_bytes, {job.pid: 1280 * MiB})

    assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
    job.must("cuCtxSetLimit", 0, 1024)  # has the overhead measured, now that NVML charges the slab to the job
    assert job.mem_info() == (2816 * MiB, LIMIT)
    assert used_by_name(box) == {"job": 1280 * MiB}
    assert job.read(pointer + GiB - 8, 8) == b"precious"
    job.alloc(512 * MiB)
    assert box.job_bytes(field="pooled_bytes") == 1536 * MiB
    job.free(pointer)
    wait_for_value(lambda: used_by_name(box), {"job": 768 * MiB})
    job.exit()
    wait_for_value(box.used_bytes, 0)


@pytest.mark.simulated
def test_new_broker_rebuilds_the_ledger_and_the_queue_and_waits_for_no_silent_process(box):
    broker = box.serve()
    silent = box.puppet(limit=6 * GiB, name="silent", allocator="direct")
    resized = box.puppet(limit=2 * GiB, name="resized", allocator="direct")
    doomed = box.puppet(limit=2 * GiB, name="doomed", allocator="direct")
    silent.alloc(5 * GiB)
    resized.alloc(GiB)
    assert raw_control(box).ask("resize", job="resized", limit="3GiB")["type"] == "jobreply"
    waiting = [box.puppet(limit=10 * GiB, name=name, context=False) for name in ("first", "second")]
    for job in waiting:
        job.send("open_context")
        wait_until(lambda job=job: "wait" in job.stderr)
    before = ledger(box)
    del before["doomed"]

    crash(box, broker, silent, resized, doomed, *waiting)
    doomed.kill()
    box.serve()
    resume(waiting[1], resized)
    assert resized.mem_info()[1] == 3 * GiB
    wait_for_value(lambda: status(box)["gpus"][0]["granted_bytes"], 9 * GiB)
    resized.free(resized.alloc(1792 * MiB))

    resume(waiting[0], silent)
    wait_for_value(lambda: ledger(box), before)
    silent.exit()
    waiting[0].receive()
    assert not waiting[1].answered()


@pytest.mark.simulated
def test_job_survives_the_loss_of_the_broker_and_all_its_files(box, allocator):
    broker = box.serve()
    job = box.puppet(limit=LIMIT, name="job", allocator=allocator)
    job.alloc(2048 * MiB)
    crash(box, broker, job)
    for folder in (folder_of(box), box.env()["GPUQUOTA_STATE_DIR"]):
        shutil.rmtree(folder)
    box.serve()
    resume(job)

    wait_for_value(lambda: used_by_name(box), {"job": 2304 * MiB})
    assert job.try_alloc(2048 * MiB)[0] == OUT_OF_MEMORY
    assert job.try_alloc(1024 * MiB)[0] == SUCCESS


@pytest.mark.simulated
def test_forked_worker_keeps_dead_parents_memory_charged(box, allocator):
    parent = box.puppet(limit=LIMIT, allocator=allocator)
    parent.alloc(2048 * MiB)
    sleeper = parent.child("fork", context=False)
    parent.kill()

    wait_until(lambda: all(parent.pid not in job["pids"] for job in status(box)["jobs"]))
    wait_for_value(box.used_bytes, 2304 * MiB)
    assert status(box)["gpus"][0]["available_bytes"] <= 14080 * MiB
    sleeper.exit()
    wait_for_value(lambda: status(box)["gpus"][0]["available_bytes"], 16384 * MiB)


@pytest.mark.simulated
@pytest.mark.slow
def test_process_killed_inside_an_allocation_holds_up_nobody(box):
    box.serve()
    victim = box.puppet(limit=LIMIT, name="victim", allocator="direct")
    others = [
        box.puppet(limit=512 * MiB, name=f"job{n}", allocator="direct", context=False) for n in range(16)
    ]
    with box.machine.block("cuMemAlloc", pid=victim.pid) as blocked:
        victim.send("try_alloc", 2 * GiB)
        wait_until(lambda: blocked.hits)
        for job in others:
            job.send("open_context")
        for job in others[:8]:
            job.receive()
        assert used_by_name(box)["victim"] == 2304 * MiB
        victim.kill()
        for job in others[8:]:
            job.receive()
    wait_for_value(lambda: used_by_name(box), {f"job{n}": 256 * MiB for n in range(16)})
    assert status(box)["gpus"][0]["available_bytes"] == 8 * GiB


@pytest.mark.simulated
@pytest.mark.slow
def test_hung_holder_is_killed_and_the_block_goes_direct(box):
    broker = box.serve()
    job, neighbour = (box.puppet(limit=LIMIT, name=name, allocator=name) for name in ("pool", "direct"))
    kept = job.alloc(GiB)
    job.write(kept, b"kept")
    (holder,) = holders(broker.pid)

    with box.machine.block("cuMemPoolCreate") as blocked:
        job.send("alloc", 512 * MiB)
        wait_until(lambda: blocked.hits)
        neighbour.alloc(3 * GiB)
        job.receive()
        wait_until(lambda: not holder.is_running())
    assert job.read(kept, 4) == b"kept"
    assert (box.job_bytes("pool"), box.job_bytes("pool", "pooled_bytes")) == (1792 * MiB, GiB)
    assert "did not answer" in broker.stderr_text


@pytest.mark.simulated
@pytest.mark.slow
def test_hung_nvml_delays_no_grant_and_is_reported_until_it_answers(box):
    broker = box.serve()
    job = box.puppet(limit=LIMIT, name="job", allocator="direct")
    with box.machine.block("nvmlDeviceGetMemoryInfo", pid=broker.pid) as blocked:
        wait_until(lambda: blocked.hits)
        job.alloc(2 * GiB)
        assert job.try_alloc(2 * GiB)[0] == OUT_OF_MEMORY
        assert "NVML has not answered" in wait_until(lambda: status(box)["gpus"][0]["problem"])
        job.child()
        assert used_by_name(box) == {"job": 2560 * MiB}
        assert blocked.hits == 1
    wait_for_value(lambda: status(box)["gpus"][0]["problem"], None)
    wait_for_value(lambda: status(box)["jobs"][0]["gpus"][0]["estimated"], False)


@pytest.mark.machine(gpus=[16 * GiB] * 2)
@pytest.mark.slow
def test_lost_gpu_is_reported_and_the_other_is_served(box):
    broker = box.serve()
    jobs = [
        box.puppet(limit=LIMIT, name=f"on{n}", allocator="direct", CUDA_VISIBLE_DEVICES=n) for n in (0, 1)
    ]
    box.machine.set("lost_gpu", 0)

    assert "lost" in wait_until(lambda: status(box)["gpus"][0]["problem"])
    jobs[1].alloc(GiB)
    jobs[0].kill()
    assert (
        raw_control(box).ask("reserve", token="t", name="new", limit="1GiB")["job"]["gpus"][0]["index"] == 1
    )

    crash(box, broker, jobs[1])
    box.serve()
    resume(jobs[1])
    wait_for_value(lambda: used_by_name(box).get("on1"), 1280 * MiB)


@pytest.mark.simulated
@pytest.mark.slow
def test_process_that_becomes_another_program_gives_back_its_share(box, allocator):
    job = box.puppet(limit=LIMIT, allocator=allocator)
    job.alloc(2 * GiB)
    job.send("execute", "os.execvp('sleep', ['sleep', '600'])")
    wait_for_value(box.used_bytes, 0)
    wait_for_value(lambda: status(box)["gpus"][0]["available_bytes"], 16 * GiB)
    assert job.alive()


@pytest.mark.simulated
@pytest.mark.slow
def test_deaths_are_noticed_and_trees_stopped_where_there_is_no_pidfd(box):
    broker = box.serve(
        LD_PRELOAD=box.compile(Path(__file__).parent / "programs/no_pidfd.c", "-shared", "-fPIC")
    )
    killed, stopped = (
        box.puppet(limit=LIMIT, name=name, allocator="direct") for name in ("killed", "stopped")
    )
    descriptors = f"/proc/{broker.pid}/fd"
    assert not any("pidfd" in os.path.realpath(f"{descriptors}/{fd}") for fd in os.listdir(descriptors))

    killed.kill()
    wait_for_value(lambda: list(used_by_name(box)), ["stopped"])
    raw_control(box).ask("stop", job="stopped")
    wait_until(lambda: not stopped.alive())
    wait_for_value(lambda: used_by_name(box), {})


@pytest.mark.simulated
@pytest.mark.slow
def test_stop_ends_the_whole_tree_by_force_if_need_be_and_nothing_else(box):
    root = box.puppet(limit=LIMIT, name="tree", allocator="direct")
    bystander = box.puppet(limit=LIMIT, name="bystander", allocator="direct")
    middle = root.child(context=False)
    orphan = middle.child(context=False)  # has no context, and soon no parent: only its environment tells
    stubborn, frozen = root.child(), root.child(context=False)
    middle.kill()
    stubborn.execute("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    frozen.signal(signal.SIGSTOP)

    control = raw_control(box)
    control.send("stop", job="tree", grace_seconds=2)
    wait_until(lambda: not any(process.alive() for process in (root, orphan, frozen)))
    assert root.process.wait() == -signal.SIGTERM
    assert control.receive()["remaining"] == []
    assert not stubborn.alive() and bystander.alive()
    assert box.machine.process_bytes() == {bystander.pid: 256 * MiB}
