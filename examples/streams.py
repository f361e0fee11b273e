"""The Python API with cuda-python: buffers that the broker owns, allocated and freed in stream order.

python examples/streams.py
gpuquota sim -- python examples/streams.py     # with no GPU
"""

import ctypes

from cuda.bindings import driver as cuda

import gpuquota


def checked(answer):
    result, *values = answer
    if result != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(result.name)
    return values[0] if values else None


with gpuquota.Client() as client, client.reserve(limit="2GiB", timeout=60) as job:
    with job.allocate("1MiB") as first:  # the broker has picked the GPU: a buffer says which
        checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(first.device))))
    stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
    results = checked(cuda.cuMemAllocHost(4))  # pinned, so that copies to it are asynchronous

    # Six GiB pass through a 2 GiB limit: each buffer is freed after the work that is queued on it.
    for step in range(4):
        buffer = job.allocate("1.5GiB", stream=stream)
        checked(cuda.cuMemsetD8Async(buffer.ptr, 10 * step, 4096, stream))
        checked(cuda.cuMemcpyDtoHAsync(results + step, buffer.ptr, 1, stream))
        buffer.free(stream=stream)
    checked(cuda.cuStreamSynchronize(stream))
    print("results:", list(ctypes.string_at(results, 4)))

    try:
        job.allocate("3GiB", stream=stream)
    except gpuquota.QuotaExceeded as error:
        print(f"refused {error.requested_bytes >> 30} GiB under a limit of {error.limit_bytes >> 30} GiB")
