/* The steps on a GPU's row of the credit page, for account.c and charge.c alone. */
#pragma once
#include "core/gpu.h"

/* No card comes near this, and sums of such sizes do not wrap. */
#define MAX_CHARGE_BYTES (UINT64_C(1) << 56)

#define LOAD(figure) atomic_load_explicit(&(figure), memory_order_relaxed)
#define STORE(figure, value) atomic_store_explicit(&(figure), value, memory_order_relaxed)

/* These three need the lock. */

static inline void set_used(struct gpu *gpu, uint64_t used_bytes) {
    STORE(gpu->own.used, used_bytes);
    STORE(gpu->row->changes, LOAD(gpu->row->changes) + 1);
    atomic_store_explicit(&gpu->row->used, used_bytes, memory_order_release);
}

static inline bool covers(struct gpu *gpu, uint64_t bytes) {
    return !gpu->moving && LOAD(gpu->own.used) - gpu->asked_bytes + bytes <= LOAD(gpu->row->granted);
}

/* For bytes that `used` already includes. The exchange is the fence that wire.py asks for. */
static inline bool confirm(struct gpu *gpu, uint64_t pending_bytes) {
    uint64_t spent_bytes = LOAD(gpu->own.used) - pending_bytes;
    atomic_exchange(&gpu->row->used, LOAD(gpu->own.used));
    if (gpu->moving || spent_bytes > atomic_load(&gpu->row->granted))
        return false;
    if (spent_bytes > LOAD(gpu->own.peak)) {
        STORE(gpu->own.peak, spent_bytes);
        STORE(gpu->row->peak, spent_bytes);
    }
    return true;
}
