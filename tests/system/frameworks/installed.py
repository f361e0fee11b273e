"""The programs that scripts/gpu-programs installs, each apart from the tests' own Python."""

import json
import subprocess
from importlib import metadata

from support import ROOT, wait_until
from system.frameworks.scripts import PROGRAMS

FOLDER = ROOT / "build" / "programs"

# They are installed with no bytecode, so that only what a test imports is ever compiled.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}


def prefix(name):
    assert (FOLDER / name / "installed").exists(), f"{name} is not installed. Run scripts/test-programs"
    return FOLDER / name


def python(name):
    return prefix(name) / "bin" / "python"


def pytorchs_libraries():
    """The folder of cuBLAS and the like. None of them runs here, but some programs need them to start."""
    return metadata.distribution("nvidia-cublas").locate_file("nvidia/cu13/lib")


def searching(box, folder):
    """The variable with which the linker looks in that folder too, after the simulator's."""
    return {"LD_LIBRARY_PATH": f"{box.env()['LD_LIBRARY_PATH']}:{folder}"}


def start_script(box, name, *arguments, **variables):
    """Starts programs/NAME_job.py in the Python that has NAME. Returns the process and its report."""
    script = PROGRAMS / f"{name}_job.py"
    variables |= KEEP_BYTECODE
    process = box.start(python(name), script, *arguments, options={"stdin": subprocess.PIPE}, **variables)
    box.on_close(process.stdin.close)
    wait_until(lambda: process.stdout_text.endswith("\n") or process.poll() is not None, "it reports", 170)
    assert process.poll() is None, process.stderr_text
    return process, json.loads(process.stdout_text)
