"""The runner's part inside pytest: leaves out tests that have a result, and notes each new one at once."""

import time
from collections.abc import Generator

import pytest

from real import findings
from real.runner import outcomes


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--stage", help="the name under which results are noted")
    parser.addoption("--start-until", type=float, help="start no test after this time.monotonic()")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Notes(config.option.stage, config.option.start_until))


class Notes:
    def __init__(self, stage: str, start_until: float) -> None:
        self._stage = stage
        self._start_until = start_until
        self._reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            outcomes.note(report.nodeid, self._stage, outcomes.FAILED, detail=report.longreprtext[-500:])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        waiting = {"stage": self._stage, "outcome": outcomes.WAITING}
        # A waiting test may have been renamed since the earlier run, and would then wait for ever.
        entries = {test: entry for test, entry in outcomes.read().items() if entry != waiting}
        items[:] = [item for item in items if item.nodeid not in entries]
        findings.replace(outcomes.FILE, entries | {item.nodeid: waiting for item in items})

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        mark = item.get_closest_marker("timeout")
        limit_seconds = mark.args[0] if mark else item.config.option.timeout
        outcomes.note(item.nodeid, self._stage, outcomes.RUNNING, limit_seconds=limit_seconds)
        began, self._reports = time.monotonic(), []
        result = yield
        seconds = time.monotonic() - began

        outcome, details = outcomes.PASSED, dict(item.user_properties)
        if failed := [report for report in self._reports if report.failed]:
            outcome = outcomes.TIMED_OUT if seconds >= limit_seconds else outcomes.FAILED
            crash = getattr(failed[0].longrepr, "reprcrash", None)
            details["detail"] = (crash.message if crash else failed[0].longreprtext)[:500]
        elif skipped := [report.longrepr for report in self._reports if report.skipped]:
            outcome = outcomes.SKIPPED
            details["detail"] = skipped[0][2] if isinstance(skipped[0], tuple) else "expected to fail"
        outcomes.note(item.nodeid, self._stage, outcome, seconds=round(seconds, 1), **details)
        if time.monotonic() > self._start_until:
            item.session.shouldstop = "the stage has had its time"
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        if report.failed:  # pytest would print it only at its end, which it may not reach
            print(f"\n{report.nodeid} failed in its {report.when}:\n{report.longreprtext}", flush=True)
