/* Calls that take or release memory with no size argument. They cannot be refused: the broker measures the
 * process through NVML afterwards, and before any charge that leaves little credit. */
#include "core/current.h"
#include "core/room.h"
#include "hooks/first_launch.h"
#include "loader/driver.h"

/* For a call that works on the current context. */
static CUresult changed_here(CUresult result) {
    struct context *context;
    if (result == CUDA_SUCCESS && context_current(&context) == CUDA_SUCCESS)
        gpu_measure_soon(context->gpu);
    return result;
}

/* The same where it can be gigabytes, so that siblings must hear of it before the call returns. */
static CUresult changed_much_here(CUresult result) {
    struct context *context;
    if (result == CUDA_SUCCESS && context_current(&context) == CUDA_SUCCESS)
        gpu_measure(context->gpu);
    return result;
}

/* For a call on a library, which every context may load, or on an object of any context. */
static CUresult changed_anywhere(CUresult result) {
    for (CUdevice device = 0; result == CUDA_SUCCESS && device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        if (gpu && gpu->contexts)
            gpu_measure_soon(gpu);
    }
    return result;
}

/* With lazy loading, the first look-up of a function or variable loads it. Some programs repeat the look-up
 * for each launch, so recent answers are remembered. To forget one costs a measurement, so each has several
 * slots to choose from: two kernels of a training step must not keep displacing each other. */
enum { RECENT_BITS = 12, RECENT_SLOTS = 1 << RECENT_BITS, CHOICES = 16 };
static _Atomic uint64_t recent[RECENT_SLOTS];

static bool is_news(uint64_t answer) {
    uint64_t first = answer * UINT64_C(0x9e3779b97f4a7c15) >> (64 - RECENT_BITS), chosen = first;
    for (uint64_t index = first; answer && index < first + CHOICES; index++) {
        uint64_t known = atomic_load_explicit(&recent[index % RECENT_SLOTS], memory_order_relaxed);
        if (known == answer)
            return false;
        if (!known) {
            chosen = index % RECENT_SLOTS;
            break;
        }
    }
    atomic_store_explicit(&recent[chosen], answer, memory_order_relaxed);
    return true;
}

static CUresult looked_up(uint64_t answer) {
    return is_news(answer) ? changed_anywhere(CUDA_SUCCESS) : CUDA_SUCCESS;
}

static CUresult found_function(CUfunction function) {
    if (!is_news((uintptr_t)function))
        return CUDA_SUCCESS;
    first_launch_grow_stack(function);
    return changed_anywhere(CUDA_SUCCESS);
}

/* The driver may give the same answers again, for other code. */
static CUresult unloaded(CUresult result) {
    for (unsigned index = 0; index < RECENT_SLOTS; index++)
        atomic_store_explicit(&recent[index], 0, memory_order_relaxed);
    return changed_anywhere(result);
}

/* Modules */

HOOK(cuModuleLoad, CUmodule *module, const char *path) {
    return changed_here(IN_ROOM(ANY_GPU, REAL(cuModuleLoad)(module, path)));
}

HOOK(cuModuleLoadData, CUmodule *module, const void *image) {
    return changed_here(IN_ROOM(ANY_GPU, REAL(cuModuleLoadData)(module, image)));
}

HOOK(cuModuleLoadDataEx, CUmodule *module, const void *image, unsigned count, CUjit_option *options,
     void **values) {
    return changed_here(IN_ROOM(ANY_GPU, REAL(cuModuleLoadDataEx)(module, image, count, options, values)));
}

HOOK(cuModuleLoadFatBinary, CUmodule *module, const void *image) {
    return changed_here(IN_ROOM(ANY_GPU, REAL(cuModuleLoadFatBinary)(module, image)));
}

HOOK(cuModuleUnload, CUmodule module) {
    return unloaded(REAL(cuModuleUnload)(module));
}

HOOK(cuModuleGetFunction, CUfunction *function, CUmodule module, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuModuleGetFunction)(function, module, name));
    return result ? result : found_function(*function);
}

HOOK(cuModuleGetGlobal, unsigned *address, unsigned *bytes, CUmodule module, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuModuleGetGlobal)(address, bytes, module, name));
    return result ? result : looked_up(address ? *address : 0);
}

HOOK(cuModuleGetGlobal_v2, CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuModuleGetGlobal_v2)(address, bytes, module, name));
    return result ? result : looked_up(address ? *address : 0);
}

HOOK(cuFuncLoad, CUfunction function) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuFuncLoad)(function));
    if (result == CUDA_SUCCESS)
        first_launch_grow_stack(function);
    return changed_anywhere(result);
}

