"""Runs a command as if the shell had started it, and stays to learn how it ended.

The command shares our process group, terminal and descriptors, so pipelines and job control need no help.
What is left is to pass on the signals that were sent to us alone, to stop when the command stops, to take
it with us if we are killed, and to end as it ended.
"""

import contextlib
import ctypes
import os
import resource
import signal
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from signal import Signals

from gpuquota.clients.children import execute

_STOPS = {Signals.SIGTSTP, Signals.SIGTTIN, Signals.SIGTTOU}
_WATCHED = signal.valid_signals() - {Signals.SIGKILL, Signals.SIGSTOP}
_IGNORED_BY_PYTHON = (Signals.SIGPIPE, Signals.SIGXFSZ)
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_SWEEP_SECONDS = 0.01  # for a service manager, which signals a job's processes one by one


class Supervisor:
    """Starts the command, or raises OSError. Threads must be made after it, to inherit its signal mask."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        self._on_child = signal.signal(Signals.SIGCHLD, signal.SIG_DFL)  # ignored, it would lose the status
        self._was_asked_to_stop = False
        self._asides: dict[int, Callable[[int], object]] = {}
        self._spawning = threading.Lock()
        self._bystander = _Bystander()
        try:
            self.pid = self._spawn(command, environ)
        except OSError:
            self._bystander.dismiss()
            raise

    def wait(self) -> int:
        """The command's exit status, or minus the signal that ended it."""
        try:
            while True:
                info = signal.sigwaitinfo(_WATCHED)
                if info.si_signo != Signals.SIGCHLD:
                    self._pass_on(info)
                elif (status := self._collect()) is not None:
                    return status
        finally:
            self._bystander.dismiss()

    def run_aside(self, script: str, environ: Mapping[str, str], on_end: Callable[[int], object]) -> None:
        """Starts a shell command from any thread. `on_end` gets its status, unless the command ends first."""
        # The command's input and output may be a pipeline's data.
        actions = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        with self._spawning:
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", script],
                environ,
                file_actions=actions,
                setsigmask=self._mask,
                setsigdef=_IGNORED_BY_PYTHON,
            )
            self._asides[pid] = on_end

    def _spawn(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        prctl = ctypes.CDLL(None).prctl
        parent = os.getpid()
        read_end, write_end = os.pipe()  # closed by a successful exec, else it carries the errno
        # Python warns of ZeroMQ's threads, whose locks the child does not touch before its exec.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if pid == 0:
            try:
                prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(Signals.SIGKILL))
                if os.getppid() == parent:
                    self._restore_signals()
                    execute(command, environ)
            except OSError as error:
                os.write(write_end, str(error.errno).encode())
            finally:
                os._exit(126)
        os.close(write_end)
        with open(read_end, "rb") as pipe:
            failure = pipe.read()
        if failure:
            os.waitpid(pid, 0)
            raise OSError(int(failure), os.strerror(int(failure)))
        return pid

    def _restore_signals(self) -> None:
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(Signals.SIGINT) is signal.default_int_handler:
            signal.signal(Signals.SIGINT, signal.SIG_DFL)
        signal.signal(Signals.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _pass_on(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        if info.si_pid == os.getpid():  # SIGPIPE, from a message of our own
            return
        if number in _STOPS or number == Signals.SIGCONT:
            self._was_asked_to_stop = number in _STOPS
        if not self._has_reached_command(info) and not _is_undone(number):
            with contextlib.suppress(PermissionError):  # a command such as sudo has changed its user
                os.kill(self.pid, number)

    def _has_reached_command(self, info: signal.struct_siginfo) -> bool:
        reached_group = self._bystander.was_sent(info.si_signo)
        # A terminal signals its whole foreground group, except that a hang-up goes to the session's leader.
        from_terminal = info.si_code == _SI_KERNEL and info.si_signo not in (Signals.SIGHUP, Signals.SIGCONT)
        if info.si_pid == self.pid:  # it meant its parent, or its group
            return True
        return (reached_group or from_terminal) and os.getpgid(self.pid) == os.getpgrp()

    def _collect(self) -> int | None:
        """Reaps every child, since as a container's first process we inherit its orphans."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if pid == 0:
                return None
            if pid != self.pid:
                if not os.WIFSTOPPED(status):
                    self._note_end(pid, os.waitstatus_to_exitcode(status))
            elif os.WIFSTOPPED(status):
                self._follow_stop(os.WSTOPSIG(status))
            else:
                return os.waitstatus_to_exitcode(status)

    def _note_end(self, pid: int, status: int) -> None:
        self._bystander.note_end(pid)
        with self._spawning:
            on_end = self._asides.pop(pid, None)
        if on_end is not None:
            on_end(status)

    def _follow_stop(self, number: int) -> None:
        """The shell watches us, not the command. But whoever stops only the command will continue only it."""
        was_asked = self._was_asked_to_stop or _STOPS & signal.sigpending()
        if (was_asked or (number in _STOPS and _is_in_foreground())) and not _is_undone(Signals.SIGTSTP):
            _raise(number)
            signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)


def exit_like(status: int) -> int:
    """Dies of the signal that ended the command, so that a shell's loop ends on Ctrl-C. Else the status."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
    _raise(-status)
    return 128 - status  # the first process of a container cannot kill itself


class _Bystander:
    """An idle member of our process group with all signals blocked. The kernel does not say whether a signal
    was sent to a process or to its group, but the bystander has it pending only if it was to the group.

    It is `cat` on a pipe, so it ends with us, and `pkill gpuquota` does not look like a signal to the group.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        self._pipe: int | None = None
        self._untold: set[int] = set()  # what earlier ones had pending, and we have yet to handle
        self._summon()

    def was_sent(self, number: int) -> bool:
        was_sent = number in self._untold
        if self._pid is not None:
            time.sleep(_SWEEP_SECONDS)
            if number in self._pending(self._pid):
                was_sent = True
                self._replace(self._pid)  # a pending signal cannot be cleared from outside
        self._untold &= signal.sigpending() - {number}
        return was_sent

    def note_end(self, pid: int) -> None:
        if pid == self._pid:
            self._pid = None

    def dismiss(self) -> None:
        self._end(self._pid, self._pipe)
        self._pid = self._pipe = None

    def _replace(self, pid: int) -> None:
        """The new one comes first, so that no signal falls between the two."""
        pipe, self._pid = self._pipe, None
        self._summon()
        self._untold |= self._pending(pid)
        self._end(pid, pipe)

    @staticmethod
    def _end(pid: int | None, pipe: int | None) -> None:
        if pid is not None:
            os.kill(pid, Signals.SIGKILL)
            os.waitpid(pid, 0)
        if pipe is not None:
            os.close(pipe)

    def _summon(self) -> None:
        read_end, self._pipe = os.pipe()
        actions = [(os.POSIX_SPAWN_DUP2, read_end, 0)]
        actions_to_silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        with contextlib.suppress(OSError):  # without it, only a terminal's signals are told apart
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=[*actions, *actions_to_silence])
        os.close(read_end)

    @staticmethod
    def _pending(pid: int) -> set[int]:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
            for line in status:
                if line.startswith(b"ShdPnd:"):
                    mask = int(line.split()[1], 16)
                    return {number for number in _WATCHED if mask >> (number - 1) & 1}
        return set()


def _raise(number: int) -> None:
    if number in _WATCHED:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})


def _is_undone(number: int) -> bool:
    """Stopping and continuing cancel each other, so passing one on late would cancel the later one."""
    pending = signal.sigpending()
    return (
        bool(_STOPS & pending)
        if number == Signals.SIGCONT
        else number in _STOPS and Signals.SIGCONT in pending
    )


def _is_in_foreground() -> bool:
    for fd in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(fd) == os.getpgrp()
    return False
