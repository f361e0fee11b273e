/* Stream capture, and the calls that spoil one. */
#include "graphs.h"

struct capture {
    uint64_t id;
    CUgraph graph;
    bool owns_graph, spoiled;
    CUstreamCaptureMode mode;
    pthread_t thread;
    CUstream origin;
    struct capture *next;
};
static struct capture *captures;

static bool is_own(const struct capture *capture) {
    return pthread_equal(capture->thread, pthread_self());
}

CUresult capture_check_unsafe(void) {
    CUresult result = CUDA_SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next) {
        bool forbids = is_own(capture) ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                       : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                             thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbids && thread.capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
            result = capture_spoil(capture->origin, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

/* Waiting for a context, or using its legacy stream, would wait for the capture. No mode allows that. */
CUresult capture_check_context(CUcontext context, bool only_blocking_streams) {
    CUresult result = CUDA_SUCCESS;
    for (CUstream stream = captures ? all_streams : NULL; stream; stream = stream->next)
        if (stream->capture && stream->context == context &&
            !(only_blocking_streams && stream->flags & CU_STREAM_NON_BLOCKING))
            result = capture_spoil(stream, only_blocking_streams ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
                                                                 : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult capture_spoil(CUstream stream, CUresult result) {
    stream->capture->spoiled = true;
    return result;
}

static CUresult check_unspoiled(CUstream stream) {
    return stream->capture->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

static bool contains(const CUgraphNode *nodes, size_t count, CUgraphNode node) {
    while (count--)
        if (nodes[count] == node)
            return true;
    return false;
}

static void depend_on(CUstream stream, const CUgraphNode *nodes, size_t count) {
    for (size_t at = 0; at < count; at++)
        if (!contains(stream->dependencies, stream->dependency_count, nodes[at]))
            APPEND(stream->dependencies, stream->dependency_count, nodes[at]);
}

CUresult capture_add(CUstream stream, CUgraphNodeParams *parameters) {
    TRY(check_unspoiled(stream));
    CUgraphNode node;
    CUresult result =
        graph_add(&node, stream->capture->graph, stream->dependencies, stream->dependency_count, parameters);
    if (result)
        return capture_spoil(stream, result);
    stream->dependency_count = 0;
    depend_on(stream, &node, 1);
    return CUDA_SUCCESS;
}

CUresult capture_record(CUevent event, CUstream stream) {
    TRY(check_unspoiled(stream));
    event->capture_id = stream->capture->id;
    event->dependency_count = 0;
    for (size_t at = 0; at < stream->dependency_count; at++)
        APPEND(event->dependencies, event->dependency_count, stream->dependencies[at]);
    return CUDA_SUCCESS;
}

/* Waiting for a captured event draws the stream into that capture. */
CUresult capture_wait(CUstream stream, CUevent event) {
    if (!event->capture_id)
        return mark_passed(event->mark) ? CUDA_SUCCESS
                                        : capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    struct capture *capture = captures;
    while (capture && capture->id != event->capture_id)
        capture = capture->next;
    REQUIRE(capture);
    if (stream->capture && stream->capture != capture)
        return capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    if (stream == stream->context->legacy_stream)
        return capture_spoil(capture->origin, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    stream->capture = capture;
    depend_on(stream, event->dependencies, event->dependency_count);
    return check_unspoiled(stream);
}

static void detach(CUstream stream) {
    stream->capture = NULL;
    free(stream->dependencies);
    stream->dependencies = NULL;
    stream->dependency_count = 0;
}

static void end(struct capture *capture, bool keeps_graph) {
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->capture == capture)
            detach(stream);
    struct capture **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    driver.unsettled--;
    if (!keeps_graph && capture->owns_graph)
        graph_destroy(capture->graph);
    free(capture);
}

void capture_leave(CUstream stream) {
    if (stream->capture && stream->capture->origin == stream)
        end(stream->capture, false);
    else
        detach(stream);
}

static CUresult begin(CUstream stream, CUstreamCaptureMode mode, CUgraph graph,
                      const CUgraphNode *dependencies, size_t count) {
    TRY(stream_find(&stream));
    REQUIRE((unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED && (dependencies || !count));
    if (stream == stream->context->legacy_stream)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    struct capture *capture = zeroed(sizeof *capture);
    *capture = (struct capture){machine_serial(driver.machine),
                                graph,
                                .owns_graph = !graph,
                                .mode = mode,
                                .thread = pthread_self(),
                                .origin = stream,
                                .next = captures};
    if (!graph)
        sim_cuGraphCreate(&capture->graph, 0);
    stream->capture = captures = capture;
    depend_on(stream, dependencies, count);
    driver.unsettled++;
    return CUDA_SUCCESS;
}

API(cuStreamBeginCapture)(CUstream stream) {
    return begin(stream, CU_STREAM_CAPTURE_MODE_GLOBAL, NULL, NULL, 0);
}

API(cuStreamBeginCapture_v2)(CUstream stream, CUstreamCaptureMode mode) {
    return begin(stream, mode, NULL, NULL, 0);
}

API(cuStreamBeginCaptureToGraph)(CUstream stream, CUgraph graph, const CUgraphNode *dependencies,
                                 UNUSED const CUgraphEdgeData *edges, size_t count,
                                 CUstreamCaptureMode mode) {
    REQUIRE(handle_is(graph, HANDLE_GRAPH));
    return begin(stream, mode, graph, dependencies, count);
}

/* Every other stream's last nodes must come before the first stream's. Nodes are in the order of their
 * making, so one pass backwards finds all that do. */
static bool is_joined(struct capture *capture) {
    uint64_t visit = machine_serial(driver.machine);
    for (size_t at = 0; at < capture->origin->dependency_count; at++)
        capture->origin->dependencies[at]->visit = visit;
    for (size_t at = capture->graph->node_count; at--;) {
        CUgraphNode node = capture->graph->nodes[at];
        for (size_t edge = 0; node->visit == visit && edge < node->dependency_count; edge++)
            node->dependencies[edge]->visit = visit;
    }
    for (CUstream stream = all_streams; stream; stream = stream->next)
        for (size_t at = 0; stream->capture == capture && at < stream->dependency_count; at++)
            if (stream->dependencies[at]->visit != visit)
                return false;
    return true;
}

API(cuStreamEndCapture)(CUstream stream, CUgraph *graph) {
    TRY(stream_find(&stream));
    struct capture *capture = stream->capture;
    OPTIONAL(graph, NULL);
    if (!capture)
        return CUDA_ERROR_ILLEGAL_STATE;
    if (capture->origin != stream)
        return capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !is_own(capture))
        return capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    CUresult result = check_unspoiled(stream)
                          ?: is_joined(capture) ? CUDA_SUCCESS
                                                : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    if (!result)
        OPTIONAL(graph, capture->graph);
    end(capture, !result && graph);
    return result;
}

API_UNLOCKED(cuThreadExchangeStreamCaptureMode)(CUstreamCaptureMode *mode) {
    REQUIRE(mode && (unsigned)*mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode *own = &thread.capture_mode, before = *own;
    *own = *mode;
    return ANSWER(mode, before);
}

API(cuStreamGetCaptureInfo_v3)(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                               const CUgraphNode **dependencies, const CUgraphEdgeData **edges,
                               size_t *count) {
    TRY(stream_find(&stream));
    for (CUstream other = stream == stream->context->legacy_stream && captures ? all_streams : NULL; other;
         other = other->next)
        if (other->capture && other->context == stream->context && !(other->flags & CU_STREAM_NON_BLOCKING))
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT; /* though asking spoils nothing */
    struct capture *capture = stream->capture;
    if (!capture || capture->spoiled)
        return ANSWER(status, capture ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_NONE);
    static CUgraphEdgeData plain_edges[4096]; /* more than a stream can depend on in practice */
    OPTIONAL(id, capture->id);
    OPTIONAL(graph, capture->graph);
    OPTIONAL(dependencies, stream->dependencies);
    OPTIONAL(edges, plain_edges);
    OPTIONAL(count, stream->dependency_count);
    return ANSWER(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

API(cuStreamGetCaptureInfo_v2)(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                               const CUgraphNode **dependencies, size_t *count) {
    return sim_cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, NULL, count);
}

API(cuStreamGetCaptureInfo)(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id) {
    return sim_cuStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

API(cuStreamIsCapturing)(CUstream stream, CUstreamCaptureStatus *status) {
    return sim_cuStreamGetCaptureInfo(stream, status, NULL);
}

API(cuStreamUpdateCaptureDependencies)(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags) {
    TRY(stream_find(&stream));
    TRY(stream->capture ? check_unspoiled(stream) : CUDA_ERROR_ILLEGAL_STATE);
    for (size_t at = 0; at < count; at++)
        REQUIRE(nodes && handle_is(nodes[at], HANDLE_NODE) && nodes[at]->graph == stream->capture->graph);
    CUgraphNode *old = stream->dependencies; /* which `nodes` may be */
    size_t old_count = stream->dependency_count;
    stream->dependencies = NULL;
    stream->dependency_count = 0;
    depend_on(stream, old, flags & CU_STREAM_SET_CAPTURE_DEPENDENCIES ? 0 : old_count);
    depend_on(stream, nodes, count);
    free(old);
    return CUDA_SUCCESS;
}

API(cuStreamUpdateCaptureDependencies_v2)(CUstream stream, CUgraphNode *nodes,
                                          UNUSED const CUgraphEdgeData *edges, size_t count, unsigned flags) {
    return sim_cuStreamUpdateCaptureDependencies(stream, nodes, count, flags);
}
