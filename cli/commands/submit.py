"""Puts a command in your queue, prints its id, and returns at once.

The job runs as you, in this folder and with this environment, when its request fits. It outlives your
terminal, and a job that has not started outlives a restart of the machine. Its output goes to a log.
A GPUQUOTA_ variable is the default for the option of its name.
"""

import argparse

from gpuquota.cli import privileged
from gpuquota.cli.commands import run
from gpuquota.cli.options import add_command, checked, command_of, jobs_in
from gpuquota.cli.output import say
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.clients.queue import launch, place, submitting, sweep
from gpuquota.quota.errors import Error
from gpuquota.quota.text import printable

EXAMPLES = """\
  gpuquota submit --limit 4GiB -- python train.py
  gpuquota submit --limit auto --retries 2 --time-limit 12h --file sweep.txt
  gpuquota submit --limit 2GiB --after train -- python evaluate.py
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuquota submit --limit SIZE [options] (-- CMD... | --file FILE)"
    run.add_options(parser)
    add = parser.add_argument
    add(
        "--retries",
        metavar="N",
        type=checked(submitting.parse_retries),
        default="0",
        help="start it again so often if it fails, with a larger limit after a denial",
    )
    add("--after", metavar="JOB", action="append", default=[], help="only once that job has succeeded")
    add("--file", metavar="FILE", help="a job for each line, which is a shell command; - is stdin")
    add("--resume", action="store_true", help="add nothing, and set the queue going after a restart")
    add_command(parser)


def main(arguments: argparse.Namespace) -> int:
    has_command = bool(set(arguments.command) - {"--"})
    if sum((has_command, arguments.file is not None, arguments.resume)) > 1:
        raise argparse.ArgumentError(None, "give only one of a command, --file and --resume")
    rendezvous = Rendezvous()
    if arguments.resume:
        if place.has_store(home := place.folder_for(rendezvous)):
            launch.wake(home, rendezvous)
        return 0
    options, folder, environ = (
        run.options_of(arguments),
        submitting.working_folder(),
        run.callers_environment(),
    )
    if arguments.scope is None:  # the variable is about the processes around us, as in a notebook's terminal
        options = options.replace(scope=None)
    is_later = bool(arguments.after)
    if arguments.file is None:
        commands = [submitting.command_of(words := command_of(arguments), folder, environ, is_later=is_later)]
        for warning in privileged.warnings(words, environ):
            say(warning)
    else:
        source = "the input" if arguments.file == "-" else printable(arguments.file)
        lines, shell = (
            sweep.read(_read(arguments.file, source), source, folder, environ, is_later=is_later),
            sweep.shell(environ),
        )
        commands = [submitting.Command.of_line(line, shell) for line in lines]
    retries = submitting.parse_retries(arguments.retries)
    ids = submitting.submit(
        Control(rendezvous),
        commands,
        options,
        folder=folder,
        environ=environ,
        retries=retries,
        after=jobs_in(arguments.after),
    )
    try:
        print("\n".join(ids), flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(submitting.in_queue(ids))
        raise
    return 0


def _read(path: str, source: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read()
    except OSError as error:
        raise Error(f"{source} cannot be read: {error.strerror}") from None
