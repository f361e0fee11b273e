"""Run the broker in the foreground, until SIGTERM or Ctrl-C. Jobs outlive it. SIGHUP reloads the config.

On a machine of your own this is optional: the first job starts a broker, and this one takes over from it.
"""

import argparse

from gpuquota.broker.daemon.environment import leave_job
from gpuquota.broker.daemon.folder import find_group
from gpuquota.cli.output import plain, say
from gpuquota.quota.errors import InvalidValue

EXAMPLES = """\
  gpuquota serve --check --config new.toml          validate a config before using it
  GPUQUOTA_DIR=/tmp/lab gpuquota serve --group lab  share one broker with colleagues, with no root
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the config file, in place of the default one")
    parser.add_argument("--check", action="store_true", help="check the config and the machine, and exit")
    parser.add_argument(
        "--metrics", metavar="HOST:PORT", help="serve Prometheus metrics; PORT alone is on loopback"
    )
    parser.add_argument("--group", metavar="UNIX_GROUP", help="serve this group's members, and nobody else")


def main(options: argparse.Namespace) -> int:
    leave_job()
    gid = None if options.group is None else find_group(options.group)
    if options.metrics is not None:
        from gpuquota.broker.serving.metrics import parse_address

        try:
            parse_address(options.metrics)
        except InvalidValue as error:
            raise argparse.ArgumentError(None, str(error)) from None
    if not options.check:
        from gpuquota.broker.daemon.starting import serve

        serve(options.config, gid, options.metrics)
        return 0
    from gpuquota.broker.daemon.check import findings

    for topic, text in findings(options.config, gid):
        if topic == "warning":
            say(f"warning: {text}")
        else:
            print(f"{topic:<14}{plain(text)}", flush=True)
    return 0
