"""Puts the shims before NVIDIA's libraries in a Python that is already running. See docs/loading.md."""

import ctypes
import os

from gpuquota.clients.environment import library_path
from gpuquota.quota.errors import Error

_DRIVER = "libcuda.so.1"
_NVML = "libnvidia-ml.so.1"
_ASK_AUDIT_TO_STOP = "gpuquota-audit-stop"

_driver: ctypes.CDLL | None = None  # the one that the shim stands before
_loaded = False
_refusal_cause: str | None = None


def load_shims() -> None:
    """Raises Error if the driver could now be used with no limit. With no driver, its users are told so."""
    global _loaded
    if _refusal_cause:
        raise Error(_refusal_cause)
    if _loaded:
        return
    shim, nvml_shim = _own_library("libgpuquota-cuda.so"), _own_library("libgpuquota-nvml.so")
    early = _if_loaded(_DRIVER)
    if early and not _is_front(early):
        raise Error(
            "CUDA was loaded before gpuquota's shim, by LD_PRELOAD, another .pth file or a program that "
            "embeds Python. Start the job with: gpuquota run --limit SIZE -- COMMAND"
        )
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError as error:
        _load_refusal(f"no NVIDIA driver was found ({error}). To try it without a GPU, use: gpuquota sim")
    else:
        _cap(shim, driver, _DRIVER)
    if nvml := _if_found(_NVML):
        _attach(nvml_shim, nvml, _NVML)
    _watch_for_other_drivers(shim)
    _loaded = True


def is_too_late() -> bool:
    """Whether the program has reached a driver with no shim, or has begun its job through the shim."""
    if _loaded or _refusal_cause:
        return _driver is not None and _is_initialised(_driver)
    driver = _if_loaded(_DRIVER)
    return driver is not None and (not _is_front(driver) or _is_initialised(driver))


def has_shim() -> bool:
    """Whether this process's CUDA calls go through a shim."""
    return _driver is not None or ((driver := _if_loaded(_DRIVER)) is not None and _is_front(driver))


def has_gates() -> bool:
    """Whether the shim can stop this process's calls, as parking needs. That is settled as it is attached."""
    return bool(_own_library("libgpuquota-cuda.so").gpuquota_has_gates())


def refuse(cause: str) -> None:
    """Lets the program run with no GPU, and gives `cause` when it asks for one."""
    global _refusal_cause
    _refusal_cause = cause
    stop_audit_module()
    driver = _if_loaded(_DRIVER)
    if driver and _is_initialised(driver):
        os.write(2, os.fsencode(f"gpuquota: this program already uses a GPU, uncapped, and ends: {cause}\n"))
        os._exit(1)
    if driver:
        # Whoever loaded it may hold the real cuInit already. That one reads this variable.
        os.putenv("CUDA_VISIBLE_DEVICES", "")
    driver = _if_found(_DRIVER)
    refusal = _load_refusal(cause)
    if driver and refusal.gpuquota_attach(os.fsencode(_DRIVER)):
        raise Error(cause)


def stop_audit_module() -> None:
    """From now on this process gets NVIDIA's own libraries. Its children are not affected."""
    _if_loaded(_ASK_AUDIT_TO_STOP)


def _cap(shim: ctypes.CDLL, driver: ctypes.CDLL, name: str) -> None:
    global _driver
    _attach(shim, driver, name)
    _driver = driver


def _attach(shim: ctypes.CDLL, library: ctypes.CDLL, name: str) -> None:
    if not _is_front(library) and (number := shim.gpuquota_attach(os.fsencode(name))):
        raise Error(
            f"gpuquota's shim cannot be put before {name} ({os.strerror(number)}). "
            "Start the job with: gpuquota run --limit SIZE -- COMMAND"
        )


def _watch_for_other_drivers(shim: ctypes.CDLL) -> None:
    """Covers a driver that the program opens by its path, in a folder that the linker does not search."""
    original = ctypes.CDLL.__init__

    def init(library: ctypes.CDLL, name: str | None, *arguments: object, **keywords: object) -> None:
        original(library, name, *arguments, **keywords)  # type: ignore[arg-type]
        path = os.fsdecode(name or "")
        is_driver = os.path.basename(path).startswith("libcuda.so") and _exports(library, "cuMemAlloc_v2")
        if not is_driver or _is_front(library):
            return
        if _driver is None:
            _cap(shim, library, path)
        else:
            library._handle = _driver._handle  # a process has one driver, as under the audit module

    ctypes.CDLL.__init__ = init  # type: ignore[method-assign, assignment]


def _load_refusal(cause: str) -> ctypes.CDLL:
    refusal = _own_library(f"refusal/{_DRIVER}")
    refusal.gpuquota_set_refusal(os.fsencode(f"gpuquota: this program gets no GPU: {cause}"))
    return refusal


def _own_library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library_path(name))
    except OSError as error:
        raise Error(f"gpuquota's shim cannot be loaded ({error}). Install the package again") from None


def _if_loaded(name: str) -> ctypes.CDLL | None:
    return _if_found(name, os.RTLD_NOLOAD)


def _if_found(name: str, mode: int = os.RTLD_LOCAL) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, mode)
    except OSError:
        return None


def _is_front(library: ctypes.CDLL) -> bool:
    """Whether the audit module gave it, with the shim in place."""
    return _exports(library, "gpuquota_attach")


def _exports(library: ctypes.CDLL, name: str) -> bool:
    """Unlike hasattr, this leaves in `library` no address from before the shim was attached."""
    try:
        return bool(library[name])
    except AttributeError:
        return False


def _is_initialised(driver: ctypes.CDLL) -> bool:
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
