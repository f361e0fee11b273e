"""A prepared claim's CDI file, and the copy of the shim that it mounts.

The files are the driver's only state. A copy is named by its content, so an upgrade changes nothing under a
running pod.
"""

import contextlib
import hashlib
import json
import os
import shutil
import threading
from pathlib import Path

import msgspec
import psutil

from gpuquota.clients import container
from gpuquota.clients.environment import AUDIT_MODULE, JOB_PARKS, library_path
from gpuquota.clients.kubernetes import NAME
from gpuquota.quota import claims, messages
from gpuquota.quota.errors import Error
from gpuquota.quota.folder import claim_folder

_KIND = f"{NAME}/claim"
_CDI_VERSION = "0.6.0"  # the first with annotations. A runtime refuses any other field of ours
_CLAIM, _COPY = f"{NAME}/claim", f"{NAME}/libraries"
_OPTIONS = ["bind", "ro", "nosuid", "nodev", "exec"]  # the kubelet's folder may be mounted noexec


def device_id(uid: str) -> str:
    return f"{_KIND}={uid}"


class Specs:
    """For one thread at a time for each claim."""

    def __init__(self, cdi_folder: Path, plugin_folder: Path, broker_folder: str) -> None:
        self._folder, self._copies, self._broker_folder = cdi_folder, plugin_folder, broker_folder
        self._writing = threading.Lock()  # a new copy is unused until its file is there

    def uids(self) -> set[str]:
        return {path.stem.removeprefix(f"{NAME}-") for path in self._folder.glob(f"{NAME}-*.json")}

    def claim(self, uid: str) -> messages.Claim | None:
        """None if it is not prepared. Raises Error if its file is damaged."""
        record = self._read(uid)
        return record and record[0]

    def write(self, claim: messages.Claim, reserved: messages.Reserved) -> None:
        with self._writing:
            copy = None
            with contextlib.suppress(Error):
                if record := self._read(claim.uid):  # running containers have this copy mounted
                    copy = record[1]
            if copy is None or not (copy / AUDIT_MODULE).exists():
                copy = self._copy_libraries()
            os.utime(copy)
            mounts = container.mounts(claim_folder(self._broker_folder, claim.uid), str(copy))
            edits = {
                "env": [f"{key}={value}" for key, value in _variables(claim, reserved).items()],
                "mounts": [
                    {"hostPath": source, "containerPath": target, "options": _OPTIONS}
                    for source, target in mounts.items()
                ],
            }
            spec = {
                "cdiVersion": _CDI_VERSION,
                "kind": _KIND,
                "annotations": {_CLAIM: msgspec.json.encode(claim).decode(), _COPY: copy.name},
                "devices": [{"name": claim.uid, "containerEdits": edits}],
            }
            # containerd notices a rename only within the folder, and reads only .json and .yaml.
            draft = self._folder / f"{NAME}.draft"
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(spec, indent=2) + "\n")
            draft.replace(self._path(claim.uid))

    def remove(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)

    def remove_old_copies(self) -> None:
        """Those that no claim has had since the boot. A container that lost its copy would have no limit.

        Raises Error, and removes none, while a damaged file may name any of them.
        """
        with self._writing:
            used = {record[1] for uid in self.uids() if (record := self._read(uid))}
            for copy in set(self._copies.glob("lib-*")) - used:
                if copy.stat().st_mtime < psutil.boot_time():
                    shutil.rmtree(copy)

    def _path(self, uid: str) -> Path:
        return self._folder / f"{NAME}-{claims.parse_uid(uid)}.json"

    def _read(self, uid: str) -> tuple[messages.Claim, Path] | None:
        path = self._path(uid)
        try:
            notes = json.loads(path.read_bytes())["annotations"]
            return msgspec.json.decode(notes[_CLAIM], type=messages.Claim), self._copies / notes[_COPY]
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError, msgspec.MsgspecError):
            raise Error(f"{path} is damaged. Delete the pod that has this claim, or else the file") from None

    def _copy_libraries(self) -> Path:
        source = Path(library_path(AUDIT_MODULE)).parent
        names = sorted(path.relative_to(source) for path in source.rglob("*") if path.is_file())
        files = {name: (source / name).read_bytes() for name in names if name.parts[0] != "sim"}
        digest = hashlib.sha256()
        for name, data in files.items():
            digest.update(f"{name}\0{len(data)}\0".encode() + data)
        copy = self._copies / f"lib-{digest.hexdigest()[:16]}"
        if all((copy / name).exists() for name in files):
            return copy
        # Into the same folder, which a pod may have mounted, and no file is seen half written.
        draft = self._copies / "draft"
        for name, data in files.items():
            for folder in reversed(name.parents):
                (copy / folder).mkdir(exist_ok=True)
                (copy / folder).chmod(0o755)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(0o755)
            draft.replace(copy / name)
        return copy


def _variables(claim: messages.Claim, reserved: messages.Reserved) -> dict[str, str]:
    """The broker has the job's options. The shim needs two of them before it has reached the broker."""
    variables = container.variables(reserved.limit) | {"GPUQUOTA_JOB": claim.uid}
    variables[claims.VARIABLE_PREFIX + claim.uid.upper().replace("-", "_")] = (
        f"{claim.namespace}/{claim.name}"
    )
    if "wait" in claim.options:
        variables["GPUQUOTA_WAIT"] = claim.options["wait"]
    if reserved.job.park_after_seconds is not None:
        variables[JOB_PARKS] = "1"
    return variables
