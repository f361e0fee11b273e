#pragma once
#include "core/gpu.h"

/* Joins the job, once the driver is initialised. Until this has succeeded the process gets no memory. */
CUresult process_join(void);

/* The GPU with this ordinal. Needs no context. Fails before cuInit, for a bad ordinal, and where the
 * broker refuses the GPU; a hook then returns that result and takes no memory. */
CUresult gpu_of_device(CUdevice device, struct gpu **gpu);

/* The same for a program that only looks at the GPU: a refusal gives NULL, and is not explained. */
struct gpu *gpu_unless_refused(CUdevice device);
