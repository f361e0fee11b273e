"""A large job waits for a card that a stream of small ones never leaves empty."""

import contextlib

from support import wait_until
from support.box import GPUQUOTA
from system.faults.soak_tenants import PATIENCE_SECONDS

CARD = 2
MOST_DELAYS = 3  # docs/sharing.md


def _run(box, limit, *flags, command):
    flags = ("--limit", limit, "--device", CARD, "--name", "queued", *flags)
    return box.start(GPUQUOTA, "run", *flags, "--", "sh", "-c", command)


def _small(box, *flags):
    """None if it was refused."""
    job = _run(box, "20%", *flags, command="echo admitted; exec sleep infinity")
    wait_until(lambda: job.stdout_text or job.poll() is not None, "a small job is answered", PATIENCE_SECONDS)
    assert job.stdout_text or "could not have" in job.stderr_text, job.stderr_text
    return job if job.stdout_text else None


def overtaking(box, counts):
    """Yields wherever the broker may be killed: True if none of its jobs is left. Counts the delays."""
    while True:
        with contextlib.ExitStack() as stack:
            running, delays = _small(box), 0
            large = _run(box, "90%", command="true")
            stack.callback(large.end)
            wait_until(lambda job=large: "is waiting" in job.stderr_text, "it waits", PATIENCE_SECONDS)
            yield False
            while following := _small(box, "--wait", "0"):
                delays += 1
                assert delays <= MOST_DELAYS, "overtaking is not bounded"
                running.end()
                running = following
                yield False
            running.end()
            assert large.wait(PATIENCE_SECONDS) == 0, large.stderr_text
        counts.append(delays)
        yield True
