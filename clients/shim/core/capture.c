#include "core/capture.h"

#include <stdatomic.h>
#include <string.h>

#include "core/spin.h"
#include "link/clock.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuCtxSynchronize);
DRIVER_FUNCTION(cuThreadExchangeStreamCaptureMode);

/* A capture waits this long for those who hold it off. They may be waiting for its thread in turn. */
enum { HOLD_OFF_PATIENCE_MS = 5000, STRIPES = 16 };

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

/* For the Python API's buffers, which wait for contexts too. */
EXPORTED bool gpuquota_hold_off_captures(void) {
    return capture_hold_off();
}

EXPORTED void gpuquota_allow_captures(void) {
    capture_allow();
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

void capture_count_in(void) {
    capture_count++;
    uint64_t end_ms = clock_ms() + HOLD_OFF_PATIENCE_MS;
    for (unsigned stripe = 0; stripe < STRIPES; stripe++)
        for (unsigned round = 0; stripes[stripe].holds && clock_ms() < end_ms; round++)
            spin_pause(round);
}

void capture_count_out(void) {
    capture_count--;
}

void capture_forget_counts(void) {
    capture_count = 0;
    memset(stripes, 0, sizeof stripes);
}
