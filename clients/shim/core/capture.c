#include "core/capture.h"

#include <stdlib.h>
#include <string.h>

#include "core/keeper.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuCtxSynchronize);
DRIVER_FUNCTION(cuStreamIsCapturing);
DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);

/* A capture waits this long for those who hold it off. They may be waiting for its thread in turn. */
enum { HOLD_OFF_PATIENCE_MS = 5000, STRIPES = 16 };

struct capture {
    struct capture *next;
    CUstream stream;
    pthread_t thread; /* tells the per-thread streams apart */
    struct context *context;
};

static spin_t lock;
static struct capture *captures;
static _Atomic unsigned capture_count; /* those that are about to begin too */

/* Each pooled free holds captures off, so threads count on cache lines of their own. */
static struct {
    _Alignas(64) _Atomic unsigned holds;
} stripes[STRIPES];

static _Atomic unsigned *own_holds(void) {
    static _Atomic unsigned threads;
    static _Thread_local _Atomic unsigned *holds;
    return holds ? holds : (holds = &stripes[threads++ % STRIPES].holds);
}

static bool hold_off(_Atomic unsigned *holds) {
    ++*holds;
    if (!capture_count)
        return true;
    --*holds;
    return false;
}

bool capture_hold_off(void) {
    return hold_off(own_holds());
}

void capture_allow(void) {
    --*own_holds();
}

bool capture_underway(void) {
    return capture_count;
}

CUresult capture_safe_synchronize(void) {
    _Atomic unsigned *holds = own_holds();
    if (!hold_off(holds))
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    CUresult result = REAL(cuCtxSynchronize)();
    --*holds;
    return result;
}

#define MODE_UNCHANGED ((CUstreamCaptureMode) - 1)

CUstreamCaptureMode capture_relax(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    return REAL(cuThreadExchangeStreamCaptureMode)(&mode) == CUDA_SUCCESS ? mode : MODE_UNCHANGED;
}

void capture_restore(CUstreamCaptureMode mode) {
    if (mode != MODE_UNCHANGED)
        REAL(cuThreadExchangeStreamCaptureMode)(&mode);
}

static CUstream per_thread(CUstream stream) {
    return stream ? stream : CU_STREAM_PER_THREAD;
}

/* Before the driver's call. Its result goes to `began`. */
static struct capture *beginning(CUstream stream) {
    struct capture *capture = calloc(1, sizeof *capture);
    if (capture) {
        *capture = (struct capture){.stream = stream, .thread = pthread_self()};
        context_of_stream(stream, &capture->context);
    }
    capture_count++;
    uint64_t end_ms = clock_ms() + HOLD_OFF_PATIENCE_MS;
    for (unsigned stripe = 0; stripe < STRIPES; stripe++)
        for (unsigned round = 0; stripes[stripe].holds && clock_ms() < end_ms; round++)
            spin_pause(round);
    return capture;
}

static CUresult began(struct capture *capture, CUresult result) {
    if (result != CUDA_SUCCESS) {
        capture_count--;
        free(capture);
    } else if (capture) {
        spin_lock(&lock);
        capture->next = captures;
        captures = capture;
        spin_unlock(&lock);
    }
    return result;
}

/* Forgets the capture on `stream`, or with a context, all of that context's. */
static void remove_captures(CUstream stream, struct context *context) {
    spin_lock(&lock);
    for (struct capture **place = &captures, *capture; (capture = *place);) {
        bool is_own = stream != CU_STREAM_PER_THREAD || pthread_equal(capture->thread, pthread_self());
        if (context ? capture->context == context : capture->stream == stream && is_own) {
            *place = capture->next;
            capture_count--;
            free(capture);
            if (!context)
                break; /* another thread may have begun the stream's next capture already */
        } else {
            place = &capture->next;
        }
    }
    spin_unlock(&lock);
}

/* An end that fails may or may not have ended the capture. */
static CUresult ended(CUstream stream, CUresult result) {
    CUstreamCaptureStatus status;
    if (result == CUDA_SUCCESS || REAL(cuStreamIsCapturing)(stream, &status) != CUDA_SUCCESS ||
        status == CU_STREAM_CAPTURE_STATUS_NONE)
        remove_captures(stream, NULL);
    return result;
}

#define UNWRAP(...) __VA_ARGS__

/* A function that takes the stream first, and its twin for which stream 0 is the thread's own. */
#define BEGINS(name, parameters, ...)                                                                        \
    HOOK(name, UNWRAP parameters) {                                                                          \
        struct capture *capture = beginning(stream);                                                         \
        return began(capture, REAL(name)(__VA_ARGS__));                                                      \
    }                                                                                                        \
    HOOK(name##_ptsz, UNWRAP parameters) {                                                                   \
        struct capture *capture = beginning(per_thread(stream));                                             \
        return began(capture, REAL(name##_ptsz)(__VA_ARGS__));                                               \
    }

/* The names below are the driver's own, which cuda.h would turn into later versions. */
#undef cuStreamBeginCapture
#undef cuStreamBeginCaptureToCig

BEGINS(cuStreamBeginCapture, (CUstream stream), stream)
BEGINS(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode), stream, mode)
BEGINS(cuStreamBeginCaptureToCig, (CUstream stream, void *parameters), stream, parameters)
BEGINS(cuStreamBeginCaptureToGraph,
       (CUstream stream, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges, size_t count,
        CUstreamCaptureMode mode),
       stream, graph, after, edges, count, mode)
BEGINS(cuStreamBeginRecaptureToGraph,
       (CUstream stream, CUstreamCaptureMode mode, CUgraph graph, void *callback, void *argument), stream,
       mode, graph, callback, argument)

HOOK(cuStreamEndCapture, CUstream stream, CUgraph *graph) {
    return ended(stream, REAL(cuStreamEndCapture)(stream, graph));
}

HOOK(cuStreamEndCapture_ptsz, CUstream stream, CUgraph *graph) {
    return ended(per_thread(stream), REAL(cuStreamEndCapture_ptsz)(stream, graph));
}

HOOK(cuStreamEndCaptureToCig, CUstream stream) {
    return ended(stream, REAL(cuStreamEndCaptureToCig)(stream));
}

HOOK(cuStreamEndCaptureToCig_ptsz, CUstream stream) {
    return ended(per_thread(stream), REAL(cuStreamEndCaptureToCig_ptsz)(stream));
}

static CUresult destroyed(CUstream stream, CUresult result) {
    if (result == CUDA_SUCCESS && capture_count)
        remove_captures(stream, NULL);
    return result;
}

HOOK(cuStreamDestroy, CUstream stream) {
    return destroyed(stream, REAL(cuStreamDestroy)(stream));
}

HOOK(cuStreamDestroy_v2, CUstream stream) {
    return destroyed(stream, REAL(cuStreamDestroy_v2)(stream));
}

static void end_with_context(struct context *context) {
    remove_captures(NULL, context);
}

static void forget_captures(void) {
    lock = false;
    captures = NULL;
    capture_count = 0;
    memset(stripes, 0, sizeof stripes);
}

KEEPER(.context_ended = end_with_context, .forked = forget_captures)
