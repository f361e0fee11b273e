"""A job that starts while its user's broker is being replaced waits for the next one."""

import sys

import pytest

from support import GiB

# Ends each of the first brokers between its start and the job's connection.
HOOK = """
import atexit, fcntl, os, pathlib, signal, sys

def end_broker():
    if len(list(pathlib.Path.cwd().glob("ended-*"))) < 4:
        with open(os.environ["GPUQUOTA_DIR"] + "/broker.lock") as lock:
            os.kill(pid := int(lock.read()), signal.SIGTERM)
            fcntl.flock(lock, fcntl.LOCK_SH)
        pathlib.Path(f"ended-{pid}").touch()

if "--detach" in sys.orig_argv:
    atexit.register(end_broker)
"""


@pytest.mark.parametrize(
    "way", ["run", *(pytest.param(way, marks=pytest.mark.slow) for way in ("shim", "api"))]
)
def test_job_outlasts_several_brokers_that_leave_as_it_finds_them(box, way):
    (box.folder / "sitecustomize.py").write_text(HOOK)
    hooked = {"PYTHONPATH": box.folder}
    if way == "shim":
        assert box.puppet(limit=GiB, allocator="direct", **hooked).mem_info()[1] == GiB
    elif way == "run":
        box.gpuquota("run", "--limit", "1GiB", "--", "true", **hooked)
    else:
        box.run(sys.executable, "-c", "import gpuquota; gpuquota.Client().reserve('1GiB')", **hooked)
    assert len(list(box.folder.glob("ended-*"))) == 4
