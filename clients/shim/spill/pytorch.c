#include "spill/pytorch.h"

#include "core/caller.h"
#include "core/capture.h"
#include "core/charge.h"
#include "link/log.h"
#include "park/gate.h"

static _Thread_local struct {
    bool refused;
    uint64_t page_bytes;
} attempt;

static _Atomic unsigned waiting_caches;

bool pytorch_will_retry(void) {
    /* During a capture it keeps its cache, and takes the first refusal as final. */
    if (attempt.refused || capture_underway() || !caller_is_under_pytorchs_cache())
        return false;
    attempt.refused = true;
    attempt.page_bytes = 0; /* it releases those that it had */
    return true;
}

bool pytorch_await(struct gpu *gpu) {
    if (account_is_to_wait() && pytorch_will_retry()) {
        gpu->has_refused = true;
        account_await_nothing();
    }
    bool is_cache = attempt.refused && account_is_to_wait() && gate_is_held_here();
    waiting_caches += is_cache;
    bool may_go_on = account_await_aside();
    waiting_caches -= is_cache;
    return may_go_on;
}

bool pytorch_is_waiting(void) {
    return waiting_caches;
}

bool pytorch_is_retrying(void) {
    return attempt.refused;
}

void pytorch_has_page(uint64_t bytes) {
    attempt.page_bytes += bytes;
}

/* A segment has addresses for 9/8 of what PyTorch is told that the card has. It counts on running out of
 * memory before it has filled them. */
bool pytorch_has_addresses(struct gpu *gpu, uint64_t bytes) {
    uint64_t total_bytes, free_bytes;
    gpu_standing(gpu, &total_bytes, &free_bytes);
    if (attempt.page_bytes + bytes < total_bytes + total_bytes / 8 || !caller_is_under_pytorchs_cache())
        return true;
    log_once("with expandable_segments, a tensor larger than the job's limit and an eighth cannot spill.\n"
             "          PyTorch's default allocator has no such bound.");
    return false;
}

void pytorch_is_done(void) {
    attempt.refused = false;
    attempt.page_bytes = 0;
}
