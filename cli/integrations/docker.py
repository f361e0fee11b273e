"""A container that has no gpuquota in it, as one job of the host's broker."""

import csv
import io
import json
import os
import shlex

from gpuquota.cli.integrations.guide import EXAMPLE_LIMIT, Choices, Guide, audit_module, one_line
from gpuquota.clients import container
from gpuquota.quota.folder import choose_folder

_NEW_TOKEN = '"$(cat /proc/sys/kernel/random/uuid)"'

# The long form, since the short one would make a missing folder rather than fail.
_VOLUME = """\
      - type: bind
        source: {source}
        target: {target}
        read_only: true
"""


def guide(choices: Choices) -> Guide:
    folder = choose_folder(os.environ, os.getuid(), os.path.exists)
    mounts = container.mounts(one_line(os.path.abspath(folder.path)), os.path.dirname(audit_module()))
    variables, name = container.variables(choices.limit or EXAMPLE_LIMIT), choices.name or "container"

    def command(start: str, flags: list[str], image: str = "IMAGE") -> str:
        return " \\\n    ".join([start, *flags, f"--env GPUQUOTA_JOB={_NEW_TOKEN}", f"{image} COMMAND"])

    binds = [
        _fields("type=bind", f"source={source}", f"target={to}", "readonly") for source, to in mounts.items()
    ]
    flags = [f"--mount {shlex.quote(bind)}" for bind in binds]
    flags += [f"--env {shlex.quote(f'{key}={value}')}" for key, value in variables.items()]
    named = [*flags, f"--env {shlex.quote(f'GPUQUOTA_NAME={name}')}"]

    steps = Guide()
    if folder.kind != "system":
        steps.warnings.append(
            f"a container cannot start a broker in {folder.path}. Keep `gpuquota serve` running"
        )
    steps.say(
        """All the processes of a container share one limit. The image needs glibc 2.28 or later, and no
        gpuquota or Python. With Docker, --user makes the job yours and not root's:""",
        command('docker run --gpus all --user "$(id -u):$(id -g)"', named),
    )
    podman = "podman run --device nvidia.com/gpu=all --security-opt label=disable"
    steps.say("With Podman:", command(podman, named))
    # Apptainer passes on its caller's variables, so two are cleared. They go in one flag with the name,
    # because it reads the value of --env as CSV only if that has several equals signs.
    listed = _fields(f"GPUQUOTA_NAME={name}", "GPUQUOTA_REQUEST=", "GPUQUOTA_SCOPE=")
    steps.say(
        "With Apptainer. Under `gpuquota run` or the login script it needs none of these flags:",
        command("apptainer exec --nv --no-eval", [*flags, f"--env {shlex.quote(listed)}"], "IMAGE.sif"),
    )

    job = {"GPUQUOTA_NAME": name, "GPUQUOTA_JOB": f"compose-{name}"[:128]}
    steps.files["compose.yaml"] = _compose(mounts, variables | job)
    steps.say(
        """With Compose (--file compose.yaml prints it alone). A user's containers that have the same
        GPUQUOTA_JOB share one limit, so give each service its own:""",
        steps.files["compose.yaml"],
    )
    return steps


def _fields(*fields: str) -> str:
    """The value of --mount is one line of CSV."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _compose(mounts: dict[str, str], variables: dict[str, str]) -> str:
    def text(value: str) -> str:
        return json.dumps(value.replace("$", "$$"), ensure_ascii=False)

    return (
        "services:\n  job:\n    image: IMAGE\n"
        + f'    user: "{os.getuid()}:{os.getgid()}"\n    volumes:\n'
        + "".join(_VOLUME.format(source=text(source), target=target) for source, target in mounts.items())
        + "    environment:\n"
        + "".join(f"      {key}: {text(value)}\n" for key, value in variables.items())
        + "    deploy:\n      resources:\n        reservations:\n          devices:\n"
        + "            - {driver: nvidia, count: all, capabilities: [gpu]}\n"
    )
