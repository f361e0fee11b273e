"""An ordinary CUDA program, run as a script. With an argument, it fills its memory and asks for more.

It finds the driver's functions as NVIDIA's runtime does: before cuInit, from the resolver that the resolver
gives. Any Python 3 may run it, so it imports nothing of gpuquota.
"""

import ctypes
import json
import sys
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_BLOCK_BYTES = 64 << 20
_MOST_BYTES = 4 << 30  # more than this means that no limit is in force, and the card is not ours to fill

# The release whose form of each function is wanted, and the symbol for a driver that has no resolver.
_FUNCTIONS = {
    "cuInit": (2000, "cuInit"),
    "cuGetErrorName": (6000, "cuGetErrorName"),
    "cuDriverGetVersion": (2020, "cuDriverGetVersion"),
    "cuDeviceGetCount": (2000, "cuDeviceGetCount"),
    "cuDevicePrimaryCtxRetain": (7000, "cuDevicePrimaryCtxRetain"),
    "cuCtxSetCurrent": (4000, "cuCtxSetCurrent"),
    "cuMemGetInfo": (3020, "cuMemGetInfo_v2"),
    "cuMemAlloc": (3020, "cuMemAlloc_v2"),
}


def _resolve(resolver: Any, name: str, version: int) -> Any:
    """The first resolver has no status argument, and ignores it."""
    function, status = c_void_p(), c_int()
    result = resolver(name.encode(), byref(function), version, c_uint64(0), byref(status))
    if result or not function.value:
        sys.exit(f"the driver's resolver has no {name} (result {result})")
    return CFUNCTYPE(c_int)(function.value)


def _find_functions(cuda: ctypes.CDLL) -> "dict[str, Any]":
    for symbol, since in (("cuGetProcAddress_v2", 12000), ("cuGetProcAddress", 11030)):
        if hasattr(cuda, symbol):
            resolver = _resolve(cuda[symbol], "cuGetProcAddress", since)
            return {name: _resolve(resolver, name, version) for name, (version, _) in _FUNCTIONS.items()}
    return {name: cuda[symbol] for name, (_, symbol) in _FUNCTIONS.items()}


def main() -> None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"the driver's library cannot be loaded: {error}")
    functions = _find_functions(cuda)

    def must(function: str, *arguments: object) -> None:
        result = functions[function](*arguments)
        if result:
            name = c_char_p()
            functions["cuGetErrorName"](result, byref(name))
            sys.exit(f"{function} gave {(name.value or b'an error').decode()} ({result})")

    version, count = c_int(), c_int()
    must("cuInit", 0)
    must("cuDriverGetVersion", byref(version))
    must("cuDeviceGetCount", byref(count))
    found = {"version": version.value, "count": count.value}
    found["checkpoints"] = hasattr(cuda, "cuCheckpointProcessLock")
    if sys.argv[1:]:
        context, block, free, total = c_void_p(), c_uint64(), c_size_t(), c_size_t()
        must("cuDevicePrimaryCtxRetain", byref(context), 0)
        must("cuCtxSetCurrent", context)
        must("cuMemGetInfo", byref(free), byref(total))
        found["total_bytes"] = total.value
        if total.value <= _MOST_BYTES:
            must("cuMemAlloc", byref(block), c_size_t(_BLOCK_BYTES))
            # dlsym's allocator is tried too if it is another function. A success, 0, is the least result.
            ways = {
                ctypes.cast(way, c_void_p).value: way for way in (functions["cuMemAlloc"], cuda.cuMemAlloc_v2)
            }
            found["past_the_limit"] = min(allocate(byref(block), free) for allocate in ways.values())
    print(json.dumps(found))


if __name__ == "__main__":
    main()
