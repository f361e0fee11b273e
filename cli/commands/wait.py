"""Waits for jobs that you submitted to end. It exits 0 if all succeeded, and else 1, naming the others.

A name stands for all your jobs of that name. Interrupting it leaves the jobs alone.
"""

import argparse

from gpuquota.cli.options import jobs_in
from gpuquota.cli.output import say
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import following

EXAMPLES = """\
  gpuquota wait 17 18 && ./plot
  gpuquota wait --all
"""

_MOST_NAMED = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="an id that submit printed, or a name")
    parser.add_argument("--all", action="store_true", help="all that you have not waited for before")


def main(options: argparse.Namespace) -> int:
    if bool(options.jobs) == options.all:
        raise argparse.ArgumentError(None, "either name the jobs to wait for, or give --all")
    ended = following.wait(Rendezvous(), jobs_in(options.jobs) or None)
    failed = [row for row in ended if not row.has_succeeded]
    for row in failed[:_MOST_NAMED]:
        say(f"{row.named} {row.outcome}" + (f". See: gpuquota logs {row.id}" if row.attempts else ""))
    if len(failed) > _MOST_NAMED:
        say(f"in all, {len(failed)} of {len(ended)} jobs did not succeed. See: gpuquota history")
    return 1 if failed else 0
