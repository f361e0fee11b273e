"""The address of a socket in the broker's folder, whose name may be longer than an address can be.

`status` imports this, so it imports nothing that Python has not loaded by then.
"""

import contextlib
import os
from collections.abc import Iterator

_MAX_ADDRESS_BYTES = 107


@contextlib.contextmanager
def address(folder: str, name: str) -> Iterator[str]:
    """A path of `name` in `folder` to bind or connect to, until the block ends. Raises OSError."""
    path = os.path.join(folder, name)
    # ZeroMQ takes an address as UTF-8, which a file's name need not be.
    if path.isascii() and len(path) <= _MAX_ADDRESS_BYTES:
        yield path
        return
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)
