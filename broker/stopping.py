"""Ends a job's whole process tree: SIGTERM, a grace period, SIGKILL.

As a program, it carries out the orders on its stdin for a caller whose processes the broker may not signal.
"""

import asyncio
import logging
import signal
import sys
import time
from collections.abc import Iterable

import msgspec

from gpuquota.broker.host import processes
from gpuquota.broker.host.background import in_thread
from gpuquota.quota.rules.inputs import Process
from gpuquota.quota.rules.instructions import Terminate

_MAX_ROUNDS = 20
_CAP_KILL = 5

_log = logging.getLogger(__name__)


def may_signal_everyone() -> bool:
    with open("/proc/self/status", "rb") as status:
        return any(line.startswith(b"CapEff:") and int(line[7:], 16) >> _CAP_KILL & 1 for line in status)


async def terminate(order: Terminate) -> None:
    tree = await _find(order, order.processes)
    if order.delay_seconds:
        await asyncio.sleep(order.delay_seconds)
        tree = await _find(order, tree)
    deadline = time.monotonic() + order.grace_seconds
    _signal(tree, signal.SIGTERM)
    _signal(tree, signal.SIGCONT)  # a stopped process cannot act on SIGTERM
    pause_seconds = 0.05
    while tree and (left_seconds := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(pause_seconds, left_seconds))
        pause_seconds = min(2 * pause_seconds, 1.0)
        tree = await _find(order, tree)  # children are followed while their parents still lead to them
    await in_thread(lambda: _kill(order, tree))


def _kill(order: Terminate, tree: set[Process]) -> None:
    # Frozen first, so that none can fork a child and die between our look and our signal.
    frozen: set[Process] = set()
    try:
        for _ in range(_MAX_ROUNDS):
            if not (fresh := tree - frozen):
                break
            frozen |= fresh
            _signal(fresh, signal.SIGSTOP)
            tree = _tree(order, frozen)
    finally:
        _signal(frozen | tree, signal.SIGKILL)


def _tree(order: Terminate, roots: Iterable[Process]) -> set[Process]:
    return processes.tree(roots, order.uid, order.token) - set(order.spare)


def _find(order: Terminate, roots: Iterable[Process]) -> asyncio.Future[set[Process]]:
    return in_thread(lambda: _tree(order, roots))


def _signal(targets: Iterable[Process], number: signal.Signals) -> None:
    for process in targets:
        try:
            processes.send_signal(process, number)
        except PermissionError:
            if number == signal.SIGTERM:
                _log.warning("process %d cannot be stopped: the broker lacks CAP_KILL", process.pid)


async def _main() -> None:
    await asyncio.gather(*(terminate(msgspec.json.decode(line, type=Terminate)) for line in sys.stdin.buffer))


if __name__ == "__main__":
    asyncio.run(_main())
