"""`python -m gpuquota.clients.queue FOLDER`: starts the user's runner, and exits 0 once one listens.

What stays is the runner and its parent, the guard. The guard replaces a runner that is killed. It also
inherits the command of a keeper that is killed, and stores its exit status.
"""

import contextlib
import os
import resource
import signal
import sys
import time
import traceback
import warnings
from typing import NoReturn

from gpuquota.clients.queue import host, launch, place, store
from gpuquota.clients.queue.runner import Runner
from gpuquota.quota.errors import Error

_READY = b"\0"
_FAULT_SECONDS = 5.0


def _cut_loose(report: int) -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    host.close_all_but(report)
    for name in ("GPUQUOTA_STATE_DIR", "GPUQUOTA_CONFIG"):  # for a broker that the runner starts
        if os.environ.get(name):
            os.environ[name] = os.path.abspath(os.environ[name])
    if path := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = ":".join(map(os.path.abspath, path.split(":")))
    os.chdir("/")
    os.umask(0o077)
    for kind in range(16):  # all of Linux's. One is the mark by which `stop` knows a job's processes
        with contextlib.suppress(OSError, ValueError):
            if kind not in (resource.RLIMIT_CORE, resource.RLIMIT_STACK):
                resource.setrlimit(kind, (resource.getrlimit(kind)[1],) * 2)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:  # as under nohup. Jobs would inherit that
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Python warns of ZeroMQ's threads at a fork. The child uses nothing of theirs.
    warnings.simplefilter("ignore", DeprecationWarning)


def _run(folder: str, report: int | None) -> NoReturn:
    status, outcome = 1, _READY
    try:
        host.entitle("gpuquota-runner", folder)
        try:
            runner = Runner(folder)
            is_in_charge = runner.take_charge()
        except OSError as error:
            is_in_charge, outcome = False, f"{folder}: {error.strerror}".encode(errors="replace")
        if report is not None:
            with contextlib.suppress(OSError), open(report, "wb") as pipe:
                pipe.write(outcome)
        if is_in_charge:
            runner.run()
        status = 0
    except Exception:
        with open(os.path.join(folder, launch.TROUBLE_NAME), "w", errors="replace") as file:
            file.write(f"your runner met an internal error. Please report it: {traceback.format_exc(-2)}")
    finally:
        os._exit(status)


def _guard(folder: str, report: int | None) -> None:
    host.entitle("gpuquota-guard")
    host.adopt_orphans()
    while place.has_store(folder):
        if (pid := os.fork()) == 0:
            _run(folder, report)
        if report is not None:
            os.close(report)
            report = None
        status = _wait_for(pid, folder)
        if status in (0, -signal.SIGTERM):
            return
        if status > 0:
            time.sleep(_FAULT_SECONDS)


def _wait_for(runner_pid: int, folder: str) -> int:
    while True:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended
        pid, status = ended.si_pid, host.status_of(ended)
        if pid != runner_pid:
            with contextlib.suppress(Error, OSError), store.writing(folder) as queue:
                which = "state = 'running' AND root_pid = ? AND root_start = ?"
                for row in queue.select(which, pid, host.start_of(pid)):
                    queue.update(row, exit_status=status)
            launch.poke(folder)
        os.waitpid(pid, 0)
        if pid == runner_pid:
            return status


def main() -> int:
    if len(sys.argv) != 2 or not place.has_store(sys.argv[1]):
        print(
            "usage: python -m gpuquota.clients.queue FOLDER (by hand: gpuquota submit --resume)",
            file=sys.stderr,
        )
        return 2
    folder = os.path.abspath(sys.argv[1])
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            _cut_loose(writer)
            _guard(folder, writer)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        outcome = pipe.read()
    if outcome in (_READY, b""):  # the second was killed first, and its guard starts another
        return 0
    print(outcome.decode(errors="replace"), file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
