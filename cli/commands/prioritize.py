"""Changes a job's priority, which orders your own jobs.

A low job also yields to other users' jobs. A high one passes theirs only with leave, from the config or
from an admin who runs this.
"""

import argparse

from gpuquota.cli.options import add_job, checked
from gpuquota.cli.output import plain, say
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import managing
from gpuquota.quota.values import parse_priority

EXAMPLES = "  gpuquota prioritize 17 high\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("level", metavar="LEVEL", type=checked(parse_priority), help="low, normal or high")


def main(options: argparse.Namespace) -> int:
    reply = managing.prioritize(Control(Rendezvous()), options.job, options.level)
    print(plain(f'Job {reply.job.id} ("{reply.job.name}") now has {reply.job.priority} priority.'))
    for warning in reply.warnings:
        say(f"warning: {warning}")
    return 0
