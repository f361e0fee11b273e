"""Options that several commands share."""

import argparse


def add_command(parser: argparse.ArgumentParser) -> None:
    """Takes all that follows the options as a command line. Read it with `command_of`."""
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- CMD...", help="the command to run")


def command_of(options: argparse.Namespace) -> list[str]:
    command: list[str] = options.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise argparse.ArgumentError(None, "no command to run: put it after --")
    return command
