"""Runs a command, and every process that it starts, under one GPU memory limit.

It waits until the request fits, and the command sees only the GPUs that it was given. Input, the
terminal, signals and the exit status pass through. Its own failures are 125, 126 (the command cannot be
executed) and 127 (it was not found). A GPUQUOTA_ variable is the default for the option of its name.
"""

import argparse
import contextlib
import ctypes
import errno
import os
import signal
import threading
from collections.abc import Mapping, Sequence

from gpuquota.cli import privileged
from gpuquota.cli.options import add_command, checked, command_of
from gpuquota.cli.output import say
from gpuquota.cli.supervisor import Supervisor, exit_like
from gpuquota.clients.api import terms
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import CannotStart, Rendezvous
from gpuquota.clients.api.reservation import Reservation, environment_for
from gpuquota.clients.children import pressure_environment
from gpuquota.clients.environment import drop_consent, is_outer_time_limit
from gpuquota.quota import messages, tree
from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.options import FLAG, VARIABLE, Options, given_in
from gpuquota.quota.sizes import GIB, Size
from gpuquota.quota.text import quoted

EXAMPLES = """\
  gpuquota run --limit 4GiB -- python train.py
  gpuquota run --limit 20GiB --request 8GiB --name chat -- ./server
  gpuquota run --limit 50% --gpus 2 --wait 2h -- torchrun --nproc-per-node 2 train.py
  gpuquota run --limit auto -- python train.py
  gpuquota run --measure -- python train.py
"""

