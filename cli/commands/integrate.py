"""Prints the files and steps that fit gpuquota into another program. It changes nothing.

The output is a shell script. Read it, then paste it or pipe it to `sh -e`.
"""

import argparse
import importlib
import sys

from gpuquota.cli.integrations.guide import Choices, Guide, one_line
from gpuquota.cli.options import checked
from gpuquota.cli.output import say
from gpuquota.quota.sizes import parse_limit
from gpuquota.quota.text import quoted
from gpuquota.quota.values import parse_name

EXAMPLES = """\
  gpuquota integrate systemd | sudo sh -e
  gpuquota integrate login --user --limit 8GiB | sh -e
  gpuquota integrate docker --limit 4GiB --name chat --file compose.yaml
"""

_OPTIONS = {
    "systemd": {"limit"},
    "login": {"limit", "user"},
    "docker": {"limit", "name"},
    "jupyter": {"limit", "name", "user"},
    "slurm": set(),
    "ray": set(),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", choices=_OPTIONS, help="docker also covers Podman, Apptainer and Compose")
    add("--limit", metavar="SIZE", type=checked(parse_limit), help="the limit that jobs get (default: 8GiB)")
    add("--name", type=checked(parse_name), help="docker, jupyter: the job's name")
    add("--user", action="store_const", const=True, help="login, jupyter: for yourself alone, with no root")
    add("--file", metavar="NAME", help="print only this one of the files, such as gpuquota.service")


def main(options: argparse.Namespace) -> int:
    for option in ("limit", "name", "user"):
        if getattr(options, option) and option not in _OPTIONS[options.program]:
            raise argparse.ArgumentError(None, f"--{option} means nothing for {options.program}")
    choices = Choices(
        limit=options.limit and str(parse_limit(options.limit)),
        name=options.name and one_line(options.name.strip()),
        for_user=bool(options.user),
    )
    guide: Guide = importlib.import_module(f"gpuquota.cli.integrations.{options.program}").guide(choices)
    if options.file is not None and options.file not in guide.files:
        known = ", ".join(guide.files) or "none"
        raise argparse.ArgumentError(None, f"there is no file {quoted(options.file)}. Its files: {known}")
    sys.stdout.write(guide.script() if options.file is None else guide.files[options.file])
    sys.stdout.flush()
    for warning in guide.warnings:
        say(f"warning: {warning}")
    return 0
