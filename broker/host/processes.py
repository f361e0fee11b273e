"""Who a process is, when it ends, and how to signal it and no other.

A pid may be reused, so a process is a pid with its start time. A pidfd makes both the notice of its
end and a signal free of races; where the kernel or sandbox has none, the start time is polled.
"""

import asyncio
import contextlib
import functools
import os
import re
import select
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from gpuquota.broker.host import linux
from gpuquota.quota import claims
from gpuquota.quota.folder import CLAIMS_NAME, SYSTEM_FOLDER
from gpuquota.quota.rules.inputs import Lingering, Process
from gpuquota.quota.tree import mark_of

POLL_SECONDS = 0.2
_MAX_ANCESTORS = 256
_MAX_COMMAND_BYTES = 4096
_MAX_ENVIRONMENT_BYTES = 2 << 20
_EXITING, _FORKED, _KERNEL_THREAD = 0x4, 0x40, 0x200000  # PF_EXITING, PF_FORKNOEXEC and PF_KTHREAD
_SHIM_THREAD = b"gpuquota-link\n"
# In many images /var/run is a link to /run, and in a few the reverse.
_CLAIM_MOUNT = re.compile(rf"/{CLAIMS_NAME}/([^/ ]+)(?://deleted)? (?:/var)?{SYSTEM_FOLDER} ")


class _Stat(NamedTuple):
    parent: int
    group: int
    started: int  # 0 if hidden from us
    ended: bool
    name: bytes = b""
    is_fork: bool = False  # it has not become another program since
    is_exiting: bool = False
    wait_status: int = 0  # of a zombie. 0 for another user's, unless the broker is root


def _stat(pid: int) -> _Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(4096).rpartition(b")")
        fields = tail.split()
        # A process whose first thread has left looks like a zombie, but has more than one thread.
        ended = fields[0] in b"ZX" and int(fields[17]) <= 1
        is_fork = int(fields[6]) & (_FORKED | _KERNEL_THREAD) == _FORKED
        who = int(fields[1]), int(fields[2]), int(fields[19]), ended, head.partition(b"(")[2], is_fork
        return _Stat(*who, bool(int(fields[6]) & _EXITING), int(fields[49]) if fields[49:] else 0)
    except (OSError, IndexError):
        pass
    try:
        os.kill(pid, 0)
    except PermissionError:  # another user's, and /proc is mounted with hidepid
        return _Stat(0, 0, 0, False)
    except (OSError, OverflowError):
        pass
    return None


def find(pid: int) -> Process | None:
    stat = _stat(pid) if pid > 0 else None
    return None if stat is None or stat.ended else Process(pid, stat.started)


def is_alive(process: Process) -> bool:
    return find(process.pid) == process


@functools.lru_cache(maxsize=4096)
def _first_name(process: Process) -> bytes | None:
    """Remembered, so that it is known of a dead process that was watched."""
    stat = _stat(process.pid)
    return stat.name if stat and stat.started == process.started else None


