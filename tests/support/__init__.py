"""What the tests share. Most need only the `box` fixture (box.py) and its puppets (puppet.py)."""

import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
MiB = 1 << 20
GiB = 1 << 30
SUCCESS = 0
INVALID_VALUE = 1
OUT_OF_MEMORY = 2


def wait_until(condition, what="", timeout_seconds=30):
    """Returns the first true result of `condition()`."""
    deadline = time.monotonic() + timeout_seconds
    pause_seconds = 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_seconds} s: {what or condition}"
        time.sleep(pause_seconds)
        pause_seconds = min(2 * pause_seconds, 0.05)
    return result


def wait_for_value(read, expected, timeout_seconds=30):
    """Waits until `read()` gives `expected`; a failure shows what it gave instead."""
    deadline = time.monotonic() + timeout_seconds
    while (value := read()) != expected:
        assert time.monotonic() < deadline, f"{value!r} after {timeout_seconds} s, not {expected!r}"
        time.sleep(0.02)
