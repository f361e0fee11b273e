"""The broker's log. Users' text stays text in it, and a reader that stalls never stalls the broker."""

import contextlib
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator

from gpuquota.quota.text import printable

_MAX_QUEUED_LINES = 1000
_MAX_FILE_BYTES = 4 << 20


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        lines = [f"{when} gpuquota: {level}{printable(record.getMessage(), 4096)}"]
        if record.exc_info:
            lines += [f"    {printable(line)}" for line in self.formatException(record.exc_info).splitlines()]
        return "\n".join(lines)


class Log(logging.Handler):
    """Queues lines for a thread that writes them. That thread takes no lock which the exit would wait for."""

    def __init__(self, path: str | None) -> None:
        super().__init__()
        self.setFormatter(_Formatter())
        self.path = path
        self._lines: queue.Queue[str] = queue.Queue(_MAX_QUEUED_LINES)
        self._lost_lines = 0
        self._writing_since: float | None = None

    def has_hung_for(self, seconds: float) -> bool:
        since = self._writing_since
        return since is not None and time.monotonic() - since >= seconds

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"({self._lost_lines} lines were lost while the log could not be written)\n" * (
            self._lost_lines > 0
        )
        try:
            self._lines.put_nowait(gap + self.format(record) + "\n")
            self._lost_lines = 0
        except queue.Full:
            self._lost_lines += 1

    def write_all(self) -> None:
        """Until `end`."""
        while line := self._lines.get():
            self._writing_since = time.monotonic()
            with contextlib.suppress(OSError):
                self._write(line.encode(errors="replace"))
            self._writing_since = None

    def end(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait("")

    def _write(self, data: bytes) -> None:
        if self.path is None:
            os.write(2, data)
            return
        with contextlib.suppress(FileNotFoundError):
            if os.path.getsize(self.path) + len(data) > _MAX_FILE_BYTES:
                os.replace(self.path, self.path + ".1")
        with open(self.path, "ab", buffering=0, opener=_open_no_link) as file:
            file.write(data)


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


@contextlib.contextmanager
def logging_to(path: str | None) -> Iterator[Log]:
    """To stderr, or with `path` to a file of bounded size."""
    log = Log(path if path or sys.stderr else os.devnull)  # a closed stderr's number may be any file's by now
    logging.getLogger().addHandler(log)
    logging.getLogger("gpuquota").setLevel(logging.INFO)
    writer = threading.Thread(target=log.write_all, name="log", daemon=True)
    writer.start()
    try:
        yield log
    finally:
        logging.getLogger().removeHandler(log)
        log.end()
        writer.join(1.0)
