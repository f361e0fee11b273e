"""Ends a job: SIGTERM to all its processes, orphans too, then SIGKILL to those left after the grace period.

A job that waits is taken out of the queue, and a submitted one is not retried. If several of your jobs have
the name, none is stopped without --all.
"""

import argparse

from gpuquota.cli.options import add_job, checked
from gpuquota.cli.output import plain, say
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue.managing import stop
from gpuquota.quota import messages
from gpuquota.quota.sizes import parse_duration

EXAMPLES = """\
  gpuquota stop train --grace 2m
  gpuquota stop sweep --all
  gpuquota stop --all --waiting
"""

_MOST_NAMED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser, optional=True)
    add = parser.add_argument
    add("--grace", metavar="TIME", type=checked(parse_duration), default="10s", help="(default: 10s)")
    add("--all", action="store_true", help="every job of that name; with no JOB, all of your own")
    add("--waiting", action="store_true", help="only those that have not started")


def main(options: argparse.Namespace) -> int:
    if options.job is None and not options.all:
        raise argparse.ArgumentError(None, "name the job to stop, or give --all for all of your own")
    request = messages.Stop(options.job, parse_duration(options.grace), options.all)
    only_waiting = messages.StopWaiting(options.job, options.all)
    stopped = stop(Control(Rendezvous()), only_waiting if options.waiting else request)
    if not stopped.jobs:
        print("No such job is waiting." if options.waiting else "You have no jobs.")
    elif len(stopped.jobs) > _MOST_NAMED:
        print(f"Stopped {len(stopped.jobs) - len(stopped.remaining)} jobs.")
    for job in stopped.jobs:
        if job in stopped.remaining:
            say(f"job {job} was killed, but its memory is not back yet.\nSee: gpuquota why {job}")
        elif len(stopped.jobs) <= _MOST_NAMED:
            print(plain(f"Stopped job {job}."))
    return 1 if stopped.remaining else 0
