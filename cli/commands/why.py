"""Explains in a few lines why a job waits, or why it was last refused memory, and what would help."""

import argparse

from gpuquota.cli.options import add_job
from gpuquota.cli.output import plain
from gpuquota.clients.api.client import Client

EXAMPLES = "  gpuquota why train\n"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)


def main(options: argparse.Namespace) -> int:
    for line in Client().why(options.job).split("\n"):
        print(plain(line))
    return 0
