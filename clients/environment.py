"""The variables that make a process and its children one job.

The start-up hook imports this, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from gpuquota.quota.errors import Error
from gpuquota.quota.tree import IDENTITY, default_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

AUDIT_MODULE = "libgpuquota-audit.so"
RAY_TASK = "GPUQUOTA_RAY_TASK"  # `SIZE:NAME`, in a worker for adapters/ray.py
SLURM_JOB = "GPUQUOTA_JOB_SLURM"  # the Slurm job in which this job began
JOB_TIME_LIMIT = "GPUQUOTA_JOB_TIME_LIMIT"  # GPUQUOTA_TIME_LIMIT as a reservation set it
JOB_PARK_AFTER = "GPUQUOTA_JOB_PARK_AFTER"  # GPUQUOTA_PARK_AFTER as it was given to this job alone
JOB_PARKS = "GPUQUOTA_JOB_PARKS"  # 1 if the broker may park this job. The shim reads it as it is loaded
PARK_AFTER = "GPUQUOTA_PARK_AFTER"

# A job's size, shape, cards and time. Its other options are tastes, which suit the jobs that it starts too.
_TERMS = tuple(
    f"GPUQUOTA_{key}"
    for key in ("LIMIT", "REQUEST", "JOB_REQUEST", "SCOPE", "GPUS", "JOB_GPUS", "TIME_LIMIT")
)


def job_environment(
    environ: Mapping[str, str], *, token: str, name: str, pid: int | None = None, **settings: str | None
) -> dict[str, str]:
    """A copy of `environ` under which any program is part of the job `token`.

    `name` is the job's default name, and `pid` its root (by default this process). `settings` are the
    user's variables in lower case, such as `limit="4GiB"`. None removes one, and one that is left out
    stays as it is in `environ`.
    """
    result = dict(environ)
    drop_consent(result)
    for key, value in settings.items():
        _put(result, _variables()[key], value)
    _put(result, JOB_PARK_AFTER, settings.get("park_after"))
    start_job(result, token, name, os.getpid() if pid is None else pid)
    cap_children(result)
    return result


def without_job(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` under which nothing is capped. The choice of broker stays."""
    dropped = {
        *_variables().values(),
        *IDENTITY.values(),
        SLURM_JOB,
        JOB_TIME_LIMIT,
        JOB_PARK_AFTER,
        JOB_PARKS,
    }
    result = {key: value for key, value in environ.items() if key not in dropped}
    _put(result, "LD_AUDIT", ":".join(_other_audit_modules(environ)))
    return result


def is_outer_time_limit(environ: Mapping[str, str]) -> bool:
    """Whether the variable is only that of the job around this process, and so no wish for a new job."""
    return JOB_TIME_LIMIT in environ and environ[JOB_TIME_LIMIT] == environ.get("GPUQUOTA_TIME_LIMIT")


def drop_consent(environ: MutableMapping[str, str]) -> None:
    """For a new job: that the job around it may be parked says nothing of this one."""
    environ.pop(JOB_PARKS, None)
    if (given := environ.pop(JOB_PARK_AFTER, None)) and given == environ.get(PARK_AFTER):
        del environ[PARK_AFTER]


def drop_identity(environ: MutableMapping[str, str]) -> None:
    """For work that a job has handed to a scheduler, and that is no part of it."""
    drop_consent(environ)
    if is_outer_time_limit(environ):
        del environ["GPUQUOTA_TIME_LIMIT"]
    for key in (*IDENTITY.values(), SLURM_JOB, JOB_TIME_LIMIT):
        environ.pop(key, None)


def drop_terms(environ: MutableMapping[str, str]) -> None:
    """For work that gets its limit and its cards from a scheduler."""
    for key in _TERMS:
        environ.pop(key, None)


def replace_own(wanted: Mapping[str, str]) -> None:
    """Makes `wanted` this process's whole environment."""
    for key in os.environ.keys() - wanted.keys():
        del os.environ[key]
    os.environ.update(wanted)


def start_job(environ: MutableMapping[str, str], token: str, name: str, pid: int) -> None:
    """Makes `pid` the root of a job, with the limit that `environ` names."""
    environ["GPUQUOTA_JOB"] = token
    environ["GPUQUOTA_JOB_PID"] = str(pid)
    _put(environ, "GPUQUOTA_JOB_NAME", name)
    _put(environ, "GPUQUOTA_JOB_LIMIT", environ.get("GPUQUOTA_LIMIT"))
    _put(environ, SLURM_JOB, environ.get("SLURM_JOB_ID"))
    _put(environ, "GPUQUOTA_PYTHON", sys.executable)
    if (folder := environ.get("GPUQUOTA_DIR")) and os.path.isdir(folder) and not os.path.isabs(folder):
        environ["GPUQUOTA_DIR"] = os.path.abspath(folder)  # the job may change its working folder


def cap_children(environ: MutableMapping[str, str]) -> None:
    """Has every program that is started under `environ` load the shim with the driver."""
    module = library_path(AUDIT_MODULE)
    if ":" in module:
        raise Error(f"the dynamic linker cannot take a path with a colon. Install elsewhere than {module}")
    # Last, so that it sees the files that other modules have chosen.
    environ["LD_AUDIT"] = ":".join([*_other_audit_modules(environ), module])


def new_token() -> str:
    return os.urandom(16).hex()


def own_name() -> str:
    """This Python's default name. A Jupyter kernel goes by its notebook."""
    name = default_name(sys.orig_argv)
    if name.startswith("ipykernel"):
        return default_name([os.environ.get("JPY_SESSION_NAME", "").removesuffix(".ipynb") or "kernel"])
    return name


def library_path(name: str) -> str:
    """The absolute path of a file in gpuquota/lib. Raises Error if it is not installed."""
    # In an editable install the built files are in another of the package's folders than this one.
    # importlib.resources would look in the same places, and takes longer to import than the hook may.
    for folder in sys.modules["gpuquota"].__path__:
        path = os.path.abspath(os.path.join(folder, "lib", name))
        if os.path.exists(path):
            return path
    raise Error(f"lib/{name} is missing from the gpuquota package. Install it again")


def _variables() -> dict[str, str]:
    from gpuquota.quota.options import VARIABLE, given_in

    return {name: option.variable for name, option in given_in(VARIABLE).items()}


def _other_audit_modules(environ: Mapping[str, str]) -> list[str]:
    modules = environ.get("LD_AUDIT", "").split(":")
    return [module for module in modules if module and os.path.basename(module) != AUDIT_MODULE]


def _put(environ: MutableMapping[str, str], key: str, value: str | None) -> None:
    if value:
        environ[key] = value
    else:
        environ.pop(key, None)
