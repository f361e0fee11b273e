/* Stream capture and graphs. */
#include "runtime.h"

_Static_assert(sizeof(struct cudaMemAllocNodeParams) == sizeof(CUDA_MEM_ALLOC_NODE_PARAMS),
               "one layout in both APIs");
_Static_assert(sizeof(cudaGraphExecUpdateResultInfo) == sizeof(CUgraphExecUpdateResultInfo),
               "one layout in both APIs");
_Static_assert(sizeof(cudaGraphEdgeData) == sizeof(CUgraphEdgeData), "one layout in both APIs");

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return WITH_CONTEXT(DRIVER(cuStreamBeginCapture, 10010, stream, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t stream, cudaGraph_t graph,
                                          const cudaGraphNode_t *after, const cudaGraphEdgeData *edges,
                                          size_t count, enum cudaStreamCaptureMode mode) {
    return WITH_CONTEXT(DRIVER(cuStreamBeginCaptureToGraph, 12030, stream, graph, after,
                               (const CUgraphEdgeData *)edges, count, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return WITH_CONTEXT(DRIVER(cuStreamEndCapture, 10000, stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return WITH_CONTEXT(DRIVER(cuStreamIsCapturing, 10000, stream, (CUstreamCaptureStatus *)status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **after, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    return WITH_CONTEXT(DRIVER(cuStreamGetCaptureInfo, 12030, stream, (CUstreamCaptureStatus *)status,
                               (cuuint64_t *)id, graph, after, (const CUgraphEdgeData **)edges, count));
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t *after,
                                                const cudaGraphEdgeData *edges, size_t count,
                                                unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuStreamUpdateCaptureDependencies, 12030, stream, after,
                               (const CUgraphEdgeData *)edges, count, flags));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return WITH_DRIVER(DRIVER(cuThreadExchangeStreamCaptureMode, 10010, (CUstreamCaptureMode *)mode));
}

cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuGraphCreate, 10000, graph, flags));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return WITH_DRIVER(DRIVER(cuGraphDestroy, 10000, graph));
}

cudaError_t cudaGraphDebugDotPrint(cudaGraph_t graph, const char *path, unsigned flags) {
    return WITH_DRIVER(DRIVER(cuGraphDebugDotPrint, 11030, graph, path, flags));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    return WITH_DRIVER(DRIVER(cuGraphGetNodes, 10000, graph, nodes, count));
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, enum cudaGraphNodeType *type) {
    return WITH_DRIVER(DRIVER(cuGraphNodeGetType, 10000, node, (CUgraphNodeType *)type));
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *after,
                                         cudaGraphEdgeData *edges, size_t *count) {
    return WITH_DRIVER(
        DRIVER(cuGraphNodeGetDependencies, 12030, node, after, (CUgraphEdgeData *)edges, count));
}

cudaError_t cudaGraphAddEmptyNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after,
                                  size_t count) {
    return WITH_CONTEXT(DRIVER(cuGraphAddEmptyNode, 10000, node, graph, after, count));
}

cudaError_t cudaGraphAddMemAllocNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after,
                                     size_t count, struct cudaMemAllocNodeParams *block) {
    return WITH_CONTEXT(DRIVER(cuGraphAddMemAllocNode, 11040, node, graph, after, count,
                               (CUDA_MEM_ALLOC_NODE_PARAMS *)block));
}

cudaError_t cudaGraphAddMemFreeNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after,
                                    size_t count, void *pointer) {
    return WITH_CONTEXT(DRIVER(cuGraphAddMemFreeNode, 11040, node, graph, after, count, address(pointer)));
}

/* Only the kinds of node whose parameters have one layout in both APIs. */
cudaError_t cudaGraphAddNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after,
                             const cudaGraphEdgeData *edges, size_t count, struct cudaGraphNodeParams *kind) {
    if (!kind)
        return remember(cudaErrorInvalidValue);
    switch (kind->type) {
    case cudaGraphNodeTypeEmpty:
    case cudaGraphNodeTypeGraph:
    case cudaGraphNodeTypeMemAlloc:
    case cudaGraphNodeTypeMemFree:
        return WITH_CONTEXT(DRIVER(cuGraphAddNode, 12030, node, graph, after, (const CUgraphEdgeData *)edges,
                                   count, (CUgraphNodeParams *)kind));
    default:
        return remember(cudaErrorNotSupported);
    }
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    return WITH_CONTEXT(DRIVER(cuGraphInstantiateWithFlags, 11040, executable, graph, flags));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuGraphUpload, 11010, executable, stream));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuGraphLaunch, 10000, executable, stream));
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo *outcome) {
    return WITH_CONTEXT(
        DRIVER(cuGraphExecUpdate, 12000, executable, graph, (CUgraphExecUpdateResultInfo *)outcome));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return WITH_DRIVER(DRIVER(cuGraphExecDestroy, 10000, executable));
}

cudaError_t cudaDeviceGraphMemTrim(int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGraphMemTrim, 11040, device));
}

cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute,
                                           void *value) {
    return WITH_DRIVER(
        DRIVER(cuDeviceGetGraphMemAttribute, 11040, device, (CUgraphMem_attribute)attribute, value));
}

cudaError_t cudaDeviceSetGraphMemAttribute(int device, enum cudaGraphMemAttributeType attribute,
                                           void *value) {
    return WITH_DRIVER(
        DRIVER(cuDeviceSetGraphMemAttribute, 11040, device, (CUgraphMem_attribute)attribute, value));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *data, cudaHostFn_t destroy, unsigned count,
                                 unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuUserObjectCreate, 11030, object, data, destroy, count, flags));
}

cudaError_t cudaUserObjectRetain(cudaUserObject_t object, unsigned count) {
    return WITH_DRIVER(DRIVER(cuUserObjectRetain, 11030, object, count));
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
    return WITH_DRIVER(DRIVER(cuUserObjectRelease, 11030, object, count));
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
    return WITH_DRIVER(DRIVER(cuGraphRetainUserObject, 11030, graph, object, count, flags));
}

cudaError_t cudaGraphReleaseUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count) {
    return WITH_DRIVER(DRIVER(cuGraphReleaseUserObject, 11030, graph, object, count));
}
