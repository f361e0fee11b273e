"""The parent of one running job. It holds the grant as `run` does, and records how the job ended.

It is a fork of the runner, so that no Python has to start between one job's end and the next one's start,
and it needs no runner once it exists.

A job starts once because its own process marks the row as running, just before it executes the command.
Whoever is killed earlier has left the row waiting, and whoever comes later finds it taken.
"""

import contextlib
import errno
import gc
import os
import resource
import signal
import subprocess
import threading
import time
from typing import NoReturn

from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous, tell_user
from gpuquota.clients.api.reservation import Reservation
from gpuquota.clients.children import execute, pressure_environment
from gpuquota.clients.queue import ending, host, launch, rows, store
from gpuquota.clients.queue.rows import RUNNING, WAITING, Row, Setting
from gpuquota.quota import messages
from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import advised_limit_bytes, format_bytes, spell_bytes
from gpuquota.quota.text import printable, quoted

NOT_STARTED = 75  # the keeper's own exit status, when the row still waits
_FAILURE, _CANNOT_EXECUTE, _NOT_FOUND = 125, 126, 127
_SWEEP_SECONDS = 0.1  # at a shutdown, systemd signals processes one by one
_FULL_DISK_SECONDS = 1.0


def keep(folder: str, row: Row, setting: Setting, request: messages.Reserve, lock: int, log: int) -> NoReturn:
    """In a new child of the runner. While it has the runner's `lock`, no later runner can offer the row."""
    status = NOT_STARTED
    try:
        gc.freeze()  # the runner's objects must never close the descriptors that take the places of theirs
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        os.dup2(log, 1)
        os.dup2(log, 2)
        host.close_all_but(lock)
        host.entitle("gpuquota-keeper", str(row.id))
        if _Keeper(folder, row, setting).run(request, lock):
            status = 0
    finally:
        os._exit(status)


class _Keeper:
    def __init__(self, folder: str, row: Row, setting: Setting) -> None:
        self._folder, self._row, self._setting = folder, row, setting
        self._options = rows.read(row.options)
        self._environ = {os.fsdecode(name): os.fsdecode(value) for name, value in setting.environ.items()}
        self._rendezvous = Rendezvous()
        self._pid = 0
        self._was_terminated = False
        self._hook = threading.Lock()

    def run(self, request: messages.Reserve, lock: int) -> bool:
        """Whether the job started."""
        reservation = Reservation(Control(self._rendezvous, start=False), request, _refuse_to_wait)
        if not self._spawn(reservation.environment(self._environ)):
            reservation.release()
            return False
        signal.signal(signal.SIGTERM, self._pass_on)
        os.close(lock)
        reservation.keep(self._pid, self._on_pressure if self._options.on_pressure else None)
        # It is reaped only once its status is stored, so that whoever inherits it can still read that.
        ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        assert ended
        status = host.status_of(ended)
        if status in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(_SWEEP_SECONDS)
        self._conclude(status, reservation.release(status))
        os.waitpid(self._pid, 0)
        if self._was_terminated:  # a new runner would start jobs on a machine that is going down
            launch.poke(self._folder)
        else:
            with contextlib.suppress(Error):
                launch.wake(self._folder, self._rendezvous)
        return True

    def _spawn(self, environ: dict[str, str]) -> bool:
        read_end, write_end = os.pipe()  # closed with nothing in it once the row is running
        keeper_pid = os.getpid()
        keeper_start = host.start_of(keeper_pid)
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                if self._take_row(keeper_pid, keeper_start):
                    os.close(write_end)
                    self._execute(environ)
            finally:
                with contextlib.suppress(OSError):
                    os.write(write_end, b"no")
                os._exit(_FAILURE)
        os.close(write_end)
        with open(read_end, "rb") as pipe:
            if pipe.read():
                os.waitpid(pid, 0)
                return False
        self._pid = pid
        return True

    def _take_row(self, keeper_pid: int, keeper_start: int) -> bool:
        with store.writing(self._folder) as queue:
            row = queue.get(self._row.id)
            if not row or (row.state, row.attempts) != (WAITING, self._row.attempts):
                return False
            if row.options != self._row.options:
                return False
            queue.update(
                row,
                state=RUNNING,
                attempts=row.attempts + 1,
                started_at=time.time(),
                boot=host.boot(),
                keeper_pid=keeper_pid,
                keeper_start=keeper_start,
                root_pid=os.getpid(),
                root_start=host.start_of(os.getpid()),
            )
        return True

    def _execute(self, environ: dict[str, str]) -> NoReturn:
        words = [os.fsdecode(word) for word in self._row.words.split(b"\0")]
        try:
            os.chdir(self._setting.folder)
        except OSError as error:
            folder = printable(os.fsdecode(self._setting.folder))
            tell_user(f"gpuquota: cannot run in {folder}, where the job was submitted: {error.strerror}")
            os._exit(_FAILURE)
        _restore(self._setting)
        try:
            execute(words, environ)
        except OSError as error:
            tell_user(f"gpuquota: cannot run {quoted(words[0])}: {error.strerror}")
            os._exit(_NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_EXECUTE)

    def _pass_on(self, *_: object) -> None:
        self._was_terminated = True
        host.signal_group(self._pid, signal.SIGTERM)

    def _conclude(self, status: int, record: messages.JobRecord | None) -> None:
        if self._options.measure and record and (peak := max((s.peak_bytes for s in record.gpus), default=0)):
            advice = spell_bytes(advised_limit_bytes(peak, self._setting.most_limit_bytes))
            tell_user(f"gpuquota: the job's peak was {format_bytes(peak)}. Ask for: --limit {advice}")
        upset = "a shutdown or logout" if self._was_terminated else None
        while os.path.isdir(self._folder):
            try:
                with store.writing(self._folder) as queue:
                    if not (row := queue.get(self._row.id)) or row.keeper_pid != os.getpid():
                        return
                    line = ending.conclude(queue, row, status, record, upset)
                    if row.state == WAITING:  # what is left of this attempt must not run beside the next
                        host.signal_group(self._pid, signal.SIGKILL)
                    if line:  # before the commit, after which `logs -f` may end
                        ending.note(self._folder, row, line)
                return
            except store.StoreError:
                time.sleep(_FULL_DISK_SECONDS)

    def _on_pressure(self, event: messages.Event) -> None:
        if self._hook.acquire(blocking=False):
            threading.Thread(target=self._run_hook, args=(event,), daemon=True).start()

    def _run_hook(self, event: messages.Event) -> None:
        environ = pressure_environment(self._environ, str(self._row.id), self._pid, event)
        command, setting = ["/bin/sh", "-c", str(self._options.on_pressure)], self._setting
        try:
            if status := subprocess.call(command, env=environ, cwd=setting.folder, umask=setting.umask):
                tell_user(f"gpuquota: the --on-pressure command failed with status {status}")
        except OSError as error:
            tell_user(f"gpuquota: the --on-pressure command could not be started: {error.strerror}")
        finally:
            self._hook.release()


def _refuse_to_wait(message: str) -> None:
    """The grant went with the runner or the broker. Waiting is for rows, not for processes."""
    if " is waiting " in message or "gone away" in message:
        raise Error(message)
    tell_user(message)


def _restore(setting: Setting) -> None:
    """As far as the runner, which an earlier `submit` may have started, has the right to."""
    os.umask(setting.umask)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, setting.nice)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, setting.cpus)
    for kind, limits in setting.ulimits.items():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(kind, limits)
