"""Measures what gpuquota costs, and prints a Markdown table."""

import argparse
import importlib.util
import re
import sys
from pathlib import Path

from benchmarks import calls, card, login, packing, parking, plot, queueing, scale, slabs, startup, waits
from benchmarks.figures import HEADER
from benchmarks.rig import Options

TABLE = re.compile(re.escape(HEADER) + r".*? targets hold\.", re.DOTALL)
GROUPS = {
    "pair": calls.pair,
    "live": calls.live_blocks,
    "contention": calls.contention,
    "other": calls.other_calls,
    "traces": slabs.traces,
    "waits": waits.under_auto,
    "start": startup.starts,
    "login": login.cost,
    "handover": startup.handover,
    "broker": scale.broker,
    "packing": packing.sweeps,
    "sweep": queueing.long_sweep,
    "next": queueing.next_job,
    "parking": parking.costs,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS, help="run this group alone (repeatable)")
    parser.add_argument("--peer-preload", type=Path, metavar="PATH", help="HAMi-core's libvgpu.so")
    parser.add_argument("--tasks", type=Path, metavar="CSV", help="for packing: run_seconds,percent_of_card")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw cost against live blocks")
    parser.add_argument("--page", type=Path, metavar="FILE", help="put the table in place of this page's")
    parser.add_argument("--quick", action="store_true", help="few rounds: only checks that it runs")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--gpu", action="store_true", help="measure the rows that need a real, idle card")
    arguments = parser.parse_args()
    if arguments.peer_preload and not arguments.peer_preload.is_file():
        parser.error(f"--peer-preload: there is no file {arguments.peer_preload}")
    if arguments.page and not (arguments.page.is_file() and TABLE.search(arguments.page.read_text())):
        parser.error(f"--page: {arguments.page} has no table of this benchmark's")
    if arguments.plot and (arguments.gpu or "live" not in (arguments.only or GROUPS)):
        parser.error("--plot needs the group live")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib. Install it with: pip install matplotlib")
    if arguments.tasks:
        try:
            packing.read(arguments.tasks)
        except (OSError, ValueError) as error:
            parser.error(f"--tasks: {arguments.tasks}: {getattr(error, 'strerror', error)}")
    peer_preload = arguments.peer_preload and str(arguments.peer_preload.resolve())
    options = Options(peer_preload, arguments.quick, arguments.tasks)

    figures, lines = [], [HEADER]
    print(HEADER)
    for group in [card.on_a_real_card] if arguments.gpu else map(GROUPS.get, arguments.only or GROUPS):
        for figure in group(options):
            figures.append(figure)
            if not plot.POINT.fullmatch(figure.what):
                lines.append(figure.row())
                print(lines[-1], flush=True)
    if arguments.plot:
        plot.draw(figures, arguments.plot)
    verdicts = [figure.holds for figure in figures if figure.holds is not None]
    lines.append(f"\n{sum(verdicts)} of {len(verdicts)} targets hold.")
    print(lines[-1])
    if arguments.page:
        arguments.page.write_text(TABLE.sub(lambda _: "\n".join(lines), arguments.page.read_text()))
    return int(arguments.strict and not all(verdicts))


try:
    sys.exit(main())
except RuntimeError as error:
    sys.exit(f"bench: {error}")
