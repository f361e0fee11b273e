"""Each byte on a card has one owner, whatever NVML makes of it. The witness is the card's own count."""

import json
import os
import shutil
import signal
import sys

import pytest

from support import OUT_OF_MEMORY, SUCCESS, GiB, MiB, wait_for_value, wait_until
from support.puppet import PROGRAM, Puppet
from support.raw import holders, status

pytestmark = pytest.mark.simulated

CONTEXT = 256 * MiB
LOOK = "nvmlDeviceGetComputeRunningProcesses"


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def switches(**choices):
    """The default machine, and one for each other value."""
    others = [(name, value) for name, values in choices.items() for value in values.split()]
    return pytest.mark.parametrize(
        "switch",
        [pytest.param(("nvml_charges", "owner"), id="default")]
        + [pytest.param(each, id=each[1], marks=pytest.mark.slow) for each in others],
    )


BLIND = {"nvml_process_bytes": "unavailable zero unlisted", "nvml_pids": "foreign sandbox"}
CHARGES = {"nvml_charges": "importer both nobody"}


def client(box, reserved="1GiB", *, context=False, **variables):
    puppet = box.puppet(context=context, **variables)
    puppet.execute("import gpuquota; client = gpuquota.Client(timeout=60)")
    puppet.execute("job = client.reserve(size, name='api')", size=reserved)
    return puppet


def used_by_name(box):
    """All that is each job's, within its limit or beside it."""
    shares = ((job["name"], job["gpus"][0]) for job in status(box)["jobs"] if job["gpus"])
    return {name: share["used_bytes"] + share["allowance_bytes"] for name, share in shares}


def unmanaged(box):
    found = status(box)
    return found["gpus"][0]["unmanaged_bytes"], [each["used_bytes"] for each in found["unmanaged"]]


def after_looks(box, count=4):
    """Each status waits for a look of its own, and two that agree correct a figure."""
    for _ in range(count):
        status(box)
    return used_by_name(box)


# A context that the API makes.


@switches(**BLIND, **CHARGES)
def test_context_that_the_api_makes_is_its_jobs_and_leaves_the_limit_for_buffers(box, switch):
    box.machine.set(*switch)
    broker = box.serve()
    server = client(box)
    server.execute("buffer = job.allocate('1GiB')")
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), ({"api": GiB + CONTEXT}, (0, [])))
    figures = "[getattr(job.usage(), f'{name}_bytes') for name in ('limit', 'request', 'used', 'peak')]"
    assert server.evaluate(figures) == [GiB] * 4
    child = box.puppet(context=False, options={"env": server.evaluate("job.env")})
    assert child.evaluate("must('cuInit', 0) or get('cuDeviceTotalMem_v2', 0)") == GiB
    child.exit()
    assert "256 MiB context beside its limit" in box.gpuquota("status").stdout

    broker.end()
    box.serve()
    server.execute("buffer.free(); buffer = job.allocate('1GiB')")
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), ({"api": GiB + CONTEXT}, (0, [])))
    server.execute("job.close()")
    wait_for_value(lambda: (used_by_name(box), box.used_bytes()), ({}, 0))
    (record,) = json.loads(box.gpuquota("history", "--json").stdout)["jobs"]
    assert [record["gpus"][0][f"{name}_bytes"] for name in ("limit", "request", "peak")] == [GiB] * 3


@pytest.mark.parametrize("name", [None, *slow("weights")])
def test_neighbour_reaches_its_request_beside_the_apis_context(box, name):
    box.serve()
    server = client(box)
    if name:
        keeper = client(box, "2MiB", context=True)
        keeper.execute("weights = job.allocate('1GiB', name='weights'); weights.publish()")
    request_bytes = status(box)["gpus"][0]["available_bytes"]
    neighbour = box.puppet(limit=request_bytes, allocator="direct")
    if name:
        server.execute("weights = job.attach('weights')")
    with pytest.raises(AssertionError, match=r"(?s)QuotaExceeded.*no room beside the limit"):
        server.execute("job.allocate('1GiB')")
    server.execute("buffer = job.allocate('768MiB')")
    neighbour.alloc(request_bytes - CONTEXT)
    assert box.used_bytes() >= box.card_bytes - 2 * MiB


