/* Everything that needs device code. There is none: registering it does nothing, and using it fails.
 * A launch that did nothing would leave stale bytes where the program expects a result,
 * so it takes the switch kernels=skip to allow one. */
#include "runtime.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>

/* Said on stderr too, since `kernel<<<…>>>()` returns nothing and many programs never ask. */
static cudaError_t refuse(void) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        fprintf(stderr, "gpuquota: %s.\n", cudaGetErrorString(cudaErrorNoKernelImageForDevice));
    return remember(cudaErrorNoKernelImageForDevice);
}

static cudaError_t launch(void) {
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
#define LAUNCH(name) ANSWERED(name, launch)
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
REFUSED(cudaFuncGetAttributes)
REFUSED(cudaFuncSetAttribute)
REFUSED(cudaFuncSetCacheConfig)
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
REFUSED(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
REFUSED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
REFUSED(cudaOccupancyMaxActiveClusters)
REFUSED(cudaOccupancyMaxPotentialClusterSize)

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
