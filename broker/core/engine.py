"""The control loop's core: events go to the rules, and each instruction to the part that carries it out.

Everything here runs on one thread, and waits only for a store that is prompt. Whatever can hang (NVML, the
driver, /proc, the user database, files) is done in a thread or a child, and comes back as an event.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeVar

from gpuquota.broker.core.store import Store
from gpuquota.broker.host import faults
from gpuquota.quota.rules import inputs, instructions
from gpuquota.quota.rules.machine import Rules
from gpuquota.quota.rules.recovery import Recovery, apology

T = TypeVar("T", bound=instructions.Instruction)

_log = logging.getLogger(__name__)


class Engine:
    def __init__(self, rules: Rules, store: Store) -> None:
        self.rules = rules
        self.store = store
        self._loop = asyncio.get_running_loop()
        self._handlers: defaultdict[type, list[Callable[[Any], object]]] = defaultdict(list)
        self._events: deque[inputs.Input] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._stopped = False
        # Ending the broker on a fault would let one bad request, sent again, end each of its successors.
        self._recovery = Recovery(rules)
        self.on(instructions.Report, _log_report)

    def on(self, kind: type[T], handler: Callable[[T], object]) -> None:
        """Handlers of one kind are called in the order in which they were added."""
        self._handlers[kind].append(handler)

    def feed(self, event: inputs.Input) -> None:
        """An event that a handler raises waits until the current one's instructions are all done."""
        if self._stopped:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return
        try:
            while self._events:
                for todo in self._recovery.handle(self._events[0], time.monotonic()):
                    self._carry_out(todo)
                self._events.popleft()
        finally:
            self._events.clear()
        self._set_timer()

    def stop(self) -> None:
        """The connections that close as the broker leaves must not change what the next one finds."""
        self._stopped = True

    def _carry_out(self, todo: list[instructions.Instruction]) -> None:
        if changes := [step for step in todo if isinstance(step, instructions.Store | instructions.Archive)]:
            try:
                self.store.save(changes)
            except Exception as error:  # as with a full disk, jobs are served on
                faults.explain(error)
        for step in todo:
            for answer in self._obey(step):
                self._obey(answer)

    def _obey(self, step: instructions.Instruction) -> list[instructions.Instruction]:
        """Returns the answers that are owed because a handler failed."""
        owed: list[instructions.Instruction] = []
        for handler in self._handlers[type(step)]:
            try:
                handler(step)
            except Exception as error:
                owed += filter(None, [apology(step, faults.explain(error))])
        return owed

    def _set_timer(self) -> None:
        deadline = self._recovery.deadline
        if deadline is not None and (self._timer is None or deadline < self._timer.when()):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.feed(inputs.Tick())


def _log_report(step: instructions.Report) -> None:
    faults.explain(step.error)
    for line in step.lines:
        _log.error("%s", line)
