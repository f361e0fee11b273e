"""The `gpuquota` command: picks the subcommand, loads only its module, and turns errors into messages.

The parser is argparse because `run` and `status` must start within 150 ms, and Typer alone takes longer.
"""

import argparse
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import gpuquota
from gpuquota import ulimits
from gpuquota.cli.commands import COMMANDS, FAILURES
from gpuquota.cli.output import say
from gpuquota.quota.errors import DeviceFull, Error

_OVERVIEW = """\
usage: gpuquota COMMAND [options]

A GPU memory limit for each job on a shared NVIDIA card.

commands:
{commands}

options:
  -h, --help  show this help; after a command, that command's
  --version   show the version

examples:
  GPUQUOTA_LIMIT=4GiB python train.py      cap a Python job, with no change to it
  gpuquota run --limit 4GiB -- ./render    cap any program
  gpuquota submit --limit 4GiB -- ./train  queue it, and log out
  gpuquota status                          see who holds what
"""

_HURRIED = ("run", "status")
_PACKAGES = {"textual": "textual", "prometheus_client": "prometheus-client", "shtab": "shtab"}
_USAGE_ERROR = 2
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    error_status = _USAGE_ERROR

    def error(self, message: str) -> NoReturn:
        say(f"{message}\nSee: {self.prog} --help")
        sys.exit(self.error_status)


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # As wide as the descriptions. To ask the terminal, argparse would import shutil on every start.
        super().__init__(prog, max_help_position=28, width=100)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if sys.stdout is None:  # closed. Its descriptor stays so, for a command that we start
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's name need not fit our locale
    try:
        status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except OSError as error:
        status = 0  # if the reader has all it wants, as with `| head`
        if not isinstance(error, BrokenPipeError):
            say(f"the output cannot be written: {error.strerror}")
            status = 1
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would complain when it flushes at exit
    sys.exit(status)


def _dispatch(arguments: list[str]) -> int:
    if not arguments:
        sys.stderr.write(_overview())
        return _USAGE_ERROR
    name, *rest = arguments
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("-h", "--help", "help"):
        sys.stdout.write(_overview())
        return 0
    if name in ("-V", "--version"):
        print(f"gpuquota {gpuquota.__version__}")
        return 0
    if name not in COMMANDS:
        say(_unknown(name))
        return _USAGE_ERROR
    return _execute(name, rest)


def _execute(name: str, arguments: list[str]) -> int:
    try:
        ulimits.prepare()
        command = _load(name)
        parser = _parser(name, command)
        options = parser.parse_args(arguments)
        if name == "run":  # which must not find out once its command has started
            ulimits.require(descriptors=18, threads=5)
        try:
            return int(command.main(options))
        except argparse.ArgumentError as error:
            parser.error(str(error))
    except BrokenPipeError:
        raise
    except Exception as error:
        if os.environ.get("GPUQUOTA_DEBUG"):
            raise
        say(_describe(error))
        return FAILURES.get(name, 1)


def _parser(name: str, command: ModuleType) -> _Parser:
    parser = _Parser(
        prog=f"gpuquota {name}",
        description=command.__doc__,
        epilog=f"examples:\n{command.EXAMPLES}" if hasattr(command, "EXAMPLES") else None,
        formatter_class=_Formatter,
        allow_abbrev=False,
    )
    parser.error_status = FAILURES.get(name, _USAGE_ERROR)
    command.configure(parser)
    return parser


def _load(name: str) -> ModuleType:
    """What imports make stays to the end, so the collector is kept off it, now and at exit."""
    gc.disable()
    try:
        if name in _HURRIED:
            _import_msgspec_alone()
        return importlib.import_module(f"gpuquota.cli.commands.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _import_msgspec_alone() -> None:
    """It prefers typing_extensions, which doubles its import's time and adds nothing that our types use."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("msgspec")
        finally:
            del sys.modules["typing_extensions"]


def _describe(error: Exception) -> str:
    if cause := ulimits.behind(error):
        return str(cause)
    if isinstance(error, ModuleNotFoundError) and (package := _PACKAGES.get(str(error.name).split(".")[0])):
        return f"this needs the package {package}. Install it with: pip install {package}"
    if isinstance(error, DeviceFull) and "can open" in str(error):
        return f"{error}{ulimits.driver_hint()}"
    if isinstance(error, Error | OSError):
        return str(error)
    return f"internal error: {type(error).__name__}: {error}\nSet GPUQUOTA_DEBUG=1 to see where."


def _overview() -> str:
    return _OVERVIEW.format(commands="\n".join(f"  {name:<12}{text}" for name, text in COMMANDS.items()))


def _unknown(name: str) -> str:
    from difflib import get_close_matches

    if name.startswith("-"):
        return f"a command must come before {name}, as in: gpuquota run --limit 4GiB -- python train.py"
    guesses = get_close_matches(name, COMMANDS, n=1)
    hint = f"Did you mean: gpuquota {guesses[0]}" if guesses else "See: gpuquota --help"
    return f'there is no command "{name}".\n{hint}'
