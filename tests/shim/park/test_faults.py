"""The driver fails to wake a job, or no broker is there to."""

import ctypes
import os
import socket
from pathlib import Path

import pytest

from gpuquota.quota import wire
from gpuquota.quota.wire import Kind
from support import raw, wait_for_value, wait_until

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

UNAVAILABLE, OPERATING_SYSTEM = 46, 304


def fail(box, step, job, **scope):
    return box.machine.fail(f"cuCheckpointProcess{step}", OPERATING_SYSTEM, pid=job.pid, **scope)


def await_parking_off(box):
    wait_for_value(lambda: raw.status(box)["gpus"][0]["parking"], "failed")


def test_unlock_is_tried_until_it_works(box, lot):
    job = lot.start()
    lot.park(job.pid)
    fail(box, "Unlock", job, times=2)
    assert lot.is_intact(job)
    await_parking_off(box)
    wait_for_value(lambda: lot.status()["state"], "running")


def test_failed_restore_is_not_tried_again_and_calls_fail_loudly(box, lot):
    job = lot.start()
    lot.park(job.pid)
    fail(box, "Restore", job, midway=True)
    assert job.call("cuCtxSynchronize") == job.try_alloc(1)[0] == UNAVAILABLE
    assert "HAS LOST ITS GPU MEMORY" in job.stderr
    await_parking_off(box)
    assert box.machine.checkpoint_counts(job.pid).restores == 1


def serve_as_the_first_release(box, job):
    """Answers one process as a broker does that knows no PARKING. Returns the kinds that it was sent."""
    path, kinds = Path(raw.folder_of(box), wire.SOCKET_NAME), []
    path.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.settimeout(30)
        listener.bind(str(path))
        listener.listen()
        link, _ = listener.accept()
    with link, open(os.memfd_create("page"), "wb") as page:
        page.truncate(ctypes.sizeof(wire.Page))
        while Kind.OPEN not in kinds:
            frame = wire.Frame.from_buffer_copy(link.recv(1 << 16))
            kinds.append(frame.kind)
            kind = Kind.REFUSED if frame.kind == Kind.PARKING else Kind.OK
            socket.send_fds(link, [bytes(wire.Frame(wire.VERSION, kind, frame.id))], [page.fileno()])
        wait_until(lambda: "too old to wake it" in job.stderr)
    return kinds


def test_parked_job_says_why_it_waits_with_no_broker_or_an_old_one(box, lot):
    broker = box.serve()
    job = lot.start("del os.environ['GPUQUOTA_PYTHON']")
    lot.park(job.pid)
    broker.end()
    job.send("read", job.pointer, len(lot.MARK))
    wait_until(lambda: "The job is parked, and waits for a broker" in job.stderr)
    assert serve_as_the_first_release(box, job) == [Kind.HELLO, Kind.PARKING, Kind.OPEN]
    assert lot.state(job.pid) == "checkpointed"
    box.serve()
    assert job.receive() == lot.MARK
