"""Changes a job's limit or request, up or down, while it runs or waits.

A request that equalled the limit follows it. A job that is above its new limit loses nothing: it gets no
more, and is asked to give back.
"""

import argparse

from gpuquota.cli.options import add_job, checked
from gpuquota.cli.output import plain
from gpuquota.clients.api.client import Client
from gpuquota.quota.sizes import format_bytes, parse_size

EXAMPLES = """\
  gpuquota resize train --limit 6GiB
  gpuquota resize chat --limit 20GiB --request 8GiB
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_job(parser)
    parser.add_argument("--limit", metavar="SIZE", type=checked(parse_size), help="the new cap per GPU")
    parser.add_argument("--request", metavar="SIZE", type=checked(parse_size), help="the guaranteed part")


def main(options: argparse.Namespace) -> int:
    if options.limit is None and options.request is None:
        raise argparse.ArgumentError(None, "there is nothing to change: give --limit, --request or both")
    job = Client().resize(options.job, options.limit, options.request)
    if not job.gpus:
        print(plain(f'Job "{job.name}" is resized, for when it next uses a GPU.'))
    for share in job.gpus:
        limit, request, used = map(format_bytes, (share.limit_bytes, share.request_bytes, share.used_bytes))
        print(
            plain(f'Job "{job.name}" on GPU {share.index}: limit {limit}, request {request}, using {used}.')
        )
        if share.parked_bytes > share.limit_bytes:
            print(f"It wakes with the {format_bytes(share.parked_bytes)} that is parked, and gets no more.")
        elif share.used_bytes > share.limit_bytes:
            print("It keeps what it has, gets no more, and has been asked to give back.")
    return 0
