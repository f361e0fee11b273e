/* Streams, and the frees that are queued on them: memory that is neither in use nor ready to be trimmed. */
#pragma once
#include "core/context.h"

/* The stream that a _ptsz call means, in the form that every call understands. */
static inline CUstream stream_per_thread(CUstream stream) {
    return stream ? stream : CU_STREAM_PER_THREAD;
}

/* Whether work sent to the stream goes into a graph instead. */
bool stream_captures(CUstream stream);

CUresult stream_wait(CUstream stream);

/* Notes that a free has been queued on the stream. */
void frees_queued(CUstream stream);

/* Whether a stream other than this one may have a free queued on the GPU. */
bool frees_elsewhere(struct gpu *gpu, CUstream stream);

/* Waits for the GPU's queued frees, unless a capture forbids it. This stalls the program's streams, so it
 * is for when the alternative is a denial. */
void frees_wait(struct gpu *gpu);
