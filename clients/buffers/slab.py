"""The free ranges of one slab. A range may be reused before the work that last used it has finished, so it
carries the events that mark that work, and its next user waits for them."""

import bisect
from dataclasses import dataclass, field

from gpuquota.clients.buffers.account import Receipt
from gpuquota.clients.buffers.driver import Event, Release


@dataclass(order=True)
class _Range:
    start: int
    end: int
    events: list[Event] = field(compare=False, default_factory=list)


class Slab:
    def __init__(self, address: int, receipt: Receipt, context: int, release: Release) -> None:
        self.address = address
        self.size_bytes = self.free_bytes = receipt.size_bytes
        self.receipt = receipt
        self.context = context  # where it was mapped
        self.release = release
        self._ranges = [_Range(address, address + receipt.size_bytes)]

    @property
    def is_empty(self) -> bool:
        return self.free_bytes == self.size_bytes

    def take(self, size_bytes: int) -> tuple[int, list[Event]] | None:
        """The address of the first range that fits, and what its user must wait for."""
        for index, found in enumerate(self._ranges):
            if found.end - found.start >= size_bytes:
                address = found.start
                found.start += size_bytes
                if found.start == found.end:
                    del self._ranges[index]
                self.free_bytes -= size_bytes
                found.events = _unfinished(found.events)
                return address, list(found.events)
        return None

    def give(self, address: int, size_bytes: int, events: list[Event]) -> None:
        self.free_bytes += size_bytes
        freed = _Range(address, address + size_bytes, list(events))
        index = bisect.bisect(self._ranges, freed)
        if index < len(self._ranges) and self._ranges[index].start == freed.end:
            after = self._ranges.pop(index)
            freed.end = after.end
            freed.events += after.events
        if index > 0 and self._ranges[index - 1].end == freed.start:
            index -= 1
            before = self._ranges.pop(index)
            freed.start = before.start
            freed.events += before.events
        freed.events = _unfinished(freed.events)
        self._ranges.insert(index, freed)

    def unfinished(self) -> list[Event]:
        return [event for each in self._ranges for event in _unfinished(each.events)]


def _unfinished(events: list[Event]) -> list[Event]:
    return [event for event in dict.fromkeys(events) if not event.is_done()]
