/* Host functions and callbacks. A program may wait for one outside the driver, which no call shows.
 * So with host_functions=prompt a thread of the driver's waits for each, and thereby runs it. */
#include "driver.h"

static struct mark *pending;
static size_t pending_count;
static bool has_thread;

static void *reach_pending(UNUSED void *argument) {
    driver_lock();
    for (size_t at = 0; at < pending_count; at++)
        mark_reach(pending[at]);
    pending_count = 0;
    has_thread = false;
    driver_unlock();
    return NULL;
}

static CUresult queue(CUstream stream, struct work work) {
    bool prompt = SWITCH(HOST_FUNCTIONS) == HOST_FUNCTIONS_PROMPT;
    if (prompt && !has_thread && !(has_thread = driver_start_thread(reach_pending))) {
        free(work.owned);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    struct mark mark = stream_queue(stream, work);
    if (prompt)
        APPEND(pending, pending_count, mark);
    return CUDA_SUCCESS;
}

/* Without the lock, since the function may need one of the program's that a waiting thread holds. */
static CUresult run_host_function(struct work *work) {
    driver_unlock();
    ((CUhostFn)work->function)(work->argument);
    driver_lock();
    return CUDA_SUCCESS;
}

CUresult queue_host_function(CUstream stream, CUhostFn function, void *argument) {
    struct work work = {.run = run_host_function, .function = (void (*)(void))function, .argument = argument};
    return queue(stream, work);
}

API(cuLaunchHostFunc)(CUstream stream, CUhostFn function, void *argument) {
    REQUIRE(function);
    CUgraphNodeParams node = {.type = CU_GRAPH_NODE_TYPE_HOST,
                              .host = {.fn = function, .userData = argument}};
    return stream_use(&stream) ?: stream_submit(stream, &node);
}

#if CUDA_VERSION >= 13020
API(cuLaunchHostFunc_v2)(CUstream stream, CUhostFn function, void *argument, UNUSED unsigned sync_mode) {
    return sim_cuLaunchHostFunc(stream, function, argument);
}
#endif

static CUresult run_callback(struct work *work) {
    driver_unlock();
    ((CUstreamCallback)work->function)(*(CUstream *)work->owned, CUDA_SUCCESS, work->argument);
    driver_lock();
    return CUDA_SUCCESS;
}

API(cuStreamAddCallback)(CUstream handle, CUstreamCallback callback, void *argument, unsigned flags) {
    CUstream stream = handle;
    REQUIRE(callback && !flags);
    TRY(stream_use(&stream));
    if (stream->capture)
        return capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    struct work work = {.run = run_callback, .function = (void (*)(void))callback, .argument = argument};
    work.owned = memcpy(zeroed(sizeof handle), &handle, sizeof handle);
    return queue(stream, work);
}
