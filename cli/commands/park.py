"""Moves a job's GPU memory to the host now, and returns when the card has it back. It is experimental.

The job must have been started with --park-after, or under an idle policy that parks. Its next CUDA call
wakes it, so a busy job comes back as soon as there is room. A job that cannot be parked runs on.
"""

import argparse

from gpuquota.cli.options import add_job
from gpuquota.cli.output import plain, say
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import managing
from gpuquota.quota import messages
from gpuquota.quota.sizes import format_bytes

EXAMPLES = "  gpuquota park notebook\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)


def main(options: argparse.Namespace) -> int:
    job = managing.move(Control(Rendezvous()), messages.Park(options.job), say)
    if parked_bytes := sum(share.parked_bytes for share in job.gpus):
        print(plain(f'Job "{job.name}" is parked, with {format_bytes(parked_bytes)} in host memory.'))
    else:
        print(plain(f'Job "{job.name}" has nothing in host memory now. See: gpuquota why {job.id}'))
    return 0
