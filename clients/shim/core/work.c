#include "core/work.h"

#include <string.h>

#include "core/capture.h"
#include "core/keeper.h"

/* Another thread may destroy a context while we wait for it, so it first lets those leave who have entered.
 */
static _Atomic unsigned visitors[MAX_CONTEXTS];

static bool wait_for(struct context *context) {
    CUresult result = CUDA_SUCCESS;
    visitors[context->index]++;
    if (!context->ending && context->handle) {
        bool entered = context_enter(context);
        result = capture_safe_synchronize();
        context_leave(entered);
    }
    visitors[context->index]--;
    return result != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

bool work_wait_elsewhere(const struct context *done) {
    for (unsigned index = 0, count = contexts_bound(); index < count; index++) {
        struct context *context = context_at(index);
        /* A wait for the primary context covers its green ones. */
        if (context && context != done && !context->green && !wait_for(context))
            return false;
    }
    return true;
}

static void await_visitors(struct context *context) {
    for (unsigned round = 0; visitors[context->index]; round++)
        spin_pause(round);
}

static void forget_visitors(void) {
    memset(visitors, 0, sizeof visitors);
}

KEEPER(.context_ending = await_visitors, .forked = forget_visitors)
