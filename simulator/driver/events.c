/* Events: marks in streams. */
#include "driver.h"

static const char IPC_MAGIC[] = "simulated event";

static void destroy(void *handle) {
    CUevent event = handle;
    handle_remove(event);
    free(event->dependencies);
    free(event);
}

API(cuEventCreate)(CUevent *created, unsigned flags) {
    CURRENT_CONTEXT(context);
    REQUIRE(created &&
            !(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)));
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING);
    CUevent event = *created = zeroed(sizeof *event);
    event->context = context->owner;
    event->flags = flags;
    handle_add_to(context->owner, event, HANDLE_EVENT, destroy);
    return CUDA_SUCCESS;
}

API_ALIAS(cuEventDestroy, cuEventDestroy_v2)
API(cuEventDestroy_v2)(CUevent event) {
    CHECK_HANDLE(event, HANDLE_EVENT);
    destroy(event);
    return CUDA_SUCCESS;
}

CUresult event_record(CUevent event, CUstream stream) {
    CHECK_HANDLE(event, HANDLE_EVENT);
    event->mark = stream_mark(stream);
    event->recorded = true;
    event->polled = false;
    event->capture_id = 0;
    event->at_us = now_us();
    /* Another process cannot run this one's work, so the record counts as its wait. */
    return event->flags & CU_EVENT_INTERPROCESS ? stream_finish(stream) : CUDA_SUCCESS;
}

API(cuEventRecordWithFlags)(CUevent event, CUstream stream, unsigned flags) {
    CHECK_HANDLE(event, HANDLE_EVENT);
    TRY(stream_use(&stream));
    if (event->context != stream->context->owner)
        return CUDA_ERROR_INVALID_HANDLE;
    if (stream->capture && !(flags & CU_EVENT_RECORD_EXTERNAL))
        return capture_record(event, stream);
    return stream_submit(
        stream, &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_EVENT_RECORD, .eventRecord.event = event});
}

API(cuEventRecord)(CUevent event, CUstream stream) {
    return sim_cuEventRecordWithFlags(event, stream, 0);
}

API(cuStreamWaitEvent)(CUstream stream, CUevent event, unsigned flags) {
    CHECK_HANDLE(event, HANDLE_EVENT);
    TRY(stream_use(&stream));
    if ((event->capture_id || stream->capture) && !(flags & CU_EVENT_WAIT_EXTERNAL))
        return capture_wait(stream, event);
    return stream_submit(stream,
                         &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_WAIT_EVENT, .eventWait = {event}});
}

static CUresult check_waitable(CUevent event) {
    CHECK_HANDLE(event, HANDLE_EVENT);
    return event->capture_id ? CUDA_ERROR_CAPTURED_EVENT : capture_check_unsafe();
}

API(cuEventSynchronize)(CUevent event) {
    TRY(check_waitable(event));
    CUcontext context = event->context;
    mark_reach(event->mark);
    pools_settle();
    return context_check(context);
}

API(cuEventQuery)(CUevent event) {
    TRY(check_waitable(event));
    CUcontext context = event->context;
    return mark_poll(event->mark, &event->polled) ?: context_check(context);
}

API_ALIAS(cuEventElapsedTime, cuEventElapsedTime_v2)
API(cuEventElapsedTime_v2)(float *milliseconds, CUevent start, CUevent end) {
    CHECK_HANDLE(start, HANDLE_EVENT);
    CHECK_HANDLE(end, HANDLE_EVENT);
    if (!start->recorded || !end->recorded || (start->flags | end->flags) & CU_EVENT_DISABLE_TIMING)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!mark_passed(start->mark) || !mark_passed(end->mark))
        return CUDA_ERROR_NOT_READY;
    return ANSWER(milliseconds, (end->at_us - start->at_us) / 1000.0f);
}

API(cuIpcGetEventHandle)(CUipcEventHandle *handle, CUevent event) {
    CHECK_HANDLE(event, HANDLE_EVENT);
    REQUIRE(handle && event->flags & CU_EVENT_INTERPROCESS);
    strncpy(handle->reserved, IPC_MAGIC, sizeof handle->reserved);
    return CUDA_SUCCESS;
}

/* The exporter finishes its work as it records, so the importer never has anything to wait for. */
API(cuIpcOpenEventHandle)(CUevent *opened, CUipcEventHandle handle) {
    REQUIRE(memcmp(handle.reserved, IPC_MAGIC, sizeof IPC_MAGIC) == 0);
    return sim_cuEventCreate(opened, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
}
