/* What every backing of a block builds on: the driver's pages, and its way of freeing. */
#pragma once
#include "core/capture.h"
#include "core/work.h"

/* The driver rounds a block up to whole pages, except that blocks up to half a page share pages. */
#define PAGE_BYTES (UINT64_C(2) << 20)
#define SMALL_BYTES (PAGE_BYTES / 2)

/* Saturates, so that an absurd size stays absurd. */
static inline uint64_t round_up(uint64_t bytes, uint64_t unit) {
    return bytes > UINT64_MAX - unit ? UINT64_MAX / unit * unit : (bytes + unit - 1) / unit * unit;
}

/* A driver call that makes a block. `bytes` comes in as expected, and is corrected if it proves wrong. */
typedef CUresult block_maker(void *argument, CUdeviceptr *address, uint64_t *bytes);

/* The wait that cuMemFree makes, for blocks that the driver does not free. See capture_safe_synchronize.
 * Every context of the process can reach such a block, so any of them may still be using it. */
static inline CUresult block_wait_for_work(struct context *context) {
    bool entered = context_enter(context);
    CUresult result = capture_safe_synchronize();
    context_leave(entered);
    return result || work_wait_elsewhere(context) ? result : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

/* The driver's own cuMemFree. */
CUresult block_release(CUdeviceptr address);

/* Around every export, import and destruction of a pool: the driver crashes when threads overlap them.
 * Take no other lock inside. */
void pool_calls_lock(void);
void pool_calls_unlock(void);
