"""Where a broker and its clients meet, and where the broker keeps its files.

The shim makes the same choice of socket folder in C. Nothing here touches the disk.
"""

from collections.abc import Callable, Mapping

SYSTEM_FOLDER = "/run/gpuquota"
SYSTEM_CONFIG = "/etc/gpuquota/config.toml"
SYSTEM_STATE = "/var/lib/gpuquota"
OWN_FOLDER_PREFIX = "/tmp/gpuquota-"
CONTROL_SOCKET_NAME = "control.sock"
SHIM_SOCKET_NAME = "shim.sock"  # as in `wire`, which would cost `status` the import of ctypes
LOCK_NAME = "broker.lock"
CARDS_NAME = "cards"  # a link to the UUIDs of the cards that a user's own broker can open
ANNEXES_NAME = "annexes"  # holds the folders of the same user's brokers for other cards
CLAIMS_NAME = "claims"  # holds a socket folder for each Kubernetes claim
SUCCESSOR_NAME = "successor"  # a link to the pid of the job that a broker stepped aside for


class Folder:
    """A socket folder. `kind` says how far it is trusted, and who may start a broker there.

    "own"     made 0700, and refused if it is another user's or a symlink; a client may start a broker
    "named"   naming it trusts its owner; a client may start a broker if it exists and is its user's
    "system"  a client never starts a broker
    """

    __slots__ = ("kind", "path")

    def __init__(self, path: str, kind: str) -> None:
        self.path = path
        self.kind = kind


def choose_folder(environ: Mapping[str, str], uid: int, exists: Callable[[str], bool]) -> Folder:
    if named := environ.get("GPUQUOTA_DIR"):
        path = named.rstrip("/") or "/"
        return Folder(path, "system" if path == SYSTEM_FOLDER else "named")
    if exists(SYSTEM_FOLDER) or exists(SYSTEM_CONFIG):
        return Folder(SYSTEM_FOLDER, "system")
    return Folder(f"{OWN_FOLDER_PREFIX}{uid}", "own")


def claim_folder(folder_path: str, claim_uid: str) -> str:
    """Whoever connects there is that claim. It stays the same folder while a pod has it mounted."""
    return f"{folder_path}/{CLAIMS_NAME}/{claim_uid}"


def config_path(environ: Mapping[str, str], folder: Folder, home: str) -> str:
    """The config that a broker reads when given none. It need not exist."""
    if named := environ.get("GPUQUOTA_CONFIG"):
        return named
    if folder.kind == "system":
        return SYSTEM_CONFIG
    return _xdg(environ, "XDG_CONFIG_HOME", f"{home}/.config") + "/gpuquota/config.toml"


def state_folder(environ: Mapping[str, str], folder: Folder, home: str) -> str:
    if named := environ.get("GPUQUOTA_STATE_DIR"):
        return named
    if folder.kind == "system":
        return SYSTEM_STATE
    return _xdg(environ, "XDG_STATE_HOME", f"{home}/.local/state") + "/gpuquota"


def _xdg(environ: Mapping[str, str], variable: str, default: str) -> str:
    value = environ.get(variable, "")
    return value if value.startswith("/") else default  # the XDG specification ignores relative paths
