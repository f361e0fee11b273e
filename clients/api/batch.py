"""Finds the largest batch that fits, by trying."""

import contextlib
import gc
import re
import sys
from collections.abc import Callable
from fractions import Fraction

from gpuquota.quota.errors import DeviceFull, Error, InvalidValue, QuotaExceeded
from gpuquota.quota.sizes import format_bytes, parse_bytes

_MAX_BATCH = 1 << 40
_ERROR_NAMES = {"OutOfMemoryError", "ResourceExhaustedError"}  # PyTorch and CuPy; TensorFlow
# Libraries that have no class for it.
_ERROR_TEXT = re.compile(
    r"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|RESOURCE_EXHAUSTED: Out of memory|CU\w+_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED"
)
_REFUSED_SIZE = re.compile(r"(?:allocate|allocating|Requested *:) +([\d,]+(?:\.\d+)?) ?([KMGT]iB|bytes|B)\b")


def fit_batch(
    step: Callable[[int], object], start: int = 1, *, margin: float = 0.0, maximum: int | None = None
) -> int:
    """The largest batch, up to `maximum`, for which `step(batch)` does not run out of memory.

    It tries `start`, doubles until a batch fails, and then bisects, emptying the framework's cache after each
    try. `margin` is the fraction to take off the result. Raises QuotaExceeded if a batch of 1 does not fit.
    Any other error of `step` is raised as it is, with a note that names the batch.
    """
    for name, value in (("start", start), ("maximum", _MAX_BATCH if maximum is None else maximum)):
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
            raise InvalidValue(f"{name} must be a whole number of at least 1, not {value!r}")
    if not isinstance(margin, int | float) or not 0 <= margin < 1:
        raise InvalidValue(
            f"margin is a fraction of the batch from 0 to below 1, such as 0.1, not {margin!r}"
        )

    ceiling = int(maximum or _MAX_BATCH)
    fits, fails = 0, ceiling + 1  # the largest batch known to fit, and the smallest known not to
    batch = min(int(start), ceiling)
    _empty_caches()
    while fits + 1 < fails:
        if _try(step, batch):
            fits = batch
        else:
            fails = batch
        batch = min(2 * fits, ceiling) if fails > ceiling else (fits + fails) // 2
    if fits == _MAX_BATCH and maximum is None:
        raise InvalidValue(
            f"even a batch of {fits} fits: step's memory does not grow with it. Give a maximum"
        )
    return max(1, int(fits * (1 - Fraction(str(margin)))))


def _try(step: Callable[[int], object], batch: int) -> bool:
    shortage = None
    try:
        step(batch)
        _finish_work()
        fits = True
    except Exception as error:
        if not _is_out_of_memory(error):
            error.add_note(
                f"gpuquota.fit_batch: this was raised at batch {batch}. "
                "It is not an out-of-memory error, so the quota was not the cause."
            )
            raise
        fits = False
        if batch == 1:
            shortage = _shortage(error)  # now, while its traceback keeps the step's memory in use
    _empty_caches()
    if shortage is not None:
        raise shortage
    return fits


def _is_out_of_memory(error: BaseException) -> bool:
    """Also if it was raised `from` such an error, as compilers and trainers do."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and not any(cause is each for each in seen):
        names = {kind.__name__ for kind in type(cause).__mro__}
        if isinstance(cause, MemoryError | DeviceFull) or names & _ERROR_NAMES:
            return True
        if _ERROR_TEXT.search(str(cause)):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False


def _shortage(error: Exception) -> QuotaExceeded:
    refused_bytes = used_bytes = limit_bytes = 0
    if isinstance(error, QuotaExceeded):
        refused_bytes, used_bytes, limit_bytes = error.requested_bytes, error.used_bytes, error.limit_bytes
    else:
        from gpuquota.clients.api.usage import usage

        with contextlib.suppress(Error):
            if found := _REFUSED_SIZE.search(str(error)):
                refused_bytes = parse_bytes(found[1].replace(",", "") + found[2])
            if shares := usage().gpus:
                fullest = min(shares, key=lambda share: share.limit_bytes - share.used_bytes)
                used_bytes, limit_bytes = fullest.used_bytes, fullest.limit_bytes
    if refused_bytes and limit_bytes:
        detail = (
            f"it needs at least {format_bytes(used_bytes + refused_bytes)} ({format_bytes(refused_bytes)} "
            f"was refused with {format_bytes(used_bytes)} in use), "
            f"and the limit is {format_bytes(limit_bytes)}"
        )
    else:
        detail = str(error) or type(error).__name__
    return QuotaExceeded(f"even a batch of 1 does not fit: {detail}", refused_bytes, used_bytes, limit_bytes)


def _finish_work() -> None:
    """So that a kernel's failure is blamed on its own batch."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _empty_caches() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
