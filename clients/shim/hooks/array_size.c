#include "hooks/array_size.h"

#include "hooks/common.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuArray3DCreate_v2);
DRIVER_FUNCTION(cuArrayDestroy);
DRIVER_FUNCTION(cuArrayGetMemoryRequirements);
DRIVER_FUNCTION(cuMipmappedArrayCreate);
DRIVER_FUNCTION(cuMipmappedArrayDestroy);
DRIVER_FUNCTION(cuMipmappedArrayGetMemoryRequirements);

/* An array's layout is the driver's secret, but it tells the size of one that has no memory yet. */
static uint64_t ask_driver(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned levels, CUdevice device) {
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs = {0};
    CUarray array;
    CUmipmappedArray mipmap;
    shape.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
    if (levels == 0 && REAL(cuArray3DCreate_v2)(&array, &shape) == CUDA_SUCCESS) {
        REAL(cuArrayGetMemoryRequirements)(&needs, array, device);
        REAL(cuArrayDestroy)(array);
    } else if (levels && REAL(cuMipmappedArrayCreate)(&mipmap, &shape, levels) == CUDA_SUCCESS) {
        REAL(cuMipmappedArrayGetMemoryRequirements)(&needs, mipmap, device);
        REAL(cuMipmappedArrayDestroy)(mipmap);
    }
    return needs.size;
}

static uint64_t element_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    switch (shape->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return UINT64_C(4) * shape->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return UINT64_C(2) * shape->NumChannels;
    default: /* too little for the wider packed formats, whose remainder is then measured */
        return shape->NumChannels;
    }
}

static uint64_t halved(uint64_t extent, unsigned times) {
    return extent >> times ? extent >> times : 1;
}

static uint64_t count_elements(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t count = 0;
    for (unsigned level = 0; level == 0 || (level < levels && level < 64); level++) {
        uint64_t area = size_times(halved(shape->Width, level), halved(shape->Height, level));
        count = size_plus(count, size_times(area, halved(shape->Depth, layered ? 0 : level)));
    }
    return count;
}

uint64_t array_size(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels, CUdevice device) {
    uint64_t bytes = DRIVER_HAS(cuArrayGetMemoryRequirements) ? ask_driver(*shape, levels, device) : 0;
    return bytes ? bytes : size_times(count_elements(shape, levels), element_bytes(shape));
}
