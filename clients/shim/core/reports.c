/* The job sees its share as the whole card. */
#include <limits.h>

#include "core/current.h"
#include "core/keeper.h"
#include "core/process.h"
#include "loader/driver.h"

static CUresult current_standing(uint64_t *total_bytes, uint64_t *free_bytes) {
    struct context *context;
    CUresult result = context_current(&context);
    if (result == CUDA_SUCCESS) {
        gpu_settle(context->gpu);
        keepers_refresh(context->gpu);
        gpu_standing(context->gpu, total_bytes, free_bytes);
    }
    return result;
}

/* Frameworks read every GPU's size as they start. One that the job cannot have, such as a card smaller than
 * its limit, keeps its own: the refusal comes if the program tries to use it. */
static CUresult device_total(CUdevice device, uint64_t *total_bytes) {
    uint64_t free_bytes;
    CUresult result = process_join();
    struct gpu *gpu = result == CUDA_SUCCESS ? gpu_unless_refused(device) : NULL;
    if (gpu)
        gpu_standing(gpu, total_bytes, &free_bytes);
    return result;
}

/* For the NVML shim: whether CUDA has shown this process a share, or charged it to one. */
EXPORTED bool gpuquota_uses_a_gpu(void);

bool gpuquota_uses_a_gpu(void) {
    for (CUdevice device = 0; device < gpus_count(); device++)
        if (gpu_if_open(device))
            return true;
    return false;
}

/* Each asks the driver first, which judges the arguments and the state of the context. */

HOOK(cuMemGetInfo_v2, size_t *free_out, size_t *total_out) {
    uint64_t total_bytes, free_bytes;
    CUresult result = REAL(cuMemGetInfo_v2)(free_out, total_out);
    if (result != CUDA_SUCCESS || (result = current_standing(&total_bytes, &free_bytes)) != CUDA_SUCCESS)
        return result;
    if (free_out)
        *free_out = free_bytes;
    if (total_out)
        *total_out = total_bytes;
    return CUDA_SUCCESS;
}

HOOK(cuDeviceTotalMem_v2, size_t *total_out, CUdevice device) {
    CUresult result = REAL(cuDeviceTotalMem_v2)(total_out, device);
    return result == CUDA_SUCCESS ? device_total(device, total_out) : result;
}

/* The 32-bit forms from before CUDA 3.2. */

static unsigned narrow(uint64_t bytes) {
    return bytes < UINT_MAX ? (unsigned)bytes : UINT_MAX;
}

HOOK(cuMemGetInfo, unsigned *free_out, unsigned *total_out) {
    uint64_t total_bytes, free_bytes;
    CUresult result = REAL(cuMemGetInfo)(free_out, total_out);
    if (result != CUDA_SUCCESS || (result = current_standing(&total_bytes, &free_bytes)) != CUDA_SUCCESS)
        return result;
    if (free_out)
        *free_out = narrow(free_bytes);
    if (total_out)
        *total_out = narrow(total_bytes);
    return CUDA_SUCCESS;
}

HOOK(cuDeviceTotalMem, unsigned *total_out, CUdevice device) {
    CUresult result = REAL(cuDeviceTotalMem)(total_out, device);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t total_bytes = *total_out;
    result = device_total(device, &total_bytes);
    *total_out = narrow(total_bytes);
    return result;
}
