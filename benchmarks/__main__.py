"""Measures what gpuquota costs, and prints a Markdown table. Exits with 1 if a target is missed."""

import argparse
import sys
from pathlib import Path

from benchmarks import calls, plot, scale, slabs, startup
from benchmarks.figures import HEADER
from benchmarks.rig import Options

GROUPS = {
    "pair": calls.pair,
    "live": calls.live_blocks,
    "contention": calls.contention,
    "other": calls.other_calls,
    "traces": slabs.traces,
    "start": startup.starts,
    "handover": startup.handover,
    "broker": scale.broker,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS, help="run this group alone (repeatable)")
    parser.add_argument("--peer-preload", type=Path, metavar="PATH", help="HAMi-core's libvgpu.so")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw cost against live blocks")
    parser.add_argument("--quick", action="store_true", help="only check that it runs; ignore the targets")
    arguments = parser.parse_args()
    if arguments.peer_preload and not arguments.peer_preload.is_file():
        parser.error(f"--peer-preload: there is no file {arguments.peer_preload}")
    options = Options(arguments.peer_preload and str(arguments.peer_preload.resolve()), arguments.quick)

    figures = []
    print(HEADER)
    for group in arguments.only or GROUPS:
        for figure in GROUPS[group](options):
            figures.append(figure)
            if not plot.POINT.fullmatch(figure.what):
                print(figure.row(), flush=True)
    if arguments.plot:
        plot.draw(figures, arguments.plot)
    return int(not options.quick and any(figure.holds is False for figure in figures))


try:
    sys.exit(main())
except RuntimeError as error:
    sys.exit(f"bench: {error}")
