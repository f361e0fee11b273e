"""The `python` on PATH, which is the one that `GPUQUOTA_LIMIT=4GiB python job.py` starts.

After `uv tool install` or pipx it is not the Python that has gpuquota, and so has no start-up hook.
"""

import os
import re
import shutil
import sys

import gpuquota
from gpuquota.cli.checks import crossing
from gpuquota.cli.checks.finding import Finding, from_error, output_of, probe
from gpuquota.clients import environment
from gpuquota.quota.errors import Error
from gpuquota.quota.messages import GpuStatus

CHECK = "python"
_START_SECONDS = 15
_OLDEST = (3, 11)
_RUN = "Start jobs with: gpuquota run --limit SIZE -- python job.py"

# Any Python runs this. Only the start-up hook can have imported the package.
_QUESTION = (
    "import sys; version = getattr(sys.modules.get('gpuquota'), '__version__', '');"
    "print('\\npython %d.%d hook=%s' % (sys.version_info[0], sys.version_info[1], version))"
)
_ANSWER = re.compile(r"^python (\d+)\.(\d+) hook=(\S*)$", re.MULTILINE)


def find() -> str | None:
    return shutil.which("python") or shutil.which("python3")


def is_own(python: str | None) -> bool:
    """Environments share one program through links, so the folder tells them apart."""
    if python is None or not os.path.samefile(python, sys.executable):
        return False
    return os.path.samefile(os.path.dirname(os.path.abspath(python)), os.path.dirname(sys.executable))


def finding(python: str | None, gpu: GpuStatus | None) -> Finding:
    """With no `gpu`, it can still say whether the hook is there."""
    if python is None:
        return Finding(CHECK, "skipped", "there is no python or python3 on PATH")
    try:
        release, hook_version = _ask(python)
    except Error as error:
        detail = f"{python} is first on PATH, and cannot be tried: {error}"
        return Finding(CHECK, "warning", detail, "Activate the environment of your jobs, and run this again.")
    # A login script may name the audit module, which caps a Python that has no hook.
    audit = os.environ.get("LD_AUDIT", "")
    inherited = {"LD_AUDIT": audit} if environment.AUDIT_MODULE in audit else {}
    if not hook_version and not inherited:
        return _no_hook(python, release)
    crossed = _cross(python, gpu, inherited)
    if hook_version in ("", gpuquota.__version__):
        return crossed
    detail = f"{python} has gpuquota {hook_version}, and this is {gpuquota.__version__}; {crossed.detail}"
    cure = f"{_RUN}. Or install the same version in both."
    return Finding(CHECK, "failed" if crossed.status == "failed" else "warning", detail, cure)


def _ask(python: str) -> tuple[tuple[int, int], str]:
    environ = environment.without_job(os.environ) | {"GPUQUOTA_LIMIT": "1GiB"}
    answer = _ANSWER.search(output_of([python, "-c", _QUESTION], environ, "it", _START_SECONDS))
    if answer is None:
        raise Error("it does not answer as a Python does")
    return (int(answer[1]), int(answer[2])), answer[3]


def _no_hook(python: str, release: tuple[int, int]) -> Finding:
    detail = f"GPUQUOTA_LIMIT does nothing in {python}, the Python on PATH: gpuquota is not installed there"
    if release < _OLDEST:
        cure = f"{_RUN}. Python {release[0]}.{release[1]} is too old to have gpuquota itself."
    else:
        cure = f"{_RUN}. Or install gpuquota in that environment too, with pip install or uv add."
    # Under `run` such a machine works, so it is a failure only for someone who counts on the variable.
    return Finding(CHECK, "failed" if "GPUQUOTA_LIMIT" in os.environ else "warning", detail, cure)


def _cross(python: str, gpu: GpuStatus | None, inherited: dict[str, str]) -> Finding:
    if gpu is None:
        return Finding(CHECK, "skipped", "trying its limit needs a broker")
    if unable := crossing.no_room(CHECK, gpu):
        return unable
    try:
        found = probe(crossing.variables(gpu) | inherited, allocate=True, python=[python])
    except Error as error:
        return from_error(CHECK, Error(f"{python} with GPUQUOTA_LIMIT: {error}"), _RUN)
    return crossing.judge(CHECK, gpu, found, f"{python} with GPUQUOTA_LIMIT", _RUN)
