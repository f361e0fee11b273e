/* The GPUs that this process sees. Each has a row in the job's page; see quota/wire.py. */
#pragma once
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "core/spin.h"
#include "link/link.h"

/* Whether the broker has measured all that the process holds. */
enum staleness { FRESH, TRIED, DUE };

/* Never freed, so a pointer to one may be kept. */
struct gpu {
    CUdevice device; /* the ordinal, below WIRE_MAX_GPUS */
    uint8_t uuid[16];
    bool is_under_mps, suits_a_holder;
    _Atomic bool open;
    _Atomic bool pools;        /* the broker may be asked for slabs */
    _Atomic bool only_pytorch; /* other callers get the driver's own memory */
    _Atomic uint32_t spills;   /* FLAG_SPILL_PEER and FLAG_SPILL_HOST */
    _Atomic bool has_ballast;  /* see room.h */
    _Atomic bool has_refused;  /* see pytorch_await */
    _Atomic enum staleness stale;
    _Atomic bool overtaken; /* a charge has gone ahead of the measurement that was due */
    _Atomic uint64_t level; /* the card's free bytes and ours, when a measurement fell due; else 0 */
    _Atomic unsigned contexts;
    _Atomic uint64_t noted_bytes, parked_bytes; /* what STEP_NOTE gave, and the same while it is away */

    pthread_mutex_t asking; /* one thread at a time asks for credit */

    /* The rest belongs to account.c and charge.c. */
    _Alignas(64) spin_t lock;
    bool moving;          /* a new broker is being told `used`, so it must not grow */
    uint64_t asked_bytes; /* of `used`: what has not been granted yet */
    struct wire_page *page;
    struct wire_row *_Atomic row;
    struct wire_row own; /* the true figures, of which `row` is a copy for the current broker */
};

/* The GPU with this ordinal if the process has used it, else NULL. For loops up to WIRE_MAX_GPUS. */
struct gpu *gpu_if_open(CUdevice device);

/* The job's limit, and the size of the largest block that it could have now. Sends no message. */
void gpu_standing(struct gpu *gpu, uint64_t *total_bytes, uint64_t *free_bytes);

/* Memory with no size argument may have changed: has the broker measure it, and waits for that. */
void gpu_measure(struct gpu *gpu);

/* The same within a moment, for calls that come in bursts. cuMemGetInfo does it first, and so does a charge
 * that leaves little credit. */
void gpu_measure_soon(struct gpu *gpu);

static inline bool gpu_is_stale(struct gpu *gpu) {
    return atomic_load_explicit(&gpu->stale, memory_order_relaxed) != FRESH;
}

/* What the card has lost since a measurement fell due, beyond what was charged. Neighbours blur it. */
uint64_t gpu_unmeasured_bytes(struct gpu *gpu);

/* Makes the measurement that gpu_measure_soon left for later. */
static inline void gpu_settle(struct gpu *gpu) {
    if (gpu_is_stale(gpu))
        gpu_measure(gpu);
}

/* Has the keepers' `refresh` called in the background for every open GPU, until none returns true. Cheap. */
void gpus_poll(void);

/* Lets gpu_open work, once the process has joined its job. */
void gpus_start(int count);
int gpus_count(void);

/* For gpu_of_device: opens the GPU unless it is open, with the flags of an OPEN. */
CUresult gpu_open(CUdevice device, struct gpu **gpu, uint32_t flags);

/* Sends a request about this GPU: see link_ask. */
bool gpu_ask(struct gpu *gpu, struct wire_frame *frame, int *fd, enum need need);

/* Asks the broker to measure, with the flags of a MEASURE. False if it denies a new context. */
bool gpu_report_contexts(struct gpu *gpu, uint32_t flags);

struct gpu *gpu_of_uuid(const uint8_t uuid[16]);

/* Moves every open GPU to a new session's page. */
bool gpus_resume(struct session *session);

void gpus_forget(void);
