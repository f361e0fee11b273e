"""A stand-in for TensorFlow or vLLM, for take_everything.py. It knows nothing of gpuquota.

It takes nearly all that the driver says is free, or the GiB that it is given, and holds it until stdin ends.
"""

import sys

from cuda.bindings import driver as cuda

MARGIN_BYTES = 300 << 20


def checked(answer):
    result, *values = answer
    if result != cuda.CUresult.CUDA_SUCCESS:
        sys.exit(result.name)
    return values[0] if values else None


checked(cuda.cuInit(0))
checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(0))))
size_bytes = int(sys.argv[1]) << 30 if sys.argv[1:] else checked(cuda.cuMemGetInfo()) - MARGIN_BYTES
checked(cuda.cuMemAlloc(size_bytes))
print(f"took {size_bytes / (1 << 30):.1f} GiB", flush=True)
sys.stdin.read()
