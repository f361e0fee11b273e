"""A job's tree of processes: which job a process is in, the job's default name, and its forks' mark.

The start-up hook imports this, so it imports next to nothing.
"""

from gpuquota.quota import launchers
from gpuquota.quota.errors import InvalidValue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping, Sequence

# What the root of a job leaves in its children's environment, by its key in a HELLO.
IDENTITY = {
    "job": "GPUQUOTA_JOB",  # a random token
    "job_limit": "GPUQUOTA_JOB_LIMIT",  # GPUQUOTA_LIMIT as the root saw it
    "job_name": "GPUQUOTA_JOB_NAME",  # the default name, from the root's command
    "job_pid": "GPUQUOTA_JOB_PID",  # believed only if the kernel shows it to be an ancestor
}
OWN, SHARED, PER_PROCESS = "own", "shared", "per process"
RLIMIT_LOCKS = 10

_PRIME = (1 << 61) - 1
_MAX_NAME_CHARS = 64


def place_of(environ: "Mapping[str, str]") -> str:
    """Which job a process with these variables is in. The hook, `usage`, `run` and the broker all ask here.

    OWN           a new one: it has no token, or was given a limit of another size than its root's
    PER_PROCESS   one for each process, all with the root's options
    SHARED        the one that the token names
    """
    if not environ.get("GPUQUOTA_JOB", "").strip() or _has_another_limit(environ):
        return OWN
    return PER_PROCESS if environ.get("GPUQUOTA_SCOPE", "").strip().lower() == "process" else SHARED


def leave_parent(environ: "MutableMapping[str, str]") -> None:
    """For a process whose place is OWN: a request that came with its parent's larger limit must not stop it.

    Whether 25% is above 1GiB depends on the card. Such a request is marked, for the broker to judge.
    """
    if not all(environ.get(f"GPUQUOTA_{key}") for key in ("JOB", "LIMIT", "REQUEST")):
        return

    from gpuquota.quota.sizes import parse_limit, parse_size

    try:
        request, limit = parse_size(environ["GPUQUOTA_REQUEST"]), parse_limit(environ["GPUQUOTA_LIMIT"])
    except InvalidValue:
        return  # the broker explains it, if the program ever uses a GPU
    if request.unit != limit.unit:
        environ["GPUQUOTA_JOB_REQUEST"] = str(request)
    elif request.amount > limit.amount:
        del environ["GPUQUOTA_REQUEST"]


def _has_another_limit(environ: "Mapping[str, str]") -> bool:
    own, inherited = environ.get("GPUQUOTA_LIMIT"), environ.get("GPUQUOTA_JOB_LIMIT")
    if own is None or own == inherited:
        return False

    from gpuquota.quota.sizes import parse_limit

    try:
        return inherited is None or parse_limit(own) != parse_limit(inherited)
    except InvalidValue:
        return True


def default_name(command: "Sequence[str]") -> str:
    """What people would call a command: `train` for `python -u jobs/train.py --fast`.

    Other users see the name, so it never comes from the program's own arguments.
    """
    program = launchers.program_of(command)
    return "".join(c if c.isprintable() else "_" for c in program[:_MAX_NAME_CHARS]).strip() or "job"


def process_name(words: "Sequence[str]") -> str:
    """The same from /proc, where a program that sets its own title has its arguments in its first word."""
    return default_name([word.split(" ")[0] for word in words[:1]] + list(words[1:]))


def python_target(command: "Sequence[str]") -> tuple[str, str]:
    """What a Python command line runs: ("script", path), ("module", name) or ("", "")."""
    return launchers.split_python(command)[:2]


def mark_of(token: str) -> int:
    """The mark by which `stop` knows a forked worker whose parent has died.

    Such a worker pins its parent's GPU memory, yet has no connection to the broker. Nor does /proc show its
    token, which was set after the exec, and which a broker without root could not read anyway. So the mark
    is the soft RLIMIT_LOCKS: Linux has ignored that limit since 2.4, and shows it to every user. It is far
    above any limit that someone would set.
    """
    return (1 << 62) + int.from_bytes(token.encode(errors="surrogateescape")) % _PRIME
