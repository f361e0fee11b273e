"""Where the caller's queue is. `status` asks on every call, so this imports next to nothing."""

import os

from gpuquota.clients.api.rendezvous import Rendezvous
from gpuquota.quota.folder import Folder, state_folder

STORE_NAME = "queue.db"


def folder_for(rendezvous: Rendezvous) -> str:
    """One for each user, machine and broker, since a home may be shared by several machines."""
    name = f"queue-{os.uname().nodename.replace('/', '_')}"
    named = os.environ.get("GPUQUOTA_STATE_DIR")
    if named and _is_ours(named) and rendezvous.kind != "system":
        return os.path.join(os.path.abspath(named), name)
    if rendezvous.kind == "named" and rendezvous.path != f"/tmp/gpuquota-{os.geteuid()}":
        import zlib

        name += f"-{zlib.crc32(os.fsencode(rendezvous.path)):08x}"
    environ = {"XDG_STATE_HOME": os.environ.get("XDG_STATE_HOME", "")}
    return os.path.join(state_folder(environ, Folder("", "own"), os.path.expanduser("~")), name)


def has_store(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, STORE_NAME)) and _is_ours(folder)


def log_path(folder: str, job_id: int) -> str:
    return os.path.join(folder, "logs", f"{job_id}.log")


def _is_ours(path: str) -> bool:
    try:
        return os.stat(path).st_uid == os.geteuid()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
