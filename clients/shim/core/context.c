#include "core/context.h"

#include <string.h>

#include "loader/driver.h"

DRIVER_FUNCTION(cuCtxGetCurrent);
DRIVER_FUNCTION(cuCtxPushCurrent_v2);
DRIVER_FUNCTION(cuCtxPopCurrent_v2);

/* Searched without a lock: a record's handle is written last and cleared first. */
static struct context contexts[MAX_CONTEXTS];
static _Atomic unsigned high_water;
static spin_t adding;

struct context *context_find(CUcontext handle) {
    for (unsigned index = 0, count = high_water; handle && index < count; index++)
        if (contexts[index].handle == handle)
            return &contexts[index];
    return NULL;
}

struct context *context_at(unsigned index) {
    return index < high_water && contexts[index].handle ? &contexts[index] : NULL;
}

unsigned contexts_bound(void) {
    return high_water;
}

bool context_enter(struct context *context) {
    CUcontext handle = context->handle, current;
    if (!handle || (REAL(cuCtxGetCurrent)(&current) == CUDA_SUCCESS && current == handle))
        return false;
    return REAL(cuCtxPushCurrent_v2)(handle) == CUDA_SUCCESS;
}

void context_leave(bool entered) {
    CUcontext popped;
    if (entered)
        REAL(cuCtxPopCurrent_v2)(&popped);
}

struct context *context_add(CUcontext handle, struct context details) {
    spin_lock(&adding);
    unsigned index = 0;
    while (index < high_water && contexts[index].handle)
        index++;
    struct context *context = index < MAX_CONTEXTS ? &contexts[index] : NULL;
    if (context) {
        context->gpu = details.gpu;
        context->index = index;
        context->adopted = details.adopted;
        context->ending = false;
        context->attachments = 0;
        context->green = details.green;
        context->primary = details.primary;
        context->handle = handle;
        high_water += index == high_water;
    }
    spin_unlock(&adding);
    return context;
}

void context_remove(struct context *context) {
    context->handle = NULL;
}

void contexts_forget(void) {
    memset(contexts, 0, high_water * sizeof *contexts);
    high_water = 0;
    adding = false;
}
