"""Prints a line when a job is admitted, waits, is denied, resized, idle, parked, woken, ends and so on.

It runs until it is interrupted, and carries on over a restart of the broker.
"""

import argparse
import select
import sys
import threading
import time

from gpuquota.cli.output import plain, print_json, say
from gpuquota.cli.views import unknown
from gpuquota.cli.views.table import Style
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.events import Events
from gpuquota.clients.api.rendezvous import Rendezvous

EXAMPLES = """\
  gpuquota events
  gpuquota events --json | jq 'select(.kind == "denied")'
"""

_COLOURS = {
    "admitted": "green",
    "waiting": "yellow",
    "denied": "red",
    "over_limit": "red",
    "idle": "yellow",
    "uncapped": "red",
    "stopping": "red",
    "parked": "yellow",
    "woken": "green",
    "not_parked": "yellow",
    "parking_off": "red",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="one JSON object on each line")


def main(options: argparse.Namespace) -> int:
    style = Style.of(sys.stdout)
    with Events(Control(Rendezvous()), on_gap=say) as events:
        say("following events. Ctrl-C ends it")
        threading.Thread(target=_close_with_reader, args=(events,), daemon=True).start()
        for event in events:
            if options.json:
                print_json(dict(event), indent=None)
            else:
                when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
                kind = style.paint(f"{plain(event.kind):<11}", _COLOURS.get(event.kind))
                message = " ".join(event.message.removeprefix("gpuquota: ").split())
                message = "; ".join([message, *unknown.fields(event)])
                print(when, kind, plain(f"{event.user or '-'}  {message}"), flush=True)
    return 0


def _close_with_reader(events: Events) -> None:
    """Else `gpuquota events | grep -m1 ended` would go on until the event after that."""
    poller = select.poll()
    poller.register(1, 0)  # a hang-up is reported unasked
    poller.poll()
    events.close()
