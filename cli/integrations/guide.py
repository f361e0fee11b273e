"""Files and steps, laid out as a shell script or as YAML that can be read, pasted or run."""

import os
import shlex
import stat
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from gpuquota.clients.environment import AUDIT_MODULE, library_path
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.text import quoted

EXAMPLE_LIMIT = "8GiB"
_END = "END_OF_FILE"


@dataclass(frozen=True)
class Choices:
    limit: str | None
    name: str | None
    for_user: bool
    image: str | None
    runtime_class: str | None  # empty: the node's default runtime
    kubelet_dir: str | None
    has_node_broker: bool
    allows_count: bool


@dataclass
class Guide:
    lines: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # by base name
    warnings: list[str] = field(default_factory=list)

    def say(self, text: str, example: str = "") -> None:
        """Begins a step. `example` is for the reader to adapt, so running the script does not run it."""
        wrapped = textwrap.wrap(" ".join(text.split()), 98, break_long_words=False, break_on_hyphens=False)
        shown = [f"    {line}" for line in example.splitlines()]
        self.lines += [""] * bool(self.lines) + [f"# {line}" for line in wrapped + shown]

    def run(self, *commands: str) -> None:
        self.lines += commands

    def write(self, path: str, text: str, mode: str = "644", *, keep: bool = False) -> None:
        """With `keep`, a file that is there already stays as it is."""
        self.files[os.path.basename(path)] = text
        guard = f"[ -e {shlex.quote(path)} ] || " * keep
        self.run(f"{guard}install -D -m {mode} /dev/stdin {shlex.quote(path)} <<'{_END}'", text + _END)

    def needs_everyone_to_read_the_install(self) -> None:
        paths = (Path(sys.executable).resolve(), Path(sys.prefix), Path(audit_module()))
        closed = (p for path in paths for p in path.parents if not p.stat().st_mode & stat.S_IXOTH)
        if folder := next(closed, None):
            self.warnings.append(
                f"other users cannot enter {folder}, where this Python or gpuquota lies. Install it with "
                "the system's Python in a place such as /opt/gpuquota, and run this command from there"
            )

    def script(self) -> str:
        return "\n".join(self.lines) + "\n"


def one_line(text: str) -> str:
    """Every format here can quote any character but a control character."""
    if not text.isprintable():
        raise InvalidValue(f"{quoted(text)} has a control character, which cannot go into these files")
    return text


def python() -> str:
    return one_line(sys.executable)


def audit_module() -> str:
    return one_line(library_path(AUDIT_MODULE))


def starter_config(limit: str | None) -> str:
    return f'[defaults]\nlimit = "{limit or EXAMPLE_LIMIT}"  # for a job that names none\n'
