"""How long a sweep takes on four cards: under the real rules in simulated time, and under simpler plans."""

import csv
import heapq
import math
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import Figure, ratios
from benchmarks.rig import Options
from gpuquota.clients.queue import plan, rows, store
from gpuquota.quota import options as job_options
from gpuquota.quota.rules.inputs import Tick
from gpuquota.quota.rules.machine import Rules
from support import GiB
from support.model.process import Runner
from support.model.world import EPOCH, World

CARDS = 4
WINDOW_TASKS = 200
LONGEST_SECONDS = 3600  # or one task of many days would be the time to finish under any plan
COLUMNS = ("run_seconds", "percent_of_card")


class Task(NamedTuple):
    seconds: float
    percent: int


def read(path: Path) -> list[Task]:
    """Raises ValueError, with the cause."""
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    lines = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").splitlines()
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip(" \t,;")]
    delimiter = max(",;\t", key=numbered[0][1].count) if numbered else ","
    table = csv.reader((line for _, line in numbered), delimiter=delimiter, skipinitialspace=True)
    header = [name.strip().lower() for name in next(table, [])]
    if missing := [name for name in COLUMNS if name not in header]:
        raise ValueError(f"its first line names no column {missing[0]}")
    tasks = []
    for (number, line), cells in zip(numbered[1:], table, strict=False):
        if delimiter == ";" and any("." in cell for cell in cells):
            raise ValueError(f"line {number} has a point, which may mark thousands. Put commas between cells")
        try:
            seconds, percent = (float(cells[header.index(name)]) for name in COLUMNS)
        except (ValueError, IndexError):
            seconds = percent = math.nan
        if not (0 < seconds < math.inf and 1 <= percent <= 100 and percent.is_integer()):
            raise ValueError(f"line {number} needs seconds above 0 and a whole percentage, not {line!r:.80}")
        tasks.append(Task(seconds, int(percent)))
    if not tasks:
        raise ValueError("it has no tasks")
    return tasks


def seeded_mix(count: int) -> list[Task]:
    """Sweeps of like trials, most of which take minutes, from a few people at once."""
    chance, tasks = random.Random(0), []
    while len(tasks) < count:
        percent, median_seconds = chance.choice((10, 20, 25, 30, 45, 50, 60, 80)), chance.uniform(120, 1200)
        for _ in range(chance.randint(1, 12)):
            tasks.append(Task(median_seconds * chance.lognormvariate(0, 1), percent))
    return tasks[:count]


def greedy_seconds(tasks: Sequence[Task]) -> float:
    """At each end, every waiting task that fits starts, in order of arrival, on the fullest card it fits."""
    now, free, waiting = 0.0, [100] * CARDS, list(tasks)
    running: list[tuple[float, int, int]] = []
    while waiting or running:
        considered, waiting = waiting, []
        for task in considered:
            if fitting := [card for card in range(CARDS) if free[card] >= task.percent]:
                card = min(fitting, key=free.__getitem__)
                free[card] -= task.percent
                heapq.heappush(running, (now + task.seconds, card, task.percent))
            else:
                waiting.append(task)
        now = running[0][0]
        while running and running[0][0] == now:
            _, card, percent = heapq.heappop(running)
            free[card] += percent
    return now


def queue_seconds(tasks: Sequence[Task]) -> float:
    """The runner's own plan says which jobs the broker's own rules are offered."""
    with tempfile.TemporaryDirectory() as folder:
        store.create(folder)
        with store.writing(folder) as queue:
            return _Sweep(queue, tasks).finish()


class _Unchecked(Rules):
    """The tests check every invariant after each event, which would take minutes here."""

    def require(self, holds: bool, promise: str) -> None:
        if not holds:
            raise RuntimeError(f"the rules broke a promise: {promise}")


class _Sweep:
    def __init__(self, queue: store.Store, tasks: Sequence[Task]) -> None:
        self.world = World([100 * GiB] * CARDS, rules=_Unchecked)
        self.queue, self.tasks = queue, dict(enumerate(tasks, 1))
        self.offers: dict[int, Runner] = {}
        self.running: list[tuple[float, int, Runner]] = []
        setting = rows.Setting(b"/", {}, 0, 0, [], {}, None, None, 100 * GiB)
        queue.add(setting, [self._row(job_id, setting) for job_id in self.tasks], ())

    def finish(self) -> float:
        began, left = self.world.now, len(self.tasks)
        while left:
            self._offer()
            if not self.running:
                raise RuntimeError("jobs wait while every card is empty")
            # The rules may admit a job at a deadline of their own, and not only when another ends.
            until = min(self.running[0][0], self.world.recovery.deadline or math.inf)
            self.world.now = max(self.world.now, until)
            if until < self.running[0][0]:
                self.world.feed(Tick())
                self.world.flush()
            while self.running and self.running[0][0] <= until:
                self._release(heapq.heappop(self.running)[2], 0)
                left -= 1
        return self.world.now - began

    def _row(self, job_id: int, setting: rows.Setting) -> rows.Row:
        options = job_options.Options.parse({"limit": f"{self.tasks[job_id].percent}%"})
        standing = rows.standing(options, "task", setting)
        return rows.Row(job_id, "task", "", b"", rows.spell(options), 0, EPOCH, None, 0, *standing)

    def _offer(self) -> None:
        """One at a time, as each answer may change the plan."""
        while True:
            for job_id in [job_id for job_id, offer in self.offers.items() if offer.admitted]:
                self.queue.update(self.queue.get(job_id), state=rows.RUNNING)
                ends_at = self.world.now + self.tasks[job_id].seconds
                heapq.heappush(self.running, (ends_at, job_id, self.offers.pop(job_id)))
            wanted = plan.offers(self.queue, 0)
            if withdrawn := self.offers.keys() - wanted:
                self._release(self.offers.pop(min(withdrawn)), None)
            elif job_id := next((each for each in wanted if each not in self.offers), None):
                limit = f"{self.tasks[job_id].percent}%"
                self.offers[job_id] = self.world.run(limit, id=str(job_id), submitted_at=EPOCH)
            else:
                return

    def _release(self, job: Runner, status: int | None) -> None:
        job.release(status)
        self.world.processes.remove(job)


def windows_of(tasks: Sequence[Task], size: int) -> list[list[Task]]:
    cut = [Task(min(task.seconds, LONGEST_SECONDS), task.percent) for task in tasks]
    return [cut[first : first + size] for first in range(0, max(1, len(cut) - size + 1), size)]


def sweeps(options: Options) -> Iterator[Figure]:
    tasks = read(options.tasks) if options.tasks else seeded_mix(12 * WINDOW_TASKS)
    windows = windows_of(tasks, WINDOW_TASKS)[: 1 if options.quick else None]
    greedy = list(map(greedy_seconds, windows))
    ours = ratios(list(map(queue_seconds, windows)), greedy)
    alone = [greedy_seconds([Task(task.seconds, 100) for task in window]) for window in windows]
    source = "the trace" if options.tasks else "a seeded mix"
    what = f"Time to finish {len(windows[0])} tasks of {source} on four cards, over a greedy packer's"
    yield Figure(what, ours, at_most=1.05)
    yield Figure(f"… in the worst of {len(windows)} windows", [max(ours)])
    yield Figure("… with one job a card", ratios(alone, greedy))
