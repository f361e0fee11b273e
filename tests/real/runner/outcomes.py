"""tests.json: what has become of each test. The plugin writes it while pytest runs, else the runner."""

from typing import Any

from real import findings

FILE = "tests.json"

WAITING = "waiting"  # not started, or cut short by the deadline
RUNNING = "running"
PASSED = "passed"
SKIPPED = "skipped"
FAILED = "failed"
TIMED_OUT = "timed out"
OUT_OF_TIME = "out of time"  # of a stage that still has waiting tests

Entry = dict[str, Any]


def read() -> dict[str, Entry]:
    return findings.recall(FILE)


def note(test: str, stage: str, outcome: str, **details: object) -> None:
    findings.record(FILE, test, {"stage": stage, "outcome": outcome} | details)


def of_tests_in(stage: str) -> list[str]:
    return [entry["outcome"] for entry in read().values() if entry["stage"] == stage]


def of_stage(stage: str) -> str:
    outcomes = set(of_tests_in(stage))
    if outcomes & {FAILED, TIMED_OUT}:
        return FAILED
    return PASSED if outcomes and outcomes <= {PASSED, SKIPPED} else OUT_OF_TIME
