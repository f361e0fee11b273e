"""Reads a ResourceClaim: what the scheduler gave it on this node, and the options that it sets."""

import re
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from gpuquota.clients.kubernetes import CAPACITY, NAME, slices
from gpuquota.clients.kubernetes.cluster import Json
from gpuquota.quota import claims, messages
from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.sizes import spell_bytes
from gpuquota.quota.text import quoted


class Device(NamedTuple):
    request: str  # as a container names it, so without the alternative that was chosen
    pool: str
    name: str


def is_reserved(found: Json, node: str) -> bool:
    """For a pod on this node, since the claim's GPUs are on no other."""
    return bool(_results(found, node) and found["status"].get("reservedFor"))


def is_one_pods(found: Json) -> bool:
    """Made from a template, for one pod. Any other may be shared, or used again."""
    return any(owner["kind"] == "Pod" for owner in found["metadata"].get("ownerReferences") or [])


def pod_of(found: Json) -> str:
    """The first of those that have it."""
    return str(found["status"]["reservedFor"][0]["name"])


def read(found: Json, node: str) -> tuple[messages.Claim, list[Device]]:
    """Raises InvalidValue for a claim that cannot be a job."""
    if not is_reserved(found, node):
        raise InvalidValue(f"the claim is not reserved for a pod with GPUs of node {quoted(node)}")
    results = _results(found, node)
    limits: dict[str, int] = {}
    for result in results:
        if result.get("adminAccess"):
            raise InvalidValue(
                "adminAccess would give the pod a GPU with no limit, which gpuquota never does. "
                "Leave it out, and request some memory"
            )
        if not (consumed := (result.get("consumedCapacity") or {}).get(CAPACITY)):
            raise InvalidValue(f"the scheduler gave the claim no amount of {CAPACITY}. {slices.GATE}")
        uuid = slices.uuid_of(result["device"])
        limits[uuid] = limits.get(uuid, 0) + int(parse_quantity(consumed))
    metadata, status = found["metadata"], found["status"]
    options = _parameters(status["allocation"]["devices"].get("config") or [], results)
    claim = messages.Claim(
        metadata["uid"], metadata["namespace"], metadata["name"], pod_of(found), limits, options
    )
    return claim, [Device(_parent(result), result["pool"], result["device"]) for result in results]


def _results(found: Json, node: str) -> list[Json]:
    results = found.get("status", {}).get("allocation", {}).get("devices", {}).get("results") or []
    return [r for r in results if r["driver"] == NAME and r["pool"] == slices.pool_of(node, r["device"])]


def _parent(result: Json) -> str:
    return str(result["request"]).partition("/")[0]


def _parameters(configs: list[Json], results: list[Json]) -> dict[str, str]:
    """The claim's over the class's. A claim is one job, so those of any of its requests hold for all."""
    requests = {name for result in results for name in (result["request"], _parent(result))}
    merged: Json = {}
    for config in sorted(configs, key=lambda config: config["source"] != "FromClass"):
        opaque = config.get("opaque") or {}
        if opaque.get("driver") == NAME and requests.intersection(config.get("requests") or requests):
            merged |= _by_name(opaque["parameters"])
    texts = {name: _text(name, value) for name, value in merged.items() if value is not None}
    claims.parse_parameters(texts)
    return texts


def _by_name(parameters: Json) -> Json:
    named: Json = {}
    for key, value in parameters.items():
        if key in ("apiVersion", "kind"):
            continue
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
        if name not in claims.PARAMETERS:
            claims.parse_parameters({name if name == "time_limit" else key: ""})  # says what to do instead
        if name in named:
            raise InvalidValue(f"the claim's parameter {name} is given twice, once as {quoted(key)}")
        named[name] = value
    return named


def _text(name: str, value: object) -> str:
    if isinstance(value, list | dict):
        raise InvalidValue(f"the claim's parameter {name} takes one value, not a list or a mapping")
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if name in ("wait", "park_after") and re.fullmatch(r"\d+(\.\d+)?", text):
        return f"{text}s"
    # As in the claim's own `memory`, a bare number is bytes, and 2G is less than 2Gi.
    if name == "request" and re.fullmatch(r"\d{1,20}(\.\d+)?([kMGT]|[eE]\d\d?)?", text):
        return spell_bytes(int(parse_quantity(text)))
    return text
