"""A job's tree of processes: which job a process is in, the job's default name, and its forks' mark.

The start-up hook imports this, so it imports next to nothing.
"""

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
_LAUNCHERS = ("bash", "sh", "zsh", "env", "nice", "nohup", "time")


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

    from gpuquota.quota.sizes import parse_size

    try:
        request, limit = parse_size(environ["GPUQUOTA_REQUEST"]), parse_size(environ["GPUQUOTA_LIMIT"])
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

    from gpuquota.quota.sizes import parse_size

    try:
        return inherited is None or parse_size(own) != parse_size(inherited)
    except InvalidValue:
        return True


def default_name(command: "Sequence[str]") -> str:
    """What people would call a command: `train` for `python -u jobs/train.py --fast`.

    Other users see the name, so it never comes from the program's own arguments.
    """
    program = command[0].rpartition("/")[2] if command else ""
    if program in _LAUNCHERS:
        # Only their plainest form: an option may take a value, or be a script's text.
        start = next((at for at, word in enumerate(command) if at and "=" not in word), 0)
        if start and not any(word.startswith("-") for word in command[1 : start + 1]):
            command = command[start:]
            program = command[0].rpartition("/")[2]
    if program.startswith(("python", "pypy")):
        kind, target = python_target(command)
        if kind == "module":
            program = target
        elif kind == "script":
            program = target.rstrip("/").rpartition("/")[2].removesuffix(".py") or program
    else:
        program = program.removesuffix(".py").removesuffix(".sh")
    return "".join(c if c.isprintable() else "_" for c in program[:_MAX_NAME_CHARS]).strip() or "job"


def process_name(words: "Sequence[str]") -> str:
    """The same from /proc, where a program that sets its own title has its arguments in its first word."""
    return default_name([word.split(" ")[0] for word in words[:1]] + list(words[1:]))


def python_target(command: "Sequence[str]") -> tuple[str, str]:
    """What a Python command line runs: ("script", path), ("module", name) or ("", "")."""
    arguments = iter(command[1:])
    for argument in arguments:
        if argument == "-":
            break
        if argument == "--" or not argument.startswith("-"):
            return "script", next(arguments, "") if argument == "--" else argument
        if argument == "--check-hash-based-pycs":
            next(arguments, "")
        elif not argument.startswith("--"):
            # Short options can be run together, up to the first that takes a value.
            at = next((at for at, letter in enumerate(argument) if letter in "cmWX"), 0)
            value = (argument[at + 1 :] or next(arguments, "")) if at else ""
            if argument[at] in "cm":
                return ("module", value) if argument[at] == "m" else ("", "")
    return "", ""


def mark_of(token: str) -> int:
    """The mark by which `stop` knows a forked worker whose parent has died.

    Such a worker pins its parent's GPU memory, yet has no connection to the broker. Nor does /proc show its
    token, which was set after the exec, and which a broker without root could not read anyway. So the mark
    is the soft RLIMIT_LOCKS: Linux has ignored that limit since 2.4, and shows it to every user. It is far
    above any limit that someone would set.
    """
    return (1 << 62) + int.from_bytes(token.encode(errors="surrogateescape")) % _PRIME
