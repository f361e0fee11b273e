/* The GPUs that this process sees. Each has a row in the job's page; see quota/wire.py. */
#pragma once
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "wire.h"

/* Never freed, so a pointer to one may be kept. */
struct gpu {
    CUdevice device; /* the ordinal, below WIRE_MAX_GPUS */
    uint8_t uuid[16];
    _Atomic bool open;
    _Atomic bool pools; /* the broker may be asked for slabs */
    _Atomic bool stale; /* a measurement is due */
    _Atomic unsigned contexts;

    /* A new broker brings a new page, so these are read afresh on each use. */
    struct wire_page *_Atomic page;
    struct wire_row *_Atomic row;
    _Atomic bool moving;

    pthread_mutex_t asking;       /* one thread at a time asks for credit */
    _Atomic uint64_t asked_bytes; /* of `used`: what that thread has not been granted yet */
};

/* The GPU with this ordinal. Needs no context. Fails before cuInit, for a bad ordinal, and where the
 * broker refuses the GPU; a hook then returns that result and takes no memory. */
CUresult gpu_of_device(CUdevice device, struct gpu **gpu);

/* The GPU with this ordinal if the process has used it, else NULL. For loops up to WIRE_MAX_GPUS. */
struct gpu *gpu_if_open(CUdevice device);

/* The job's limit, and the size of the largest block that it could have now. Sends no message. */
void gpu_standing(struct gpu *gpu, uint64_t *total_bytes, uint64_t *free_bytes);

/* Memory with no size argument may have changed: has the broker measure it, and waits for that. */
void gpu_measure(struct gpu *gpu);

/* The same within a moment, for calls that come in bursts. A charge or cuMemGetInfo does it first. */
void gpu_measure_soon(struct gpu *gpu);

/* Makes the measurement that gpu_measure_soon left for later. */
static inline void gpu_settle(struct gpu *gpu) {
    if (atomic_load_explicit(&gpu->stale, memory_order_relaxed))
        gpu_measure(gpu);
}

/* Lets gpu_of_device work, once the process has joined its job. */
void gpus_start(int count);
int gpus_count(void);

/* Moves every open GPU to a new broker's page. `ask` sends a frame and replaces it with the reply. */
bool gpus_resume(struct wire_page *page, bool (*ask)(struct wire_frame *frame, void *argument),
                 void *argument);

void gpus_forget(void);
