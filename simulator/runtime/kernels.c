/* Everything that needs device code. There is none: registering it does nothing, and using it fails.
 * A launch that did nothing would leave stale bytes where the program expects a result,
 * so it takes the switch kernels=skip to allow one. */
#include "runtime.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/param.h>

/* Said on stderr too, since `kernel<<<…>>>()` returns nothing and many programs never ask. */
static cudaError_t refuse(void) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        fprintf(stderr, "gpuquota: %s.\n", cudaGetErrorString(cudaErrorNoKernelImageForDevice));
    return remember(cudaErrorNoKernelImageForDevice);
}

static cudaError_t skip_or_refuse(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    bool (*skips_kernels)(void) = driver ? dlsym(driver, "sim_skips_kernels") : NULL;
    bool skipped = skips_kernels && skips_kernels();
    if (driver)
        dlclose(driver);
    return skipped ? cudaSuccess : refuse();
}

/* These read no argument, so they need no prototype: only the exported name. */
#define ANSWERED(name, answer)                                                                               \
    cudaError_t answered_##name(void) __asm__(#name);                                                        \
    cudaError_t answered_##name(void) {                                                                      \
        return answer();                                                                                     \
    }
#define LAUNCH(name) ANSWERED(name, skip_or_refuse)
#define TUNING(name) ANSWERED(name, skip_or_refuse)
#define REFUSED(name) ANSWERED(name, refuse)
#define IGNORED(name)                                                                                        \
    void name(void) {}

LAUNCH(__cudaLaunchKernel)
LAUNCH(__cudaLaunchKernel_ptsz)
LAUNCH(cudaLaunchKernel)
LAUNCH(cudaLaunchKernel_ptsz)
LAUNCH(cudaLaunchKernelExC)
LAUNCH(cudaLaunchKernelExC_ptsz)
LAUNCH(cudaLaunchCooperativeKernel)
LAUNCH(cudaLaunchCooperativeKernel_ptsz)
TUNING(cudaFuncSetAttribute)
TUNING(cudaFuncSetCacheConfig)
REFUSED(cudaFuncGetAttributes)
REFUSED(cudaGetFuncBySymbol)
REFUSED(cudaGetKernel)
REFUSED(cudaGetSymbolAddress)
REFUSED(cudaGetSymbolSize)
REFUSED(cudaGraphAddKernelNode)
REFUSED(cudaGraphConditionalHandleCreate)
REFUSED(cudaKernelSetAttributeForDevice)
REFUSED(cudaLibraryGetKernel)
REFUSED(cudaLibraryLoadData)
REFUSED(cudaLibraryLoadFromFile)
REFUSED(cudaLibraryUnload)
REFUSED(cudaMemcpyFromSymbol)
REFUSED(cudaMemcpyFromSymbolAsync)
REFUSED(cudaMemcpyToSymbol)
REFUSED(cudaMemcpyToSymbolAsync)
REFUSED(cudaOccupancyAvailableDynamicSMemPerBlock)
REFUSED(cudaOccupancyMaxActiveClusters)
REFUSED(cudaOccupancyMaxPotentialClusterSize)

/* Of a kernel that needs nothing but its threads and that much shared memory. */
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads,
                                                          size_t shared_bytes) {
    if (!blocks || !kernel || threads <= 0)
        return remember(cudaErrorInvalidValue);
    int device, most_threads, most_bytes;
    cudaError_t error =
        cudaGetDevice(&device) ?: skip_or_refuse() ?:
        cudaDeviceGetAttribute(&most_threads, cudaDevAttrMaxThreadsPerMultiProcessor, device) ?:
        cudaDeviceGetAttribute(&most_bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device) ?:
        cudaDeviceGetAttribute(blocks, cudaDevAttrMaxBlocksPerMultiprocessor, device);
    if (error)
        return error;
    *blocks = MIN(*blocks, most_threads / threads);
    *blocks = (int)MIN((size_t)*blocks, most_bytes / MAX(shared_bytes, 1));
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
    return flags > cudaOccupancyDisableCachingOverride
               ? remember(cudaErrorInvalidValue)
               : cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

/* What nvcc's generated code calls as a library is loaded and unloaded. */
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaRegisterFunction)
IGNORED(__cudaRegisterHostVar)
IGNORED(__cudaRegisterManagedVar)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaUnregisterFatBinary)

void **__cudaRegisterFatBinary(void) {
    static void *handle;
    return &handle;
}

char __cudaInitModule(void) {
    return 0;
}

/* And the steps of `kernel<<<…>>>()` that come before __cudaLaunchKernel. */
unsigned __cudaPushCallConfiguration(void) {
    return 0;
}

cudaError_t __cudaPopCallConfiguration(void) {
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(void) {
    return cudaSuccess;
}

/* No profiler is attached, and without one these succeed. */
cudaError_t cudaProfilerStart(void) {
    return cudaSuccess;
}

cudaError_t cudaProfilerStop(void) {
    return cudaSuccess;
}
