"""A limit for each notebook kernel."""

import importlib.util
import json
import os
import sys

from gpuquota.cli.integrations.guide import EXAMPLE_LIMIT, Choices, Guide, audit_module, one_line, python
from gpuquota.quota.folder import SYSTEM_FOLDER

# A cell that waits for room cannot be interrupted, so it does not wait for ever.
_WAIT = "1m"


def guide(choices: Choices) -> Guide:
    limit = choices.limit or EXAMPLE_LIMIT
    steps = Guide()
    if not importlib.util.find_spec("ipykernel"):
        steps.warnings.append("this Python has no ipykernel. Install it with: pip install ipykernel")

    # With no token and no name, a kernel joins no job that the server may be in.
    variables = {"GPUQUOTA_LIMIT": limit, "GPUQUOTA_WAIT": _WAIT, "GPUQUOTA_JOB": ""}
    variables |= {"GPUQUOTA_REQUEST": "", "GPUQUOTA_SCOPE": ""}  # these go with the server's limit
    variables["GPUQUOTA_NAME"] = (choices.name or "").replace("$", "$$")
    kernel = {
        "display_name": f"Python 3 ({limit} of GPU memory)",
        "language": "python",
        "argv": [python(), "-m", "ipykernel_launcher", "--ext=gpuquota", "-f", "{connection_file}"],
        "env": variables,
    }
    own_data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    data = one_line(own_data if choices.for_user else f"{sys.prefix}/share")
    steps.say(
        f"""Adds a kernel whose every notebook is a job with a limit of {limit}, named after the notebook.
        With --user it is for any Jupyter that you run; without, for the one in this Python."""
    )
    folder = f"{data}/jupyter/kernels/gpuquota-{limit.lower().replace('%', 'pct')}"
    steps.write(f"{folder}/kernel.json", json.dumps(kernel, indent=2) + "\n")
    steps.say("In a cell (other kernels need `%load_ext gpuquota` first):", "%gpuquota\n%gpuquota 12GiB")

    steps.files["jupyterhub_config.py"] = _hub_config(limit)
    steps.say(
        """For JupyterHub, with the system broker, add this at the end of jupyterhub_config.py. It gives the
        limit to each kernel, in any language or environment, and to each program started in a terminal:""",
        steps.files["jupyterhub_config.py"],
    )
    return steps


def _hub_config(limit: str) -> str:
    variables = {
        "LD_AUDIT": audit_module(),
        "GPUQUOTA_LIMIT": limit,
        "GPUQUOTA_JOB_LIMIT": limit,  # by which Slurm's prolog knows that the user did not choose it
        "GPUQUOTA_SCOPE": "process",
        "GPUQUOTA_WAIT": _WAIT,
    }
    libraries = os.path.dirname(audit_module()).replace("{", "{{").replace("}", "}}")  # a template to it
    return (
        f"c.Spawner.environment.update({_literal(variables)})\n"
        "# DockerSpawner hands those variables to a container, which needs these folders too.\n"
        f"c.DockerSpawner.read_only_volumes.update({_literal({f: f for f in (libraries, SYSTEM_FOLDER)})})\n"
    )


def _literal(entries: dict[str, str]) -> str:
    return "{\n" + "".join(f"    {key!r}: {value!r},\n" for key, value in entries.items()) + "}"
