/* Blocks that cuMemAlloc does not make: pitched and managed ones.
 * The driver always allocates them, and they are freed like any other block. */
#include "hooks/common.h"
#include "loader/driver.h"
#include "memory/block.h"

enum { USUAL_PITCH_BYTES = 512 };

struct managed {
    size_t bytes;
    unsigned flags;
};

struct pitched {
    void *pitch; /* a size_t, or an unsigned in the old interface */
    size_t width_bytes, height;
    unsigned element_bytes;
};

static block_maker make_managed, make_pitched, make_old_pitched;

static uint64_t expected_bytes(const struct pitched *call) {
    return size_times(round_up(call->width_bytes, USUAL_PITCH_BYTES), call->height);
}

/* Each hook leaves a call that can take nothing to the driver, which knows the right error. */

HOOK(cuMemAllocManaged, CUdeviceptr *address, size_t bytes, unsigned flags) {
    if (!address || bytes == 0)
        return REAL(cuMemAllocManaged)(address, bytes, flags);
    return block_make(bytes, true, make_managed, &(struct managed){bytes, flags}, address);
}

HOOK(cuMemAllocPitch_v2, CUdeviceptr *address, size_t *pitch, size_t width_bytes, size_t height,
     unsigned element_bytes) {
    struct pitched call = {pitch, width_bytes, height, element_bytes};
    if (!address || !pitch || expected_bytes(&call) == 0)
        return REAL(cuMemAllocPitch_v2)(address, pitch, width_bytes, height, element_bytes);
    return block_make(expected_bytes(&call), false, make_pitched, &call, address);
}

HOOK(cuMemAllocPitch, unsigned *address, unsigned *pitch, unsigned width_bytes, unsigned height,
     unsigned element_bytes) {
    struct pitched call = {pitch, width_bytes, height, element_bytes};
    if (!address || !pitch || expected_bytes(&call) == 0)
        return REAL(cuMemAllocPitch)(address, pitch, width_bytes, height, element_bytes);
    CUdeviceptr wide;
    CUresult result = block_make(expected_bytes(&call), false, make_old_pitched, &call, &wide);
    if (result == CUDA_SUCCESS)
        *address = (unsigned)wide;
    return result;
}

static CUresult make_managed(void *argument, CUdeviceptr *address, uint64_t *bytes) {
    const struct managed *call = argument;
    *bytes = call->bytes;
    return REAL(cuMemAllocManaged)(address, call->bytes, call->flags);
}

static CUresult make_pitched(void *argument, CUdeviceptr *address, uint64_t *bytes) {
    const struct pitched *call = argument;
    size_t *pitch = call->pitch;
    CUresult result =
        REAL(cuMemAllocPitch_v2)(address, pitch, call->width_bytes, call->height, call->element_bytes);
    if (result == CUDA_SUCCESS)
        *bytes = size_times(*pitch, call->height);
    return result;
}

static CUresult make_old_pitched(void *argument, CUdeviceptr *address, uint64_t *bytes) {
    const struct pitched *call = argument;
    unsigned narrow_address = 0, *pitch = call->pitch;
    CUresult result = REAL(cuMemAllocPitch)(&narrow_address, pitch, (unsigned)call->width_bytes,
                                            (unsigned)call->height, call->element_bytes);
    *address = narrow_address;
    if (result == CUDA_SUCCESS)
        *bytes = size_times(*pitch, call->height);
    return result;
}
