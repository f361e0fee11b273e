"""Prints the script that completes gpuquota's commands and options in a shell."""

import argparse
import importlib

from gpuquota.cli.commands import COMMANDS

EXAMPLES = """\
  gpuquota completion bash > ~/.local/share/bash-completion/completions/gpuquota
  gpuquota completion zsh > ~/.zfunc/_gpuquota
  gpuquota completion fish > ~/.config/fish/completions/gpuquota.fish
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def main(options: argparse.Namespace) -> int:
    import shtab

    whole = argparse.ArgumentParser(prog="gpuquota")
    whole.add_argument("--version", action="store_true", help="show the version")
    commands = whole.add_subparsers()
    for name, summary in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=summary)
        importlib.import_module(f"gpuquota.cli.commands.{name}").configure(parser)
        for action in parser._actions:
            if isinstance(action.choices, dict):  # shtab up to 1.14.0 takes a dict for subcommands
                action.choices = list(action.choices)
            if action.dest in ("config", "command", "file"):
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(whole, options.shell))
    return 0
