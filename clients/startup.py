"""Makes this Python and its children a job: at start-up, from gpuquota.pth, or on `gpuquota.limit()`.

Nothing here contacts the broker. The shim does that, at the program's first CUDA call.
"""

import os
import sys

from gpuquota.clients import environment, login
from gpuquota.quota import tree
from gpuquota.quota.errors import Error, InvalidValue

_ENTRY_POINT = b"gpuquota.cli.main"
_MAX_SCRIPT_BYTES = 8192

_started = False


def start() -> None:
    """The start-up hook. Python would print an exception from here and run on uncapped, so none leaves."""
    global _started
    if _started:  # a virtual environment can have its .pth files read twice
        return
    _started = True
    try:
        _start()
    except Exception as error:
        _hide_gpus(str(error) if isinstance(error, Error) else f"the start-up hook failed: {error!r}")


def limit(size: str | int, request: str | int | None = None, **settings: object) -> None:
    """Makes this process, and the children that it starts from now on, a job of their own.

    `settings` are the other variables in lower case, such as `name="eval"`; None leaves one as it is.
    Raises InvalidValue for a bad value, and Error if CUDA was loaded first. Then nothing has changed.
    """
    from gpuquota.clients import loading
    from gpuquota.quota.options import VARIABLE, Options
    from gpuquota.quota.sizes import parse_limit

    if any("\0" in value for value in settings.values() if isinstance(value, str)):
        raise InvalidValue("a job's settings cannot hold a NUL character")
    settings = {key.lower(): value for key, value in settings.items()}
    if "limit" in settings:
        raise TypeError("limit() takes the limit as its first argument")
    blank = {key: None for key, value in settings.items() if value == ""}  # as for a variable: not set
    options = Options.from_keywords(settings | blank | {"request": request}, VARIABLE)
    texts = blank | {"request": None, "job_request": None} | options.replace(limit=parse_limit(size)).texts()
    name = texts.pop("name", None)
    if os.environ.get("GPUQUOTA_JOB_PID") == str(os.getpid()):  # so its consent is its own
        texts.setdefault("park_after", os.environ.get(environment.PARK_AFTER))
    changed = environment.job_environment(
        os.environ, token=environment.new_token(), name=environment.own_name(), pid=os.getpid(), **texts
    )
    if name:
        changed["GPUQUOTA_NAME"] = name
    if loading.is_too_late():
        raise Error(
            "CUDA was loaded before gpuquota.limit(), so no limit can be put in force. "
            "Call it before any import that loads CUDA, or set GPUQUOTA_LIMIT"
        )
    if "park_after" in options and loading.has_shim() and not loading.has_gates():
        raise Error(
            "it is too late for park_after: this process has a limit already, and was not prepared for "
            "parking. Start it with GPUQUOTA_PARK_AFTER, or with: gpuquota run --park-after TIME"
        )
    before = dict(os.environ)
    environment.replace_own(changed)  # first, since the shim reads it as it is loaded
    try:
        loading.load_shims()
    except Error:
        environment.replace_own(before)
        raise
    os.register_at_fork(after_in_child=_mark_fork)


def _start() -> None:
    if _is_own_command(sys.orig_argv):
        if environment.AUDIT_MODULE in os.environ.get("LD_AUDIT", ""):
            from gpuquota.clients.loading import stop_audit_module

            stop_audit_module()
        return
    name = _adopt_ray_task()
    place, is_default = tree.place_of(os.environ), login.is_default(os.environ)
    if place == tree.OWN:
        tree.leave_parent(os.environ)
        environment.drop_consent(os.environ)
        token = login.TOKEN_PREFIX * is_default + environment.new_token()
        environment.start_job(os.environ, token, name or environment.own_name(), os.getpid())
    elif place == tree.PER_PROCESS:
        os.environ["GPUQUOTA_JOB_NAME"] = environment.own_name()

    os.register_at_fork(after_in_child=_mark_fork)

    try:
        environment.cap_children(os.environ)
        # Under a login script every Python comes this way, and most never use a GPU.
        if not ((is_default or login.MARK in os.environ) and _is_audited()):
            from gpuquota.clients.loading import load_shims

            load_shims()
    except Error as error:
        from gpuquota.clients.loading import refuse

        refuse(str(error))


def _adopt_ray_task() -> str:
    """Gives a worker its task's limit, in place of what the node was started under. Returns the name."""
    limit, _, name = os.environ.pop(environment.RAY_TASK, "").partition(":")
    if limit:
        environment.drop_identity(os.environ)
        environment.drop_terms(os.environ)
        os.environ.pop("GPUQUOTA_NAME", None)
        os.environ.update(GPUQUOTA_LIMIT=limit, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1")
    return name


def _is_audited() -> bool:
    """Whether the audit module will put the shim before the driver, whenever that is loaded.

    The variable does not prove it: the linker may have ignored that, or it was set after the start.
    """
    try:
        with open("/proc/self/maps", "rb") as maps:
            return f"/{environment.AUDIT_MODULE}\n".encode() in maps.read()
    except OSError:
        return False


def _mark_fork() -> None:
    try:
        import resource

        hard = resource.getrlimit(tree.RLIMIT_LOCKS)[1]
        resource.setrlimit(tree.RLIMIT_LOCKS, (tree.mark_of(os.environ["GPUQUOTA_JOB"]), hard))
    except (ImportError, KeyError, OSError, ValueError):
        pass  # `stop` then finds this process only while its parent lives


def _is_own_command(command: list[str]) -> bool:
    """Whether this is `gpuquota` or its broker, which must see the cards as they are."""
    kind, target = tree.python_target(command)
    if kind == "module":
        return target == "gpuquota" or f"{target}.".startswith("gpuquota.broker.")
    if kind != "script" or not os.path.isfile(target):
        return False
    if os.path.basename(os.path.realpath(target)) != "gpuquota":
        return False
    with open(target, "rb") as script:  # a user's script may have the same name
        return _ENTRY_POINT in script.read(_MAX_SCRIPT_BYTES)


def _hide_gpus(cause: str) -> None:
    """The last resort, where not even a refusal can be put before the driver."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if sys.stderr is not None:
        print(f"gpuquota: this program gets no GPU, as it cannot be capped: {cause}", file=sys.stderr)
