"""Columns, bars and colour. Rich would do this, but it takes too long to import for `status`."""

import os
from collections.abc import Sequence
from typing import Self, TextIO

from gpuquota.cli.output import wants_colour

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_BAR_CELLS = 20


class Style:
    def __init__(self, *, colour: bool = False, unicode: bool = False, width: int = 0) -> None:
        self.width = width  # of the terminal, or 0
        self._colour = colour
        self._cells = "█▒░" if unicode else "#+."

    @classmethod
    def of(cls, stream: TextIO) -> Self:
        if not stream.isatty():
            return cls()
        width = os.get_terminal_size(stream.fileno()).columns
        return cls(colour=wants_colour(stream), unicode=stream.encoding.lower() == "utf-8", width=width)

    def paint(self, text: str, colour: str | None) -> str:
        return f"\x1b[{_CODES[colour]}m{text}\x1b[0m" if self._colour and colour and text else text

    def bar(self, used: int, promised: int, total: int) -> str:
        """`promised` includes `used`. Whatever is not zero shows."""
        first, second = (
            min(_BAR_CELLS, -(-n * _BAR_CELLS // max(1, total))) for n in (used, max(used, promised))
        )
        widths = (first, second - first, _BAR_CELLS - second)
        parts = zip(self._cells, widths, ("cyan", "cyan", "dim"), strict=True)
        return "[" + "".join(self.paint(cell * width, colour) for cell, width, colour in parts) + "]"


def align(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """One line for each row. `sides` has `<` or `>` for each column."""
    widths = [max(cells_in(row[column]) for row in rows) for column in range(len(sides))]
    lines = []
    for row in rows:
        cells = []
        for text, width, side in zip(row, widths, sides, strict=True):
            padding = " " * (width - cells_in(text))
            cells.append(text + padding if side == "<" else padding + text)
        lines.append("  ".join(cells).rstrip())
    return lines


def cells_in(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
