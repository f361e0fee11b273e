"""The broker's log. Users' text stays text in it, and a reader that stalls never stalls the broker."""

import contextlib
import logging
import logging.handlers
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


class _Queue(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            super().enqueue(record)


class _Stderr(logging.Handler):
    """Takes no lock that the interpreter's exit would wait for."""

    def createLock(self) -> None:
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        with contextlib.suppress(OSError, ValueError):
            os.write(sys.stderr.fileno(), record.getMessage().encode() + b"\n")
        return True


@contextlib.contextmanager
def logging_to(path: str | None) -> Iterator[None]:
    """To stderr, or with `path` to a file of bounded size."""
    sink: logging.Handler = _Stderr()
    if path:
        sink = logging.handlers.RotatingFileHandler(path, "a", _MAX_FILE_BYTES, 1, "utf-8", delay=True)
    records: queue.Queue[logging.LogRecord | None] = queue.Queue(_MAX_QUEUED_LINES)

    def write() -> None:
        while record := records.get():
            sink.handle(record)

    handler = _Queue(records)
    handler.setFormatter(_Formatter())
    logging.getLogger().addHandler(handler)
    logging.getLogger("gpuquota").setLevel(logging.INFO)
    writer = threading.Thread(target=write, name="log", daemon=True)
    writer.start()
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with contextlib.suppress(queue.Full):
            records.put_nowait(None)
        writer.join(1.0)
