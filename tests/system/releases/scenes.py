"""What users do, with the programs of any release."""

import json
import os
import pty
import select
from pathlib import Path

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.puppet import PROGRAM, Puppet


def queue(box, programs, *flags):
    """A `run` that waits for 12 GiB."""
    run = box.start(programs / "gpuquota", "run", "--limit", "12GiB", "--name", "late", *flags, "--", "true")
    wait_until(lambda: "is waiting" in run.stderr_text or run.poll() is not None, "the job waits")
    assert run.poll() is None, run.stderr_text
    return run


def follow(box, programs, *flags):
    events = box.start(programs / "gpuquota", "events", *flags)
    wait_until(lambda: "following" in events.stderr_text, "it has subscribed")
    return events


def top(box, programs, wanted):
    """All that `top` has drawn by the time that it shows each of `wanted`."""
    ours, theirs = pty.openpty()
    for fd in (ours, theirs):
        box.on_close(os.close, fd)
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = box.start(programs / "gpuquota", "top", options=terminal, TERM="xterm", COLUMNS=160, LINES=30)
    screen = bytearray()

    def missing():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return [text for text in wanted if text.encode() not in screen]

    wait_for_value(missing, [], 60)
    process.end()
    return screen.decode(errors="replace")


def use_every_command(box, programs):
    """One job keeps another waiting, is looked at, resized and stopped."""

    def output(*arguments):
        return box.run(programs / "gpuquota", *arguments).stdout

    events = follow(box, programs)
    box.start(programs / "gpuquota", "run", "--limit", "8GiB", "--name", "sleeper", "--", "sleep", "600")
    wait_until(lambda: " admitted " in events.stdout_text)
    late = queue(box, programs, "--measure")
    assert "sleeper" in output("status") and "number 1 of 1" in output("why", "late")
    assert "limit 2.0 GiB" in output("resize", "sleeper", "--limit", "2GiB")
    assert late.wait() == 0 and "used no GPU memory" in late.stderr_text
    assert "gave nothing back" in output("reclaim", "sleeper")
    assert "Stopped job" in output("stop", "sleeper")
    wait_for_value(lambda: events.stdout_text.count(" ended "), 2)
    assert [job["name"] for job in json.loads(output("history", "--json"))["jobs"]] == ["late", "sleeper"]
    return events


class Jobs:
    """Two running jobs: one has a block under the shim, and the other a buffer and a shared buffer."""

    def __init__(self, box, programs, allocator):
        def puppet(**variables):
            started = Puppet(
                box, lambda address: box.start(programs / "python", PROGRAM, address, **variables)
            )
            started.open_context()
            return started

        self._box, self._allocator = box, allocator
        self.python = puppet()
        self.python.execute("""
            import gpuquota
            job = gpuquota.Client(timeout=60).reserve("1GiB", name="buffers")
            buffers = [job.allocate("64MiB"), job.allocate("32MiB", name="weights")]
            for buffer in buffers:
                write(buffer.ptr, b"kept")
        """)
        self.shim = puppet(limit="4GiB", name="sleeper", allocator=allocator)
        self._block = self.shim.alloc(GiB)
        self.shim.write(self._block, b"kept")
        maps = Path(f"/proc/{self.shim.pid}/maps").read_text().splitlines()
        assert f"{programs.parent}/" in next(line for line in maps if "/libgpuquota" in line)

    def assert_served(self, limit_bytes):
        """They have their data, are charged for it, and get more, up to the limit."""
        box = self._box
        assert self.shim.read(self._block, 4) == b"kept"
        wait_for_value(lambda: box.job_bytes("sleeper"), GiB + box.context_bytes)
        assert self.shim.try_alloc(limit_bytes - GiB)[0] == OUT_OF_MEMORY
        self.shim.alloc(limit_bytes - 2 * GiB)
        pooled_bytes = limit_bytes - GiB if self._allocator == "pool" else 0
        assert box.job_bytes("sleeper", "pooled_bytes") == pooled_bytes

        assert self.python.evaluate("[read(buffer.ptr, 4) for buffer in buffers]") == [b"kept"] * 2
        wait_for_value(lambda: [buffer["pids"] for buffer in box.status()["buffers"]], [[self.python.pid]])
        wait_for_value(lambda: box.job_bytes("buffers"), 64 * MiB)
        self.python.execute("buffers.append(job.allocate('512MiB'))")
        assert box.job_bytes("buffers") == 576 * MiB