FAILURE = 125
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127
_MEASURED_REQUEST = Size(GIB)
_ADVICE_SECONDS = 2.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gpuquota run --limit SIZE [options] -- CMD..."
    add_options(parser)
    add_command(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    for name, option in given_in(FLAG).items():
        add, text = (
            (where if name in ("gpus", "device") else parser).add_argument,
            option.help.replace("%", "%%"),
        )
        if option.metavar:
            add(option.flag, metavar=option.metavar, type=checked(option.read), help=text)
        else:
            add(option.flag, action="store_const", const=True, help=text)


def main(arguments: argparse.Namespace) -> int:
    command, options = command_of(arguments), options_of(arguments)
    if not _exists(command[0]):  # a misspelt command should not queue for hours first
        return _explain(command[0], errno.ENOENT)
    environ = callers_environment()
    for warning in privileged.warnings(command, environ):
        say(warning)
    request = terms.reservation_request(command, options)
    request.runs_command = True
    try:
        reservation = Reservation(Control(Rendezvous()), request, say)
    except KeyboardInterrupt:
        return exit_like(-signal.SIGINT)
    except CannotStart:
        if options.measure or options.gpus or options.device or options.hold or _has_driver():
            raise
        # With no driver there is nothing to reserve. The shim explains that to a command that wants a GPU.
        return exit_like(_supervise(command, environment_for(request, environ, os.getpid())))

    if options.scope == "process":
        # Each process is admitted for itself, and would wait for ever behind a share that none of them uses.
        reservation.release()
        return exit_like(_supervise(command, reservation.environment(environ)))

    status = FAILURE
    try:
        status = _supervise(command, reservation.environment(environ), reservation, options.on_pressure)
    finally:
        record = reservation.release(status)
    has_failed = status not in (0, -signal.SIGINT) and not (record and record.stopped_by)
    was_denied = bool(record and record.denials and record.gpus)
    if options.measure or (was_denied and has_failed):
        from gpuquota.cli.views import measure, rerun

        most_bytes = _most_bytes(request, record)
        if options.measure:
            say(measure.report(record, most_bytes))
        if record and was_denied:
            say(rerun.report(record, _given(arguments, options), command, most_bytes))
    return exit_like(status)


def options_of(arguments: argparse.Namespace) -> Options:
    """The flags of `add_options`, over the variables."""
    typed = _typed(arguments)
    flags, environ = Options.parse(typed), dict(os.environ)
    if ("limit" in flags or flags.measure) and "GPUQUOTA_JOB" in environ:
        environ.pop("GPUQUOTA_REQUEST", None)  # it goes with the limit of the job around this one
    elif tree.place_of(environ) == tree.OWN:
        tree.leave_parent(environ)
    if flags.measure and ("limit" not in flags or flags.limit.is_auto):
        flags = flags.replace(limit=Options().limit)  # max, whatever the variable says
    if "request" in flags:
        environ.pop("GPUQUOTA_JOB_REQUEST", None)  # one that was typed is no parent's
    if is_outer_time_limit(environ):
        del environ["GPUQUOTA_TIME_LIMIT"]
    drop_consent(environ)
    if "device" in flags:
        environ.pop("GPUQUOTA_GPUS", None)
    options = Options.from_variables(environ, but={*typed, *flags.texts()}) | flags
    if options.scope == "process" and (options.measure or options.hold or options.on_pressure):
        raise InvalidValue("--measure, --hold and --on-pressure need one job, not one for each process")
    if not options.measure:
        return options
    if options.limit.is_max and "request" not in options:
        # It borrows the rest, so that it neither waits for an empty card nor keeps others off one.
        options = options.replace(request=_MEASURED_REQUEST, job_request=_MEASURED_REQUEST)
    return Options(allocator="direct") | options  # the unused part of a slab is no need of the job's


def _typed(arguments: argparse.Namespace) -> dict[str, str | bool]:
    return {name: text for name in given_in(FLAG) if (text := getattr(arguments, name, None)) is not None}


def _given(arguments: argparse.Namespace, options: Options) -> dict[str, str | bool]:
    """With the variables that counted, which may have been set for this one command."""
    variables = {
        name: text
        for name, option in given_in(FLAG).items()
        if VARIABLE in option.places
        and (text := os.environ.get(option.variable, "").strip())
        and name in options
        and not (name == "limit" and options.measure)
    }
    return variables | _typed(arguments)


def _most_bytes(request: messages.Reserve, record: messages.JobRecord | None) -> int:
    """The largest limit that the job could have. If the broker does not say, the one that it had is safe."""
    try:
        control = Control(Rendezvous(), start=False, timeout=_ADVICE_SECONDS)
        return control.call(messages.Book(request, count=0), messages.Booked).most_limit_bytes
    except (Error, OSError):
        return max((share.limit_bytes for share in record.gpus), default=0) if record else 0


def _supervise(
    command: Sequence[str],
    environ: Mapping[str, str],
    reservation: Reservation | None = None,
    on_pressure: str | None = None,
) -> int:
    try:
        supervisor = Supervisor(command, environ)
    except OSError as error:
        return _explain(command[0], error.errno or errno.ENOEXEC)
    if reservation is not None:
        hook = _PressureHook(supervisor, on_pressure, reservation.job.id) if on_pressure else None
        reservation.keep(supervisor.pid, hook)
    return supervisor.wait()


class _PressureHook:
    """Runs the user's command on pressure, but never twice at once."""

    def __init__(self, supervisor: Supervisor, script: str, job_id: str) -> None:
        self._supervisor = supervisor
        self._script = script
        self._job_id = job_id
        self._running = threading.Lock()

    def __call__(self, event: messages.Event) -> None:
        if not self._running.acquire(blocking=False):
            return
        environ = pressure_environment(os.environ, self._job_id, self._supervisor.pid, event)
        try:
            self._supervisor.run_aside(self._script, environ, self._ended)
        except OSError as error:
            say(f"the --on-pressure command could not be started: {error.strerror}")
            self._running.release()

    def _ended(self, status: int) -> None:
        if status:
            say(f"the --on-pressure command failed with status {status}")
        self._running.release()


def _exists(program: str) -> bool:
    for folder in [""] if "/" in program else os.get_exec_path():
        try:
            os.stat(os.path.join(folder, program))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            pass  # the attempt to execute it will say what is wrong
        return bool(program)
    return False


def _explain(program: str, number: int) -> int:
    if number != errno.ENOENT:
        say(f"cannot execute {quoted(program)}: {os.strerror(number)}")
        return _CANNOT_EXECUTE
    cause = "the interpreter that it names was not found" if _exists(program) else "command not found"
    say(f"cannot run {quoted(program)}: {cause}")
    return _NOT_FOUND


def callers_environment() -> dict[str, str]:
    """Ours, without the LC_CTYPE that Python gives itself under the C locale."""
    environ = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
        environ.pop("LC_CTYPE", None)
        environ.update(entry.partition("=")[::2] for entry in entries if entry.startswith("LC_CTYPE="))
    return environ


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
