"""Finds the broker's folder, connects to its sockets, and starts the user's own broker."""

import contextlib
import functools
import os
import socket
import stat
import sys
import time

from gpuquota import annexes, sockets
from gpuquota.clients.children import START_SECONDS, NotStarted, start_detached
from gpuquota.quota.errors import BrokerUnavailable, Error, NotPermitted
from gpuquota.quota.folder import SHIM_SOCKET_NAME, SUCCESSOR_NAME, choose_folder
from gpuquota.quota.text import printable

_MAX_STARTS = 20


class BrokerLost(BrokerUnavailable):
    """Nobody listens, or the connection has ended. Unlike a silence, this is worth another try."""


class Silence(BrokerUnavailable):
    """A broker is there, and has not answered in time."""


class CannotStart(BrokerUnavailable):
    """The user's own broker was started, and failed."""


def tell_user(message: str) -> None:
    """A closed stderr is no reason to stop waiting."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{message}\n")
        sys.stderr.flush()


def warn(texts: list[str]) -> None:
    for text in texts:
        tell_user(f"gpuquota: warning: {printable(text)}")


class Rendezvous:
    """The folder that the environment named when this was made, or `path`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        environ = os.environ if path is None else {"GPUQUOTA_DIR": os.fspath(path)}
        folder = choose_folder(environ, os.geteuid(), os.path.exists)
        self.path = os.path.abspath(folder.path)
        self.kind = folder.kind
        self.is_named = bool(environ.get("GPUQUOTA_DIR"))
        self.needed_cards: list[str] = []  # a broker that lacks any of them will not do
        self._served = self.path  # or the annex in which the broker was last found

    def connect(self, *, start: bool, timeout: float) -> socket.socket:
        """A connection to the broker's SEQPACKET socket. With `start`, to a new broker if need be."""
        deadline = time.monotonic() + START_SECONDS
        for _ in range(_MAX_STARTS):  # the broker that was found or started may be replaced at any moment
            try:
                return self._connect(timeout)
            except BrokerLost:
                if not ((start or self._is_left_to_us()) and self.is_own()) or time.monotonic() >= deadline:
                    raise
            self._start_broker()
        return self._connect(timeout)

    def is_own(self) -> bool:
        """Whether this user may start a broker here."""
        try:
            return self.kind != "system" and os.stat(self.path).st_uid == os.geteuid()
        except OSError:
            return self.kind == "own"

    def others(self) -> list[str]:
        """The annexes that have a broker, but for the one that was found for this process."""
        return sorted(annexes.served(self.path).keys() - {self._served})

    def address(self, name: str) -> contextlib.AbstractContextManager[str]:
        return sockets.address(self._served, name)

    def silence(self, seconds: float) -> Silence:
        return Silence(
            f"the broker in {printable(self._served)} did not answer within {seconds:g}s. "
            "See whether its process is stopped or hung, and restart it"
        )

    def loss(self) -> BrokerLost:
        return BrokerLost(f"the broker in {printable(self._served)} has gone away. {self._cure()}")

    def _connect(self, timeout: float) -> socket.socket:
        self._check_owner()
        has_annexes = annexes.any_in(self.path) and self.is_own()
        annex = annexes.find(self.path, self._cards) if has_annexes and self._cards else None
        folder = annex or self.path
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.settimeout(timeout)
            with sockets.address(folder, SHIM_SOCKET_NAME) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise self._explain(error) from None
        # Only now, since a broker names its cards before it listens.
        if annexes.lacks(folder, self.needed_cards) and self.is_own():
            connection.close()
            raise BrokerLost(f"the broker in {printable(folder)} cannot open this job's GPUs")
        self._served = folder
        return connection

    @functools.cached_property
    def _cards(self) -> list[str]:
        """All that this process can open, or none if its driver does not say."""
        from gpuquota.clients.api import numbering

        return self.needed_cards or numbering.survey()[0] or []

    def _explain(self, error: OSError) -> Error:
        shown = printable(self.path)
        if isinstance(error, PermissionError):
            return NotPermitted(
                f"you may not use the broker in {shown}. Ask its owner to let you in (gpuquota serve --group)"
            )
        if self.kind == "named" and not os.path.isdir(self.path):
            return BrokerLost(f"no broker can be reached: GPUQUOTA_DIR names {shown}, which is not a folder")
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return BrokerLost(f"no broker is running in {shown}. {self._cure()}")
        return BrokerLost(f"the broker in {shown} cannot be reached: {error.strerror or error}")

    def _is_left_to_us(self) -> bool:
        """Whether the last broker stepped aside for this process to start the next."""
        with contextlib.suppress(OSError):
            return os.readlink(os.path.join(self.path, SUCCESSOR_NAME)) == str(os.getpid())
        return False

    def _cure(self) -> str:
        who = "Start one" if self.is_own() else "Ask the folder's owner to start one"
        return f"{who} with: gpuquota serve"

    def _check_owner(self) -> None:
        """Anyone can make a name in /tmp first, and would then be this user's broker."""
        if self.kind != "own":
            return
        try:
            found = os.lstat(self.path)
        except FileNotFoundError:
            return
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise BrokerUnavailable(
                f"{self.path} should be your own folder, but is another user's or no folder at all. "
                "Have it removed, or name another with GPUQUOTA_DIR"
            )

    def _start_broker(self) -> None:
        has_choice = annexes.any_in(self.path) or annexes.lacks(self.path, self.needed_cards)
        cards = [",".join(self._cards)] if has_choice and self._cards else []
        command = [sys.executable, "-P", "-m", "gpuquota.broker", "--detach", *cards]
        try:
            # With no folder named, the broker makes and checks the user's own.
            start_detached(command, None if self.kind == "own" else self.path)
        except NotStarted as error:
            cause = error.said.removeprefix("gpuquota: ")
            raise CannotStart(cause or f"the broker could not be started: {error}") from None
