"""Prints the files and steps that fit gpuquota into another program. It changes nothing.

The output is a shell script. Read it, then paste it or pipe it to `sh -e`. For Kubernetes it is YAML.
"""

import argparse
import importlib
import re
import sys

from gpuquota.cli.commands.kubernetes import add_kubelet_dir
from gpuquota.cli.integrations.guide import Choices, Guide, one_line
from gpuquota.cli.options import checked
from gpuquota.cli.output import say
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import parse_limit
from gpuquota.quota.text import quoted
from gpuquota.quota.values import parse_name

EXAMPLES = """\
  gpuquota integrate systemd | sudo sh -e
  gpuquota integrate login --user --limit 8GiB | sh -e
  gpuquota integrate docker --limit 4GiB --name chat --file compose.yaml
  gpuquota integrate kubernetes --image IMAGE | kubectl apply -f -
"""

_OPTIONS = {
    "systemd": {"limit"},
    "login": {"limit", "user"},
    "docker": {"limit", "name"},
    "jupyter": {"limit", "name", "user"},
    "slurm": set(),
    "ray": set(),
    "kubernetes": {"image", "runtime_class", "kubelet_dir", "node_broker", "allow_count"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", choices=_OPTIONS, help="docker also covers Podman, Apptainer and Compose")
    add("--limit", metavar="SIZE", type=checked(parse_limit), help="the limit that jobs get (default: 8GiB)")
    add("--name", type=checked(parse_name), help="docker, jupyter: the job's name")
    add("--user", action="store_const", const=True, help="login, jupyter: for yourself alone, with no root")
    add("--image", type=checked(_check_image), help="kubernetes: the image built from the Containerfile")
    broker = parser.add_mutually_exclusive_group().add_argument
    broker(
        "--runtime-class",
        metavar="NAME",
        type=checked(_check_runtime_class),
        help='kubernetes: what gives the broker its GPUs (default: nvidia; "": none)',
    )
    broker("--node-broker", action="store_const", const=True, help="kubernetes: nodes run their own broker")
    add("--allow-count", action="store_const", const=True, help="kubernetes: for 1.35 on, allow count > 1")
    add_kubelet_dir(parser, "kubernetes: ")
    add("--file", metavar="NAME", help="print only this one of the files, such as gpuquota.service")


def main(options: argparse.Namespace) -> int:
    for option in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[options.program]):
        if getattr(options, option) is not None:
            flag = option.replace("_", "-")
            raise argparse.ArgumentError(None, f"--{flag} means nothing for {options.program}")
    choices = Choices(
        limit=options.limit and str(parse_limit(options.limit)),
        name=options.name and one_line(options.name.strip()),
        for_user=bool(options.user),
        image=options.image,
        runtime_class=options.runtime_class,
        kubelet_dir=options.kubelet_dir,
        has_node_broker=bool(options.node_broker),
        allows_count=bool(options.allow_count),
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


def _check_image(text: str) -> None:
    if not re.fullmatch(r"[\w.:/@\[\]-]+", text, re.ASCII) or "://" in text:
        raise InvalidValue(f"{quoted(text)} is not the name of an image. Write it like team/gpuquota:1.0")


def _check_runtime_class(text: str) -> None:
    if not re.fullmatch(r"([0-9a-z]([0-9a-z.-]*[0-9a-z])?)?", text):
        raise InvalidValue(f"{quoted(text)} is not the name of a RuntimeClass: it has only a-z, 0-9, . and -")
