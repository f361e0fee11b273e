/* A stand-in for libcudart.so.13 and libcudart.so.12, which forwards to the public driver API.
 *
 * NVIDIA's runtime needs undocumented tables from the driver, so it cannot run on a simulated one.
 * This one reaches the driver the same way: it opens libcuda.so.1 at the first call and asks
 * cuGetProcAddress for each function. It is preloaded into every process, so it has no constructor.
 *
 * Handles, flags, attributes and error codes have the same values in both APIs, hence the casts.
 */
#pragma once

/* The headers are CUDA 13's. In CUDA 12 these forms have a suffix, and cuda12.c has the older ones. */
#if RUNTIME_VERSION < 13000
#define cudaEventElapsedTime cudaEventElapsedTime_v2
#define cudaGraphAddNode cudaGraphAddNode_v2
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#define cudaMemAdvise cudaMemAdvise_v2
#define cudaMemPrefetchAsync cudaMemPrefetchAsync_v2
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdint.h>

/* Loads and initialises the driver, once. */
cudaError_t need_driver(void);
/* Also makes a context current: the primary one of this thread's device, unless there is one. */
cudaError_t need_context(void);
cudaError_t check_device(int device);
/* Keeps a failure for cudaGetLastError, and returns its argument. */
cudaError_t remember(cudaError_t error);
/* The driver's function, kept in `slot`. NULL if there is no driver or it lacks the function. */
void *resolve(void *_Atomic *slot, const char *name, int version);

/* Calls that version of a driver function. */
#define DRIVER(name, version, ...)                                                                           \
    ({                                                                                                       \
        static void *_Atomic slot;                                                                           \
        PFN_##name##_v##version function = resolve(&slot, #name, version);                                   \
        function ? (cudaError_t)function(__VA_ARGS__) : cudaErrorCallRequiresNewerDriver;                    \
    })

/* The result of a runtime function, by what must be ready before `call` is evaluated. */
#define WITH_DRIVER(call) remember(need_driver() ?: (call))
#define WITH_CONTEXT(call) remember(need_context() ?: (call))

static inline CUdeviceptr address(const void *pointer) {
    return (CUdeviceptr)(uintptr_t)pointer;
}
