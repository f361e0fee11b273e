"""Keeps what a run finds as JSON, in the folder that REAL_CARD_RESULTS names, or else in memory."""

import json
import os
from pathlib import Path
from typing import Any

DRAFT = "draft.tmp"

_unkept: dict[str, dict[str, Any]] = {}


def folder() -> Path | None:
    named = os.environ.get("REAL_CARD_RESULTS")
    return Path(named) if named else None


def recall(file_name: str) -> dict[str, Any]:
    """All that was recorded, also by the earlier run from which this one goes on."""
    if (results := folder()) is None:
        return dict(_unkept.get(file_name, {}))
    path = results / file_name
    return json.loads(path.read_text()) if path.exists() else {}


def replace(file_name: str, found: dict[str, Any]) -> None:
    """Writes at once and whole, so that a run which is killed keeps what it had."""
    text = json.dumps(found, indent=2) + "\n"  # also where nothing is kept, to show that it can be
    if (results := folder()) is None:
        _unkept[file_name] = json.loads(text)
    else:
        (results / DRAFT).write_text(text)
        (results / DRAFT).replace(results / file_name)


def record(file_name: str, key: str, value: object) -> None:
    replace(file_name, recall(file_name) | {key: value})
