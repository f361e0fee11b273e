"""A real process that makes CUDA calls on command.

job = box.puppet(limit="4GiB")        # has a context, unless context=False
pointer = job.alloc(GiB)              # any function of puppet_main.py
job.send("try_alloc", GiB); ...; job.receive()     # a call that is expected to wait
job.execute("def twice(n): return 2 * n"); job.twice(2)
"""

import contextlib
import functools
import os
import pickle
import select
import signal
import socket
import struct
import textwrap
from pathlib import Path

import psutil

from support import wait_until

PROGRAM = str(Path(__file__).with_name("puppet_main.py"))
PATIENCE_SECONDS = 90


class PuppetError(AssertionError):
    """The call raised in the puppet, or the puppet died."""


class Puppet:
    def __init__(self, box, start):
        """`start(address)` starts the process, and returns the `Process` whose output it shares."""
        self._box = box
        self._link = None
        with socket.socket(socket.AF_UNIX) as self._listener:
            address = box.socket_path()
            self._listener.bind(address)
            os.chmod(address, 0o777)
            self._listener.listen()
            self.process = start(address)
            wait_until(self._connected_or_dead, "the puppet connects", PATIENCE_SECONDS)
            self._link, _ = self._listener.accept()
        credentials = self._link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid = struct.unpack("3i", credentials)[0]
        self._link.settimeout(PATIENCE_SECONDS)
        self._answers = self._link.makefile("rb")
        if self.pid == os.getpid():  # an old gVisor names the asker
            self.execute("from os import getpid")
            self.pid = self.getpid()
        self._identity = psutil.Process(self.pid)  # refuses to signal a reused pid
        box.on_close(self.kill)

    def _connected_or_dead(self):
        if select.select([self._listener], [], [], 0.05)[0]:
            return True
        if self.process.poll():
            raise PuppetError(f"the puppet exited with {self.process.returncode}: {self.stderr}")
        return False

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._ask, name)

    def _ask(self, name, /, *args, **names):
        self.send(name, *args, **names)
        return self.receive()

    def execute(self, source, **names):
        self._ask("execute", textwrap.dedent(source), **names)

    def send(self, name, /, *args, **names):
        self._link.sendall(pickle.dumps((name, args, names)))

    def answered(self, within_seconds=0):
        """Whether `receive` would return at once."""
        return bool(select.select([self._link], [], [], within_seconds)[0])

    def receive(self):
        try:
            succeeded, value = pickle.load(self._answers)
        except (EOFError, OSError) as error:
            raise PuppetError(f"no answer from the puppet ({error!r}): {self.stderr}") from None
        if not succeeded:
            raise PuppetError(value + self.stderr)
        return value

    def child(self, how="spawn", *, context=True, **variables):
        """A puppet that this one starts, by "spawn" or "fork". Variables as in `Box.env`."""

        def start(address):
            self._ask("_start_child", address, how, self._box.variables(**variables))
            return self.process

        child = Puppet(self._box, start)
        if context:
            child.open_context()
        return child

    @property
    def stderr(self):
        """All that it, its parent and its children have written so far."""
        return self.process.stderr_text

    def signal(self, number):
        self._identity.send_signal(number)

    def alive(self):
        try:
            return self._identity.is_running() and self._identity.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def exit(self):
        """Lets it end as a program normally does."""
        self._answers.close()
        self._link.close()
        wait_until(lambda: not self.alive(), "the puppet ends")

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.signal(signal.SIGKILL)
        self.exit()
