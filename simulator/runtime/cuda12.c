/* The forms that CUDA 13 dropped. Each calls the newer one, which runtime.h has given its suffix. */
#include "runtime.h"

#define OLD_FORM(name, ...)                                                                                  \
    cudaError_t old_##name(__VA_ARGS__) __asm__(#name);                                                      \
    cudaError_t old_##name(__VA_ARGS__)

static struct cudaMemLocation location_of(int device) {
    if (device == cudaCpuDeviceId)
        return (struct cudaMemLocation){.type = cudaMemLocationTypeHost};
    return (struct cudaMemLocation){.type = cudaMemLocationTypeDevice, .id = device};
}

OLD_FORM(cudaEventElapsedTime, float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return cudaEventElapsedTime_v2(milliseconds, start, end);
}

OLD_FORM(cudaGraphAddNode, cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after,
         size_t count, struct cudaGraphNodeParams *kind) {
    return cudaGraphAddNode_v2(node, graph, after, NULL, count, kind);
}

OLD_FORM(cudaGraphNodeGetDependencies, cudaGraphNode_t node, cudaGraphNode_t *after, size_t *count) {
    return cudaGraphNodeGetDependencies_v2(node, after, NULL, count);
}

OLD_FORM(cudaMemAdvise, const void *pointer, size_t size, enum cudaMemoryAdvise advice, int device) {
    return cudaMemAdvise_v2(pointer, size, advice, location_of(device));
}

OLD_FORM(cudaMemPrefetchAsync, const void *pointer, size_t size, int device, cudaStream_t stream) {
    return cudaMemPrefetchAsync_v2(pointer, size, location_of(device), 0, stream);
}

OLD_FORM(cudaStreamGetCaptureInfo_v2, cudaStream_t stream, enum cudaStreamCaptureStatus *status,
         unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **after, size_t *count) {
    return cudaStreamGetCaptureInfo_v3(stream, status, id, graph, after, NULL, count);
}

OLD_FORM(cudaStreamUpdateCaptureDependencies, cudaStream_t stream, cudaGraphNode_t *after, size_t count,
         unsigned flags) {
    return cudaStreamUpdateCaptureDependencies_v2(stream, after, NULL, count, flags);
}