def is_group_alive(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    stats = (_stat(int(name)) for name in os.listdir("/proc") if name.isdigit())  # zombies answer too
    return any(stat and stat.group == group and not stat.ended for stat in stats)


def child_of(parent: Process, pid: int) -> Process | None:
    stat = _stat(pid) if pid > 0 else None
    return Process(pid, stat.started) if stat and stat.parent == parent.pid else None


def ancestors(pid: int) -> tuple[Process, ...]:
    """The parent first."""
    chain: list[Process] = []
    stat = _stat(pid) if pid > 0 else None
    while stat and (pid := stat.parent) > 0 and len(chain) < _MAX_ANCESTORS and (stat := _stat(pid)):
        chain.append(Process(pid, stat.started))
    return tuple(chain)


def _status(pid: int, key: bytes) -> list[int]:
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/status", "rb") as file:
        for line in file:
            if line.startswith(key):
                return [int(word) for word in line.split()[1:]]
    return []


def uid_of(pid: int) -> int | None:
    """The effective uid, as a socket's credentials give it."""
    uids = _status(pid, b"Uid:")
    return uids[1] if uids else None


def claim_user_of(pid: int) -> int | None:
    """`claims.user_id` of the claim whose folder it has mounted. Any user may read a process's mounts."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
        found = _CLAIM_MOUNT.findall(mounts.read())
        return claims.user_id(found[-1]) if found else None
    return None


def owner_of_thread(thread_id: int) -> int:
    """The pid of a thread's process. A pid is its first thread's id, and comes back as it is."""
    return next(iter(_status(thread_id, b"Tgid:")), thread_id)


def translate_pid(claimed_pid: int, lineage: Sequence[Process]) -> int | None:
    """Our pid for the one of `lineage` (a process, then its ancestors) that calls itself `claimed_pid`."""
    if len(_status(lineage[0].pid, b"NSpid:")) <= 1:
        return claimed_pid
    # A container's pid 1 is never ours: stopping that one's tree would end everything that its user runs.
    outer = (process.pid for process in lineage if process.pid != 1)
    return next((pid for pid in outer if _status(pid, b"NSpid:")[-1:] == [claimed_pid]), None)


def _words(pid: int, name: str, max_bytes: int) -> list[str]:
    """Reads the process's own memory, which can block: not for the control loop."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            text = file.read(max_bytes).decode(errors="replace").rstrip("\0\n")
    except OSError:
        return []
    return text.split("\0") if text else []


def arguments_of(pid: int) -> tuple[str, ...]:
    return tuple(_words(pid, "cmdline", _MAX_COMMAND_BYTES) or _words(pid, "comm", _MAX_COMMAND_BYTES))


def variable_of(pid: int, name: str) -> str | None:
    """As it was at exec. None for another user's process, unless the broker is root."""
    entries = (entry.partition("=") for entry in _words(pid, "environ", _MAX_ENVIRONMENT_BYTES))
    return next((value for key, _, value in entries if key == name), None)


def fork_marks(pid: int) -> tuple[int, ...]:
    """`mark_of` the job of the last forebear that forked under a shim, if there is one."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/limits", "rb") as limits:
        softs = (line.split()[3] for line in limits if line.startswith(b"Max file locks"))
        return tuple(int(soft) for soft in softs if soft.isdigit())
    return ()


def token_marks(pid: int) -> tuple[int, ...]:
    token = variable_of(pid, "GPUQUOTA_JOB")
    return (mark_of(token),) if token else ()


def _carries(pid: int, token: str) -> bool:
    return mark_of(token) in fork_marks(pid) or variable_of(pid, "GPUQUOTA_JOB") == token


def has_shim(pid: int) -> bool:
    """False for another user's process, unless the broker is root."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return any(b"/libgpuquota-cuda" in line for line in maps)
    return False


def has_left_shim(process: Process) -> bool:
    """Whether a process that had a shim runs another program now: exec ends the shim's thread."""
    try:
        threads = os.listdir(f"/proc/{process.pid}/task")
        for thread in threads:
            with open(f"/proc/{process.pid}/task/{thread}/comm", "rb") as name:
                if name.read() == _SHIM_THREAD:
                    return False
    except OSError:
        return False
    stat = _stat(process.pid)
    return stat is not None and stat.started == process.started and not stat.is_exiting


def _ending_signal(process: Process, pidfd: int | None) -> int | None:
    stat = _stat(process.pid)
    status = stat.wait_status if stat and stat.started == process.started else None
    if not status and pidfd is not None:
        status = linux.pidfd_wait_status(pidfd)
    return os.WTERMSIG(status) if status and os.WIFSIGNALED(status) else None


def _stats() -> dict[int, _Stat]:
    return {int(n): stat for n in os.listdir("/proc") if n.isdigit() and (stat := _stat(int(n)))}


def find_heir(dead: Lingering, but: Collection[int]) -> Process | None:
    """A process that may have been forked by the dead one, and so keep its memory on the card."""
    ended_seconds = dead.ended_at + time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
    life = range(dead.process.started, int(ended_seconds * os.sysconf("SC_CLK_TCK")) + 2)
    stats, user_of = _stats(), claim_user_of if claims.is_user_id(dead.uid) else uid_of
    for pid, stat in stats.items():
        if stat.ended or pid in but or pid in (dead.process.pid, os.getpid()):
            continue
        if stat.started in life and user_of(pid) == dead.uid:
            # A fork of a process with no shim has no mark. It has that one's name, and a stranger as parent.
            parent = stats.get(stat.parent)
            is_orphan = stat.is_fork and (parent is None or parent.name != stat.name)
            if (is_orphan and stat.name == _first_name(dead.process)) or _carries(pid, dead.token):
                return Process(pid, stat.started)
    return None


def tree(roots: Iterable[Process], uid: int, token: str | None) -> set[Process]:
    """The user's processes among `roots`, their descendants, and orphans that carry the job's token."""
    stats = _stats()
    children: dict[int, list[int]] = {}
    for pid, stat in stats.items():
        children.setdefault(stat.parent, []).append(pid)
    pending = [root.pid for root in roots if root.pid in stats and stats[root.pid].started == root.started]
    if token:
        pending += [p for p in stats if uid_of(p) == uid and _carries(p, token)]
    seen = {os.getpid()}
    found = set()
    while pending:
        pid = pending.pop()
        if pid not in seen:
            seen.add(pid)
            pending += children.get(pid, [])
            if not stats[pid].ended and uid_of(pid) == uid:
                found.add(Process(pid, stats[pid].started))
    return found


def _open_pidfd(pid: int) -> int | None:
    try:
        return linux.pidfd_open(pid)
    except OSError:
        return None


def send_signal(process: Process, number: int) -> bool:
    """Signals `process` if it still is that process. Raises PermissionError if that is not allowed."""
    pidfd = _open_pidfd(process.pid)
    try:
        if not is_alive(process):  # checked after opening, so that the pidfd is known to be the right one
            return False
        if pidfd is None:
            os.kill(process.pid, number)
        else:
            linux.pidfd_send_signal(pidfd, number)
    except ProcessLookupError:
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return True


class Watcher:
    """Calls `on_end` once for each watched process that ends, with the signal that ended it, if known."""

    def __init__(self, on_end: Callable[[Process, int | None], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_end = on_end
        self._watched: dict[Process, int | None] = {}
        self._by_pidfd: dict[int, Process] = {}
        self._polled: set[Process] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._ended_pidfds = select.epoll()
        self._loop.add_reader(self._ended_pidfds.fileno(), self.catch_up)

    def watch(self, process: Process) -> None:
        if process in self._watched:
            return
        _first_name(process)
        pidfd = _open_pidfd(process.pid)
        if pidfd is not None and is_alive(process):
            self._watched[process], self._by_pidfd[pidfd] = pidfd, process
            self._ended_pidfds.register(pidfd, select.EPOLLIN)
            return
        if pidfd is not None:
            os.close(pidfd)
        self._watched[process] = None
        self._polled.add(process)
        self._loop.call_soon(self._check, process)
        self._timer = self._timer or self._loop.call_later(POLL_SECONDS, self._poll)

    def catch_up(self) -> None:
        """Reports the ends that are known by now, so that no request is judged against the dead."""
        for pidfd, _ in self._ended_pidfds.poll(0, 256):
            self._ended(self._by_pidfd[pidfd])

    def expect_end(self, process: Process) -> None:
        """Its socket has closed, which happens a little before a process ends."""
        if process in self._polled:
            for seconds in (0.002, 0.02, 0.1, 0.5):
                self._loop.call_later(seconds, self._check, process)

    def _check(self, process: Process) -> None:
        if process in self._polled and not is_alive(process):
            self._ended(process)

    def _poll(self) -> None:
        seconds = max(POLL_SECONDS, len(self._polled) / 100)  # a look costs about 30 microseconds
        self._timer = self._loop.call_later(seconds, self._poll) if self._polled else None
        for process in list(self._polled):
            self._check(process)

    def _ended(self, process: Process) -> None:
        self._polled.discard(process)
        pidfd = self._watched.pop(process)
        number = _ending_signal(process, pidfd)
        if pidfd is not None:
            self._ended_pidfds.unregister(pidfd)
            del self._by_pidfd[pidfd]
            os.close(pidfd)
        self._on_end(process, number)
