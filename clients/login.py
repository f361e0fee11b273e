"""Tells the default of a login script from a limit that someone chose. shim/nvml/audience.c does the same.

The start-up hook imports this, so it imports next to nothing.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

MARK = "GPUQUOTA_LOGIN_LIMIT"  # the limit that the script set, or empty
TOKEN_PREFIX = "login-"  # of a job that the start-up hook made under the default
SYSTEM_SCRIPT = "/etc/profile.d/gpuquota.sh"
USER_SCRIPT = ".config/gpuquota/gpuquota.sh"  # in the home folder

_MAX_SCRIPT_BYTES = 16384


def is_default(environ: "Mapping[str, str]") -> bool:
    """Whether a process with these variables is capped only because it comes from a login shell."""
    token, limit = environ.get("GPUQUOTA_JOB", "").strip(), environ.get("GPUQUOTA_LIMIT")
    if "libgpuquota-audit" not in environ.get("LD_AUDIT", ""):
        return False
    if token and not token.startswith(TOKEN_PREFIX):
        return False
    if limit is None:
        return True
    if environ.get(MARK):
        return limit == environ[MARK]
    # The first release's script leaves no mark, and a user's newer one may have been read after it.
    return _sets(SYSTEM_SCRIPT, limit) or _sets(f"{environ.get('HOME', '')}/{USER_SCRIPT}", limit)


def _sets(path: str, limit: str) -> bool:
    try:
        with open(path, "rb") as script:
            text = script.read(_MAX_SCRIPT_BYTES).decode(errors="surrogateescape")
    except OSError:
        return False
    return f"${{GPUQUOTA_LIMIT:-{limit}}}" in text
