"""Runs the scripts in programs/. Each prints a line of JSON, and keeps its memory until it is told."""

import json
import subprocess
import sys
from pathlib import Path

from support import wait_until

PROGRAMS = Path(__file__).with_name("programs")


def start_python(box, *arguments, **variables):
    """Returns the process and its report."""
    process = box.start(sys.executable, *arguments, options={"stdin": subprocess.PIPE}, **variables)
    box.on_close(process.stdin.close)
    wait_until(lambda: process.stdout_text.endswith("\n") or process.poll() is not None, "it reports", 170)
    assert process.poll() is None, process.stderr_text
    return process, json.loads(process.stdout_text)


def finish(process):
    process.stdin.close()
    assert process.wait() == 0, process.stderr_text