@pytest.mark.slow
def test_context_that_fits_nowhere_is_not_kept(box):
    box.serve()
    server = client(box, "64MiB")
    box.puppet(limit=16 * GiB - 64 * MiB, name="rest", allocator="direct")
    with pytest.raises(AssertionError, match=r"QuotaExceeded.*a context of 256 MiB"):
        server.execute("job.allocate(1)")
    assert (used_by_name(box), box.used_bytes()) == ({"api": 0, "rest": CONTEXT}, CONTEXT)


@pytest.mark.slow
def test_context_that_two_jobs_keep_is_paid_by_one_at_a_time(box):
    box.serve()
    server = client(box)
    server.execute(
        "other = client.reserve('1GiB', name='other'); held = job.allocate(GiB), other.allocate(GiB)", GiB=GiB
    )
    assert used_by_name(box) == {"api": GiB + CONTEXT, "other": GiB}
    server.execute("job.close()")
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), ({"other": GiB + CONTEXT}, (0, [])))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [{"limit": "1GiB", "name": "own"}, {"run": ["--limit", "1GiB", "--name", "own"]}]
)
def test_context_in_a_capped_process_is_charged_to_its_own_job_alone(box, how):
    box.serve()
    client(box, **how).execute("buffer = job.allocate('1GiB')")
    assert after_looks(box) == {"own": CONTEXT, "api": GiB}


@switches(**CHARGES)
def test_what_a_client_takes_for_itself_is_unmanaged_once(box, switch):
    box.machine.set(*switch)
    box.serve()
    server = client(box)
    server.execute("held = job.allocate('1GiB'), job.allocate('512MiB', name='weights')")
    server.open_context()
    server.alloc(3 * GiB)
    assert after_looks(box) == {"api": GiB + CONTEXT}
    wait_for_value(lambda: unmanaged(box), (3 * GiB, [3 * GiB]))


# Buffers in a process that has a limit of its own.


@switches(**CHARGES)
@pytest.mark.parametrize("fault", ["broker", *slow("holder")])
def test_buffers_that_outlive_their_holder_are_not_charged_again(box, switch, fault):
    box.machine.set(*switch)
    broker = box.serve()
    server = client(box, "8GiB", context=True, limit="1GiB", name="own")
    server.execute("first = job.allocate('3GiB')")
    server.alloc(128 * MiB)
    if fault == "broker":
        broker.end()
        broker = box.serve()
    else:
        holders(broker.pid)[0].kill()
        wait_for_value(lambda: status(box)["gpus"][0]["broker_bytes"], 0)
    server.execute("second = job.allocate('64MiB')")
    assert holders(broker.pid)
    # Until the shim has found a new broker, all of its last grant counts.
    wait_for_value(lambda: after_looks(box), {"own": 384 * MiB, "api": 3136 * MiB})
    assert box.job_bytes("own", "peak_bytes") == 384 * MiB


