"""One run of the stages: gives each its turn, and watches pytest from outside."""

import collections
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from real import findings
from real.runner import descendants, outcomes, results
from real.runner.stages import Stage

TEST_SECONDS = 90  # unless the test has a timeout mark
BETWEEN_TESTS_SECONDS = 90  # which includes pytest's start
LOOK_SECONDS = 0.05
_NO_FAULT_OF_PYTESTS = (0, 1, 2, 5)  # its exit statuses: passed, failed, told to stop, nothing to run


class Run:
    def __init__(self, stages: Sequence[Stage], folder: Path, began: float, deadline: float) -> None:
        """Both times are of time.monotonic(). The working folder must be the project's root."""
        self._stages = stages
        self._folder = folder
        self._began = began
        self._end = deadline - descendants.DYING_SECONDS
        self._had_turn: set[str] = set()
        self._told: dict[str, outcomes.Entry] = {}

    def go(self, earlier: Path | None = None, *, retry: bool = False) -> bool:
        """Returns whether every stage passed."""
        os.environ["REAL_CARD_RESULTS"] = str(self._folder)
        results.prepare(self._folder, earlier, retry=retry)
        self._told = outcomes.read()
        self._summarise()
        if not descendants.adopt_orphans():
            self._say("this kernel lets no process adopt orphans, so a killed test may leave its broker")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._end_now)

        # Tests that are killed leave their folders behind.
        with tempfile.TemporaryDirectory(prefix="rc-", ignore_cleanup_errors=True) as scratch:
            os.chmod(scratch, 0o1777)
            for stage in self._stages:
                if stage.share_seconds < math.inf:
                    self._turn(stage, stage.share_seconds, scratch)
            for stage in self._stages:
                self._turn(stage, math.inf, scratch)

        summary = self._summarise()
        self._report(summary)
        return set(summary.values()) == {outcomes.PASSED}

    def _end_now(self, *_: object) -> None:
        self._end = time.monotonic()

    def _turn(self, stage: Stage, seconds: float, scratch: str) -> None:
        def has_work() -> bool:
            return stage.name not in self._had_turn or outcomes.WAITING in outcomes.of_tests_in(stage.name)

        until = time.monotonic() + seconds
        while has_work() and time.monotonic() < min(until, self._end):
            self._had_turn.add(stage.name)
            can_go_on = self._pytest(stage, until, scratch)
            self._summarise()
            if not has_work():
                self._say(f"stage {stage.name} is done: {outcomes.of_stage(stage.name)}")
            if not can_go_on:
                return

    def _pytest(self, stage: Stage, until: float, scratch: str) -> bool:
        """Returns False if pytest itself is at fault, so that starting it again would not help."""
        command = [sys.executable, "-u", "-m", "pytest", "--gpu", "-v", "--tb=short", "--no-summary"]
        command += ["-m", "not slow and not soak", "--continue-on-collection-errors"]
        command += ["-p", "no:cacheprovider", "-p", "pytest_timeout", "-p", "real.runner.plugin"]
        command += [
            f"--stage={stage.name}",
            f"--timeout={TEST_SECONDS}",
            f"--start-until={until}",
            *stage.arguments,
        ]
        waited = self._waiting(stage)
        with (self._folder / "log.txt").open("ab") as log:
            process = subprocess.Popen(
                command,
                # The Python that has PyTorch may have any plugins.
                env=os.environ | {"TMPDIR": scratch, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            status = self._watch(process.pid)
        finally:
            if survivors := descendants.end_all():
                self._say(f"these processes outlive SIGKILL, and may still hold the card: {survivors}")
            process.poll()
            (self._folder / findings.DRAFT).unlink(missing_ok=True)

        is_late = time.monotonic() >= self._end
        how = "hung, and was killed" if status is None else f"ended with status {status}"
        can_go_on = True
        if test := self._running(outcomes.read()):
            if is_late:
                outcomes.note(test, stage.name, outcomes.WAITING)
            else:
                outcome = outcomes.TIMED_OUT if status is None else outcomes.FAILED
                outcomes.note(test, stage.name, outcome, detail=f"pytest {how}")
        elif not is_late:
            is_stuck = bool(waited) and self._waiting(stage) == waited
            if status not in _NO_FAULT_OF_PYTESTS or is_stuck or not outcomes.of_tests_in(stage.name):
                detail = f"pytest {how} while it ran no test. See log.txt"
                outcomes.note(f"stage {stage.name}", stage.name, outcomes.FAILED, detail=detail)
                can_go_on = False
        self._tell(outcomes.read())
        return can_go_on

    def _watch(self, pid: int) -> int | None:
        """Returns pytest's exit status, or None once it must be killed."""
        seen, since = outcomes.read(), time.monotonic()
        while pid not in (ended := descendants.reap()):
            if (entries := outcomes.read()) != seen:
                seen, since = entries, time.monotonic()
                self._tell(entries)
            test = self._running(entries)
            # pytest-timeout comes first, since it shows where the test hung. It cannot stop a call in C.
            limit_seconds = 1.2 * entries[test]["limit_seconds"] if test else BETWEEN_TESTS_SECONDS
            if time.monotonic() >= min(since + limit_seconds, self._end):
                return None
            time.sleep(LOOK_SECONDS)
        return ended[pid]

    @staticmethod
    def _running(entries: dict[str, outcomes.Entry]) -> str | None:
        return next((test for test, entry in entries.items() if entry["outcome"] == outcomes.RUNNING), None)

    @staticmethod
    def _waiting(stage: Stage) -> set[str]:
        waiting = {"stage": stage.name, "outcome": outcomes.WAITING}
        return {test for test, entry in outcomes.read().items() if entry == waiting}

    def _tell(self, entries: dict[str, outcomes.Entry]) -> None:
        for test, entry in entries.items():
            is_result = entry["outcome"] not in (outcomes.WAITING, outcomes.RUNNING)
            if is_result and self._told.get(test) != entry:
                self._say(f"{entry['outcome']:9} {test}", logged=False)
        self._told = entries

    def _say(self, text: str, *, logged: bool = True) -> None:
        line = f"{time.monotonic() - self._began:4.0f} s  {text}"
        print(line, flush=True)
        if logged:
            with (self._folder / "log.txt").open("a") as log:
                print(f"\n{line}", file=log)

    def _summarise(self) -> dict[str, str]:
        summary = {stage.name: outcomes.of_stage(stage.name) for stage in self._stages}
        findings.replace("summary.json", summary)
        return summary

    def _report(self, summary: dict[str, str]) -> None:
        print()
        is_unfinished = False
        for name, outcome in summary.items():
            counts = collections.Counter(outcomes.of_tests_in(name))
            is_unfinished |= not counts or outcomes.WAITING in counts
            tests = ", ".join(f"{count} {word}" for word, count in counts.items())
            print(f"{name}: {outcome} ({tests or 'not reached'})")
        print(f"Results: {self._folder}")
        if is_unfinished:
            print(f"To go on, add: --resume {self._folder}")
