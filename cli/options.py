"""Options that several commands share."""

import argparse
from collections.abc import Callable, Iterable

from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.text import printable


def add_command(parser: argparse.ArgumentParser) -> None:
    """Takes all that follows the options as a command line. Read it with `command_of`."""
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD...", help="the command to run")


def add_job(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "job",
        nargs="?" if optional else None,
        type=printable,
        metavar="JOB",
        help="an id from `gpuquota status`, or the name of a job of yours",
    )


def jobs_in(words: Iterable[str]) -> list[str]:
    """One word may be all the ids of a sweep, as from "$(gpuquota submit --file FILE)"."""
    return [
        job
        for word in words
        for job in (word.split() if "".join(word.split()).isdecimal() and "\n" in word else [word])
    ]


def checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """An option's `type` that keeps the text, and makes a value that `parse` refuses a usage error."""

    def check(text: str) -> str:
        try:
            parse(text)
        except InvalidValue as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check


def command_of(options: argparse.Namespace) -> list[str]:
    command: list[str] = options.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise argparse.ArgumentError(None, "no command to run: put it after --")
    return command
