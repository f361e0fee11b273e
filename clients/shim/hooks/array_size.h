/* What an array will cost, before it is made. */
#pragma once
#include <cuda.h>

/* `levels` is 0 for an array that is not mipmapped. Needs a current context, on `device`. */
uint64_t array_size(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels, CUdevice device);
