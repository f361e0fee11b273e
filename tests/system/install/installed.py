"""Checks of an installed gpuquota, which is not the one that runs the tests."""

import json
import os
import pty
import select
import socket
import urllib.request
from pathlib import Path

from support import OUT_OF_MEMORY, GiB, MiB, wait_for_value, wait_until
from support.puppet import PROGRAM, Puppet
from system.install.machines import run

PROGRAMS = Path(__file__).with_name("programs")
TOTAL = (
    "from cuda.bindings import driver as cu; cu.cuInit(0); "
    "cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1]); print(cu.cuMemGetInfo()[2])"
)


def assert_demo_worked(output):
    assert "This GPU is simulated" in output and "fails: out of memory" in output and "and runs" in output
    assert "2 running" in output


def assert_works(programs, cwd):
    """On its own simulator: the demo, and both ways to cap a job."""
    assert_demo_worked(run(programs / "gpuquota", "demo", "--simulated", cwd=cwd).stdout)

    job = [programs / "python", "-c", TOTAL]
    sim = [programs / "gpuquota", "sim", "--"]
    assert run(*sim, *job, cwd=cwd, GPUQUOTA_LIMIT="2GiB").stdout == f"{2 << 30}\n"
    assert (
        run(*sim, programs / "gpuquota", "run", "--limit", "3GiB", "--", *job, cwd=cwd).stdout
        == f"{3 << 30}\n"
    )


def serve(box, programs, *arguments):
    """Returns the broker once its pools have passed their self-test."""
    broker = box.start(programs / "gpuquota", "serve", *arguments)

    def is_tested():
        assert broker.poll() is None, broker.stderr_text
        output = box.run(programs / "gpuquota", "status", "--json", check=False).stdout
        status = json.loads(output) if output else {}
        return status.get("broker") and status["gpus"][0]["self_test"] in ("passed", "failed")

    wait_until(is_tested, "the self-test ends", 120)
    assert box.status()["gpus"][0]["self_test"] == "passed", broker.stderr_text
    return broker


def assert_every_part_works(box, programs):
    """Uses each dependency, and each way in which our C calls into Python."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    serve(box, programs, f"--metrics={port}")
    _assert_workers_share_the_limit(box, programs)

    job = _puppet(box, programs, limit="12GiB", request="1GiB", allocator="pool", name="borrower")
    job.open_context()
    job.execute("import gpuquota; held = [alloc(3 * GiB) for _ in range(3)]", GiB=GiB)
    assert job.try_alloc(3 * GiB)[0] == OUT_OF_MEMORY
    assert box.job_bytes("borrower", "pooled_bytes") == 9 * GiB
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics"
    ) as page:
        assert b'name="borrower"' in page.read()
    _assert_top_shows(box, programs, b"borrower")

    job.execute("gpuquota.on_pressure(lambda: held and [free(held.pop()) for _ in range(3)])")
    owner = _puppet(box, programs)
    owner.execute("import gpuquota; job = gpuquota.Client().reserve('10GiB'); job.__enter__()")
    assert job.evaluate("held") == []
    owner.execute("buffer = job.allocate('64MiB'); capsule = buffer.__dlpack__(); buffer.free()")
    assert owner.evaluate("job.usage().used_bytes") == 64 * MiB
    owner.execute("del capsule")
    assert owner.evaluate("job.usage().used_bytes") == 0

    box.run(programs / "gpuquota", "stop", "borrower")
    wait_until(lambda: not job.alive())
    for shell in ("bash", "zsh", "fish"):
        assert "reclaim" in box.run(programs / "gpuquota", "completion", shell).stdout


def assert_python_has_what_the_package_names(programs):
    assert run(programs / "python", PROGRAMS / "missing_names.py", cwd=programs).stdout == ""


def _puppet(box, programs, **variables):
    return Puppet(box, lambda address: box.start(programs / "python", PROGRAM, address, **variables))


def _assert_workers_share_the_limit(box, programs):
    done = box.run(programs / "python", PROGRAMS / "workers.py", limit="4GiB", allocator="direct")
    # Three contexts of 256 MiB leave room for two blocks of 1.5 GiB.
    assert json.loads(done.stdout) == {"fork": 0, "forkserver": 0, "spawn": OUT_OF_MEMORY}
    wait_for_value(lambda: box.status()["jobs"], [])


def _assert_top_shows(box, programs, text):
    ours, theirs = pty.openpty()
    for fd in (ours, theirs):
        box.on_close(os.close, fd)
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    top = box.start(programs / "gpuquota", "top", options=terminal, TERM="xterm", COLUMNS=120, LINES=30)
    screen = bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return top.poll()

    wait_until(lambda: read() is not None or text in screen, "top draws", 90)
    os.write(ours, b"q")
    wait_until(lambda: read() is not None, "top ends")
    assert text in screen and top.returncode == 0, screen.decode(errors="replace")
