#include "core/demand.h"

#include <string.h>

#include "core/capture.h"
#include "core/chore.h"
#include "core/keeper.h"
#include "core/python.h"

enum { CAPTURE_RETRY_MS = 50 };

_Static_assert(WIRE_MAX_GPUS <= 64, "a set of GPUs is one word");
static _Atomic uint64_t to_trim, to_answer, pressed;
static _Atomic bool broker_is_patient;

static void tell(CUdevice device, uint16_t kind, uint64_t count) {
    struct wire_frame frame = {.kind = kind, .count = count};
    memcpy(frame.gpu, gpu_if_open(device)->uuid, sizeof frame.gpu);
    link_tell(&frame);
}

static bool trim(void) {
    uint64_t answering = atomic_exchange(&to_answer, 0), trimming = atomic_exchange(&to_trim, 0) | answering;
    /* Only a sibling that is about to be denied cannot wait for a capture to end. */
    bool held_off = capture_hold_off();
    uint64_t postponed = held_off ? 0 : trimming & ~answering;
    for (CUdevice device = 0; device < gpus_count(); device++) {
        if (!((trimming & ~postponed) >> device & 1))
            continue;
        struct gpu *gpu = gpu_if_open(device);
        keepers_refresh(gpu);
        keepers_trim(gpu);
        if (answering >> device & 1)
            tell(device, KIND_TRIMMED, 0);
    }
    if (held_off)
        capture_allow();
    if (postponed) {
        to_trim |= postponed;
        clock_sleep(CAPTURE_RETRY_MS);
    }
    return postponed;
}

static void trim_nothing(void) {
    uint64_t answering = atomic_exchange(&to_answer, 0);
    to_trim = 0;
    for (CUdevice device = 0; device < gpus_count(); device++)
        if (answering >> device & 1)
            tell(device, KIND_TRIMMED, 0);
}

static struct chore trimming = {.step = trim, .excuse = trim_nothing};

static void trim_soon(uint64_t devices) {
    to_trim |= devices;
    chore_start(&trimming);
}

static struct context *context_among(uint64_t devices) {
    for (unsigned index = 0; index < MAX_CONTEXTS; index++) {
        struct context *context = context_at(index);
        if (context && !context->ending && devices >> context->gpu->device & 1)
            return context;
    }
    return NULL;
}

/* So that the broker waits for a slow callback, and does not ask another job meanwhile. */
static void tell_of_relief(uint64_t devices, bool is_underway) {
    for (CUdevice device = 0; broker_is_patient && device < gpus_count(); device++)
        if (devices >> device & 1)
            tell(device, KIND_RELIEVING, is_underway);
}

static bool relieve(void) {
    uint64_t devices = atomic_exchange(&pressed, 0);
    /* With no context current, the CUDA runtime would make one on GPU 0 for this thread. */
    struct context *context = context_among(devices);
    if (!context)
        return false;
    tell_of_relief(devices, true);
    bool entered = context_enter(context);
    CUstreamCaptureMode mode = capture_relax();
    bool done = python_drop_cache(true);
    trim_soon(devices);
    if (done && python_run_callbacks()) {
        while (!python_drop_cache(true) && !chores_stopped())
            clock_sleep(CAPTURE_RETRY_MS);
        trim_soon(devices);
    }
    capture_restore(mode);
    context_leave(entered);
    tell_of_relief(devices, false);
    if (!done) {
        pressed |= devices;
        clock_sleep(CAPTURE_RETRY_MS);
    }
    return !done;
}

static void relieve_nothing(void) {
    pressed = 0;
}

void demand_arrived(const struct wire_frame *frame) {
    /* Apart from trimming, since the program's code may take any time. */
    static struct chore relieving = {.step = relieve, .excuse = relieve_nothing, .may_hang = true};
    struct gpu *gpu = gpu_of_uuid(frame->gpu);
    if (!gpu)
        return;
    uint64_t device = UINT64_C(1) << gpu->device;
    if (frame->kind == KIND_TRIM) {
        to_answer |= device;
    } else {
        broker_is_patient = frame->flags & FLAG_PATIENT;
        pressed |= device;
        chore_start(&relieving);
    }
    trim_soon(device);
}

static void forget_demands(void) {
    to_trim = to_answer = pressed = 0;
}

KEEPER(.forked = forget_demands)
