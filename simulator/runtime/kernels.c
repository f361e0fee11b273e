/* Everything that needs device code. There is none: registering it does nothing, and using it fails.
 * A launch that did nothing would leave stale bytes where the program expects a result. */
#include "runtime.h"

#include <stdio.h>

/* Said on stderr too, since `kernel<<<…>>>()` returns nothing and many programs never ask. */
static cudaError_t refuse(void) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        fprintf(stderr, "gpuquota: %s.\n", cudaGetErrorString(cudaErrorNoKernelImageForDevice));
    return remember(cudaErrorNoKernelImageForDevice);
}

/* These read no argument, so they need no prototype: only the exported name. */
#define REFUSED(name)                                                                                        \
    cudaError_t refused_##name(void) __asm__(#name);                                                         \
    cudaError_t refused_##name(void) {                                                                       \
        return refuse();                                                                                     \
    }
#define IGNORED(name)                                                                                        \
    void name(void) {}

REFUSED(__cudaLaunchKernel)
REFUSED(__cudaLaunchKernel_ptsz)
REFUSED(cudaLaunchKernel)
REFUSED(cudaLaunchKernel_ptsz)
REFUSED(cudaLaunchKernelExC)
REFUSED(cudaLaunchKernelExC_ptsz)
REFUSED(cudaLaunchCooperativeKernel)
REFUSED(cudaLaunchCooperativeKernel_ptsz)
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
