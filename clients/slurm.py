"""Slurm's task prolog: prints the variables that make the job's share of a GPU its limit.

Slurm reads `export NAME=value`, `unset NAME` and `print text` from its output, one to a line, with no shell
in between. If it fails, so does the task, rather than run uncapped. Its argument is the path of scontrol.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

from gpuquota.clients import environment, login
from gpuquota.quota import tree
from gpuquota.quota.errors import Error
from gpuquota.quota.text import MAX_NAME_CHARS, printable

_SCONTROL_SECONDS = 60
_SIGNS_OF_A_SHARE = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_SIGNS_OF_A_CARD = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_SLURM_FOLDERS = "/usr/local/bin:/usr/bin:/opt/slurm/bin"

_Show = Callable[..., str]


def prolog(environ: Mapping[str, str], scontrol: str | None = None) -> Iterator[str]:
    """A task has the variables of whoever submitted it, who may have been in a job, or under a default."""
    wanted = _outside_the_outer_job(environ) if _is_in_an_outer_job(environ) else dict(environ)
    has_cards = bool(environ.get("CUDA_VISIBLE_DEVICES")) and any(map(environ.get, _SIGNS_OF_A_CARD))
    if any(map(environ.get, _SIGNS_OF_A_SHARE)) and (share := _share(environ, scontrol or _find_scontrol())):
        limit, index = share
        wanted, has_cards = _as_one_job(wanted, limit), True
        if index:
            wanted.setdefault("CUDA_VISIBLE_DEVICES", index)
    elif has_cards and _has_a_limit_not_meant_for_it(environ):
        wanted = _as_one_job(wanted, "max")

    if has_cards and "CUDA_VISIBLE_DEVICES" in wanted:
        # Slurm has chosen the cards, and no variable or default of ours chooses among them again.
        wanted.pop("GPUQUOTA_GPUS", None)
        if wanted.keys() & {"GPUQUOTA_LIMIT", "GPUQUOTA_ALLOCATOR", "GPUQUOTA_JOB", "GPUQUOTA_JOB_GPUS"}:
            wanted["GPUQUOTA_JOB_GPUS"] = wanted["CUDA_VISIBLE_DEVICES"]
    if environment.AUDIT_MODULE in wanted.get("LD_AUDIT", ""):
        environment.cap_children(wanted)  # it may have been submitted on a machine with other paths
    yield from (f"unset {key}" for key in environ if key not in wanted)
    yield from (f"export {key}={value}" for key, value in wanted.items() if environ.get(key) != value)


def _outside_the_outer_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Or it would share that job's limit, and be stopped with it."""
    wanted = dict(environ)
    if tree.place_of(environ) == tree.OWN:
        tree.leave_parent(wanted)
    environment.drop_identity(wanted)
    if (limit := environ.get("GPUQUOTA_JOB_LIMIT")) and limit == environ.get("GPUQUOTA_LIMIT"):
        wanted["GPUQUOTA_JOB_LIMIT"] = limit  # what this task submits must not take it for the user's choice
    return wanted


def _is_in_an_outer_job(environ: Mapping[str, str]) -> bool:
    """Whether its job of ours began outside this job of Slurm's."""
    job, token = environ["SLURM_JOB_ID"], environ.get("GPUQUOTA_JOB", "").strip()
    is_named = bool(token or environ.get("GPUQUOTA_JOB_LIMIT"))
    return is_named and token != f"slurm-{job}" and environ.get(environment.SLURM_JOB) != job


def _has_a_limit_not_meant_for_it(environ: Mapping[str, str]) -> bool:
    """An outer job's, or a login script's, which `#!/bin/bash -l` may be about to read."""
    limit = environ.get("GPUQUOTA_LIMIT")
    if login.is_default(environ):
        return True
    if _is_in_an_outer_job(environ):
        return limit in (None, environ.get("GPUQUOTA_JOB_LIMIT"))
    scripts = (login.SYSTEM_SCRIPT, f"{environ.get('HOME', '')}/{login.USER_SCRIPT}")
    return limit is None and not environ.get("GPUQUOTA_JOB") and any(map(os.path.exists, scripts))


