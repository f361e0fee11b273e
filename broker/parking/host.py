"""Whether the host can take what a park moves, which becomes anonymous memory of the job's own processes.

It reads only what Linux shows to every user. Every call here may block.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from gpuquota.quota.sizes import format_bytes
from gpuquota.quota.text import printable

_LEAST_RESERVE_BYTES = 512 << 20
_RESERVE_SHARE = 50  # the machine keeps this fraction of its memory
_SLACK_BYTES = 64 << 20  # under any limit, for the threads that run on meanwhile
_SLACK_SHARE = 128  # and this fraction of the image, for its page tables
_ULIMITS = (("-v", "Max address space", "VmSize"), ("-d", "Max data size", "VmData"))
# For cgroup v2 and v1: the files of a limit and of what counts against it.
_CGROUP_LIMITS = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    ("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"),
)

Images = Mapping[int, int]  # bytes by pid
_Room = tuple[str, int, int]  # whose, what it has left, and what it is asked for


class _OutOfSight(Exception):
    pass


def problem(images: Images, others: Images, coming_bytes: int, proc: Path = Path("/proc")) -> str | None:
    """Why not, as a clause. Other jobs are about to move `coming_bytes`, which includes `others`."""
    try:
        for whose, left_bytes, size_bytes in _rooms(images, others, coming_bytes, proc):
            needed_bytes = size_bytes + _SLACK_BYTES + size_bytes // _SLACK_SHARE
            if left_bytes < needed_bytes:
                left, needed = format_bytes(max(0, left_bytes)), format_bytes(needed_bytes)
                return f"{whose} has {left} left, and it needs {needed}"
    except _OutOfSight:
        return "its memory cgroup is outside the broker's container, so its limit is not known"
    except OSError as error:
        return f"its memory limits cannot be read ({printable(str(error.filename))}: {error.strerror})"
    return None


def _rooms(images: Images, others: Images, coming_bytes: int, proc: Path) -> Iterator[_Room]:
    """The job's own limits first: its user can do something about those."""
    for pid, size_bytes in images.items():
        yield from _under_ulimits(proc / str(pid), size_bytes)
    yield from _in_cgroups(images, others, proc)
    memory, size_bytes = _figures(proc / "meminfo"), sum(images.values())
    kept_bytes = coming_bytes + max(_LEAST_RESERVE_BYTES, memory["MemTotal"] // _RESERVE_SHARE)
    yield "host memory", memory.get("MemAvailable", memory["MemFree"]) - kept_bytes, size_bytes
    if _number(proc / "sys/vm/overcommit_memory") == 2:
        left_bytes = memory["CommitLimit"] - memory["Committed_AS"] - kept_bytes
        yield "the host's commit limit (vm.overcommit_memory is 2)", left_bytes, size_bytes


def _under_ulimits(process: Path, size_bytes: int) -> Iterator[_Room]:
    limits = _read(process / "limits")
    for flag, title, field in _ULIMITS:
        if soft := re.search(rf"^{title} +(\d+)", limits, re.MULTILINE):
            used_bytes = _figures(process / "status").get(field, 0)
            yield f"its ulimit {flag}", int(soft[1]) - used_bytes, size_bytes


def _in_cgroups(images: Images, others: Images, proc: Path) -> Iterator[_Room]:
    mounts = _read(proc / "self/mountinfo")
    asked, coming = Counter[Path](), Counter[Path]()
    for pid, size_bytes in images.items():
        asked.update(dict.fromkeys(_cgroups_above(proc / str(pid), mounts), size_bytes))
    for pid, size_bytes in others.items():
        try:
            coming.update(dict.fromkeys(_cgroups_above(proc / str(pid), mounts), size_bytes))
        except (OSError, _OutOfSight):
            continue  # it has ended
    for folder, size_bytes in asked.items():
        for left_bytes in _left_in(folder):
            yield "its memory cgroup", left_bytes - coming[folder], size_bytes


def _cgroups_above(process: Path, mounts: str) -> list[Path]:
    """The folders of its memory cgroup and those above it. None where no such cgroups are mounted."""
    entries = [line.split(":", 2) for line in _read(process / "cgroup").split("\n") if line]
    first_version = [path for _, controllers, path in entries if "memory" in controllers.split(",")]
    paths = first_version or [path for number, _, path in entries if number == "0"]
    views = list(_mounted(mounts, "cgroup" if first_version else "cgroup2"))
    if not (paths and views):
        return []
    path = PurePosixPath(paths[0])
    for root, folder in sorted(views, key=lambda view: len(view[0].parts)):
        if path.is_relative_to(root) and ".." not in (inner := path.relative_to(root)).parts:
            return [folder / each for each in (inner, *inner.parents)]
    raise _OutOfSight


def _mounted(mounts: str, kind: str) -> Iterator[tuple[PurePosixPath, Path]]:
    """Each cgroup that is the top of a mount, and its folder."""
    for line in filter(None, mounts.split("\n")):
        place, _, source = line.partition(" - ")
        words = source.split(" ")
        if words[0] == kind and (kind == "cgroup2" or "memory" in words[-1].split(",")):
            root, folder = (_unescaped(word) for word in place.split(" ")[3:5])
            yield PurePosixPath(root), Path(folder)


def _unescaped(word: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), word)


def _left_in(folder: Path) -> Iterator[int]:
    for limit, use in _CGROUP_LIMITS:
        if (limit_bytes := _number(folder / limit)) is None:
            continue
        stat = _figures(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
        if limit == "memory.limit_in_bytes":  # this also tells of cgroups above a container's own
            limit_bytes = min(limit_bytes, stat.get("hierarchical_memory_limit", limit_bytes))
        # Shared memory is on neither list. In v1, only the totals include the cgroups below.
        kinds = ("active_file", "inactive_file", "slab_reclaimable")
        cache_bytes = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)
        yield limit_bytes - max(0, (_number(folder / use) or 0) - cache_bytes)


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def _number(path: Path) -> int | None:
    """None for "max", and where there is no such file."""
    try:
        text = _read(path).strip()
    except FileNotFoundError:
        return None
    return int(text) if text.isdecimal() else None


def _figures(path: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _read(path), re.MULTILINE)
    return {name: int(number) << (10 if unit else 0) for name, number, unit in lines}
