#pragma once
#include "core/gpu.h"

/* If the address maps cuMemCreate memory that has spilled: the GPU that it was asked of. Else NULL. */
struct gpu *virtual_spilled_from(CUdeviceptr address);

/* Whether any memory that is mapped in this range is on another GPU than `device`. */
bool virtual_is_elsewhere(CUdeviceptr address, uint64_t bytes, CUdevice device);
