"""What every command prints with: messages, colour, and users' text made harmless to a terminal."""

import contextlib
import os
import sys
from typing import TextIO

_PREFIX = "gpuquota: "


def plain(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """Writes a message to stderr, with its later lines lined up under the first."""
    lines = [plain(line.strip(" ")) for line in message.removeprefix(_PREFIX).rstrip("\n").split("\n")]
    # A closed or hung-up stderr is no reason to fail, least of all for the supervisor of a job.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(_PREFIX + ("\n" + " " * len(_PREFIX)).join(lines) + "\n")
        sys.stderr.flush()


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_json(value: object, *, indent: int | None = 2) -> None:
    """All in ASCII, so that it is the same in every locale and no name can drive a terminal."""
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=indent), flush=True)
