#pragma once
#include "core/gpu.h"

/* If the address maps cuMemCreate memory that has spilled: the GPU that it was asked of. Else NULL. */
struct gpu *virtual_spilled_from(CUdeviceptr address);
