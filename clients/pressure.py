"""What a Python job does when others wait for memory that it has borrowed.

The shim calls `drop_cache` and then `run_callbacks` from a thread of its own, when no stream is being
captured. It carries a copy of this file for Pythons that lack the package, so the file keeps to the
standard library, and to syntax that every Python with a PyTorch understands.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from collections.abc import Callable

Callback = TypeVar("Callback", bound="Callable[[], object]")

_EXIT_PATIENCE_SECONDS = 10.0

_callbacks: list[Callable[[], object]] = []
_relieving = threading.RLock()
_exiting = threading.Event()
_due = threading.Event()


def on_pressure(callback: Callback) -> Callback:
    """Has `callback()` called whenever others wait for memory that this job has borrowed.

    It runs on a background thread, after PyTorch's cache has been dropped; what it frees is dropped from
    the cache too. A rank, or a process on several GPUs, keeps its cache unless `torch.cuda.empty_cache` is
    a callback. Callbacks run in the order of their registration, and one that raises is reported on
    stderr. Returns the callback, so it can be used as a decorator.
    """
    if not callable(callback):
        raise TypeError(f"on_pressure takes a function to call, not {type(callback).__name__}")
    if callback not in _callbacks:
        _callbacks.append(callback)
    return callback


def has_callbacks() -> bool:
    return bool(_callbacks)


def has_cache() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and not _exiting.is_set() and bool(cuda.is_initialized())


def is_rank() -> bool:
    """For one that no launcher's variables give away, as after `torch.multiprocessing.spawn`."""
    group = sys.modules.get("torch.distributed")
    return bool(group and group.is_available() and group.is_initialized() and group.get_world_size() > 1)


def has_asked() -> bool:
    """Whether the program has PyTorch's `empty_cache` among its callbacks."""
    callbacks = getattr(sys.modules.get("gpuquota.clients.pressure"), "_callbacks", ())
    return sys.modules["torch"].cuda.empty_cache in callbacks


def drop_cache() -> None:
    """Has PyTorch free the blocks that no tensor uses. Never imports it, and never initialises CUDA."""
    with _relieving:
        if has_cache():
            sys.modules["torch"].cuda.empty_cache()


def run_callbacks() -> bool:
    """Returns whether there were any."""
    with _relieving:
        for callback in list(_callbacks):
            if _exiting.is_set():
                break
            try:
                callback()
            except BaseException:  # also SystemExit, which would only end this thread
                print("gpuquota: an on_pressure callback failed:", file=sys.stderr)
                traceback.print_exc()
    return bool(_callbacks)


def relieve() -> None:
    """For a job of the Python API, whose pressure does not come through a shim.

    The cache is left alone: only a shim knows whether a capture is underway.
    """
    with _relieving:
        _due.clear()
        run_callbacks()


def relieve_soon() -> None:
    """The same in the background. Calls that come before it begins count as one."""
    if _callbacks and not _due.is_set() and not _exiting.is_set():
        _due.set()
        threading.Thread(target=relieve, name="gpuquota-pressure", daemon=True).start()


@atexit.register
def _finish() -> None:
    # The interpreter ends a thread that outlasts it, and inside PyTorch that aborts the process.
    _exiting.set()
    if _relieving.acquire(timeout=_EXIT_PATIENCE_SECONDS):
        _relieving.release()


def _forget_parents_threads() -> None:
    global _relieving, _due
    _relieving, _due = threading.RLock(), threading.Event()


os.register_at_fork(after_in_child=_forget_parents_threads)
