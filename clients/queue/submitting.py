"""Adds jobs to the caller's queue: all of them, or none."""

import os
import resource
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuquota.clients.api import terms
from gpuquota.clients.api.channel import Control
from gpuquota.clients.api.rendezvous import tell_user, warn
from gpuquota.clients.environment import drop_consent, is_outer_time_limit, without_job
from gpuquota.clients.queue import booking, host, launch, logout, place, rows, store, sweep
from gpuquota.clients.queue.rows import ENDED, Row, Setting
from gpuquota.quota import tree
from gpuquota.quota.errors import Error, InvalidValue
from gpuquota.quota.options import Options
from gpuquota.quota.text import printable, quoted

MOST_RETRIES = 1000
_ULIMITS = [kind for kind in range(16) if kind != tree.RLIMIT_LOCKS]  # that one marks the caller's own job


class Command(NamedTuple):
    words: Sequence[str]
    shown: str

    @classmethod
    def of_line(cls, line: str, shell: str) -> "Command":
        return cls([shell, "-c", line], line)


def parse_retries(count: object) -> int:
    text = str(count).strip()
    if not (text.isascii() and text.isdecimal() and len(text) < 8 and int(text) <= MOST_RETRIES):
        raise InvalidValue(f"{quoted(text)} is not a number of retries. Write 0 to {MOST_RETRIES}")
    return int(text)


def with_variables(given: Options, environ: Mapping[str, str]) -> Options:
    """A request that came with the limit of the job around the caller does not go with another limit."""
    passed_over = {"scope", *given.texts(), *(["gpus"] if "device" in given else [])}
    if "limit" in given and "GPUQUOTA_JOB" in environ:
        passed_over |= {"request", "job_request"}
    if is_outer_time_limit(environ):
        passed_over.add("time_limit")
    drop_consent(environ := dict(environ))
    return Options.from_variables(environ, but=passed_over) | given


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Error("the current folder has been removed, so a job could not run in it") from None


def command_of(
    given: str | Sequence[str], folder: str, environ: Mapping[str, str], *, is_later: bool = False
) -> Command:
    """Text is for the shell. A misspelt command should not queue for hours first.

    With `is_later` it comes after another job, which may yet make a program that is given by its path.
    """
    if not (given.strip() if isinstance(given, str) else given):
        raise InvalidValue("there is no command to run")
    if isinstance(given, str):
        if fault := sweep.first_fault([(1, given)], folder, environ, is_later=is_later):
            raise InvalidValue(f"the command {fault[1]}")
        return Command.of_line(given, sweep.shell(environ))
    if any("\0" in word for word in given):
        raise InvalidValue("the command has a NUL byte")
    program = given[0]
    paths = [os.path.join(folder, each) for each in ([""] if "/" in program else os.get_exec_path(environ))]
    candidates = [os.path.join(path, program) for path in paths if program]
    if not ((is_later and "/" in program) or any(map(shutil.which, candidates))):
        cause = "it cannot be executed" if any(map(os.path.exists, candidates)) else "command not found"
        raise InvalidValue(f"cannot run {quoted(program)}: {cause}")
    return Command(given, " ".join(given))


