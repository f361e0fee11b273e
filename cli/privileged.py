"""Finds the programs in a command that no limit can reach: for them the dynamic linker ignores LD_AUDIT."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence

_MAX_SCRIPT_LINE_BYTES = 256  # as much as the kernel reads
_MAX_WORDS = 256
_SHELL_WORD = re.compile(r"""[^\s;&|()<>'"`]+""")
_GROUP_BITS = stat.S_ISGID | stat.S_IXGRP  # the first alone means something else


def warnings(command: Sequence[str], environ: Mapping[str, str]) -> Iterator[str]:
    for program in dict.fromkeys(_programs(command, environ)):
        if cause := _privilege(program):
            yield (
                f"warning: {program} {cause}, so it and all that it starts are NOT capped.\n"
                "Run a plain copy of it, which cp makes. With sudo or su, put `gpuquota run` after that."
            )


def _programs(command: Sequence[str], environ: Mapping[str, str]) -> Iterator[str]:
    """The command's own, and those that a launcher or a shell's text may go on to start."""
    later = [part for word in command[1:_MAX_WORDS] for part in (word, *_SHELL_WORD.findall(word))]
    search_path = os.pathsep.join(os.get_exec_path(environ))
    for at, word in enumerate([command[0], *later[:_MAX_WORDS]]):
        # A bare argument such as `mount` or `at` is far more often a word than a program.
        if (at == 0 or "/" in word) and (program := shutil.which(word, path=search_path)):
            yield _interpreter(program) or program


def _interpreter(program: str) -> str | None:
    """A script's own mode counts for nothing."""
    with contextlib.suppress(OSError), open(os.open(program, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        if is_file and (line := re.match(rb"#![ \t]*([^\s\0]+)", file.read(_MAX_SCRIPT_LINE_BYTES))):
            return os.fsdecode(line[1])
    return None


def _privilege(program: str) -> str | None:
    with contextlib.suppress(OSError):
        status = os.stat(program)
        if os.statvfs(program).f_flag & os.ST_NOSUID:
            return None
        if status.st_mode & stat.S_ISUID and status.st_uid != os.getuid() and _may_change_ids():
            return "is set-uid"
        if status.st_mode & _GROUP_BITS == _GROUP_BITS and status.st_gid != os.getgid() and _may_change_ids():
            return "is set-gid"
        if os.getuid() != 0 and os.getxattr(program, "security.capability"):  # root gains nothing by them
            return "has file capabilities"
    return None


def _may_change_ids() -> bool:
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as file:
        return b"\nNoNewPrivs:\t1" not in file.read()
    return True
