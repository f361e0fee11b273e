"""The broker's side of a job's credit page (see `gpuquota.quota.wire`).

The job can write anything there. So the broker keeps its own record of every index and grant, and never
reads one back.
"""

import errno
import fcntl
import heapq
import mmap
import os
import threading
from ctypes import sizeof

from gpuquota.broker.host import linux
from gpuquota.quota import wire
from gpuquota.quota.rules.instructions import ShowShare

_lock = threading.Lock()
_lock.acquire()


def fence() -> None:
    """Orders the stores before it with the loads after it. Python has no fence, but a lock implies one."""
    _lock.release()
    _lock.acquire()


class PageFull(Exception):
    pass


class Page:
    def __init__(self) -> None:
        self.fd = linux.memfd_create("gpuquota-credit", linux.MFD_CLOEXEC | linux.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.fd, sizeof(wire.Page))
            # A job that could shrink the file could kill the broker with SIGBUS.
            seals = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_SEAL
            fcntl.fcntl(self.fd, linux.F_ADD_SEALS, seals)
            # The mapping lasts as long as any row refers to it.
            self._page = wire.Page.from_buffer(mmap.mmap(self.fd, sizeof(wire.Page)))
        except OSError as error:
            os.close(self.fd)
            if error.errno == errno.EFBIG:
                error.strerror = f"its ulimit -f is below the {sizeof(wire.Page) // 1024 + 1} that it needs"
            raise
        self._shares: dict[str, int] = {}
        self._row_count = 0
        self._free_rows: list[int] = []

    def close(self) -> None:
        os.close(self.fd)

    def set_share(self, step: ShowShare) -> None:
        share = self._page.shares[self._share_index(step.gpu)]
        share.limit, share.request = step.limit_bytes, step.request_bytes
        share.reach, share.fixed = step.reach_bytes, step.fixed_bytes

    def add_row(self, gpu: str) -> tuple[int, wire.Row]:
        """Its index, and the shared memory itself: every read of that may differ."""
        if self._free_rows:
            index = heapq.heappop(self._free_rows)
        elif self._row_count < wire.MAX_ROWS:
            index = self._row_count
            self._row_count += 1
        else:
            raise PageFull
        self._page.rows[index] = wire.Row(share=1 + self._share_index(gpu))
        self._page.row_count = self._row_count
        return index, self._page.rows[index]

    def remove_row(self, index: int) -> None:
        self._page.rows[index] = wire.Row()
        heapq.heappush(self._free_rows, index)

    def _share_index(self, gpu: str) -> int:
        return self._shares.setdefault(gpu, len(self._shares))
