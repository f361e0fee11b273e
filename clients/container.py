"""What makes a container that has no gpuquota in it a job of the host's broker."""

from gpuquota.clients.environment import AUDIT_MODULE
from gpuquota.quota.folder import SYSTEM_FOLDER

LIBRARIES = "/opt/gpuquota/lib"


def mounts(socket_folder: str, libraries: str) -> dict[str, str]:
    """The container's paths, by the host's. Both are to be read-only."""
    # Folders and not sockets, so that the mount outlives a broker. Inside it is the system's folder, where
    # a job never starts a broker of its own.
    return {socket_folder: SYSTEM_FOLDER, libraries: LIBRARIES}


def variables(limit: str) -> dict[str, str]:
    """All but the job's token."""
    return {
        "LD_AUDIT": f"{LIBRARIES}/{AUDIT_MODULE}",
        "GPUQUOTA_DIR": SYSTEM_FOLDER,
        "GPUQUOTA_LIMIT": limit,
        "GPUQUOTA_JOB_LIMIT": limit,
    }
