"""Slurm's task prolog: prints the variables that make the job's share of a GPU its limit.

Slurm reads `export NAME=value`, `unset NAME` and `print text` from its output, one to a line, with no shell
in between. If it fails, so does the task, rather than run uncapped.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction

from gpuquota.clients import environment
from gpuquota.quota.errors import Error
from gpuquota.quota.text import MAX_NAME_CHARS, printable

_SCONTROL_SECONDS = 60


def prolog(environ: Mapping[str, str]) -> Iterator[str]:
    job, node = environ["SLURM_JOB_ID"], environ["SLURMD_NODENAME"]
    granted = _granted(job, node)
    if not (shared := re.search(r"\b(shard|mps):(?:[^:,(]+:)?(\d+)\(([^)]*)\)", granted)):
        # Whole cards are the job's own, so the default limit of a login shell should not bind it.
        if "gpu:" in granted and environment.AUDIT_MODULE in environ.get("LD_AUDIT", ""):
            yield from ["export GPUQUOTA_LIMIT=max"] * ("GPUQUOTA_LIMIT" not in environ)
        return
    kind, count, detail = shared.groups()
    # Rounded down, so that all the shares of a card fit together.
    percent = int(min(Fraction(1), _fraction(kind, int(count), detail, node)) * 1_000_000) / 10_000
    wanted = environment.job_environment(
        environ,
        token=f"slurm-{job}",
        name=printable(environ.get("SLURM_JOB_NAME", ""), MAX_NAME_CHARS) or f"slurm-{job}",
        limit=f"{percent:.4f}%",
        request=None,
        scope=None,
    )
    del wanted["GPUQUOTA_JOB_PID"]  # the tasks of a job have no common root
    if index := re.fullmatch(r"IDX:(\d+)", detail):
        wanted.setdefault("CUDA_VISIBLE_DEVICES", index[1])
    yield from (f"unset {key}" for key in environ if key not in wanted)
    yield from (f"export {key}={value}" for key, value in wanted.items() if environ.get(key) != value)


def _granted(job: str, node: str) -> str:
    """The job's generic resources on this node, such as `shard:2(IDX:0)`."""
    # The id of an array's last task is also the array's, and scontrol then shows every task.
    records = re.split(r"^(?=JobId=)", _show("--details", "job", job), flags=re.MULTILINE)
    own = "".join(record for record in records if record.startswith(f"JobId={job} "))
    lines = re.findall(r"^ +Nodes=(\S+) .* GRES=(\S*)$", own, re.MULTILINE)
    for nodes, granted in lines:
        if len(lines) == 1 or node in _show("hostnames", nodes).split():
            return str(granted)
    raise Error(f"scontrol lists no resources for job {job} on {node}")


def _fraction(kind: str, count: int, detail: str, node: str) -> Fraction:
    # Newer releases give each card's own figures, as in `0/4,2/8`.
    if cards := [Fraction(int(a), int(b)) for a, b in re.findall(r"(\d+)/([1-9]\d*)", detail)]:
        return max(cards)
    offered = "".join(re.findall(r"^ +Gres=(\S+)", _show("node", node), re.MULTILINE))
    gpus, shares = (sum(map(int, re.findall(rf"\b{k}:(?:[^:,(]+:)?(\d+)\b", offered))) for k in ("gpu", kind))
    if not (gpus and shares):
        raise Error(f"cannot tell what part of a GPU {kind}:{count} is, on a node with Gres={offered}")
    return Fraction(count * gpus, shares)


def _show(*what: str) -> str:
    try:
        done = subprocess.run(["scontrol", "show", *what], capture_output=True, timeout=_SCONTROL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"scontrol cannot be run: {error}") from None
    if done.returncode:
        raise Error(f"scontrol failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")


def _tasks_environment() -> dict[str, str]:
    """Not os.environ, which the start-up hook has changed if the task brings a limit of its own."""
    with open("/proc/self/environ", "rb") as file:
        return dict(entry.partition("=")[::2] for entry in os.fsdecode(file.read()).split("\0") if entry)


def main() -> int:
    try:
        lines = list(prolog(_tasks_environment()))
    except (Error, KeyError) as error:
        cause = f"{error} is not set" if isinstance(error, KeyError) else str(error)
        print(f"print gpuquota: this task cannot be capped, so it does not start: {printable(cause)}")
        return 1
    for line in lines:
        print(printable(line, 8192))
    return 0


if __name__ == "__main__":
    sys.exit(main())
