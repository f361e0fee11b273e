#include "hooks/first_launch.h"

#include "core/capture.h"
#include "core/current.h"
#include "core/room.h"
#include "hooks/common.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuCtxGetLimit);
DRIVER_FUNCTION(cuCtxSetLimit);
DRIVER_FUNCTION(cuDeviceGetAttribute);
DRIVER_FUNCTION(cuFuncGetAttribute);

static bool any_ballast(void) {
    for (CUdevice device = 0; device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        if (gpu && gpu->has_ballast)
            return true;
    }
    return false;
}

static struct gpu *current_with_ballast(void) {
    struct context *context;
    bool has = any_ballast() && context_current(&context) == CUDA_SUCCESS && context->gpu->has_ballast;
    return has ? context->gpu : NULL;
}

bool first_launch_needs_help(void) {
    return current_with_ballast();
}

/* The driver keeps a stack for every thread that the card can run at once. */
static uint64_t resident_threads(CUdevice device) {
    int processors = 0, each = 0;
    REAL(cuDeviceGetAttribute)(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    REAL(cuDeviceGetAttribute)(&each, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    return (uint64_t)processors * (uint64_t)each;
}

/* The kernel may never be launched, so for its sake the job neither borrows nor passes its limit. */
static bool fits_request(struct gpu *gpu, uint64_t bytes) {
    gpu_settle(gpu);
    struct standing standing = account_standing(gpu);
    return bytes <= standing.free_bytes &&
           standing.fixed_bytes + gpu->own.used + bytes <= standing.request_bytes;
}

void first_launch_grow_stack(CUfunction function) {
    struct gpu *gpu = current_with_ballast();
    int needed_bytes;
    size_t stack_bytes;
    /* Setting a limit waits for the GPU, which would spoil a capture. */
    if (!gpu || !capture_hold_off())
        return;
    if (REAL(cuFuncGetAttribute)(&needed_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function) ==
            CUDA_SUCCESS &&
        REAL(cuCtxGetLimit)(&stack_bytes, CU_LIMIT_STACK_SIZE) == CUDA_SUCCESS &&
        (size_t)needed_bytes > stack_bytes &&
        fits_request(gpu, ((size_t)needed_bytes - stack_bytes) * resident_threads(gpu->device)))
        IN_ROOM(gpu, REAL(cuCtxSetLimit)(CU_LIMIT_STACK_SIZE, (size_t)needed_bytes));
    capture_allow();
}
