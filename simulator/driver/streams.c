/* Streams. Work stays queued until something waits for it, so a missing synchronisation shows. */
#include "driver.h"

enum { MAX_QUEUED = 4096 }; /* beyond this a real driver makes the caller wait, too */

CUstream all_streams; /* reused and never freed, so that an old mark stays valid */
static uint64_t last_serial;

CUstream stream_new(CUcontext context, unsigned flags) {
    CUstream stream = all_streams;
    while (stream && !(stream->destroyed && !stream->first))
        stream = stream->next;
    if (!stream) {
        stream = zeroed(sizeof *stream);
        stream->next = all_streams;
        all_streams = stream;
    }
    *stream =
        (struct CUstream_st){.context = context, .flags = flags, .id = ++last_serial, .next = stream->next};
    return stream;
}

static CUstream per_thread_stream(CUcontext context) {
    static _Thread_local uint64_t own_serial; /* a pthread_t would be given to a later thread */
    own_serial = own_serial ?: ++last_serial;
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->context == context && stream->thread == own_serial && !stream->destroyed)
            return stream;
    CUstream stream = stream_new(context, CU_STREAM_DEFAULT);
    stream->thread = own_serial;
    return stream;
}

CUresult stream_find(CUstream *stream) {
    if (*stream && *stream != CU_STREAM_LEGACY && *stream != CU_STREAM_PER_THREAD) {
        CHECK_HANDLE(*stream, HANDLE_STREAM);
        return context_check((*stream)->context);
    }
    CURRENT_CONTEXT(context);
    bool own = *stream == CU_STREAM_PER_THREAD || (!*stream && thread.per_thread_stream);
    *stream = own ? per_thread_stream(context) : context->legacy_stream;
    return CUDA_SUCCESS;
}

static bool is_legacy(CUstream stream) {
    return stream == stream->context->legacy_stream;
}

CUresult stream_use(CUstream *stream) {
    TRY(stream_find(stream));
    return is_legacy(*stream) ? capture_check_context((*stream)->context, true) : CUDA_SUCCESS;
}

static struct mark end_of(CUstream stream) {
    return stream->first ? (struct mark){stream, stream->last->serial} : (struct mark){0};
}

bool mark_passed(struct mark mark) {
    return !mark.stream || !mark.stream->first || mark.stream->first->serial > mark.serial;
}

static struct mark append(CUstream stream, struct work wanted) {
    struct work *work = zeroed(sizeof *work);
    *work = wanted;
    work->serial = ++last_serial;
    if (work->to.memory)
        work->to.memory->references++;
    if (work->from.memory)
        work->from.memory->references++;
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    stream->polled = false;
    driver.unsettled++;
    return end_of(stream);
}

void stream_await(CUstream stream, struct mark mark) {
    if (mark.stream != stream && !mark_passed(mark))
        append(stream, (struct work){.awaited = mark});
}

/* The legacy stream and the context's other blocking streams each wait for the other's earlier work. */
struct mark stream_mark(CUstream stream) {
    if (is_legacy(stream)) {
        for (CUstream other = all_streams; other; other = other->next)
            if (other->context == stream->context && !(other->flags & CU_STREAM_NON_BLOCKING))
                stream_await(stream, end_of(other));
    } else if (!(stream->flags & CU_STREAM_NON_BLOCKING)) {
        stream_await(stream, end_of(stream->context->legacy_stream));
    }
    return end_of(stream);
}

struct mark stream_queue(CUstream stream, struct work work) {
    stream_mark(stream);
    return append(stream, work);
}

static void run_first(CUstream stream) {
    struct work *work = stream->first;
    stream->running = true;
    mark_reach(work->awaited);
    CUresult result = work->run && !stream->context->fault ? work->run(work) : CUDA_SUCCESS;
    if (result)
        stream->context->fault = result;
    if (work->bytes)
        own_account(stream->context->card)->worked_at_us = now_us();
    stream->first = work->next;
    stream->queued--;
    stream->running = false;
    driver.unsettled--;
    memory_unreference(work->to.memory);
    memory_unreference(work->from.memory);
    free(work->owned);
    free(work);
    driver_wake();
}

