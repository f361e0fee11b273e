"""The broker's socket folder: its modes, its lock and its listening sockets.

Binding over a live socket succeeds silently, so `broker.lock` decides who serves. Brokers that are
starting take turns by `start.lock`, so that `gpuquota serve` can take over from a broker that a job
started without the job starting yet another in between.

Racing starters import this and little else, so that losing the race is cheap.
"""

import contextlib
import fcntl
import grp
import os
import socket
import stat
import time
from collections.abc import Iterator, Set

from gpuquota import sockets
from gpuquota.broker.host.credentials import credentials_of, kernel_names_peers
from gpuquota.quota import wire
from gpuquota.quota.errors import Error, InvalidValue, NotPermitted
from gpuquota.quota.folder import (
    CARDS_NAME,
    CONTROL_SOCKET_NAME,
    LOCK_NAME,
    SUCCESSOR_NAME,
    Folder,
    choose_folder,
)
from gpuquota.quota.text import printable, quoted

START_LOCK_NAME = "start.lock"
SELF_STARTED_NAME = "self-started"  # holds the pid of a broker that a job started
TURN_SECONDS = 60.0


def find_group(name: str) -> int:
    try:
        group = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, ValueError, OverflowError):
        raise InvalidValue(f"there is no Unix group {quoted(name)}. List yours with: id -Gn") from None
    if os.geteuid() != 0 and group.gr_gid not in (os.getegid(), *os.getgroups()):
        raise NotPermitted(f"you are not in the Unix group {quoted(name)}. List yours with: id -Gn")
    return group.gr_gid


def _wait_for_lock(fd: int, seconds: float) -> bool:
    deadline, pause_seconds = time.monotonic() + seconds, 0.002
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause_seconds)
        pause_seconds = min(2 * pause_seconds, 0.05)


