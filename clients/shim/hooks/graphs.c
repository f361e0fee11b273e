/* Executable graphs. A node takes no memory when it is added or captured, only when its graph is uploaded
 * or launched. So the nodes are read at instantiation, however they were made. */
#include "hooks/graphs.h"

#include <stdlib.h>

#include "core/current.h"
#include "core/keeper.h"
#include "core/room.h"
#include "hooks/graph_memory.h"
#include "hooks/ranges.h"
#include "hooks/streams.h"
#include "loader/driver.h"

/* Only of a graph that has memory nodes. */
struct executable {
    struct range handle;
    struct graph_needs needs;
    bool has_run;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ranges executables;
static _Atomic size_t executable_count;

/* An executable has memory of its own besides its nodes', with no size argument. */
static void measure_current(void) {
    struct context *context;
    if (context_current(&context) == CUDA_SUCCESS)
        gpu_measure_soon(context->gpu);
}

/* Puts `executable`, which may be NULL, in place of the handle's record. False if it was not taken. */
static bool replace(CUgraphExec handle, struct executable *executable) {
    pthread_mutex_lock(&lock);
    struct executable *earlier = ranges_at(&executables, (uintptr_t)handle);
    if (earlier) {
        ranges_remove(&executables, &earlier->handle);
        executable_count--;
    }
    bool added = executable && ranges_add(&executables, &executable->handle);
    executable_count += added;
    pthread_mutex_unlock(&lock);
    free(earlier);
    return added;
}

static CUresult record(CUgraphExec handle, CUgraph graph, bool has_run) {
    struct executable *executable = malloc(sizeof *executable);
    CUresult result = executable ? graph_needs_of(graph, &executable->needs) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS || !(executable->needs.devices || executable->needs.frees)) {
        free(executable);
        replace(handle, NULL); /* one may be left from a context that has ended */
        return result;
    }
    executable->handle = (struct range){(uintptr_t)handle, 1};
    executable->has_run = has_run;
    if (replace(handle, executable))
        return CUDA_SUCCESS;
    free(executable);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* Running */

static CUresult run_recorded(graph_call *call, CUgraphExec handle, CUstream stream) {
    pthread_mutex_lock(&lock);
    struct executable *executable = ranges_at(&executables, (uintptr_t)handle);
    bool first = executable && !executable->has_run;
    pthread_mutex_unlock(&lock);
    if (!executable || stream_captures(stream))
        return call(handle, stream);
    /* The record stays: a program may not destroy or update an executable during a call on it. */
    CUresult result = graph_memory_run(call, handle, stream, &executable->needs, first);
    if (first && result == CUDA_SUCCESS) {
        pthread_mutex_lock(&lock);
        executable->has_run = true;
        pthread_mutex_unlock(&lock);
    }
    return result;
}

bool graphs_have_memory(void) {
    return executable_count;
}

static CUresult run(graph_call *call, CUgraphExec handle, CUstream stream) {
    return executable_count ? run_recorded(call, handle, stream) : call(handle, stream);
}

HOOK(cuGraphLaunch, CUgraphExec handle, CUstream stream) {
    return run(REAL(cuGraphLaunch), handle, stream);
}

HOOK(cuGraphLaunch_ptsz, CUgraphExec handle, CUstream stream) {
    return run(REAL(cuGraphLaunch_ptsz), handle, stream_per_thread(stream));
}

/* Unlike a launch it runs nothing, so it can be tried again. */
static CUresult upload(graph_call *call, CUgraphExec handle, CUstream stream) {
    pthread_mutex_lock(&lock);
    bool has_memory_nodes = ranges_at(&executables, (uintptr_t)handle);
    pthread_mutex_unlock(&lock);
    return has_memory_nodes ? run_recorded(call, handle, stream) : IN_ROOM(ANY_GPU, call(handle, stream));
}

HOOK(cuGraphUpload, CUgraphExec handle, CUstream stream) {
    return upload(REAL(cuGraphUpload), handle, stream);
}

HOOK(cuGraphUpload_ptsz, CUgraphExec handle, CUstream stream) {
    return upload(REAL(cuGraphUpload_ptsz), handle, stream_per_thread(stream));
}

/* Making and ending */

HOOK(cuGraphExecDestroy, CUgraphExec handle) {
    replace(handle, NULL);
    CUresult result = REAL(cuGraphExecDestroy)(handle);
    measure_current();
    return result;
}

static CUresult instantiated(CUresult result, CUgraphExec *handle, CUgraph graph) {
    if (result == CUDA_SUCCESS && (result = record(*handle, graph, false)) != CUDA_SUCCESS)
        REAL(cuGraphExecDestroy)(*handle);
    measure_current();
    room_end();
    return result;
}

HOOK(cuGraphInstantiate, CUgraphExec *handle, CUgraph graph, CUgraphNode *culprit, char *log,
     size_t log_bytes) {
    return instantiated(WITH_ROOM(ANY_GPU, REAL(cuGraphInstantiate)(handle, graph, culprit, log, log_bytes)),
                        handle, graph);
}

HOOK(cuGraphInstantiate_v2, CUgraphExec *handle, CUgraph graph, CUgraphNode *culprit, char *log,
     size_t log_bytes) {
    return instantiated(
        WITH_ROOM(ANY_GPU, REAL(cuGraphInstantiate_v2)(handle, graph, culprit, log, log_bytes)), handle,
        graph);
}

HOOK(cuGraphInstantiateWithFlags, CUgraphExec *handle, CUgraph graph, unsigned long long flags) {
    return instantiated(WITH_ROOM(ANY_GPU, REAL(cuGraphInstantiateWithFlags)(handle, graph, flags)), handle,
                        graph);
}

/* This form can upload too. For a graph that allocates, that is done as a step of its own, to be charged. */
static CUresult instantiate_with(CUresult (*instantiate)(CUgraphExec *, CUgraph,
                                                         CUDA_GRAPH_INSTANTIATE_PARAMS *),
                                 graph_call *upload_hook, CUgraphExec *handle, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    struct graph_needs needs;
    if (!params || !(params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) ||
        (graph_needs_of(graph, &needs) == CUDA_SUCCESS && !needs.devices))
        return instantiated(WITH_ROOM(ANY_GPU, instantiate(handle, graph, params)), handle, graph);

    params->flags &= ~(cuuint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    CUresult result = instantiated(WITH_ROOM(ANY_GPU, instantiate(handle, graph, params)), handle, graph);
    params->flags |= CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    if (result == CUDA_SUCCESS && (result = upload_hook(*handle, params->hUploadStream)) != CUDA_SUCCESS) {
        hook_cuGraphExecDestroy(*handle);
        *handle = NULL;
        params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    }
    return result;
}

HOOK(cuGraphInstantiateWithParams, CUgraphExec *handle, CUgraph graph,
     CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    return instantiate_with(REAL(cuGraphInstantiateWithParams), hook_cuGraphUpload, handle, graph, params);
}

HOOK(cuGraphInstantiateWithParams_ptsz, CUgraphExec *handle, CUgraph graph,
     CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    return instantiate_with(REAL(cuGraphInstantiateWithParams_ptsz), hook_cuGraphUpload_ptsz, handle, graph,
                            params);
}

/* An update keeps the graph's shape, so one with no memory nodes gains none. */
static CUresult updated(CUresult result, CUgraphExec handle, CUgraph graph) {
    room_end();
    pthread_mutex_lock(&lock);
    struct executable *executable = ranges_at(&executables, (uintptr_t)handle);
    bool has_run = executable && executable->has_run;
    pthread_mutex_unlock(&lock);
    return result == CUDA_SUCCESS && executable ? record(handle, graph, has_run) : result;
}

HOOK(cuGraphExecUpdate, CUgraphExec handle, CUgraph graph, CUgraphNode *culprit,
     CUgraphExecUpdateResult *outcome) {
    return updated(WITH_ROOM(ANY_GPU, REAL(cuGraphExecUpdate)(handle, graph, culprit, outcome)), handle,
                   graph);
}

HOOK(cuGraphExecUpdate_v2, CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo *outcome) {
    return updated(WITH_ROOM(ANY_GPU, REAL(cuGraphExecUpdate_v2)(handle, graph, outcome)), handle, graph);
}

static void forget_all(void) {
    executables = (struct ranges){0};
    executable_count = 0;
    pthread_mutex_init(&lock, NULL);
}

KEEPER(.forked = forget_all)
