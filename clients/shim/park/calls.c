#include "park/calls.h"

#include <errno.h>
#include <string.h>

#include "hooks/common.h"
#include "hooks/graphs.h"
#include "hooks/virtual.h"
#include "link/log.h"
#include "loader/driver.h"
#include "park/answers.h"
#include "park/gate.h"
#include "park/leaving.h"
#include "park/obstacles.h"
#include "park/postponed.h"
#include "park/slots.h"
#include "park/stubs.h"

/* Not out-of-memory, after which PyTorch would free its cache and wait again. No runtime keeps it as sticky.
 */
#define GIVEN_UP CUDA_ERROR_DEVICE_UNAVAILABLE

struct role {
    const char *names; /* with spaces between. Each stands for all its versions, or with a * for a prefix */
    bool needs_no_gpu;
    answer *answer; /* such a call is not the job's activity either */
    bool moves_context;
    bool launches_graph; /* so it costs no more than a kernel's launch, until a graph has memory nodes */
    /* A process that is leaving is not woken for the next three. Nor does Ctrl-C fail the first two:
     * destructors make them, and an error there aborts a C++ program. */
    bool tidies;
    bool makes_event;
    bool is_moot;        /* once all work is done */
    unsigned event_from; /* 1 + the index of its argument that is an event */
    enum obstacle obstacle;
    int delta;
    void (*succeeded)(const uint64_t *arguments);
};

static struct {
    const struct role *role;
    _Atomic bool is_followed; /* to its end, with the gate held */
} calls[STUB_COUNT];

static void follow_graph_launches(const uint64_t *unused) {
    (void)unused;
    for (unsigned index = 0; graphs_have_memory() && index < slots_count(); index++)
        if (calls[index].role->launches_graph && !atomic_exchange(&calls[index].is_followed, true))
            gate_set_trapping(index, TRAP_ALWAYS);
}

static void note_access(const uint64_t *arguments) {
    const CUmemAccessDesc *grants = (const void *)(uintptr_t)arguments[2];
    for (size_t index = 0; index < arguments[3]; index++) {
        CUdevice device = device_of_location(&grants[index].location);
        if (grants[index].flags && device == NO_DEVICE)
            obstacle_count(OBSTACLE_HOST_MAPPING, 1);
        else if (grants[index].flags && virtual_is_elsewhere(arguments[0], arguments[1], device))
            obstacle_count(OBSTACLE_PEER, 1);
    }
}

