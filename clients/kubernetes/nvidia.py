"""Whether the container runtime will find NVIDIA's CDI device for a card, and so give a pod the driver."""

import collections
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from gpuquota.clients.kubernetes import CDI_FOLDER, NAME
from gpuquota.quota.errors import Error

_KIND = "nvidia.com/gpu"
_CURE = f"On the node, run: sudo nvidia-ctk cdi generate --output={CDI_FOLDER}/nvidia.yaml"


def device_id(uuid: str) -> str:
    return f"{_KIND}={uuid}"


def check(uuids: Iterable[str], folders: Sequence[Path]) -> None:
    """A later folder overrides an earlier one. Two files in one folder cancel each other."""
    sources: dict[str, list[str]] = {}
    unread = ""
    for folder in folders:
        here = collections.defaultdict(list)
        for path in sorted(folder.glob("*")):
            if path.suffix in (".json", ".yaml") and not path.name.startswith(f"{NAME}-"):
                try:
                    for name in _names(path):
                        here[name].append(str(path))
                except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
                    cause = error.strerror if isinstance(error, OSError) else "it is no valid CDI spec"
                    unread += f" {path} could not be read: {cause}."
        sources |= here
    for uuid in uuids:
        if uuid not in sources:
            where = " or ".join(map(str, folders))
            raise Error(
                f"no .yaml or .json file in {where} has the CDI device {device_id(uuid)}.{unread} {_CURE}"
            )
        if len(sources[uuid]) > 1:
            raise Error(
                f"the CDI device {device_id(uuid)} is in {' and '.join(sources[uuid])}, so the container "
                "runtime takes neither. Keep only one"
            )


def _names(path: Path) -> list[str]:
    data = path.read_bytes()
    try:
        spec = json.loads(data)  # PyYAML refuses JSON that is indented with tabs
    except ValueError:
        spec = next(yaml.load_all(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), None)
    return [str(device["name"]) for device in spec["devices"]] if spec["kind"] == _KIND else []
