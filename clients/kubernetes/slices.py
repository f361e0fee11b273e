"""Keeps a ResourceSlice for each GPU that the broker can promise memory on.

The scheduler of 1.34 needs a slice for each shared device. Each is a pool too, and so changes by itself.
"""

import threading
import time

from gpuquota.clients.kubernetes import CAPACITY, NAME
from gpuquota.clients.kubernetes.broker import Broker
from gpuquota.clients.kubernetes.cluster import GROUP, VERSION, Cluster, Json
from gpuquota.clients.kubernetes.log import Log
from gpuquota.quota import claims, kinds
from gpuquota.quota.messages import GpuStatus
from gpuquota.quota.sizes import MIB

GATE = "Turn on the feature gate DRAConsumableCapacity in the API server, the scheduler and the kubelet"
_LEAST_BYTES = 256 * MIB  # less would not hold a context
_ABSENCE_SECONDS = 60  # longer than a broker's restart
_MAX_ATTRIBUTE_CHARS = 64
_MAX_NODE_CHARS = 200  # leaves room for a device in a name of 253


def uuid_of(device: str) -> str:
    return device.replace("gpu-", "GPU-", 1)


def pool_of(node: str, device: str) -> str:
    return f"{node[:_MAX_NODE_CHARS].rstrip('.-')}/{device}"


class Publisher:
    def __init__(self, cluster: Cluster, broker: Broker, log: Log) -> None:
        self._cluster, self._broker, self._log = cluster, broker, log
        self._heard_at = time.monotonic()
        self._wanted: dict[str, Json] | None = None  # devices by pool. None until the broker has answered
        self._is_stale = threading.Event()
        # By pool, the last device sent and what the API server made of it, which is then no reason to write.
        self._written: dict[str, tuple[Json, list[Json]]] = {}

    def watch(self) -> None:
        """The kubelet deletes the slices when it starts."""
        self._cluster.watch_slices(self._is_stale.set)

    def publish(self) -> None:
        """Asks the API server nothing unless something has changed, there or in the broker."""
        wanted = self._wanted
        with self._log.attempt("read the broker's GPUs"):
            devices = [_device(gpu) for gpu in self._broker.gpus() if gpu.claimable_bytes > 0]
            wanted = {pool_of(self._cluster.node, device["name"]): device for device in devices}
            self._heard_at = time.monotonic()
        if time.monotonic() - self._heard_at > _ABSENCE_SECONDS:
            wanted = {}
        if wanted is None or (wanted == self._wanted and not self._is_stale.is_set()):
            return
        self._wanted = wanted
        self._is_stale.clear()
        try:
            self._reconcile(dict(wanted))
        except Exception:
            self._is_stale.set()
            raise

    def _reconcile(self, missing: dict[str, Json]) -> None:
        for found in self._cluster.slices():
            spec = found["spec"]
            pool = spec["pool"]["name"]
            if (device := missing.pop(pool, None)) is None:
                self._cluster.delete_slice(found["metadata"]["name"])
                self._log.say(f"withdrew {pool}")
            elif spec.get("devices") != [device] and self._written.get(pool) != (device, spec.get("devices")):
                spec["devices"] = [device]
                spec["pool"]["generation"] += 1
                self._note(device, self._cluster.replace_slice(found))
        for pool, device in missing.items():
            self._note(device, self._cluster.create_slice(self._slice(pool, device)))

    def _slice(self, pool: str, device: Json) -> Json:
        node = self._cluster.node
        owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": self._cluster.node_uid()}
        return {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": "ResourceSlice",
            "metadata": {"name": pool.replace("/", f"-{NAME}-"), "ownerReferences": [owner]},
            "spec": {
                "driver": NAME,
                "nodeName": node,
                "pool": {"name": pool, "generation": 1, "resourceSliceCount": 1},
                "devices": [device],
            },
        }

    def _note(self, device: Json, stored: Json) -> None:
        pool, devices = stored["spec"]["pool"]["name"], stored["spec"]["devices"]
        self._written[pool] = device, devices
        self._log.say(f"offered {device['capacity'][CAPACITY]['value']} as {pool}")
        if not devices[0].get("allowMultipleAllocations"):
            self._log.say(
                f"warning: the API server will not share {pool}, so no claim on it can start. {GATE}"
            )


def _device(gpu: GpuStatus) -> Json:
    whole = claims.quantity(gpu.claimable_bytes)
    # The scheduler raises a claim to the minimum. With no step, it leaves a larger one as it is.
    is_shared = kinds.EXCLUSIVE not in gpu.traits and gpu.claimable_bytes > _LEAST_BYTES
    policy = {"default": whole, "validRange": {"min": claims.quantity(_LEAST_BYTES) if is_shared else whole}}
    return {
        "name": gpu.uuid.lower(),
        "allowMultipleAllocations": True,
        "attributes": {
            "uuid": {"string": gpu.uuid},
            "index": {"int": gpu.index},
            "productName": {"string": gpu.name[:_MAX_ATTRIBUTE_CHARS]},
        },
        "capacity": {CAPACITY: {"value": whole, "requestPolicy": policy}},
    }
