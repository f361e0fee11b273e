"""Puts like jobs, such as the runs of a sweep, in one row, and says what tells them apart."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import TypeVar

from gpuquota.quota.messages import JobRecord, JobStatus
from gpuquota.quota.text import printable

T = TypeVar("T")
Job = JobStatus | JobRecord

MOST_UNFOLDED = 10  # a list of up to this many jobs is left as it is
HINT = "A row of like jobs shows their largest figures; --all lists each job."

_FEWEST = 3  # a row of two would save nothing
_IDS_CHARS = 13
_LISTED_VALUES = 4
_READ_AT_EACH_END = 100  # to compare 10,000 long commands would take most of a second
_PROGRAM_WORDS = 2  # as in `python train.py`
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e-?\d+)?)")
_BREAK = re.compile(r"([ =])")


def fold(items: Iterable[T], likeness: Callable[[T], Hashable]) -> list[list[T]]:
    """The rows, each in the place of its first item."""
    groups: dict[Hashable, list[T]] = {}
    placed = []
    for item in items:
        group = groups.setdefault(likeness(item), [])
        group.append(item)
        if len(group) < _FEWEST:
            placed.append((item, group))
    return [
        [item] if len(group) < _FEWEST else group
        for item, group in placed
        if len(group) < _FEWEST or item is group[0]
    ]


def family(job: Job) -> tuple[str, str]:
    """The same for one user's `seed-1` and `seed-2`."""
    return job.user, _stem(job.name)


@functools.lru_cache(maxsize=1 << 15)
def _stem(name: str) -> str:
    return _NUMBER.sub("0", name)


def names(jobs: Sequence[Job]) -> str:
    """`seed-* x40`, for jobs of one family."""
    pieces = zip(*map(_NUMBER.split, {job.name for job in _ends(jobs)}), strict=False)
    name = "".join(each[0] if len(set(each)) == 1 else "*" for each in pieces)
    return name if len(jobs) == 1 else f"{name} x{len(jobs)}"


def ids(jobs: Sequence[Job]) -> str:
    if len(jobs) > 1 and all(job.id.isdecimal() for job in jobs):
        return spans(int(job.id) for job in jobs)
    return jobs[0].id + ",..." * (len(jobs) > 1)


def spans(numbers: Iterable[int]) -> str:
    """`3-9,12`, or `3-9,...,40`."""
    parts = []
    for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    whole = ",".join(parts)
    return whole if len(whole) <= _IDS_CHARS or len(parts) < _FEWEST else f"{parts[0]},...,{parts[-1]}"


def commands(jobs: Sequence[Job]) -> str:
    """`python train.py --lr {0.01,0.1} --seed {1,2,...,20}`"""
    words: list[str] = []
    in_order = _ends(sorted(jobs, key=lambda job: (len(job.id), job.id)))
    distinct = [_BREAK.split(text) for text in dict.fromkeys(job.command for job in in_order) if text]
    for column in itertools.zip_longest(*distinct):
        values = list(dict.fromkeys(column))
        if None in values or (len(values) > 1 and " " in values):  # from here on they do not line up
            return "".join(words).rstrip() + " ..."
        values.sort(key=_by_numbers)
        if len(values) > (_LISTED_VALUES if len(in_order) == len(jobs) else 1):
            values[2:-1] = ["..."]
        words.append(values[0] if len(values) == 1 else "{" + ",".join(values) + "}")
    return "".join(words)


def common_words(jobs: Iterable[Job]) -> Mapping[tuple[str, str], Set[str]]:
    """For each family with several commands, the words that are in them all. For any other, none."""
    texts = defaultdict(list)
    for job in jobs:
        if job.command:
            texts[family(job)].append(job.command)
    common = defaultdict(set)
    for key, found in texts.items():
        first, *others = set(_ends(found))
        if others:
            common[key] = set(first.split(" ")).intersection(*(text.split(" ") for text in others))
    return common


def _by_numbers(word: str) -> list[float | str]:
    return [float(piece) if at % 2 else piece for at, piece in enumerate(_NUMBER.split(word))]


def _ends(items: Sequence[T]) -> Sequence[T]:
    return [*items[:_READ_AT_EACH_END], *items[_READ_AT_EACH_END:][-_READ_AT_EACH_END:]]


def shorten(command: str, common: Set[str], max_chars: int) -> str:
    """Leaves out the program's folder, then the words that like jobs have too, and only then the end."""
    if len(command) <= max_chars:
        return command
    words = command.split(" ")
    kept = [words[0].rpartition("/")[2], *words[1:]]
    excess = len(" ".join(kept)) - max_chars
    for at, (word, after) in enumerate(itertools.pairwise([*words, words[0]])):
        is_telling = word not in common or (word.startswith("-") and after not in common)
        if at >= _PROGRAM_WORDS and excess > 0 and not is_telling:
            is_first = kept[at - 1] not in ("...", "")
            kept[at] = "..." if is_first else ""
            excess -= len(word) + (-3 if is_first else 1)
    return printable(" ".join(filter(None, kept)), max_chars)
