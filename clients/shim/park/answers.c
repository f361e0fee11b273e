#include "park/answers.h"

#include "core/context.h"
#include "loader/driver.h"
#include "park/gate.h"

DRIVER_FUNCTION(cuCtxGetCurrent);
DRIVER_FUNCTION(cuCtxPushCurrent_v2);
DRIVER_FUNCTION(cuCtxSetCurrent);
DRIVER_FUNCTION(cuDevicePrimaryCtxGetState);

enum { MOST_PUSHES = 8 };

/* Writes an output argument. False for a NULL one. */
#define GIVE(type, argument, value) ((argument) ? (*(type *)(uintptr_t)(argument) = (value), true) : false)

static struct {
    _Atomic bool is_known;
    _Atomic unsigned flags;
    _Atomic int is_active;
} primaries[WIRE_MAX_GPUS];

static _Thread_local struct {
    CUcontext real; /* as the driver has it */
    CUcontext
        wanted[1 + MOST_PUSHES]; /* as the program has it, while that differs: the first replaces `real` */
    unsigned pushes;
    bool differs;
} thread;

static pthread_key_t ending;

static void set_differs(bool differs) {
    if (differs != thread.differs) {
        gate_count_trap_need(differs ? 1 : -1);
        pthread_setspecific(ending, differs ? &thread : NULL);
    }
    thread.differs = differs;
}

static void thread_ends(void *unused) {
    (void)unused;
    set_differs(false);
}

void answers_prepare(void) {
    static bool has_key;
    has_key = has_key || pthread_key_create(&ending, thread_ends) == 0;
    for (CUdevice device = 0; device < gpus_count(); device++) {
        unsigned flags = 0;
        int is_active = 0;
        CUresult result = REAL(cuDevicePrimaryCtxGetState)(device, &flags, &is_active);
        primaries[device].flags = flags;
        primaries[device].is_active = is_active;
        primaries[device].is_known = has_key && result == CUDA_SUCCESS;
    }
}

void answers_note_context(void) {
    if (REAL(cuCtxGetCurrent)(&thread.real) != CUDA_SUCCESS)
        thread.real = NULL;
}

void answers_catch_up(void) {
    if (!thread.differs) {
        if (!thread.real && gpus_count()) /* a runtime may have ways of its own to set one */
            answers_note_context();
        return;
    }
    if (thread.wanted[0] != thread.real)
        REAL(cuCtxSetCurrent)(thread.wanted[0]);
    for (unsigned index = 1; index <= thread.pushes; index++)
        REAL(cuCtxPushCurrent_v2)(thread.wanted[index]);
    thread.pushes = 0;
    set_differs(false);
    answers_note_context();
}

static CUresult success_if(bool is_answered) {
    return is_answered ? CUDA_SUCCESS : UNANSWERED;
}

static CUcontext current(void) {
    return thread.differs ? thread.wanted[thread.pushes] : thread.real;
}

static bool make_current(unsigned pushes, CUcontext handle) {
    struct context *context = context_find(handle);
    bool is_unchanged = pushes == 0 && handle == thread.real;
    if (pushes > MOST_PUSHES || !(is_unchanged || (context && primaries[context->gpu->device].is_known)))
        return false;
    if (!thread.differs)
        thread.wanted[0] = thread.real;
    thread.wanted[thread.pushes = pushes] = handle;
    set_differs(!is_unchanged);
    return true;
}

CUresult answer_set_context(const uint64_t *arguments) {
    /* NULL pops what the driver has, which may uncover a context that is not known here. */
    CUcontext handle = (CUcontext)(uintptr_t)arguments[0];
    return success_if((handle || (!thread.real && !thread.pushes)) && make_current(thread.pushes, handle));
}

CUresult answer_push_context(const uint64_t *arguments) {
    return success_if(make_current(thread.pushes + 1, (CUcontext)(uintptr_t)arguments[0]));
}

CUresult answer_pop_context(const uint64_t *arguments) {
    CUcontext popped = current();
    if (!thread.pushes || !make_current(thread.pushes - 1, thread.wanted[thread.pushes - 1]))
        return UNANSWERED;
    (void)GIVE(CUcontext, arguments[0], popped);
    return CUDA_SUCCESS;
}

CUresult answer_current_context(const uint64_t *arguments) {
    return success_if(GIVE(CUcontext, arguments[0], current()));
}

static struct gpu *gpu_of(CUcontext handle) {
    struct context *context = context_find(handle ? handle : current());
    return context ? context->gpu : NULL;
}

CUresult answer_given_context_device(const uint64_t *arguments) {
    if (!arguments[1] && !current())
        return CUDA_ERROR_INVALID_CONTEXT;
    struct gpu *gpu = gpu_of((CUcontext)(uintptr_t)arguments[1]);
    return success_if(gpu && GIVE(CUdevice, arguments[0], gpu->device));
}

CUresult answer_context_device(const uint64_t *arguments) {
    return answer_given_context_device((const uint64_t[]){arguments[0], 0});
}

static bool is_device(uint64_t argument) {
    return (int)argument >= 0 && (int)argument < gpus_count();
}

CUresult answer_init(const uint64_t *arguments) {
    return success_if((unsigned)arguments[0] == 0);
}

/* A process that captures is not parked. */
CUresult answer_is_capturing(const uint64_t *arguments) {
    return success_if(GIVE(CUstreamCaptureStatus, arguments[1], CU_STREAM_CAPTURE_STATUS_NONE));
}

CUresult answer_device_count(const uint64_t *arguments) {
    return success_if(gpus_count() < (int)WIRE_MAX_GPUS && GIVE(int, arguments[0], gpus_count()));
}

CUresult answer_device(const uint64_t *arguments) {
    return success_if(is_device(arguments[1]) && GIVE(CUdevice, arguments[0], (int)arguments[1]));
}

CUresult answer_primary_state(const uint64_t *arguments) {
    CUdevice device = (int)arguments[0];
    return success_if(is_device(arguments[0]) && primaries[device].is_known &&
                      GIVE(unsigned, arguments[1], primaries[device].flags) &&
                      GIVE(int, arguments[2], primaries[device].is_active));
}

static bool give_standing(struct gpu *gpu, uint64_t free_argument, uint64_t total_argument) {
    uint64_t total_bytes, free_bytes;
    if (!gpu)
        return false;
    gpu_standing(gpu, &total_bytes, &free_bytes);
    return GIVE(size_t, free_argument, free_bytes) | GIVE(size_t, total_argument, total_bytes);
}

CUresult answer_total_memory(const uint64_t *arguments) {
    return success_if(give_standing(gpu_if_open((int)arguments[1]), 0, arguments[0]));
}

CUresult answer_memory_info(const uint64_t *arguments) {
    return success_if(give_standing(gpu_of(NULL), arguments[0], arguments[1]));
}