@switches(**CHARGES, nvml_process_bytes="unavailable")
def test_buffer_that_a_capped_process_makes_itself_is_charged_once(box, switch):
    box.machine.set(*switch)
    broker = box.serve()
    server = client(box, context=True, limit="1GiB", name="own", allocator="direct")
    server.execute("job.close(); job = client.reserve('4GiB', name='api', allocator='direct')")
    with box.machine.block("cuMemMap", pid=server.pid) as mapping:
        server.send("execute", "buffer = job.allocate('4GiB')")
        wait_until(lambda: mapping.hits)
        assert after_looks(box)["own"] == CONTEXT
    server.receive()
    broker.end()
    box.serve()
    server.alloc(GiB - CONTEXT)
    # Its stored grant is as large, but is no peak: this shows that the shim has found the new broker.
    wait_for_value(lambda: box.job_bytes("own", "peak_bytes"), GiB)
    wait_for_value(lambda: after_looks(box), {"own": GiB, "api": 4 * GiB})
    server.execute("buffer.free()")
    assert box.used_bytes() == GiB
    wait_for_value(lambda: after_looks(box), {"own": GiB, "api": 0})  # a free waits for no reconnection
    assert box.job_bytes("own", "peak_bytes") == GiB


@pytest.mark.parametrize("charged", ["both", *slow("importer")])
@pytest.mark.parametrize("name", ["weights", *slow(None)])
def test_buffer_is_not_charged_to_a_process_between_its_import_and_its_mapping(box, charged, name):
    box.machine.set("nvml_charges", charged)
    box.serve()
    server = client(box, "6GiB", context=True, limit="1GiB", name="own")
    with box.machine.block("cuMemMap", pid=server.pid) as mapping:
        server.send("execute", "buffer = job.allocate('5GiB', name=name)", name=name)
        wait_until(lambda: mapping.hits)
        assert after_looks(box)["own"] == CONTEXT
    server.receive()
    server.execute("buffer.free()")
    server.alloc(GiB - CONTEXT)
    assert box.job_bytes("own", "peak_bytes") == GiB


# The dead.


@switches(**BLIND, **CHARGES)
def test_dead_job_ends_though_a_neighbour_grew_in_the_same_moment(box, switch):
    box.machine.set(*switch)
    broker = box.serve()
    dead = box.puppet(limit="6GiB", name="dead", allocator="direct")
    dead.alloc(5000 * MiB)
    server = client(box, "4GiB", context=True)
    server.execute("buffer = job.allocate('3GiB')")
    after_looks(box)
    broker.send_signal(signal.SIGSTOP)
    server.alloc(5000 * MiB)
    dead.kill()
    broker.send_signal(signal.SIGCONT)
    wait_for_value(lambda: used_by_name(box), {"api": 3 * GiB})
    wait_for_value(lambda: unmanaged(box)[0], 5256 * MiB)


def test_neither_the_broker_nor_another_daemon_passes_for_a_dead_jobs_fork(box):
    box.configure('[defaults]\nquota = "10GiB"')
    dead = box.puppet(limit="6GiB", name="dead", allocator="direct")  # which starts the broker
    dead.alloc(5000 * MiB)
    daemon = box.run("sh", "-c", "(while sleep 1; do :; done) >/dev/null 2>&1 & echo $!")
    box.on_close(os.kill, int(daemon.stdout), signal.SIGKILL)
    neighbour = client(box, "4GiB", context=True)
    neighbour.execute("buffer = job.allocate('3GiB')")
    after_looks(box)
    broker_pid = status(box)["broker"]["pid"]
    os.kill(broker_pid, signal.SIGSTOP)
    unmanaged = neighbour.alloc(5000 * MiB)
    dead.kill()
    os.kill(broker_pid, signal.SIGCONT)
    wait_for_value(lambda: used_by_name(box), {"api": 3 * GiB})
    neighbour.free(unmanaged)
    box.gpuquota("run", "--limit", "5GiB", "--wait", "0", "--", "true")  # within the quota that it has left


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shim", "api"])
def test_dead_job_stays_charged_for_as_long_as_its_fork_lives(box, kind):
    box.serve()
    parent = box.puppet(limit="2GiB", name="api", allocator="direct") if kind == "shim" else client(box)
    parent.execute("alloc(1 << 30)" if kind == "shim" else "buffer = job.allocate('1GiB')")
    child = parent.child("fork", context=False)
    parent.kill()
    looks = box.machine.count(LOOK)
    wait_until(lambda: status(box)["jobs"][0]["age_seconds"] > 8 and looks.calls > 10)
    assert used_by_name(box) == {"api": GiB + CONTEXT}
    child.exit()
    wait_for_value(lambda: used_by_name(box), {})


