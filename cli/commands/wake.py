"""Brings a parked job back to its GPUs before it makes a call, and returns when it runs.

It waits for room, for which other jobs may be parked. A job that is not parked is left as it is.
"""

import argparse

from gpuquota.cli.options import add_job
from gpuquota.cli.output import plain, say
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import managing
from gpuquota.quota import messages

EXAMPLES = "  gpuquota wake notebook\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)


def main(options: argparse.Namespace) -> int:
    job = managing.move(Control(Rendezvous()), messages.Wake(options.job), say)
    print(plain(f'Job "{job.name}" is {job.state}.'))
    return 0