void mark_reach(struct mark mark) {
    while (!mark_passed(mark))
        if (mark.stream->running)
            driver_wait(); /* another thread is in one of its host functions */
        else
            run_first(mark.stream);
}

CUresult mark_poll(struct mark mark, bool *polled) {
    if (!mark_passed(mark) && (!*polled || mark.stream->running)) {
        *polled = true;
        return CUDA_ERROR_NOT_READY;
    }
    mark_reach(mark);
    return CUDA_SUCCESS;
}

CUresult stream_finish(CUstream stream) {
    CUcontext context = stream->context;
    mark_reach(stream_mark(stream));
    return context->fault;
}

void streams_finish(CUcontext context) {
    uint64_t newest = last_serial;
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->context == context || stream->context->owner == context)
            mark_reach((struct mark){stream, newest});
}

void streams_finish_with_peers(CUcontext context) {
    streams_finish(context);
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->first && stream->context->owner->peers & access_bit(context->card))
            streams_finish(stream->context);
}

static void destroy(CUstream stream) {
    capture_leave(stream);
    handle_remove(stream);
    stream->destroyed = true; /* its work still runs */
}

void streams_end(CUcontext context) {
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->context == context && !stream->destroyed)
            destroy(stream);
}

CUresult stream_submit(CUstream stream, CUgraphNodeParams *node) {
    if (stream->capture)
        return capture_add(stream, node);
    TRY(node_perform(stream, node));
    return stream->queued > MAX_QUEUED ? stream_finish(stream) : CUDA_SUCCESS;
}

CUresult stream_create(CUstream *created, CUcontext context, unsigned flags, int priority) {
    REQUIRE(created && !(flags & ~CU_STREAM_NON_BLOCKING));
    CUstream stream = *created = stream_new(context, flags);
    stream->priority = MIN(MAX(priority, -5), 0);
    handle_add(stream, HANDLE_STREAM);
    return CUDA_SUCCESS;
}

API(cuStreamCreateWithPriority)(CUstream *created, unsigned flags, int priority) {
    CURRENT_CONTEXT(context);
    return stream_create(created, context, flags, priority);
}

API(cuStreamCreate)(CUstream *created, unsigned flags) {
    return sim_cuStreamCreateWithPriority(created, flags, 0);
}

API_ALIAS(cuStreamDestroy, cuStreamDestroy_v2)
API(cuStreamDestroy_v2)(CUstream stream) {
    CHECK_HANDLE(stream, HANDLE_STREAM);
    destroy(stream);
    return CUDA_SUCCESS;
}

API(cuStreamSynchronize)(CUstream stream) {
    TRY(stream_use(&stream));
    if (stream->capture)
        return capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CUresult result = stream_finish(stream);
    pools_settle();
    return result;
}

API(cuStreamQuery)(CUstream stream) {
    TRY(stream_use(&stream));
    if (stream->capture)
        return capture_spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    bool polled = stream->polled;
    CUresult result = mark_poll(stream_mark(stream), &polled);
    stream->polled = polled;
    return result ?: stream->context->fault;
}

API(cuStreamGetFlags)(CUstream stream, unsigned *flags) {
    return stream_find(&stream) ?: ANSWER(flags, stream->flags);
}

API(cuStreamGetPriority)(CUstream stream, int *priority) {
    return stream_find(&stream) ?: ANSWER(priority, stream->priority);
}

API(cuStreamGetId)(CUstream stream, unsigned long long *id) {
    return stream_find(&stream) ?: ANSWER(id, stream->id);
}

API(cuStreamGetDevice)(CUstream stream, CUdevice *device) {
    return stream_find(&stream) ?: ANSWER(device, stream->context->device);
}

API(cuStreamGetCtx)(CUstream stream, CUcontext *context) {
    return stream_find(&stream) ?: ANSWER(context, stream->context);
}
