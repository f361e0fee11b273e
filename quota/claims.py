"""A Kubernetes claim as a job: the options that it may set, and who its processes are to the broker.

Each claim counts as a user of its own, whatever uids its containers have. So all that keeps users apart
keeps pods apart. A namespace's claims share that user's name, and with it a quota.
"""

import hashlib
import re
from collections.abc import Mapping

from gpuquota.quota.errors import InvalidValue
from gpuquota.quota.options import OPTIONS, Options
from gpuquota.quota.sizes import spell_bytes
from gpuquota.quota.text import quoted

# Each claim gives a container one variable that starts so. The shim counts them.
VARIABLE_PREFIX = "GPUQUOTA_CLAIM_"
PARAMETERS = ("request", "priority", "on_limit", "wait", "park_after", "hold", "allocator", "spill")
NOT_FROM_A_POD = (
    "that cannot be done in a pod, whose GPU memory is set by its claim. "
    "It has status, quota, why, reclaim, park and wake, for its own job"
)

_USER_PREFIX = "ns:"  # no Unix name has a colon
_FIRST_UID = 1 << 52  # above every Unix uid. Twice this is still exact in JSON
_INSTEAD = {
    "limit": "The limit is the memory that the claim requests",
    "gpus": "Give the claim one request for each GPU",
    "device": "Give the claim's request a selector",
    "time_limit": "Give the pod activeDeadlineSeconds",
}


def parse_uid(text: str) -> str:
    """It names a folder and a file."""
    if not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}", text):
        raise InvalidValue(f"{quoted(text)} is not the UID of a claim")
    return text


def parse_namespace(text: str) -> str:
    if not re.fullmatch(r"[0-9a-z]([0-9a-z-]{0,61}[0-9a-z])?", text):
        raise InvalidValue(f"{quoted(text)} is not the name of a namespace, which has only a-z, 0-9 and -")
    return text


def parse_parameters(given: Mapping[str, str]) -> Options:
    """Raises InvalidValue, with the parameter's name."""
    parsed = {}
    for name, text in given.items():
        if name not in PARAMETERS:
            advice = _INSTEAD.get(name, f"It can set {', '.join(PARAMETERS)}")
            raise InvalidValue(f"a claim has no parameter {quoted(name)}. {advice}")
        try:
            parsed[name] = OPTIONS[name].read(text)
        except InvalidValue as error:
            raise InvalidValue(f"the claim's parameter {name}: {error}") from None
    options = Options(**parsed)
    if options.spill.peer_bytes:
        raise InvalidValue("a pod has only the GPUs of its claim, so it can spill only to the host")
    return options


def quantity(size_bytes: int) -> str:
    """As Kubernetes spells a size."""
    return spell_bytes(size_bytes).removesuffix("B")


def user_id(claim_uid: str) -> int:
    return _FIRST_UID + int.from_bytes(hashlib.sha256(claim_uid.encode()).digest()) % _FIRST_UID


def is_user_id(uid: int) -> bool:
    return uid >= _FIRST_UID


def user_name(namespace: str) -> str:
    return _USER_PREFIX + namespace


def namespace_of(user: str) -> str | None:
    return user.removeprefix(_USER_PREFIX) if user.startswith(_USER_PREFIX) else None