# A guess at a context.


def open_beside(box, job, act):
    """The neighbour acts while the job's context is being made."""
    with box.machine.block("cuDevicePrimaryCtxRetain", pid=job.pid) as making:
        job.send("open_context")
        wait_until(lambda: making.hits)
        act()
    job.receive()


@pytest.mark.parametrize(
    ("switch", "taken"),
    [(("nvml_process_bytes", "unavailable"), 1500)]
    + [
        pytest.param((name, value), taken, marks=pytest.mark.slow)
        for name, values in BLIND.items()
        for value in values.split()
        for taken in (300, 1400)
    ],
)
def test_neighbours_block_does_not_stay_in_a_jobs_context(box, switch, taken):
    box.machine.set(*switch)
    box.serve()
    neighbour = box.puppet()
    job = box.puppet(limit="2GiB", name="job", allocator="direct", context=False)
    open_beside(box, job, lambda: neighbour.alloc(taken * MiB))
    assert used_by_name(box)["job"] <= 576 * MiB
    neighbour.exit()
    wait_for_value(lambda: used_by_name(box), {"job": CONTEXT})
    job.alloc(1792 * MiB)

    later = [box.puppet(limit="2GiB", allocator="direct", context=False) for _ in range(2)]
    open_beside(box, later[0], later[1].open_context)
    assert [each.try_alloc(1792 * MiB)[0] for each in later] == [SUCCESS] * 2


@pytest.mark.slow
@pytest.mark.parametrize("change", ["grows", "shrinks"])
def test_later_contexts_correct_a_guess_while_the_neighbour_stays(box, change):
    box.machine.set("nvml_process_bytes", "unlisted")
    box.serve()
    neighbour = box.puppet()
    block = neighbour.alloc(150 * MiB)
    neighbour.alloc(4 * GiB)
    job = box.puppet(limit="2GiB", name="job", allocator="direct", context=False)
    open_beside(box, job, lambda: neighbour.alloc(150 * MiB) if change == "grows" else neighbour.free(block))
    assert used_by_name(box)["job"] != CONTEXT
    for name in ("second", "third"):
        box.puppet(limit="2GiB", name=name, allocator="direct")
    wait_for_value(lambda: used_by_name(box), dict.fromkeys(("job", "second", "third"), CONTEXT))


# Processes with no shim.


def without_shim(box, parent, context=True, environment=None):
    """A child of the puppet whose environment has only what the simulator needs."""
    environment = environment or {k: v for k, v in box.env().items() if k not in ("GPUQUOTA_DIR", "PATH")}

    def start(address):
        parent.execute(
            "subprocess.Popen(command, env=env)", command=[sys.executable, PROGRAM, address], env=environment
        )
        return parent.process

    child = Puppet(box, start)
    if context:
        child.open_context()
    return child


@pytest.mark.parametrize("how", [{"run": ["--limit", "2GiB"]}, *slow({"limit": "2GiB"})])
def test_child_with_a_cleared_environment_is_its_jobs_and_the_job_is_told(box, how):
    broker = box.serve()
    parent = box.puppet(allocator="direct", name="job", **how)
    child = without_shim(box, parent)
    block = child.alloc(4 * GiB)
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), ({"job": box.used_bytes()}, (0, [])))
    assert parent.try_alloc(2 * MiB)[0] == OUT_OF_MEMORY
    wait_until(lambda: f"process {child.pid} " in parent.stderr and "no limit in force" in parent.stderr)

    broker.end()
    box.serve()
    child.free(block)
    wait_for_value(lambda: used_by_name(box), {"job": 2 * CONTEXT})
    parent.alloc(2 * GiB - 2 * CONTEXT)
    assert parent.stderr.count("no limit in force") == 1
    box.gpuquota("stop", "job", "--grace", "0")
    assert not child.alive() and box.used_bytes() == 0


