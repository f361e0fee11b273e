"""Keeps what a run measured as JSON, in the folder that REAL_CARD_RESULTS names."""

import json
import os
from pathlib import Path


def record(file_name, key, value):
    """Writes at once, so that a run which is cut short keeps what it had."""
    text = json.dumps(value)  # also where nothing is kept, so that every run shows it can be
    if folder := os.environ.get("REAL_CARD_RESULTS"):
        path = Path(folder) / file_name
        found = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(found | {key: json.loads(text)}, indent=2) + "\n")