/* The first row that names a function counts. */
static const struct role roles[] = {
    {"cuGetErrorName cuGetErrorString cuGetProcAddress cuDriverGetVersion cuGetExportTable",
     .needs_no_gpu = true},
    {"cuInit", .answer = answer_init},
    {"cuDeviceGetCount", .answer = answer_device_count},
    {"cuDeviceGet", .answer = answer_device},
    {"cuDevicePrimaryCtxGetState", .answer = answer_primary_state},
    {"cuDeviceTotalMem_v2", .answer = answer_total_memory},
    {"cuMemGetInfo_v2", .answer = answer_memory_info},
    {"cuStreamIsCapturing", .answer = answer_is_capturing},
    {"cuCtxGetCurrent", .answer = answer_current_context},
    {"cuCtxGetDevice_v2", .answer = answer_given_context_device},
    {"cuCtxGetDevice", .answer = answer_context_device},
    {"cuCtxSetCurrent", .answer = answer_set_context, .moves_context = true, .is_moot = true},
    {"cuCtxPushCurrent", .answer = answer_push_context, .moves_context = true},
    {"cuCtxPopCurrent", .answer = answer_pop_context, .moves_context = true},
    {"cuCtxCreate", .moves_context = true},
    {"cuCtxDestroy cuCtxDetach", .moves_context = true, .tidies = true},

    {"cuIpcGet* cuIpcOpenEventHandle", .obstacle = OBSTACLE_IPC, .delta = 1},
    {"cuMemPoolExportToShareableHandle cuMemGetHandleForAddressRange", .obstacle = OBSTACLE_EXPORTED,
     .delta = 1},
    {"cuMemPoolImportFromShareableHandle", .obstacle = OBSTACLE_IMPORTED, .delta = 1},
    {"cuMulticastCreate cuMulticastAddDevice cuMulticastBind* cuLogicalEndpointCreate "
     "cuLogicalEndpointImport "
     "cuLogicalEndpointBind*",
     .obstacle = OBSTACLE_MULTICAST, .delta = 1},
    {"cuLibraryGetManaged", .obstacle = OBSTACLE_MANAGED, .delta = 1},
    {"cuImportExternal*", .obstacle = OBSTACLE_EXTERNAL, .delta = 1},
    {"cuDestroyExternal*", .obstacle = OBSTACLE_EXTERNAL, .delta = -1, .tidies = true},
    {"cuGraphicsGL* cuGraphicsEGL* cuGraphicsVDPAU* cuGLRegister* cuEGLStream*",
     .obstacle = OBSTACLE_GRAPHICS, .delta = 1},
    {"cuGraphicsUnregisterResource cuGLUnregister*", .obstacle = OBSTACLE_GRAPHICS, .delta = -1},
    {"cuGLCtxCreate cuVDPAUCtxCreate", .obstacle = OBSTACLE_GRAPHICS, .delta = 1, .moves_context = true},
    {"cuCtxEnablePeerAccess", .obstacle = OBSTACLE_PEER, .delta = 1},
    {"cuCtxDisablePeerAccess", .obstacle = OBSTACLE_PEER, .delta = -1},
    {"cuGraphLaunch", .launches_graph = true},
    {"cuGraphInstantiate*", .succeeded = follow_graph_launches},
    {"cuMemSetAccess", .succeeded = note_access},

    {"cuMemFree* cuMemHostUnregister cuMemUnmap cuMemRelease cuMemAddressFree cuMemPoolDestroy "
     "cuMemPoolTrimTo "
     "cuArrayDestroy cuMipmappedArrayDestroy cuTexObjectDestroy cuSurfObjectDestroy cuModuleUnload "
     "cuLibraryUnload cuLinkDestroy cuGraphDestroy cuGraphExecDestroy cuDeviceGraphMemTrim "
     "cuUserObjectRelease "
     "cuStreamDestroy cuGreenCtxDestroy cuDevicePrimaryCtxRelease cuDevicePrimaryCtxReset cuProfilerStop "
     "cuLogsUnregisterCallback cuDeviceUnregisterAsyncNotification",
     .tidies = true},
    {"cuCtxSynchronize cuStreamSynchronize cuStreamQuery", .is_moot = true},
    {"cuEventCreate", .makes_event = true},
    {"cuEventRecord* cuEventDestroy", .tidies = true, .event_from = 1},
    {"cuEventSynchronize cuEventQuery", .is_moot = true, .event_from = 1},
    {"cuStreamWaitEvent", .is_moot = true, .event_from = 2},
    {.names = "*"},
};

static bool is_named(const char *name, const char *names) {
    for (size_t length; (length = strcspn(names, " ")); names += length + (names[length] == ' ')) {
        bool is_prefix = names[length - 1] == '*';
        if (strncmp(name, names, length - is_prefix) == 0 &&
            (is_prefix || !name[length] || name[length] == '_'))
            return true;
    }
    return false;
}

/* PyTorch records an event as it frees a pinned tensor. This one has always happened, and is never the
 * driver's to see. */
static char past_event;

static void give_past_event(CUevent *event) {
    for (unsigned index = 0; index < slots_count(); index++)
        if (calls[index].role->event_from)
            gate_set_trapping(index, TRAP_ALWAYS);
    *event = (CUevent)&past_event;
}

/* Whether the call is done with, without a wake, since the process is leaving. */
static bool spare_a_wake(unsigned index, const uint64_t *arguments) {
    const struct role *role = calls[index].role;
    if (role->makes_event && arguments[0] && python_is_finalizing()) {
        give_past_event((CUevent *)(uintptr_t)arguments[0]);
        return true;
    }
    return (role->is_moot || role->tidies) && leaving_has_begun() &&
           (role->is_moot || postponed_add(slot_at(index)->target, arguments));
}

