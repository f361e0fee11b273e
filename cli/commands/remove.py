"""Removes a shared buffer, on every GPU that has one of that name.

Its name is free at once. Jobs that use it keep their data, and the memory goes back when the last of them
lets go. `gpuquota status` lists the buffers.
"""

import argparse

from gpuquota.cli.output import plain
from gpuquota.clients.api.client import Client
from gpuquota.quota.sizes import format_bytes

EXAMPLES = "  gpuquota remove weights\n  gpuquota remove weights --user user1\n"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the buffer's name")
    parser.add_argument("--user", metavar="USER", help="whose it is, for an admin (default: your own)")


def main(options: argparse.Namespace) -> int:
    for buffer in Client().remove(options.name, user=options.user):
        size = format_bytes(buffer.size_bytes)
        when = f" It stays on the card while jobs use it: {', '.join(buffer.jobs)}." if buffer.jobs else ""
        print(plain(f'Removed buffer "{buffer.name}" ({size}) from GPU {buffer.index}.{when}'))
    return 0
