"""The process that the self-test parks: an ordinary CUDA program, which imports nothing of gpuquota.

It writes a block and prints "written". After a line of input it reads the block back, and prints "same".
Any other line says what went wrong.
"""

import ctypes
import os
import signal
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_PR_SET_PDEATHSIG = 1
_PATTERN_BYTES = 64 << 10


def _main(size_bytes: int) -> str:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if result := cuda[function](*arguments):
            raise OSError(f"{function} gave {result}")

    device, context, block = c_int(), c_void_p(), c_uint64()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(block), c_size_t(size_bytes))
    offsets = 0, size_bytes // 2, size_bytes - _PATTERN_BYTES
    patterns = {block.value + offset: os.urandom(_PATTERN_BYTES) for offset in offsets}
    for address, pattern in patterns.items():
        call("cuMemcpyHtoD_v2", c_uint64(address), pattern, c_size_t(_PATTERN_BYTES))
    call("cuCtxSynchronize")
    print("written", flush=True)
    input()
    found = ctypes.create_string_buffer(_PATTERN_BYTES)
    for address, pattern in patterns.items():
        call("cuMemcpyDtoH_v2", found, c_uint64(address), c_size_t(_PATTERN_BYTES))
        if found.raw != pattern:
            return "it read wrong bytes"
    return "same"


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    try:
        print(_main(int(sys.argv[1])), flush=True)
    except OSError as error:
        print(error, flush=True)
    sys.stdin.read()
