"""The pool self-test, which a new holder runs before its first CUDA call.

NVIDIA does not document what becomes of a shared pool when one side dies or forks, so this tries it,
with the holder's own code on both sides, each in a forked child. It needs room for two contexts and
one slab.
"""

import contextlib
import os
import signal
import socket
import time
import traceback

import msgspec
from setproctitle import setproctitle

from gpuquota.broker.cards.card import Card, find_cards
from gpuquota.broker.host.linux import end_with_parent
from gpuquota.broker.pools import orders
from gpuquota.broker.pools.holder import Holder
from gpuquota.quota.errors import Error

RETURN_SECONDS = 1.5
_PATTERN_BYTES = 64
_SLAB = 1
_UNMISTAKABLE_BYTES = 1 << 30


class Failed(Exception):
    def __init__(self, reason: str, *, certain: bool = True) -> None:
        super().__init__(reason)
        self.certain = certain


class Side:
    """An exporter or an importer, in a process of its own."""

    def __init__(self, role: str) -> None:
        self.role = role
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._channel.close()
                setproctitle("gpuquota-self-test")
                end_with_parent()
                Holder(theirs, run).serve()
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        self._alive = True

    def ask(self, order: orders.Order, fd: int = -1) -> tuple[bytes, int]:
        with contextlib.suppress(ConnectionError):
            orders.send(self._channel, order, fd)
        data, fd = orders.receive(self._channel)
        if not data:
            raise Failed(f"the {self.role} crashed at {type(order).__name__.lower()}")
        answer = msgspec.msgpack.decode(data, type=orders.Answer)
        if answer.error:
            certain = not answer.out_of_memory and not isinstance(order, orders.OpenContext)
            raise Failed(f"in the {self.role}, {answer.error}", certain=certain)
        return answer.data, fd

    def kill(self) -> None:
        if self._alive:
            self._alive = False
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self._channel.close()


class SelfTest:
    def __init__(self, card: Card, slab_bytes: int) -> None:
        self._card = card
        self._slab_bytes = slab_bytes
        self._sides: list[Side] = []
        self._pattern = b""
        self._before_bytes = 0
        self._sides_are_listed = False  # in a container, NVML may list them under other pids

    def run(self) -> orders.Verdict:
        try:
            return self._run()
        except Failed as failure:
            return orders.Verdict(str(failure), failure.certain, self._slab_bytes)
        finally:
            for side in self._sides:
                side.kill()

    def _run(self) -> orders.Verdict:
        empty_bytes = self._held_bytes()
        exporter, importer = self._start("exporter"), self._start("importer")
        context_bytes = self._figure(exporter)
        self._sides_are_listed = context_bytes is not None
        # A killed side's context returns too, and must not pass for the slab.
        side_bytes = context_bytes or max(0, self._held_bytes() - empty_bytes) // 2

        self._share(exporter, importer)
        charges_importer = self._is_charged(importer, context_bytes)
        importer.ask(orders.Fork())
        importer.ask(orders.Destroy(_SLAB))
        self._check(exporter, "after the importer let go")
        self._expect_return(exporter, "while the importer had a forked child")

        self._share(exporter, importer)
        importer.kill()
        self._check(exporter, "after the importer was killed")
        self._expect_return(exporter, "after its importer was killed", side_bytes)

        importer = self._start("importer")
        self._share(exporter, importer)
        exporter.kill()
        self._check(importer, "after the exporter was killed")
        charges_survivor = self._is_charged(importer, context_bytes)
        self._expect_return(importer, "after its exporter was killed", side_bytes)
        return orders.Verdict(None, True, self._slab_bytes, context_bytes, charges_importer, charges_survivor)

    def _start(self, role: str) -> Side:
        side = Side(role)
        self._sides.append(side)
        side.ask(orders.OpenContext())
        return side

    def _share(self, exporter: Side, importer: Side) -> None:
        self._before_bytes = self._held_bytes()
        blob, fd = exporter.ask(orders.Export(_SLAB, self._slab_bytes))
        try:
            importer.ask(orders.Import(_SLAB, blob), fd)
        finally:
            os.close(fd)
        self._pattern = bytes(_PATTERN_BYTES)
        self._check(importer, "when it was new")
        self._pattern = os.urandom(_PATTERN_BYTES)
        for offset in self._ends():
            importer.ask(orders.Write(_SLAB, offset, self._pattern))
        self._check(exporter, "after the importer wrote to it")

    def _ends(self) -> tuple[int, int]:
        return 0, self._slab_bytes - _PATTERN_BYTES

    def _check(self, side: Side, when: str) -> None:
        for offset in self._ends():
            if side.ask(orders.Read(_SLAB, offset, _PATTERN_BYTES))[0] != self._pattern:
                raise Failed(f"the {side.role} read wrong bytes from a slab {when}")

    def _expect_return(self, last: Side, when: str, freed_bytes: int = 0) -> None:
        last.ask(orders.Destroy(_SLAB))
        deadline = time.monotonic() + RETURN_SECONDS
        while self._held_bytes() + freed_bytes - self._before_bytes > self._slab_bytes // 2:
            if time.monotonic() > deadline:
                # New memory that NVML gives to no process looks the same, such as a desktop's.
                failure = f"a slab's memory did not return to the card {when}"
                raise Failed(
                    failure, certain=self._sides_are_listed and self._slab_bytes >= _UNMISTAKABLE_BYTES
                )
            time.sleep(0.02)

    def _held_bytes(self) -> int:
        """The card's use, less that of processes that are known to be others, which come and go meanwhile."""
        reading = self._card.read()
        ours = {side.pid for side in self._sides}
        listed = (reading.processes or {}) if self._sides_are_listed else {}
        others = sum(used or 0 for pid, used in listed.items() if pid not in ours)
        return reading.total_bytes - reading.free_bytes - others

    def _figure(self, side: Side) -> int | None:
        return (self._card.read().processes or {}).get(side.pid)

    def _is_charged(self, side: Side, context_bytes: int | None) -> bool | None:
        figure = self._figure(side)
        if figure is None or context_bytes is None:
            return None
        return figure - context_bytes > self._slab_bytes // 2


def run(uuid: str, slab_bytes: int) -> orders.Verdict:
    try:
        card = next(card for card in find_cards()[1] if card.uuid == uuid)
        return SelfTest(card, slab_bytes).run()
    except (Error, StopIteration) as error:
        return orders.Verdict(f"the card could not be read: {error}", certain=False)