/* Libraries */

HOOK(cuLibraryLoadData, CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values,
     unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    return changed_anywhere(IN_ROOM(ANY_GPU, REAL(cuLibraryLoadData)(library, image, jit_options, jit_values,
                                                                     jit_count, options, values, count)));
}

HOOK(cuLibraryLoadFromFile, CUlibrary *library, const char *path, CUjit_option *jit_options,
     void **jit_values, unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    return changed_anywhere(
        IN_ROOM(ANY_GPU, REAL(cuLibraryLoadFromFile)(library, path, jit_options, jit_values, jit_count,
                                                     options, values, count)));
}

HOOK(cuLibraryUnload, CUlibrary library) {
    return unloaded(REAL(cuLibraryUnload)(library));
}

HOOK(cuLibraryGetModule, CUmodule *module, CUlibrary library) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuLibraryGetModule)(module, library));
    return result ? result : looked_up((uintptr_t)*module);
}

HOOK(cuKernelGetFunction, CUfunction *function, CUkernel kernel) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuKernelGetFunction)(function, kernel));
    return result ? result : found_function(*function);
}

/* The kernel would load at its first launch, which ballast cannot give way to. */
HOOK(cuLibraryGetKernel, CUkernel *kernel, CUlibrary library, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuLibraryGetKernel)(kernel, library, name));
    if (result == CUDA_SUCCESS && first_launch_needs_help())
        hook_cuKernelGetFunction(&(CUfunction){NULL}, *kernel);
    return result;
}

HOOK(cuLibraryGetGlobal, CUdeviceptr *address, size_t *bytes, CUlibrary library, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuLibraryGetGlobal)(address, bytes, library, name));
    return result ? result : looked_up(address ? *address : 0);
}

HOOK(cuLibraryGetManaged, CUdeviceptr *address, size_t *bytes, CUlibrary library, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuLibraryGetManaged)(address, bytes, library, name));
    return result ? result : looked_up(address ? *address : 0);
}

HOOK(cuLibraryGetUnifiedFunction, void **function, CUlibrary library, const char *name) {
    CUresult result = IN_ROOM(ANY_GPU, REAL(cuLibraryGetUnifiedFunction)(function, library, name));
    return result ? result : looked_up((uintptr_t)*function);
}

/* Stack, heap and the like */

HOOK(cuCtxSetLimit, CUlimit limit, size_t value) {
    return changed_much_here(IN_ROOM(ANY_GPU, REAL(cuCtxSetLimit)(limit, value)));
}

/* These take too little to be worth a measurement, but ballast may have left nothing at all. */

HOOK(cuStreamCreate, CUstream *stream, unsigned flags) {
    return IN_ROOM(ANY_GPU, REAL(cuStreamCreate)(stream, flags));
}

HOOK(cuStreamCreateWithPriority, CUstream *stream, unsigned flags, int priority) {
    return IN_ROOM(ANY_GPU, REAL(cuStreamCreateWithPriority)(stream, flags, priority));
}

HOOK(cuGreenCtxStreamCreate, CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
    return IN_ROOM(ANY_GPU, REAL(cuGreenCtxStreamCreate)(stream, green, flags, priority));
}

HOOK(cuCtxEnablePeerAccess, CUcontext peer, unsigned flags) {
    return IN_ROOM(ANY_GPU, REAL(cuCtxEnablePeerAccess)(peer, flags));
}

/* Memory of another API, and the end of a binding (see virtual.c) */

HOOK(cuImportExternalMemory, CUexternalMemory *memory, const CUDA_EXTERNAL_MEMORY_HANDLE_DESC *description) {
    return changed_much_here(REAL(cuImportExternalMemory)(memory, description));
}

HOOK(cuDestroyExternalMemory, CUexternalMemory memory) {
    return changed_anywhere(REAL(cuDestroyExternalMemory)(memory));
}

HOOK(cuMulticastUnbind, CUmemGenericAllocationHandle group, CUdevice device, size_t at, size_t bytes) {
    return changed_anywhere(REAL(cuMulticastUnbind)(group, device, at, bytes));
}

HOOK(cuLogicalEndpointUnbind, cuuint32_t endpoint, CUdevice device, cuuint64_t at, cuuint64_t bytes) {
    return changed_anywhere(REAL(cuLogicalEndpointUnbind)(endpoint, device, at, bytes));
}

HOOK(cuLogicalEndpointDestroy, cuuint32_t endpoint) {
    return changed_anywhere(REAL(cuLogicalEndpointDestroy)(endpoint));
}
