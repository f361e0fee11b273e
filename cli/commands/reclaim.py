"""Asks a job to give back the memory that it does not need, and says how much came back.

PyTorch drops its allocator's cache, and then the job's on_pressure callbacks and its --on-pressure
command run. Nothing is taken by force.
"""

import argparse
import shlex

from gpuquota.cli.options import add_job
from gpuquota.clients.api.client import Client
from gpuquota.quota.sizes import format_bytes

EXAMPLES = "  gpuquota reclaim notebook\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)


def main(options: argparse.Namespace) -> int:
    if freed_bytes := Client().reclaim(options.job):
        print(f'Job "{options.job}" gave back {format_bytes(freed_bytes)}.')
    else:
        stop = f"gpuquota stop {shlex.quote(options.job)}"
        print(f'Job "{options.job}" gave nothing back. To free all it holds, end it: {stop}')
    return 0
