"""Prints what a job that you submitted has written to stdout and stderr, also after it has ended."""

import argparse

from gpuquota.cli.options import add_job
from gpuquota.cli.output import say
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import following
from gpuquota.clients.queue.rows import ENDED

EXAMPLES = """\
  gpuquota logs 17
  gpuquota logs train -f
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job has ended")


def main(options: argparse.Namespace) -> int:
    rendezvous = Rendezvous()
    row = following.find(rendezvous, options.job)
    if not row.attempts and row.state != ENDED:
        say(f"{row.named} has not started yet. For the reason: gpuquota why {row.id}")
    with open(1, "wb", closefd=False) as output:
        for chunk in following.log(rendezvous, row, follow=options.follow):
            output.write(chunk)
            output.flush()
    row = following.find(rendezvous, str(row.id))
    if not row.attempts and row.state == ENDED:
        say(f"{row.named} has no output: it {row.outcome}")
    return 0
