"""The results folder at the start of a run: empty, or as an earlier run left it."""

import shutil
from pathlib import Path

from real import findings
from real.runner import outcomes

# Few and flat, since they are often copied off a machine that is about to go.
FILES = (
    "summary.json",
    outcomes.FILE,
    "probes.json",
    "frameworks.json",
    "spill.json",
    "speed.txt",
    "log.txt",
)


def prepare(results: Path, earlier: Path | None, *, retry: bool) -> None:
    """`earlier` may be `results` itself, or a copy that cannot be written."""
    results.mkdir(parents=True, exist_ok=True)
    if earlier is None or not earlier.samefile(results):
        for name in FILES:
            (results / name).unlink(missing_ok=True)
            if earlier and (earlier / name).exists():
                shutil.copyfile(earlier / name, results / name)

    entries = outcomes.read()
    for test, entry in list(entries.items()):
        if entry["outcome"] == outcomes.RUNNING:  # it may be what took the machine down
            entries[test] = entry = {
                "stage": entry["stage"],
                "outcome": outcomes.FAILED,
                "detail": "the runner was killed during this test",
            }
        if retry and entry["outcome"] == outcomes.FAILED:
            entries[test] = {"stage": entry["stage"], "outcome": outcomes.WAITING}
    findings.replace(outcomes.FILE, entries)
