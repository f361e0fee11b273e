/* Stream capture is refused so far, so no call is ever unsafe. */
#include "driver.h"
CUresult capture_check_unsafe(void) {
    return 0;
}
CUresult capture_check_context(UNUSED CUcontext context, UNUSED bool b) {
    return 0;
}
CUresult capture_spoil(UNUSED CUstream stream, CUresult result) {
    return result;
}
CUresult capture_add(UNUSED CUstream stream, UNUSED CUgraphNodeParams *node) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult capture_record(UNUSED CUevent event, UNUSED CUstream stream) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult capture_wait(UNUSED CUstream stream, UNUSED CUevent event) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
void capture_leave(UNUSED CUstream stream) {}
void graph_region_free(UNUSED struct region *region) {}
CUresult array_locate(UNUSED CUarray a, UNUSED size_t x, UNUSED size_t y, UNUSED size_t z, UNUSED size_t b,
                      UNUSED struct place *p) {
    return CUDA_ERROR_INVALID_HANDLE;
}
CUresult node_perform(CUstream stream, const CUgraphNodeParams *node) {
    switch (node->type) {
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return queue_copy(stream, &node->memcpy);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return queue_fill(stream, &node->memset);
    case CU_GRAPH_NODE_TYPE_HOST:
        return queue_host_function(stream, node->host.fn, node->host.userData);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return event_record(node->eventRecord.event, stream);
    default:
        stream_await(stream, node->eventWait.event->mark);
        return 0;
    }
}
API_UNLOCKED(cuThreadExchangeStreamCaptureMode)(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = thread.capture_mode;
    thread.capture_mode = *mode;
    return ANSWER(mode, before);
}
API(cuStreamIsCapturing)(CUstream stream, CUstreamCaptureStatus *status) {
    return stream_find(&stream) ?: ANSWER(status, 0);
}
API(cuStreamGetCaptureInfo_v3)(CUstream stream, CUstreamCaptureStatus *status, UNUSED cuuint64_t *id,
                               UNUSED CUgraph *g, UNUSED const CUgraphNode **d,
                               UNUSED const CUgraphEdgeData **e, UNUSED size_t *n) {
    return sim_cuStreamIsCapturing(stream, status);
}