@pytest.mark.slow
def test_command_of_a_nested_run_is_the_inner_jobs_and_the_brokers_children_are_nobodys(box):
    outer = box.puppet(limit="2GiB", name="outer", allocator="pool")  # it starts the broker
    outer.alloc(128 * MiB)
    inner = ["gpuquota", "run", "--limit", "4GiB", "--name", "inner", "--", "sh", "-c", '"$@"; :', "sh"]
    cleared = ["env", "-i", *(f"{name}={value}" for name, value in box.env().items())]

    def start(address):
        command = [*inner, *cleared, sys.executable, PROGRAM, address]
        outer.execute("os.fork() or os.execvp(command[0], command)", command=command)  # it has the mark
        return outer.process

    child = Puppet(box, start)
    child.open_context()
    child.alloc(GiB)
    assert holders(status(box)["broker"]["pid"])
    assert after_looks(box) == {"outer": 384 * MiB, "inner": GiB + CONTEXT}
    assert unmanaged(box) == (0, [])


@pytest.mark.slow
def test_orphan_with_a_cleared_environment_is_known_by_its_mark(box):
    box.serve()
    parent = box.puppet(limit="2GiB", name="job", allocator="direct")
    between = parent.child("fork", context=False)
    orphan = without_shim(box, between, context=False)
    between.exit()
    orphan.open_context()
    assert after_looks(box) == {"job": 2 * CONTEXT}


TAKER = r"""
#include <cuda.h>
#include <unistd.h>
int main(void) {
    CUcontext context;
    CUdeviceptr block;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuMemAlloc(&block, 4ULL << 30))
        return 1;
    pause();
}
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another group")
def test_set_gid_program_that_a_script_starts_is_its_jobs(box):
    program = box.compile(TAKER, f"-Wl,-rpath,{box.machine.folder}/lib")
    shutil.chown(program, group=44)
    program.chmod(0o2755)
    run = box.start(
        "gpuquota",
        "run",
        "--limit",
        "1GiB",
        "--name",
        "job",
        "--",
        "sh",
        "-c",
        f"cd {program.parent}; ./{program.name}; :",
    )
    wait_until(lambda: "no limit in force" in run.stderr_text)
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), ({"job": 4 * GiB + CONTEXT}, (0, [])))


@pytest.mark.slow
def test_child_of_the_api_is_known_by_its_token_and_its_parents_other_children_are_not(box):
    box.serve()
    server = client(box, "4GiB")
    environment = server.evaluate("job.env")
    del environment["LD_AUDIT"], environment["GPUQUOTA_LIMIT"], environment["GPUQUOTA_JOB_LIMIT"]
    without_shim(box, server, environment=environment).alloc(GiB)
    without_shim(box, server).alloc(2 * GiB)
    outside_bytes = 2 * GiB + CONTEXT
    expected = {"api": GiB + CONTEXT}, (outside_bytes, [outside_bytes])
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("charged", ["owner", "importer", "both", "nobody"])
def test_uncapped_child_that_uses_the_api_pays_only_for_its_own(box, charged):
    box.machine.set("nvml_charges", charged)
    box.serve()
    child = without_shim(box, box.puppet(limit="2GiB", name="job", allocator="direct"))
    child.execute(
        "import gpuquota; job = gpuquota.Client(folder).reserve('4GiB', name='api')",
        folder=box.env()["GPUQUOTA_DIR"],
    )
    child.execute("buffer = job.allocate('3GiB')")
    child.alloc(GiB)
    expected = {"job": GiB + 2 * CONTEXT, "api": 3 * GiB}, (0, [])
    wait_for_value(lambda: (used_by_name(box), unmanaged(box)), expected)
