/* The calls that begin and end stream captures. A record of each lets its end be counted once. */
#include <stdlib.h>

#include "core/capture.h"
#include "core/current.h"
#include "core/keeper.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuStreamIsCapturing);

struct capture {
    struct capture *next;
    CUstream stream;
    pthread_t thread; /* tells the per-thread streams apart */
    struct context *context;
};

static spin_t lock;
static struct capture *captures;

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
    capture_count_in();
    return capture;
}

static CUresult began(struct capture *capture, CUresult result) {
    if (result != CUDA_SUCCESS) {
        capture_count_out();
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
            capture_count_out();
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
    if (result == CUDA_SUCCESS && capture_underway())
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
    capture_forget_counts();
}

KEEPER(.context_ended = end_with_context, .forked = forget_captures)
