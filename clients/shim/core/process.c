/* The process's life in its job: cuInit, fork and exit. */
#include "core/process.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "core/chore.h"
#include "core/demand.h"
#include "core/keeper.h"
#include "link/log.h"
#include "link/settings.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuDeviceGetCount);

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool joined;

static rlim_t fork_mark;

/* The same number as mark_of in quota/forks.py, which says what it is for. */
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
    chores_forget();
    keepers_forked();
    contexts_forget();
    gpus_forget();
    struct rlimit locks;
    if (fork_mark && getrlimit(RLIMIT_LOCKS, &locks) == 0)
        setrlimit(RLIMIT_LOCKS, &(struct rlimit){fork_mark, locks.rlim_max});
    errno = saved_errno;
}

static CUresult join(void) {
    static const struct link_handlers handlers = {.resume = gpus_resume, .demand = demand_arrived};
    static bool has_handlers;
    int count = 0;
    CUresult result = REAL(cuDeviceGetCount)(&count);
    if (result != CUDA_SUCCESS)
        return result;
    const char *token = settings_find(settings_environment(), "JOB");
    fork_mark = token && *token ? mark_of(token) : 0;
    if (!has_handlers) {
        if (pthread_atfork(NULL, NULL, forget_parent) != 0)
            return CUDA_ERROR_OUT_OF_MEMORY;
        atexit(chores_stop); /* later than the driver's own handlers, so that it runs before them */
        has_handlers = true;
    }
    if (!link_join(&handlers, count))
        return CUDA_ERROR_NOT_PERMITTED;
    gpus_start(count);
    joined = true;
    return CUDA_SUCCESS;
}

CUresult process_join(void) {
    if (joined)
        return CUDA_SUCCESS;
    int saved_errno = errno, cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&joining);
    CUresult result = joined ? CUDA_SUCCESS : join();
    pthread_mutex_unlock(&joining);
    pthread_setcancelstate(cancel_state, NULL);
    errno = saved_errno;
    return result;
}

static bool gpus_are_hidden_on_purpose(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && (!*visible || strcmp(visible, "-1") == 0);
}

/* The driver's cuInit may look itself up and call the answer, so no lock is held around it. */
HOOK(cuInit, unsigned flags) {
    static _Thread_local unsigned depth;
    depth++;
    CUresult result = REAL(cuInit)(flags);
    if (--depth)
        return result;
    if (result == CUDA_ERROR_NO_DEVICE && !gpus_are_hidden_on_purpose())
        log_once("the driver finds no GPU that this job could have a share of. See why with: nvidia-smi");
    return result == CUDA_SUCCESS ? process_join() : result;
}