def submit(
    control: Control,
    commands: Sequence[Command],
    options: Options,
    *,
    folder: str,
    environ: Mapping[str, str],
    retries: int = 0,
    after: Sequence[str] = (),
) -> list[str]:
    """Returns their ids."""
    if options.scope == "process":
        raise InvalidValue("a submitted job waits for one limit, so its scope cannot be process")
    home = place.folder_for(control.rendezvous)
    store.create(home)
    with store.reading(home) as queue:
        _unfinished(queue, after)  # before any id is spent
        highest_id = queue.highest_id()
    first = terms.reservation_request(commands[0].words, options, environ)
    first.command = printable(commands[0].shown)
    booked = booking.book(control, first, len(commands), highest_id)
    setting = _setting(folder, environ, first.cards, first.visible, booked.most_limit_bytes)
    now, text = time.time(), rows.spell(options)
    deadline = None if options.wait is None else now + options.wait
    new = []
    for job_id, (words, shown) in enumerate(commands, booked.first_id):
        name = options.name or tree.default_name(words)
        packed = b"\0".join(map(os.fsencode, words))
        standing = rows.standing(options, name, setting)
        new.append(
            Row(job_id, name, printable(shown), packed, text, 0, now, now, deadline, retries, *standing)
        )
    with store.writing(home) as queue:
        queue.add(setting, new, _unfinished(queue, after))
    ids = [str(row.id) for row in new]
    try:
        warn(booked.warnings)
        launch.wake(home, control.rendezvous)
    except KeyboardInterrupt:
        tell_user(f"gpuquota: {in_queue(ids)} already. To set that going: gpuquota submit --resume")
        raise
    except Error as error:  # the jobs are in the queue, so the caller must have their ids
        tell_user(f"gpuquota: warning: {error}. Try again with: gpuquota submit --resume")
    paths = (folder, home, control.rendezvous.path, environ.get("TMPDIR", ""))
    runner_pid = launch.runner_pid(home)
    warn(list(filter(None, (logout.warning(runner_pid, paths), _handicap(runner_pid, setting)))))
    return ids


def in_queue(ids: Sequence[str]) -> str:
    """For a caller who does not get the ids, and would submit the jobs again."""
    return (
        f"job {ids[0]} is in the queue" if len(ids) == 1 else f"jobs {ids[0]} to {ids[-1]} are in the queue"
    )


def _handicap(runner_pid: int | None, setting: Setting) -> str | None:
    """What the runner has from the `submit` that started it, and has no right to undo for these jobs."""
    if runner_pid is None or os.geteuid() == 0:
        return None
    try:
        if host.name_of(runner_pid) != "gpuquota-runner":  # an old pid, or one of another container
            return None
        nice = os.getpriority(os.PRIO_PROCESS, runner_pid)
        groups = host.groups_of(runner_pid)
        ceilings = host.hard_ulimits_of(runner_pid)
    except OSError:  # it has run them, and left
        return None
    differences = {
        f"nice {nice}": nice > setting.nice,
        "other groups": groups != host.groups_of(os.getpid()),
        "lower ulimits": any(ceilings[kind] < soft % 2**64 for kind, (soft, _) in setting.ulimits.items()),
    }
    if not (found := [text for text, differs in differences.items() if differs]):
        return None
    return (
        f"your jobs start with {' and '.join(found)}, as the submit that started your runner had. "
        f"For a new runner, which leaves running jobs alone: kill {runner_pid}; gpuquota submit --resume"
    )


def _unfinished(queue: store.Store, after: Sequence[str]) -> list[int]:
    """The ids of those of `after` that have yet to succeed."""
    firsts: dict[int, Row] = {}
    for job in after:
        found = queue.find(job)
        if str(found[0].id) != job.strip():
            # A name stands for a whole sweep, some of which may have failed by now.
            since = min(row.submitted_at for row in found)
            found = queue.select("name = ? AND submitted_at >= ?", found[0].name, since)
        firsts |= {row.id: row for row in found if not row.has_succeeded}
    for row in firsts.values():
        if row.state == ENDED:
            raise InvalidValue(f"{row.named} {row.outcome}, so a job that comes after it would never start")
    return list(firsts)


def _setting(
    folder: str, environ: Mapping[str, str], cards: list[str] | None, visible: str | None, most_bytes: int
) -> Setting:
    with open("/proc/self/status", "rb") as status:  # `os.umask` would change it under other threads
        umask = next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), 0o022)
    return Setting(
        folder=os.fsencode(folder),
        environ={os.fsencode(name): os.fsencode(value) for name, value in without_job(environ).items()},
        umask=umask,
        nice=os.getpriority(os.PRIO_PROCESS, 0),
        cpus=sorted(os.sched_getaffinity(0)),
        ulimits={kind: resource.getrlimit(kind) for kind in _ULIMITS},
        cards=cards,
        visible=visible,
        most_limit_bytes=most_bytes,
    )
