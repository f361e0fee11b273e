"""An ordinary CUDA program, run as a script. With an argument, it fills its memory and asks for more."""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

_BLOCK_BYTES = 64 << 20
_MOST_BYTES = 4 << 30  # more than this means that no limit is in force, and the card is not ours to fill


def main() -> None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"the driver's library cannot be loaded: {error}")

    def must(function: str, *arguments: object) -> None:
        if result := getattr(cuda, function)(*arguments):
            name = c_char_p()
            cuda.cuGetErrorName(result, byref(name))
            sys.exit(f"{function} gave {(name.value or b'an error').decode()} ({result})")

    version, count = c_int(), c_int()
    must("cuInit", 0)
    must("cuDriverGetVersion", byref(version))
    must("cuDeviceGetCount", byref(count))
    found = {"version": version.value, "count": count.value}
    if sys.argv[1:]:
        context, block, free, total = c_void_p(), c_uint64(), c_size_t(), c_size_t()
        must("cuDevicePrimaryCtxRetain", byref(context), 0)
        must("cuCtxSetCurrent", context)
        must("cuMemGetInfo_v2", byref(free), byref(total))
        found["total_bytes"] = total.value
        if total.value <= _MOST_BYTES:
            must("cuMemAlloc_v2", byref(block), c_size_t(_BLOCK_BYTES))
            found["past_the_limit"] = cuda.cuMemAlloc_v2(byref(block), free)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
