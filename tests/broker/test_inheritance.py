"""The limits of the job that happened to start a broker do not bind its user's other jobs."""

import os
import resource
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support import SUCCESS, GiB, MiB, wait_for_value, wait_until
from support.raw import status, used_by_name

pytestmark = pytest.mark.simulated

SOFT = {
    resource.RLIMIT_FSIZE: 100_000,
    resource.RLIMIT_NOFILE: 64,
    resource.RLIMIT_CPU: 100,
    resource.RLIMIT_AS: 8 * GiB,
    resource.RLIMIT_DATA: 4 * GiB,
    resource.RLIMIT_MEMLOCK: 0,
    resource.RLIMIT_SIGPENDING: 9,
}
TUNING = {"PYTHONTRACEMALLOC": "1", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=1M", "MALLOC_PERTURB_": "7"}


def constrain_softly():
    for kind, soft in (SOFT | {resource.RLIMIT_STACK: MiB}).items():
        resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
    Path("/proc/self/oom_score_adj").write_text("1000")
    os.umask(0o777)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if os.geteuid() == 0:
        os.nice(19)


def broker_pid(box):
    return status(box)["broker"]["pid"]


def test_broker_sheds_what_its_starter_had(box):
    detach = (sys.executable, "-P", "-m", "gpuquota.broker", "--detach")
    box.run(*detach, options={"preexec_fn": constrain_softly}, **TUNING)
    broker = psutil.Process(broker_pid(box))
    facts = dict(line.split(":\t") for line in Path(f"/proc/{broker.pid}/status").read_text().splitlines())

    assert all(broker.rlimit(kind)[0] not in range(soft + 1) for kind, soft in SOFT.items())
    assert broker.rlimit(resource.RLIMIT_STACK)[0] == 8 * MiB
    assert set(broker.cpu_affinity()) >= os.sched_getaffinity(0)
    assert os.sched_getscheduler(broker.pid) == os.SCHED_OTHER and broker.nice() <= os.nice(0)
    assert broker.ionice().ioclass != psutil.IOPRIO_CLASS_IDLE
    assert int(Path(f"/proc/{broker.pid}/oom_score_adj").read_text()) < 1000
    assert (facts["Umask"], int(facts["SigBlk"], 16)) == ("0077", 0)
    assert not int(facts["SigIgn"], 16) >> (signal.SIGUSR1 - 1) & 1
    assert not TUNING.keys() & broker.environ().keys()


@pytest.fixture
def user(box):
    """One who cannot raise a hard limit or a priority, and owns the broker's folder."""
    box.share()
    return "service"


def hard(kind, value):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (value, value))}


HANDICAPS = {
    "ulimit -n 64": hard(resource.RLIMIT_NOFILE, 64),
    "ulimit -f 100": hard(resource.RLIMIT_FSIZE, 102400),
    "ulimit -t 900": hard(resource.RLIMIT_CPU, 900),
    "nice 19": {"preexec_fn": lambda: os.nice(19)},
}


@pytest.mark.parametrize(
    ("handicap", "run"),
    [
        ("ulimit -f 100", None),
        pytest.param("ulimit -n 64", ["--limit", "2GiB"], marks=pytest.mark.slow),
        pytest.param("ulimit -t 900", None, marks=pytest.mark.slow),
        pytest.param("nice 19", None, marks=pytest.mark.slow),
    ],
)
def test_hampered_broker_says_so_and_steps_aside_for_a_freer_job(box, user, handicap, run):
    flags = ["--limit", "1GiB", "--name", "first"]
    first = box.puppet(run=flags, context=False, user=user, options=HANDICAPS[handicap])
    hampered = broker_pid(box)
    assert handicap in first.stderr and "steps aside" in first.stderr
    box.gpuquota("run", "--limit", "1GiB", "--", "true", user=user, options=HANDICAPS[handicap])
    box.gpuquota("run", "--limit", "1GiB", "--", "true")  # another user could start none
    assert broker_pid(box) == hampered

    later = box.puppet(run=run, limit=2 * GiB, name="later", allocator="direct", user=user)
    later.alloc(GiB)
    assert broker_pid(box) != hampered and handicap not in " ".join(status(box)["broker"]["warnings"])
    first.open_context()
    wait_for_value(lambda: used_by_name(box), {"first": 256 * MiB, "later": 1280 * MiB})


@pytest.mark.slow
@pytest.mark.parametrize("run", [None, ["--limit", "2GiB"]], ids=["shim", "run"])
def test_running_job_replaces_the_hampered_broker_that_it_reconnects_to(box, user, run):
    running = box.puppet(run=run, context=not run, limit=2 * GiB, allocator="direct", user=user)
    os.kill(broker_pid(box), signal.SIGKILL)
    newcomer = box.puppet(limit=GiB, allocator="direct", user=user, options=HANDICAPS["ulimit -n 64"])
    log = Path(box.env()["GPUQUOTA_DIR"], "broker.log")
    wait_until(lambda: log.read_text().count("serving") == 3)
    assert "ulimit -n 64" not in " ".join(status(box)["broker"]["warnings"])
    running.open_context()
    assert [job.try_alloc(512 * MiB)[0] for job in (running, newcomer)] == [SUCCESS, SUCCESS]


@pytest.mark.slow
def test_job_whose_own_limit_leaves_no_room_for_its_page_is_told(box, user):
    job = box.puppet(limit=GiB, context=False, user=user, options=HANDICAPS["ulimit -f 100"])
    assert job.try_open() != SUCCESS and "ulimit -f is below" in job.stderr
