"""Which job pays for a primary context that buffers have made, in a process that had none.

Several jobs of one process may keep the same one alive. The first pays, until it lets go.
"""

import threading

from gpuquota.clients import loading

_keepers: dict[bytes, list[object]] = {}  # by GPU
_lock = threading.RLock()


def would_be_ours(is_active: bool) -> bool:
    """One that the program made is its own, and a shim charges a new one to the process's own job."""
    return not (is_active or loading.has_shim())


def keep(gpu: bytes, keeper: object, is_ours: bool) -> None:
    with _lock:
        if is_ours or _keepers.get(gpu):
            _keepers.setdefault(gpu, []).append(keeper)


def let_go(gpu: bytes, keeper: object) -> None:
    with _lock:
        _keepers[gpu] = [other for other in _keepers.get(gpu, ()) if other is not keeper]


def pays(gpu: bytes, keeper: object) -> bool:
    return _keepers.get(gpu, [])[:1] == [keeper]
