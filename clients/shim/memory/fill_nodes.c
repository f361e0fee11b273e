/* Graph nodes that fill a pooled block. Some drivers refuse to add a memset node for pool memory, yet make
 * the same node from a captured memset. So a node that is refused is captured into its graph instead. */
#include "link/log.h"
#include "loader/driver.h"
#include "memory/ipc.h"
#include "memory/pool.h"

DRIVER_FUNCTION(cuMemsetD2D16Async);
DRIVER_FUNCTION(cuMemsetD2D32Async);
DRIVER_FUNCTION(cuMemsetD2D8Async);
DRIVER_FUNCTION(cuStreamBeginCaptureToGraph);
DRIVER_FUNCTION(cuStreamCreate);
DRIVER_FUNCTION(cuStreamDestroy_v2);
DRIVER_FUNCTION(cuStreamEndCapture);
DRIVER_FUNCTION_AS(cuStreamGetCaptureInfo_v3, CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *,
                   const CUgraphNode **, const CUgraphEdgeData **, size_t *);

/* Where a node goes. */
struct place {
    CUgraphNode *node;
    CUgraph graph;
    const CUgraphNode *after;
    const CUgraphEdgeData *edges;
    size_t count;
};

static CUresult queue_fill(const CUDA_MEMSET_NODE_PARAMS *fill, CUstream stream) {
    /* A node of one row may leave its pitch out. */
    size_t pitch = fill->height == 1 ? fill->width * fill->elementSize : fill->pitch;
    switch (fill->elementSize) {
    case 1:
        return REAL(cuMemsetD2D8Async)(fill->dst, pitch, (uint8_t)fill->value, fill->width, fill->height,
                                       stream);
    case 2:
        return REAL(cuMemsetD2D16Async)(fill->dst, pitch, (uint16_t)fill->value, fill->width, fill->height,
                                        stream);
    case 4:
        return REAL(cuMemsetD2D32Async)(fill->dst, pitch, fill->value, fill->width, fill->height, stream);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

static CUresult capture_fill(struct place place, const CUDA_MEMSET_NODE_PARAMS *fill, CUstream stream) {
    CUresult result = REAL(cuStreamBeginCaptureToGraph)(stream, place.graph, place.after, place.edges,
                                                        place.count, CU_STREAM_CAPTURE_MODE_RELAXED);
    if (result != CUDA_SUCCESS)
        return result;
    CUstreamCaptureStatus status;
    const CUgraphNode *last;
    size_t last_count;
    if ((result = queue_fill(fill, stream)) == CUDA_SUCCESS &&
        (result = REAL(cuStreamGetCaptureInfo_v3)(stream, &status, NULL, NULL, &last, NULL, &last_count)) ==
            CUDA_SUCCESS)
        *place.node = last[0];
    CUresult ending = REAL(cuStreamEndCapture)(stream, &place.graph);
    return result == CUDA_SUCCESS ? ending : result;
}

/* A capture that fails may cost the program its graph, so only a fill that lies in its block is tried. */
static bool find_filled(const CUDA_MEMSET_NODE_PARAMS *fill, struct block *block) {
    struct page *page = page_at(fill->dst);
    if (!page || !(pool_find(page, fill->dst, block) || ipc_find(fill->dst, block)))
        return false;
    uint64_t room_bytes = block->address + block->bytes - fill->dst, unit = fill->elementSize;
    if ((unit != 1 && unit != 2 && unit != 4) || fill->dst % unit || !fill->width || !fill->height ||
        fill->width > room_bytes / unit)
        return false;
    uint64_t row_bytes = fill->width * unit;
    return fill->height == 1 || (fill->pitch >= row_bytes && fill->pitch % unit == 0 &&
                                 fill->height - 1 <= (room_bytes - row_bytes) / fill->pitch);
}

/* `result` is the driver's answer to the program's own call. */
static CUresult added(CUresult result, struct place place, const CUDA_MEMSET_NODE_PARAMS *fill) {
    struct block block;
    if (result != CUDA_ERROR_INVALID_VALUE || !place.node || !fill || !find_filled(fill, &block))
        return result;
    CUstream stream;
    bool entered = context_enter(block.context);
    if ((result = REAL(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING)) == CUDA_SUCCESS) {
        result = capture_fill(place, fill, stream);
        REAL(cuStreamDestroy_v2)(stream);
    }
    context_leave(entered);
    if (result == CUDA_SUCCESS)
        return result;
    log_once("the driver refused a graph node that fills a pooled block.\n"
             "          If the node is sound, run the job with GPUQUOTA_ALLOCATOR=direct.");
    return CUDA_ERROR_INVALID_VALUE;
}

static CUresult added_any(CUresult result, struct place place, const CUgraphNodeParams *node) {
    if (!node || node->type != CU_GRAPH_NODE_TYPE_MEMSET)
        return result;
    const CUDA_MEMSET_NODE_PARAMS_v2 *fill = &node->memset;
    return added(result, place,
                 &(CUDA_MEMSET_NODE_PARAMS){fill->dst, fill->pitch, fill->value, fill->elementSize,
                                            fill->width, fill->height});
}

HOOK(cuGraphAddMemsetNode, CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
     const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context) {
    CUresult result = REAL(cuGraphAddMemsetNode)(node, graph, after, count, fill, context);
    return added(result, (struct place){node, graph, after, NULL, count}, fill);
}

HOOK(cuGraphAddNode, CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
     CUgraphNodeParams *parameters) {
    CUresult result = REAL(cuGraphAddNode)(node, graph, after, count, parameters);
    return added_any(result, (struct place){node, graph, after, NULL, count}, parameters);
}

HOOK(cuGraphAddNode_v2, CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
     const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
    CUresult result = REAL(cuGraphAddNode_v2)(node, graph, after, edges, count, parameters);
    return added_any(result, (struct place){node, graph, after, edges, count}, parameters);
}

HOOK(cuGraphAddNode_v3, CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
     const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
    CUresult result = REAL(cuGraphAddNode_v3)(node, graph, after, edges, count, parameters);
    return added_any(result, (struct place){node, graph, after, edges, count}, parameters);
}
