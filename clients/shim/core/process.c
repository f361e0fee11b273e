/* The process's life in its job: cuInit, its first use of each GPU, fork and exit. */
#include "core/process.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "core/chore.h"
#include "core/demand.h"
#include "core/keeper.h"
#include "link/log.h"
#include "link/placing.h"
#include "link/python_view.h"
#include "link/settings.h"
#include "loader/driver.h"
#include "loader/proof.h"
#include "park/park.h"

DRIVER_FUNCTION(cuDeviceGetCount);
DRIVER_FUNCTION_AS(cuDeviceGetUuid, CUuuid *, CUdevice);

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool joined;
static _Atomic bool has_started_driver; /* here, or in the parent that this was forked from */

/* A driver's cuInit may look itself up and call the answer, and a loader may call it from any function. */
#define MOST_NESTED_INITS 16
static _Thread_local unsigned init_depth;

static rlim_t fork_mark;

/* The same number as mark_of in quota/tree.py, which says what it is for. */
static rlim_t mark_of(const char *token) {
    unsigned __int128 rest = 0;
    for (; *token; token++)
        rest = (rest << 8 | (unsigned char)*token) % ((UINT64_C(1) << 61) - 1);
    return (UINT64_C(1) << 62) + (rlim_t)rest;
}

/* A forked child has none of its parent's threads, and none of its memory on the card. */
static void forget_parent(void) {
    int saved_errno = errno;
    pthread_mutex_init(&joining, NULL);
    joined = false;
    link_forget();
    park_forget();
    chores_forget();
    keepers_forked();
    contexts_forget();
    gpus_forget();
    struct rlimit locks;
    if (fork_mark && getrlimit(RLIMIT_LOCKS, &locks) == 0)
        setrlimit(RLIMIT_LOCKS, &(struct rlimit){fork_mark, locks.rlim_max});
    errno = saved_errno;
}

static void list_gpus(int count, char uuids[CARD_LIST_BYTES]) {
    char *end = uuids;
    *end = '\0';
    for (CUdevice device = 0; device < count && device < (int)WIRE_MAX_GPUS; device++) {
        CUuuid uuid;
        if (REAL(cuDeviceGetUuid)(&uuid, device) != CUDA_SUCCESS)
            continue;
        if (end != uuids)
            *end++ = ',';
        uuid_spell((const uint8_t *)uuid.bytes, end);
        end += UUID_TEXT_BYTES - 1;
    }
}

static CUresult join(int count) {
    static const struct link_handlers handlers = {.greeted = park_greeted,
                                                  .resume = gpus_resume,
                                                  .demand = demand_arrived,
                                                  .order = park_order,
                                                  .connected = park_connected};
    static bool has_handlers;
    const char *token = settings_find(settings_environment(), "JOB");
    fork_mark = token && *token ? mark_of(token) : 0;
    if (!has_handlers) {
        if (pthread_atfork(NULL, NULL, forget_parent) != 0)
            return CUDA_ERROR_OUT_OF_MEMORY;
        atexit(chores_stop); /* later than the driver's own handlers, so that it runs before them */
        has_handlers = true;
    }
    char uuids[CARD_LIST_BYTES];
    list_gpus(count, uuids);
    park_survey();
    if (!link_join(&handlers, count, uuids))
        return CUDA_ERROR_NOT_PERMITTED;
    gpus_start(count);
    joined = true;
    return CUDA_SUCCESS;
}

CUresult process_join(void) {
    if (joined)
        return CUDA_SUCCESS;
    int saved_errno = errno, cancel_state, count = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    init_depth++;
    CUresult result = REAL(cuDeviceGetCount)(&count);
    /* Here, so that it also holds for a program that got past the hook of cuInit, or ignored its result. */
    if (result == CUDA_SUCCESS && !proof_of_every_way())
        result = CUDA_ERROR_NO_DEVICE;
    if (result == CUDA_SUCCESS) {
        pthread_mutex_lock(&joining);
        result = joined ? CUDA_SUCCESS : join(count);
        pthread_mutex_unlock(&joining);
    }
    init_depth--;
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return result;
}

static CUresult find_or_open(CUdevice device, struct gpu **gpu, uint32_t flags) {
    if ((*gpu = gpu_if_open(device)))
        return CUDA_SUCCESS;
    CUresult result = process_join();
    return result == CUDA_SUCCESS ? gpu_open(device, gpu, flags) : result;
}

CUresult gpu_of_device(CUdevice device, struct gpu **gpu) {
    return find_or_open(device, gpu, 0);
}

struct gpu *gpu_unless_refused(CUdevice device) {
    struct gpu *gpu;
    find_or_open(device, &gpu, FLAG_QUIET);
    return gpu;
}

/* The driver reads CUDA_VISIBLE_DEVICES as it starts, and never again. */
static CUresult place(void) {
    enum placement outcome = has_started_driver ? LEFT_AS_IT_WAS : placing_settle();
    if (outcome == PLACED)
        python_view_update_soon();
    return outcome == NO_ROOM         ? CUDA_ERROR_OUT_OF_MEMORY
           : outcome == NOT_PLACEABLE ? CUDA_ERROR_NOT_PERMITTED
                                      : CUDA_SUCCESS;
}

static CUresult start_driver(unsigned flags);

HOOK_OUTER(cuInit, unsigned flags) {
    if (init_depth)
        return start_driver(flags);
    if (!joined && !proof_of_symbols())
        return CUDA_ERROR_NO_DEVICE;
    CUresult result = place();
    if (result != CUDA_SUCCESS)
        return result;
    result = start_driver(flags);
    if (result == CUDA_SUCCESS)
        has_started_driver = true;
    /* With no GPU there is nothing to protect, but this lets the proof be tested on NVIDIA's driver. */
    if (result == CUDA_ERROR_NO_DEVICE && proof_of_every_way() && !gpus_are_hidden_on_purpose())
        log_once("the driver finds no GPU that this job could have a share of. See why with: nvidia-smi");
    if (result != CUDA_SUCCESS)
        return result;
    result = process_join();
    if (result != CUDA_ERROR_NOT_INITIALIZED || !driver_inner_path())
        return result;
    proof_fails("it has loaded a second driver, %s. Start it with: gpuquota run --limit SIZE -- COMMAND",
                driver_inner_path());
    return CUDA_ERROR_NO_DEVICE;
}

/* No lock is held around the driver, since it may come back to the hook. */
static CUresult start_driver(unsigned flags) {
    if (init_depth == MOST_NESTED_INITS) {
        proof_fails("the driver's cuInit leads back to the shim without end. If LD_PRELOAD names a library "
                    "that wraps dlopen or dlsym, take it out");
        return CUDA_ERROR_NO_DEVICE;
    }
    init_depth++;
    CUresult result = REAL(cuInit)(flags);
    init_depth--;
    return result;
}
