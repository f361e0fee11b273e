"""Reports for programs and spreadsheets, in which users' text stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

from gpuquota.cli.output import plain

_NOT_ASCII = r"[^\x00-\x7e]+"
# Where the comma is the decimal mark, a spreadsheet also starts a cell after each semicolon.
_FORMULA = r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])'


def print_report(value: object) -> None:
    """As `print_json`, but fast enough for 10,000 jobs. All its text must encode as UTF-8."""
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    if not text.isascii() or "\x7f" in text:
        text = re.sub(_NOT_ASCII, lambda found: json.dumps(found[0])[1:-1], text)
    print(text, flush=True)


def print_csv(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is one line, and an apostrophe goes before what a spreadsheet would take for a formula."""
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(titles)
    for row in rows:
        writer.writerow(re.sub(_FORMULA, "'", plain(cell)) if isinstance(cell, str) else cell for cell in row)
