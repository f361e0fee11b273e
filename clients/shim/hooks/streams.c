#include "hooks/streams.h"

#include "core/capture.h"
#include "core/current.h"
#include "core/keeper.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuStreamIsCapturing);
DRIVER_FUNCTION(cuStreamSynchronize);

#define NO_STREAM ((uintptr_t)0)
#define SEVERAL_STREAMS UINTPTR_MAX

/* By context: the stream that has had frees since the last wait. */
static _Atomic uintptr_t freeing[MAX_CONTEXTS];
static _Atomic unsigned context_bound;

/* Held during a wait, so that its context does not end under it. */
static pthread_mutex_t waiting = PTHREAD_MUTEX_INITIALIZER;

bool stream_captures(CUstream stream) {
    CUstreamCaptureStatus status;
    return capture_underway() && REAL(cuStreamIsCapturing)(stream, &status) == CUDA_SUCCESS &&
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUresult stream_wait(CUstream stream) {
    return REAL(cuStreamSynchronize)(stream);
}

static uintptr_t identity(CUstream stream) {
    if (stream == CU_STREAM_PER_THREAD)
        return (uintptr_t)pthread_self();
    return (uintptr_t)(stream ? stream : CU_STREAM_LEGACY);
}

void frees_queued(CUstream stream) {
    struct context *context;
    if (context_of_stream(stream, &context) != CUDA_SUCCESS)
        return;
    for (unsigned bound = context_bound; bound <= context->index;)
        if (atomic_compare_exchange_weak(&context_bound, &bound, context->index + 1))
            break;
    uintptr_t before = NO_STREAM;
    if (!atomic_compare_exchange_strong(&freeing[context->index], &before, identity(stream)) &&
        before != identity(stream))
        freeing[context->index] = SEVERAL_STREAMS;
}

static bool is_on(const struct context *context, const struct gpu *gpu) {
    return context && !context->ending && context->gpu == gpu;
}

bool frees_elsewhere(struct gpu *gpu, CUstream stream) {
    for (unsigned index = 0; index < context_bound; index++) {
        uintptr_t other = freeing[index];
        if (other != NO_STREAM && other != identity(stream) && is_on(context_at(index), gpu))
            return true;
    }
    return false;
}

void frees_wait(struct gpu *gpu) {
    pthread_mutex_lock(&waiting);
    for (unsigned index = 0; index < context_bound; index++) {
        if (freeing[index] == NO_STREAM)
            continue;
        struct context *context = context_at(index);
        if (!is_on(context, gpu))
            continue;
        freeing[index] = NO_STREAM;
        bool entered = context_enter(context);
        if (capture_safe_synchronize() != CUDA_SUCCESS)
            freeing[index] = SEVERAL_STREAMS;
        context_leave(entered);
    }
    pthread_mutex_unlock(&waiting);
}

static void forget_context(struct context *context) {
    pthread_mutex_lock(&waiting);
    freeing[context->index] = NO_STREAM;
    pthread_mutex_unlock(&waiting);
}

static void forget_all(void) {
    while (context_bound)
        freeing[--context_bound] = NO_STREAM;
    pthread_mutex_init(&waiting, NULL);
}

KEEPER(.context_ending = forget_context, .context_ended = forget_context, .forked = forget_all)
