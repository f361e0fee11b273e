"""`python -m gpuquota.broker --detach [UUID,...]`: how a job starts its user's own broker.

The UUIDs are those of the cards that the job can open, where it matters which broker has them.

Exits 0 once a broker listens, be it this one or one that won the race; else prints why not and exits 1.
The broker keeps no descriptor, session or working folder of the job, and sheds what else it may.
"""

import contextlib
import os
import re
import sys

from gpuquota import ulimits
from gpuquota.broker.daemon import inheritance
from gpuquota.broker.daemon.environment import leave_job
from gpuquota.broker.daemon.starting import serve_unless_served
from gpuquota.quota.errors import Error
from gpuquota.quota.text import message, printable

_MAX_STARTS = 5
_READY = b"\0"
_UUIDS = re.compile(r"GPU-[\w-]+(,GPU-[\w-]+)*")


def _cut_loose(report_fd: int) -> None:
    os.setsid()
    if os.fork():
        os._exit(0)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2 and int(name) != report_fd:
            with contextlib.suppress(OSError):
                os.close(int(name))
    for name in ("GPUQUOTA_DIR", "GPUQUOTA_STATE_DIR", "GPUQUOTA_CONFIG"):
        if os.environ.get(name):
            os.environ[name] = os.path.abspath(os.environ[name])
    # `-m` put the job's folder on the path, where a file of its own could hide a module of ours.
    if not sys.flags.safe_path:
        del sys.path[0]
    os.chdir("/")


def _become_broker(report_fd: int, job_pid: int, cards: frozenset[str]) -> None:
    pending = [report_fd]

    def report(text: bytes) -> None:
        while pending:
            with contextlib.suppress(OSError), open(pending.pop(), "wb") as pipe:
                pipe.write(text)

    try:
        _cut_loose(report_fd)
        ulimits.prepare()
        serve_unless_served(lambda: report(_READY), job_pid, cards)
    except Error as error:
        report(str(error).encode(errors="replace"))
    except Exception as error:
        report(printable(f"the broker could not start: {ulimits.behind(error) or repr(error)}").encode())


def _start(cards: frozenset[str]) -> bytes:
    """What the broker reported, which is nothing if it was killed first."""
    reader, writer = os.pipe()
    job_pid = os.getppid()
    if os.fork() == 0:
        try:
            _become_broker(writer, job_pid, cards)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        outcome = pipe.read()
    with contextlib.suppress(ChildProcessError):
        os.wait()
    return outcome


def main() -> int:
    if sys.argv[1:2] != ["--detach"] or not all(map(_UUIDS.fullmatch, sys.argv[2:])):
        print(
            "usage: python -m gpuquota.broker --detach (in the foreground: gpuquota serve)", file=sys.stderr
        )
        return 2
    inheritance.shed()
    leave_job()
    while (reader := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # the job had closed a standard descriptor, and the pipe must not take its place
    os.close(reader)
    cards = frozenset(uuid for word in sys.argv[2:] for uuid in word.split(","))
    # A broker may be killed at any moment, and this one is no reason to fail the job that asked.
    try:
        outcome = next(filter(None, (_start(cards) for _ in range(_MAX_STARTS))), b"")
    except OSError as error:
        outcome = f"the broker could not start: {ulimits.behind(error) or error.strerror}".encode()
    if outcome == _READY:
        return 0
    lines = outcome.decode(errors="replace").splitlines() or ["the broker died while it was starting"]
    print(message(*lines), file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
