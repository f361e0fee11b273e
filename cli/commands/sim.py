"""Run a command on simulated GPUs.

All that the command starts sees the same cards, and has a broker folder, state and config of its own.
Nothing is capped unless it asks to be. The cards hold real bytes but run no kernels. When the command
ends, so do the cards and any broker that was started on them.
"""

import argparse
import contextlib
import errno
import os
import re
import signal
from collections.abc import Iterator, Sequence

from gpuquota.cli.options import add_command, command_of
from gpuquota.cli.output import say
from gpuquota.cli.supervisor import Supervisor, exit_like
from gpuquota.quota.errors import Error
from gpuquota.quota.sizes import parse_bytes
from gpuquota.simulator.control import MAX_GPUS
from gpuquota.simulator.machine import Machine, parse_settings
from gpuquota.simulator.strays import end_stray_brokers

EXAMPLES = """\
  gpuquota sim -- bash
  gpuquota sim -- env GPUQUOTA_LIMIT=2GiB python job.py
  gpuquota sim --gpus 2x24GiB --context 414MiB -- gpuquota status
"""

_DEFAULTS = [
    "host_functions=prompt",  # a program may wait for one outside the driver
    "checkpoint_time_percent=100",  # parking takes as long as is reported
]
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpus",
        type=_cards,
        default="16GiB",
        metavar="SIZES",
        help="the cards: 4x16GiB, or 16GiB,8GiB, or none (default: one of 16GiB)",
    )
    parser.add_argument(
        "--context",
        type=_size,
        default="256MiB",
        metavar="SIZE",
        help="the cost of a context (default: 256MiB)",
    )
    parser.add_argument(
        "--reserved",
        type=_size,
        default=0,
        metavar="SIZE",
        help="what the driver keeps of each card (default: 0)",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change how the driver behaves, as in pool_ipc=refused; may be repeated",
    )
    add_command(parser)


def main(options: argparse.Namespace) -> int:
    command = command_of(options)
    try:
        settings = [*_DEFAULTS, *os.environ.get("GPUQUOTA_SIM_SET", "").split(","), *options.set]
        machine = Machine(options.gpus, options.context, options.reserved, parse_settings(settings))
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error)) from None
    return run_on(machine, command)


def run_on(machine: Machine, command: Sequence[str]) -> int:
    """Runs the command as a shell would, removes the machine, and ends as the command did."""
    with machine, _janitor(machine):
        try:
            supervisor = Supervisor(command, machine.env)
        except OSError as error:
            is_missing = error.errno == errno.ENOENT
            say(f'cannot run "{command[0]}": {"command not found" if is_missing else error.strerror}')
            return _NOT_FOUND if is_missing else _CANNOT_EXECUTE
        status = supervisor.wait()
    return exit_like(status)


@contextlib.contextmanager
def _janitor(machine: Machine) -> Iterator[None]:
    """Clears up from a process in a session of its own, which still can after ours has had SIGKILL."""
    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.setsid()
            os.close(write_end)
            os.dup2(read_end, 0)
            os.closerange(1, 3)  # a pipeline must not wait for us
            os.read(0, 1)
            end_stray_brokers(machine.env["GPUQUOTA_SIM"])
            machine.close()
        finally:
            os._exit(0)
    os.close(read_end)
    try:
        yield
    finally:
        os.close(write_end)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _cards(text: str) -> list[int]:
    if text.strip().lower() in ("none", "0"):
        return []
    sizes: list[int] = []
    for part in text.split(","):
        several = re.fullmatch(r"\s*(\d{1,9})\s*[xX](.*)", part)
        count = int(several[1]) if several else 1
        if len(sizes) + count > MAX_GPUS:
            raise argparse.ArgumentTypeError(f"a simulated machine has at most {MAX_GPUS} GPUs")
        sizes += [_size(several[2] if several else part, allow_zero=False)] * count
    return sizes


def _size(text: str, allow_zero: bool = True) -> int:
    try:
        return parse_bytes(text, allow_zero=allow_zero)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
