"""Keeps the self-test's verdict for each GPU and driver, so that a card is tested once."""

import contextlib
import os

import msgspec

from gpuquota.broker.pools.orders import Verdict


class _Entry(msgspec.Struct):
    driver: str
    verdict: Verdict


class Verdicts:
    """A cache: whatever goes wrong with its files only costs another test."""

    def __init__(self, folder: str, driver: str) -> None:
        self._folder = folder
        self._driver = driver

    def load(self, gpu: str) -> Verdict | None:
        try:
            with open(self._path(gpu), "rb") as file:
                entry = msgspec.json.decode(file.read(1 << 16), type=_Entry)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return entry.verdict if entry.driver == self._driver else None

    def save(self, gpu: str, verdict: Verdict) -> None:
        draft = self._path(gpu) + ".new"
        with contextlib.suppress(OSError):
            with open(draft, "wb") as file:
                file.write(msgspec.json.encode(_Entry(self._driver, verdict)))
            os.replace(draft, self._path(gpu))

    def _path(self, gpu: str) -> str:
        return os.path.join(self._folder, f"self-test-{gpu}.json")
