"""What `run` prints when its command has failed after a denial: the command line to try instead."""

import os
import shlex
from collections.abc import Mapping, Sequence

from gpuquota.quota.messages import JobRecord, ShareRecord
from gpuquota.quota.options import OPTIONS
from gpuquota.quota.sizes import advised_limit_bytes, format_bytes, spell_bytes

Given = Mapping[str, str | bool]  # options by name, as the user wrote them. True is a switch


def report(record: JobRecord, given: Given, command: Sequence[str], most_bytes: int) -> str:
    """`most_bytes` is the largest limit and request that the job could be given."""
    share = max(record.gpus, key=lambda share: (share.wanted_bytes, share.peak_bytes))
    first = f'job "{record.name}" ran short of memory on GPU {share.index}'
    if not share.wanted_bytes:
        return f"{first}, so it may need more than its peak of {format_bytes(share.peak_bytes)}."
    first += f", and needs at least {format_bytes(share.wanted_bytes)}."
    if share.wanted_bytes > most_bytes:
        return f"{first}\nNo limit would be enough: the most that it can have is {format_bytes(most_bytes)}."
    changed = _with_room(given, share, advised_limit_bytes(share.wanted_bytes, most_bytes))
    return f"{first} With room for that, run:\n{command_line(changed, command)}"


def command_line(given: Given, command: Sequence[str]) -> str:
    words = ["gpuquota", "run"]
    for name, option in OPTIONS.items():
        if isinstance(text := given.get(name), str):
            words += [f"{option.flag}={text}"] if text.startswith("-") else [option.flag, text]
        elif text:
            words.append(option.flag)
    return " ".join(map(_quoted, [*words, "--", *command]))


def _with_room(given: Given, share: ShareRecord, size_bytes: int) -> Given:
    changed = dict(given)
    if share.wanted_bytes > share.limit_bytes:
        changed["limit"] = spell_bytes(size_bytes)
        if share.request_bytes >= share.limit_bytes:
            changed.pop("request", None)
        return changed
    # It could not borrow. For a request, it waits until there is room.
    return changed | {"request": spell_bytes(min(size_bytes, share.limit_bytes))}


def _quoted(word: str) -> str:
    """On one line, with nothing in it for a terminal to obey."""
    if word.isprintable():
        return shlex.quote(word)
    escapes = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}
    parts = (
        escapes.get(c) or (c if c.isprintable() else "".join(f"\\{byte:03o}" for byte in os.fsencode(c)))
        for c in word
    )
    return f"$'{''.join(parts)}'"
