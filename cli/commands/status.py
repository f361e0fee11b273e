"""Shows each GPU, the jobs and unmanaged processes on it, and the queue with your submitted jobs.

In a long list, like jobs share a row.

It starts no broker. With none running it shows what the driver says, and exits 1 only if the folder is
not yours, so that no job of yours could start one.
"""

import argparse
import shlex
import sys

from gpuquota.cli.output import say
from gpuquota.cli.views.table import Style
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import BrokerLost, Rendezvous
from gpuquota.clients.queue import view
from gpuquota.quota import messages
from gpuquota.quota.errors import BrokerUnavailable, Error, NotPermitted
from gpuquota.quota.text import printable

EXAMPLES = """\
  gpuquota status
  gpuquota status --json | jq '.gpus[].available_bytes'
"""

_TIMEOUT_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="a row for each job, with like jobs not folded")
    parser.add_argument("--json", action="store_true", help="print it for programs, with sizes in bytes")
    parser.add_argument(
        "--ray", nargs="?", const="auto", metavar="ADDRESS", help="every node of a Ray cluster"
    )


def main(options: argparse.Namespace) -> int:
    if options.ray:
        from gpuquota.cli.views.cluster import show_cluster

        return show_cluster(options.ray, options.json, every_job=options.all)
    rendezvous = Rendezvous()
    try:
        return _show(rendezvous, options)
    finally:
        for folder in rendezvous.others():
            say(
                "your jobs on other GPUs have a broker of their own. See them with: "
                f"GPUQUOTA_DIR={printable(shlex.quote(folder))} gpuquota status"
            )


def _show(rendezvous: Rendezvous, options: argparse.Namespace) -> int:
    try:
        control = Control(rendezvous, start=False, timeout=_TIMEOUT_SECONDS)
        with control.open() as channel:
            status = channel.call(messages.GetStatus(), messages.StatusReply, control.timeout).status
    except (BrokerUnavailable, NotPermitted) as error:
        from gpuquota.cli.views.cards import show_cards

        is_normal = isinstance(error, BrokerLost) and rendezvous.is_own()
        if not is_normal:
            say(str(error))  # first, since the cards may be out of reach too
        show_cards(_submitted(rendezvous, None), options.json, is_own=is_normal, every_job=options.all)
        if is_normal:
            say(f"{error}\nOr just run a job, which starts one by itself.")
        return 0 if is_normal else 1
    for warning in status.broker.warnings:
        say(f"warning: {warning}")
    status.jobs += _submitted(rendezvous, status)
    if options.json:
        from gpuquota.cli.views.export import print_report

        print_report(status)
    else:
        from gpuquota.cli.views.report import render

        print("\n".join(render(status, Style.of(sys.stdout), every_job=options.all)))
    return 0


def _submitted(rendezvous: Rendezvous, status: messages.Status | None) -> list[messages.JobStatus]:
    try:
        return view.waiting(rendezvous, status)
    except Error as error:
        say(f"warning: your submitted jobs that wait are left out: {error}")
        return []
