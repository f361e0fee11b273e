"""Users' text, made safe to show. The start-up hook imports this, so it imports nothing."""

MAX_NAME_CHARS = 128
MAX_COMMAND_CHARS = 1024


def printable(text: str, max_chars: int = MAX_COMMAND_CHARS) -> str:
    """One line that a terminal shows as it is and that encodes as UTF-8.

    Escape sequences, line breaks, direction marks and undecodable bytes are spelled out, as in Python
    source. Applying it twice changes nothing more.
    """
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: max_chars + 1])
    return text if len(text) <= max_chars else text[: max_chars - 3] + "..."


def quoted(text: str) -> str:
    """What the user typed, fit to be repeated in a message."""
    return f'"{printable(text, MAX_NAME_CHARS)}"'


def message(first: str, *more: str) -> str:
    """Lays out a message for stderr, without the last newline."""
    return "\n          ".join((f"gpuquota: {first}", *more))


def fault_text(error: BaseException) -> str:
    """For whoever was waiting when the broker met a fault of its own."""
    cause = printable(f"{type(error).__name__}: {error}".removesuffix(": "), 300)
    return f"the broker met an internal error ({cause}). Please report it, with the broker's log"