class SocketFolder:
    def __init__(self, gid: int | None = None, path: str | None = None) -> None:
        chosen = choose_folder({"GPUQUOTA_DIR": path} if path else os.environ, os.geteuid(), os.path.exists)
        self.path = os.path.abspath(chosen.path)
        self.choice = Folder(self.path, chosen.kind)
        self.gid = gid
        self.left_to: int | None = None  # the process that the broker before this one stepped aside for
        self.started_for: frozenset[str] = frozenset()  # the cards of the job that found no broker for them
        self.is_widened = False  # the broker before this one had only some of those
        self._lock_fd: int | None = None
        self._made: dict[str, tuple[int, int]] = {}  # our files, by device and inode

    def prepare(self) -> None:
        """Makes the folder if need be, and refuses one that cannot be trusted."""
        if self.gid is not None and not kernel_names_peers():
            raise NotPermitted(
                "this sandbox does not tell a broker which user connects, so it cannot serve a group.\n"
                "Leave out --group, or use a newer sandbox."
            )
        try:
            if not os.path.lexists(self.path):
                os.makedirs(self.path, 0o700, exist_ok=True)
                if self.choice.kind == "system":
                    os.chmod(self.path, 0o755)
            found = os.lstat(self.path) if self.choice.kind == "own" else os.stat(self.path)
            ours = found.st_uid == os.geteuid()
            if not stat.S_ISDIR(found.st_mode) or (self.choice.kind == "own" and not ours):
                what = "belongs to another user" if stat.S_ISDIR(found.st_mode) else "is not a plain folder"
                raise NotPermitted(f"{printable(self.path)} {what}.\nName another with GPUQUOTA_DIR.")
            if self.gid is not None and ours:
                os.chown(self.path, -1, self.gid)
                os.chmod(self.path, stat.S_IMODE(found.st_mode) & 0o705 | 0o050)
            elif self.choice.kind == "own":
                os.chmod(self.path, 0o700)
        except OSError as error:
            raise self._unusable(error) from None

    def is_open_to_tampering(self) -> bool:
        mode = os.stat(self.path).st_mode
        return bool(mode & stat.S_IWOTH and not mode & stat.S_ISVTX)

    @contextlib.contextmanager
    def turn_to_start(self) -> Iterator[None]:
        fd = self._open(START_LOCK_NAME)
        try:
            if not _wait_for_lock(fd, TURN_SECONDS):
                raise Error(f"another broker has been starting in {printable(self.path)} for a minute")
            yield
        finally:
            os.close(fd)

    def server_pid(self) -> int | None:
        """Of the broker that listens here, if any. 0 if the kernel cannot name it."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            probe.setblocking(False)
            try:
                with sockets.address(self.path, wire.SOCKET_NAME) as address:
                    probe.connect(address)
            except OSError as error:
                return 0 if isinstance(error, BlockingIOError) else None  # its backlog is full
            return credentials_of(probe).or_claimed(self.read_pid(LOCK_NAME) or 0).pid

    def lock(self, seconds: float, *, self_started: bool) -> bool:
        fd = self._open(LOCK_NAME)
        if not _wait_for_lock(fd, seconds):
            os.close(fd)
            return False
        if self._lock_fd is not None:
            os.close(self._lock_fd)
        self._lock_fd = fd
        self._remember(LOCK_NAME)
        pid = b"%d\n" % os.getpid()
        with contextlib.suppress(OSError):  # the lock holds on a full disk too
            os.pwrite(fd, pid, 0)
            os.ftruncate(fd, len(pid))
        self.left_to = self.successor()
        for name in (SELF_STARTED_NAME, SUCCESSOR_NAME):
            with contextlib.suppress(OSError):
                os.unlink(self._in(name))
        if self_started:
            with contextlib.suppress(OSError), open(self._open(SELF_STARTED_NAME), "wb") as marker:
                marker.write(pid)
        return True

    def leave_to(self, pid: int) -> None:
        """Names the process that is to start the next broker. A link can be made under any `ulimit -f`."""
        with contextlib.suppress(OSError):
            os.symlink(str(pid), self._in(SUCCESSOR_NAME))

    def name_cards(self, uuids: Set[str]) -> None:
        """Before listening. A broker that serves other users is for all who come: they can start no other."""
        with contextlib.suppress(OSError):
            os.unlink(self._in(CARDS_NAME))
        if uuids and self.gid is None and self.choice.kind != "system":
            with contextlib.suppress(OSError):
                os.symlink(",".join(sorted(uuids)), self._in(CARDS_NAME))
                self._remember(CARDS_NAME)

    def successor(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            pid = int(os.readlink(self._in(SUCCESSOR_NAME)))
            return pid if os.path.exists(f"/proc/{pid}") else None
        return None

    def read_pid(self, name: str) -> int | None:
        with contextlib.suppress(OSError, ValueError), open(self._in(name), "rb") as file:
            return int(file.read(32))
        return None

    def listen(self, name: str, kind: int) -> socket.socket:
        """Whoever may enter the folder may connect, or with a group only its members."""
        listener = socket.socket(socket.AF_UNIX, kind)
        try:
            entry = (found := os.stat(self.path)).st_mode
            mode = 0o600 | (0o060 if entry & stat.S_IXGRP else 0) | (0o006 if entry & stat.S_IXOTH else 0)
            # The socket appears under its name only when it listens and has its mode.
            draft = f".{name[:1]}"
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._in(draft))
            with sockets.address(self.path, draft) as address:
                listener.bind(address)
            if self.gid is not None:
                os.chown(self._in(draft), -1, self.gid)
            elif entry & stat.S_IXGRP:  # a job may start the successor of a broker that served a group
                with contextlib.suppress(OSError):
                    os.chown(self._in(draft), -1, found.st_gid)
            mode = mode if self.gid is None else 0o660
            os.chmod(self._in(draft), mode if kernel_names_peers() else 0o600)
            listener.listen(4096)
            listener.setblocking(False)
            os.rename(self._in(draft), self._in(name))
            self._remember(name)
        except OSError as error:
            listener.close()
            raise self._unusable(error) from None
        return listener

    def missing(self) -> set[str]:
        """The files that we made and that have been removed or replaced since."""
        return {name for name, identity in self._made.items() if self._identity(name) != identity}

    def leave(self) -> None:
        """The lock file stays: removing it would let two later brokers lock different files."""
        missing = self.missing()
        if LOCK_NAME in self._made and LOCK_NAME not in missing:
            for name in {wire.SOCKET_NAME, CONTROL_SOCKET_NAME, SELF_STARTED_NAME} - missing:
                with contextlib.suppress(OSError):
                    os.unlink(self._in(name))
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _in(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _open(self, name: str) -> int:
        try:  # private, since anyone who can read a file can lock it
            return os.open(self._in(name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise self._unusable(error) from None

    def _identity(self, name: str) -> tuple[int, int]:
        try:
            found = os.lstat(self._in(name))
        except OSError:
            return 0, 0
        return found.st_dev, found.st_ino

    def _remember(self, name: str) -> None:
        self._made[name] = self._identity(name)

    def _unusable(self, error: OSError) -> Error:
        if isinstance(error, PermissionError) and (pid := self.server_pid()):  # a colleague's
            return Error(f"a broker already serves {printable(self.path)} (pid {pid})")
        return Error(
            f"a broker cannot use the folder {printable(self.path)}: {error.strerror}.\n"
            "Name another with GPUQUOTA_DIR."
        )
