"""Whether systemd will end the user's jobs when they log out, and what prevents that.

With KillUserProcesses, logind kills all that is in a session's scope, and lingering alone does not save it.
The runner must also be in a scope of the user's own service manager, which lingering keeps alive.
"""

import contextlib
import glob
import os
import pwd
from collections.abc import Iterable

from gpuquota.quota.text import printable

_CONFIG_FOLDERS = ("/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd")
_LINGER_FOLDER = "/var/lib/systemd/linger"
_CURE = "loginctl enable-linger"


def user_name() -> str:
    try:
        return printable(pwd.getpwuid(os.geteuid()).pw_name)
    except KeyError:
        return str(os.geteuid())


def shelter() -> list[str]:
    """The words that start a command out of the session's reach, where that is needed and will do."""
    if _lingers() and _is_killed_at_logout():
        return ["systemd-run", "--user", "--scope", "--quiet", "--collect", "--"]
    return []


def warning(runner_pid: int | None, paths: Iterable[str]) -> str | None:
    """`paths` are those that the jobs rely on."""
    cgroups = _text(f"/proc/{runner_pid or 'self'}/cgroup")
    if _lingers():
        if "/session-" in cgroups and _is_killed_at_logout():
            return (
                "your runner is part of a login session, and systemd will kill its jobs when that ends. "
                "Once none runs, move it with: pkill -x gpuquota-runner; gpuquota submit --resume"
            )
    elif _is_killed_at_logout() or "/user@" in cgroups:
        return f"systemd will kill your submitted jobs when you log out. Before you submit more, run: {_CURE}"
    elif doomed := [path for path in paths if path.startswith("/run/user/")]:
        return f"your jobs use {printable(doomed[0])}, which goes when you log out. Keep it with: {_CURE}"
    return None


def _lingers() -> bool:
    return os.path.exists(os.path.join(_LINGER_FOLDER, user_name()))


def _is_killed_at_logout() -> bool:
    kills, user = False, user_name()
    lists: dict[str, list[str]] = {}
    for line in _config_lines():
        key, _, value = (part.strip() for part in line.partition("="))
        if key == "KillUserProcesses":
            kills = value.lower() in ("1", "yes", "y", "true", "t", "on")
        elif key in ("KillOnlyUsers", "KillExcludeUsers"):
            lists[key] = [*lists.get(key, []), *value.split()] if value else []
    if user in lists.get("KillExcludeUsers", ["root"]):
        return False
    return user in lists["KillOnlyUsers"] if lists.get("KillOnlyUsers") else kills


def _config_lines() -> list[str]:
    """In the order in which logind takes them."""
    main = next(filter(None, (_text(f"{folder}/logind.conf") for folder in _CONFIG_FOLDERS)), "").splitlines()
    drop_ins = {
        os.path.basename(path): path
        for folder in reversed(_CONFIG_FOLDERS)
        for path in glob.glob(f"{folder}/logind.conf.d/*.conf")
    }
    # The default is chosen when systemd is built, and the main file shows it as a comment.
    default = [line[1:] for line in main if line.startswith("#KillUserProcesses=")][:1]
    return default + main + [line for name in sorted(drop_ins) for line in _text(drop_ins[name]).splitlines()]


def _text(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
