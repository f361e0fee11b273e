"""One user's two brokers on one card, which cannot see each other's folder."""

import ctypes
import os
import shutil
import signal

import pytest

from support import GiB, wait_for_value, wait_until
from support.raw import folder_of, status

pytestmark = pytest.mark.simulated

WARNING = "another broker of the same user"
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


@pytest.fixture
def elsewhere(box):
    from gpuquota.simulator.brokers import end_broker

    (folder := box.folder / "elsewhere").mkdir()
    box.on_close(end_broker, folder / "broker.lock")
    return folder


@pytest.mark.slow
def test_both_warn_their_jobs_until_one_has_gone(box, elsewhere):
    first = box.puppet(limit=12 * GiB, allocator="direct")
    for _ in range(2):
        done = box.gpuquota("run", "--limit", "12GiB", "--", "true", dir=elsewhere, state_dir=elsewhere)
        assert done.stderr.count(f"{WARNING} (pid {status(box)['broker']['pid']}) also serves GPU 0") == 1
    wait_until(lambda: WARNING in first.stderr)
    assert WARNING in box.gpuquota("status").stderr
    assert box.puppet(run=["--limit", "1GiB", "--allocator", "direct"]).stderr.count(WARNING) == 1
    assert first.stderr.count(WARNING) == 1

    os.kill(int((elsewhere / "broker.lock").read_text()), signal.SIGTERM)
    wait_for_value(lambda: status(box)["broker"]["warnings"], [])


@pytest.mark.slow
def test_private_folder_at_the_same_path_with_the_same_store(box, elsewhere):
    if os.geteuid():
        pytest.skip("only root can make a mount namespace")

    def hide_the_folder():
        libc = ctypes.CDLL(None)
        assert libc.unshare(CLONE_NEWNS) == libc.mount(b"none", b"/", None, MS_REC | MS_PRIVATE, None) == 0
        assert libc.mount(bytes(elsewhere), os.fsencode(folder_of(box)), None, MS_BIND, None) == 0

    broker = box.serve()
    second = box.puppet(limit=12 * GiB, allocator="direct", options={"preexec_fn": hide_the_folder})
    wait_until(lambda: WARNING in second.stderr and WARNING in broker.stderr_text)
    assert "has it locked" in second.stderr


@pytest.mark.slow
def test_brokers_that_have_the_same_pid_notice_each_other(box, elsewhere):
    if os.geteuid() or not shutil.which("unshare"):
        pytest.skip("pid namespaces cannot be made here")
    serve = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "gpuquota", "serve"]
    brokers = [box.start(*serve), box.start(*serve, dir=elsewhere, state_dir=elsewhere)]
    wait_until(lambda: all(f"{WARNING} (pid 1)" in broker.stderr_text for broker in brokers))
