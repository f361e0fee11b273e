"""Shows the GPUs, jobs, queue and unmanaged processes, live. It carries on over a restart of the broker.

Keys: s sorts by the next column, / filters, r resizes the chosen job, k stops it, l shows its log if you
submitted it, q leaves.
"""

import argparse
import os

from gpuquota.cli.options import checked
from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import parse_duration

_SHORTEST_SECONDS = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    interval = checked(parse_duration)
    parser.add_argument("--interval", metavar="TIME", type=interval, default="1s", help="(default: 1s)")


def main(options: argparse.Namespace) -> int:
    from gpuquota.cli.screen.app import Top

    if not all(map(os.isatty, (0, 1, 2))):  # Textual draws on stderr
        raise Error("top needs a terminal. For a pipe or a file, use: gpuquota status")
    top = Top(max(_SHORTEST_SECONDS, parse_duration(options.interval)))
    top.run()
    return top.return_code or 0