def _as_one_job(environ: Mapping[str, str], limit: str) -> dict[str, str]:
    token, bare = f"slurm-{environ['SLURM_JOB_ID']}", dict(environ)
    environment.drop_terms(bare)
    name = printable(environ.get("SLURM_JOB_NAME", ""), MAX_NAME_CHARS) or token
    wanted = environment.job_environment(bare, token=token, name=name, limit=limit)
    del wanted["GPUQUOTA_JOB_PID"]  # the tasks of a job have no common root
    return wanted


def _share(environ: Mapping[str, str], scontrol: str) -> tuple[str, str | None] | None:
    """The job's part of a card as a limit, and the card's index if Slurm names one."""
    show, node = functools.partial(_show, scontrol), environ["SLURMD_NODENAME"]
    granted = _granted(show, environ["SLURM_JOB_ID"], node)
    if not (shared := re.search(r"\b(shard|mps):(?:[^:,(]+:)?(\d+)\(([^)]*)\)", granted)):
        return None
    kind, count, detail = shared.groups()
    # Rounded down, so that all the shares of a card fit together.
    percent = int(min(Fraction(1), _fraction(show, kind, int(count), detail, node)) * 1_000_000) / 10_000
    index = re.fullmatch(r"IDX:(\d+)", detail)
    return f"{percent:.4f}%", index[1] if index else None


def _granted(show: _Show, job: str, node: str) -> str:
    """The job's generic resources on this node, such as `shard:2(IDX:0)`."""
    # The id of an array's last task is also the array's, and scontrol then shows every task.
    records = re.split(r"^(?=JobId=)", show("--details", "job", job), flags=re.MULTILINE)
    own = "".join(record for record in records if record.startswith(f"JobId={job} "))
    lines = re.findall(r"^ +Nodes=(\S+) .* GRES=(\S*)$", own, re.MULTILINE)
    for nodes, granted in lines:
        if len(lines) == 1 or node in show("hostnames", nodes).split():
            return str(granted)
    raise Error(f"scontrol lists no resources for job {job} on {node}")


def _fraction(show: _Show, kind: str, count: int, detail: str, node: str) -> Fraction:
    # Newer releases give each card's own figures, as in `0/4,2/8`.
    if cards := [Fraction(int(a), int(b)) for a, b in re.findall(r"(\d+)/([1-9]\d*)", detail)]:
        return max(cards)
    offered = "".join(re.findall(r"^ +Gres=(\S+)", show("node", node), re.MULTILINE))
    gpus, shares = (sum(map(int, re.findall(rf"\b{k}:(?:[^:,(]+:)?(\d+)\b", offered))) for k in ("gpu", kind))
    if not (gpus and shares):
        raise Error(f"cannot tell what part of a GPU {kind}:{count} is, on a node with Gres={offered}")
    return Fraction(count * gpus, shares)


def _find_scontrol() -> str:
    """For the first release's prolog, which names none. The task's PATH is the user's, so it comes last."""
    return shutil.which("scontrol", path=_SLURM_FOLDERS) or shutil.which("scontrol") or "scontrol"


def _show(scontrol: str, *what: str) -> str:
    try:
        done = subprocess.run([scontrol, "show", *what], capture_output=True, timeout=_SCONTROL_SECONDS)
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
        lines = list(prolog(_tasks_environment(), *sys.argv[1:2]))
    except (Error, KeyError) as error:
        cause = f"{error} is not set" if isinstance(error, KeyError) else str(error)
        print(f"print gpuquota: this task cannot be capped, so it does not start: {printable(cause)}")
        return 1
    for line in lines:
        print(printable(line, 8192))
    return 0


if __name__ == "__main__":
    sys.exit(main())