/* Gives the result of a call that is not to reach the driver, or else UNANSWERED with the gate held. */
static CUresult await_gate(unsigned index, const uint64_t *arguments) {
    const struct role *role = calls[index].role;
    struct interrupt_watch watch = {0};
    CUresult result = UNANSWERED;
    while (result == UNANSWERED && !gate_enter()) {
        enum gate_state state = gate_state();
        if (state == GATE_INHERITED) {
            result = CUDA_ERROR_NOT_INITIALIZED; /* as the driver answers any forked child */
        } else if (state == GATE_BROKEN) {
            result = GIVEN_UP;
        } else if (state == GATE_SHUT && role->answer && (result = role->answer(arguments)) != UNANSWERED) {
            break;
        } else if (state == GATE_SHUT && spare_a_wake(index, arguments)) {
            result = CUDA_SUCCESS;
        } else if (state == GATE_CLOSING && role->answer) {
            gate_await_change(state, UINT64_MAX); /* which is soon, and it may need no wake then */
        } else if (state != GATE_OPEN && !gate_wait(&watch, state)) {
            if (role->tidies || role->makes_event) {
                log_once("this job is parked, and waits for room in a call that Ctrl-C cannot end safely.\n"
                         "          It goes on when there is room. To end it, use: gpuquota stop");
                interrupt_pass_over(&watch);
            } else {
                result = GIVEN_UP;
            }
        }
    }
    gate_end_wait(&watch);
    return result;
}

/* No followed function takes a float, or more on the stack than a cuIpc handle. What it does not take, it
 * ignores, so this reads past the arguments of most. */
__attribute__((no_sanitize("address", "thread"))) static CUresult
follow(void *target, const uint64_t *registers, const uint64_t *stack) {
    typedef uint64_t word;
    const word *r = registers, *s = stack;
#if REGISTER_WORDS == 6
    CUresult (*call)(word, word, word, word, word, word, word, word, word, word, word, word, word, word) =
        target;
    return call(r[0], r[1], r[2], r[3], r[4], r[5], s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]);
#else
    CUresult (*call)(word, word, word, word, word, word, word, word, word, word) = target;
    return call(r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7], s[0], s[1]);
#endif
}

static void *trapped(unsigned index, uint64_t *registers, const uint64_t *stack) {
    const struct role *role = calls[index].role;
    bool is_outermost = !gate_is_held_here();
    if (role->event_from && registers[role->event_from - 1] == (uintptr_t)&past_event) {
        registers[0] = CUDA_SUCCESS;
        return NULL;
    }
    if (!gate_enter()) {
        int saved_errno = errno;
        CUresult result = await_gate(index, registers);
        errno = saved_errno;
        if (result != UNANSWERED) {
            registers[0] = result;
            return NULL;
        }
    }
    bool is_noted = is_outermost && !(role->answer && calls[index].is_followed);
    answers_catch_up();
    if (is_outermost && postponed_run())
        answers_note_context();
    if (is_noted)
        gate_note_call(index);
    if (!calls[index].is_followed) {
        gate_leave();
        return slot_at(index)->target;
    }
    CUresult result = follow(slot_at(index)->target, registers, stack);
    if (!gate_is_held_here()) { /* it stepped aside, and gave up before it could come back */
        registers[0] = gate_state() == GATE_BROKEN ? GIVEN_UP : result;
        return NULL;
    }
    if (result == CUDA_SUCCESS && role->obstacle)
        obstacle_count(role->obstacle, role->delta);
    if (result == CUDA_SUCCESS && role->succeeded)
        role->succeeded(registers);
    if (role->moves_context)
        answers_note_context();
    if (is_noted)
        gate_note_call(index); /* the quiet period starts at its end */
    gate_leave();
    registers[0] = result;
    return NULL;
}

void calls_begin(void) {
    stubs_handler = trapped;
    for (unsigned index = 0; index < slots_count(); index++) {
        const struct role *role = roles;
        while (!is_named(slot_at(index)->name, role->names))
            role++;
        calls[index].role = role;
        calls[index].is_followed = (driver_is_hook(slot_at(index)->target) && !role->launches_graph) ||
                                   role->moves_context || role->obstacle || role->succeeded;
        gate_set_trapping(index, role->needs_no_gpu         ? TRAP_NEVER
                                 : calls[index].is_followed ? TRAP_ALWAYS
                                 : role->answer             ? TRAP_UNLESS_OPEN
                                                            : TRAP_IF_ARMED);
    }
}
