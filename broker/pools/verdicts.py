"""Keeps a self-test's verdict for each GPU and driver, so that a card is tested once."""

import contextlib
import os
from collections.abc import Callable

import msgspec

from gpuquota.broker.host.background import within
from gpuquota.broker.pools.orders import Verdict

_PATIENCE_SECONDS = 1.0


class _Entry(msgspec.Struct):
    driver: str
    verdict: Verdict


class Verdicts:
    """A cache: whatever goes wrong with its files, a stall included, only costs another test."""

    def __init__(self, folder: str, driver: str, test: str = "self-test") -> None:
        self._test = test
        self._folder = folder
        self._driver = driver
        self._has_stalled = False  # then it is not waited for again

    def load(self, gpu: str) -> Verdict | None:
        try:
            entry = msgspec.json.decode(self._ask(lambda: self._read(gpu)), type=_Entry)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return entry.verdict if entry.driver == self._driver else None

    def save(self, gpu: str, verdict: Verdict) -> bool:
        """Whether it is known to be written."""
        with contextlib.suppress(OSError):
            return bool(
                self._ask(lambda: self._write(gpu, msgspec.json.encode(_Entry(self._driver, verdict))))
            )
        return False

    def is_absent(self, gpu: str) -> bool:
        """It may block."""
        return not os.path.exists(self.path(gpu))

    def _ask(self, call: Callable[[], bytes]) -> bytes:
        data = within(0 if self._has_stalled else _PATIENCE_SECONDS, call)
        self._has_stalled |= data is None
        return data or b""

    def _read(self, gpu: str) -> bytes:
        with open(self.path(gpu), "rb") as file:
            return file.read(1 << 16)

    def _write(self, gpu: str, data: bytes) -> bytes:
        draft = self.path(gpu) + ".new"
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, self.path(gpu))
        return data

    def path(self, gpu: str) -> str:
        return os.path.join(self._folder, f"{self._test}-{gpu}.json")
