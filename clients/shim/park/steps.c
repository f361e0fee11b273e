#include "park/steps.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/account.h"
#include "core/caller.h"
#include "core/capture.h"
#include "core/chore.h"
#include "core/context.h"
#include "core/python.h"
#include "link/log.h"
#include "link/thread.h"
#include "loader/driver.h"
#include "park/answers.h"
#include "park/gate.h"
#include "park/sleepers.h"
#include "park/state.h"

DRIVER_FUNCTION(cuCheckpointProcessGetState);
DRIVER_FUNCTION(cuCheckpointProcessLock);
DRIVER_FUNCTION(cuCheckpointProcessCheckpoint);
DRIVER_FUNCTION(cuCheckpointProcessRestore);
DRIVER_FUNCTION(cuCheckpointProcessUnlock);

enum {
    DROP_PATIENCE_MS = 3000,
    CALLER_PATIENCE_MS = 1000,
    LOCK_TIMEOUT_MS = 1000,
    UNLOCK_RETRY_MS = 500,
    EXIT_PATIENCE_MS = 2000,
};

#define WORK_UNDER_WAY "it has GPU work under way"
#define CAPTURING "it is capturing a graph"

void steps_check_driver(void) {
    obstacle_count(OBSTACLE_OLD_DRIVER,
                   !DRIVER_HAS(cuCheckpointProcessGetState) || !DRIVER_HAS(cuCheckpointProcessLock) ||
                       !DRIVER_HAS(cuCheckpointProcessCheckpoint) ||
                       !DRIVER_HAS(cuCheckpointProcessRestore) || !DRIVER_HAS(cuCheckpointProcessUnlock));
}

/* PyTorch's cache is dropped by a chore, as that waits for Python and for the GPU, which may take any time.
 */

static _Atomic unsigned drops_asked, drops_done;

static bool drop_cache(void) {
    unsigned asked = drops_asked;
    struct context *context = NULL;
    for (unsigned index = 0; !context && index < contexts_bound(); index++)
        if ((context = context_at(index)) && context->ending)
            context = NULL;
    if (context) { /* with none current, the CUDA runtime would make one on GPU 0 for this thread */
        bool entered = context_enter(context);
        CUstreamCaptureMode mode = capture_relax();
        python_drop_cache(false);
        capture_restore(mode);
        context_leave(entered);
    }
    drops_done = asked;
    return false;
}

/* All that follows is entered with the lock held. */

static void pause_for(uint64_t ms) {
    pthread_mutex_unlock(&park.lock);
    clock_sleep(ms);
    pthread_mutex_lock(&park.lock);
}

/* What NVML says of the process during a step is no measurement of it. */
static void spoil_samples(void) {
    for (CUdevice device = 0; device < gpus_count(); device++)
        if (gpu_if_open(device))
            account_refund(gpu_if_open(device), 0);
}

struct outcome {
    CUresult result;
    CUprocessState state;
};

/* A call that fails may have acted all the same, so the driver is then asked. */
static struct outcome call_driver(const char *name, CUresult (*call)(void), CUprocessState from,
                                  CUprocessState to) {
    park.call = name;
    park.call_ms = 0;
    gate_announce();
    pthread_mutex_unlock(&park.lock);
    spoil_samples();
    struct outcome outcome = {call(), to};
    if (outcome.result && REAL(cuCheckpointProcessGetState)(getpid(), &outcome.state) != CUDA_SUCCESS)
        outcome.state = from;
    spoil_samples();
    pthread_mutex_lock(&park.lock);
    park.call = NULL;
    park.call_hangs = false;
    return outcome;
}

static CUresult call_lock(void) {
    return REAL(cuCheckpointProcessLock)(getpid(), &(CUcheckpointLockArgs){.timeoutMs = LOCK_TIMEOUT_MS});
}

static CUresult call_checkpoint(void) {
    static CUcheckpointCheckpointArgs none;
    return REAL(cuCheckpointProcessCheckpoint)(getpid(), &none);
}

static CUresult call_restore(void) {
    static CUcheckpointRestoreArgs none;
    return REAL(cuCheckpointProcessRestore)(getpid(), &none);
}

static CUresult call_unlock(void) {
    static CUcheckpointUnlockArgs none;
    return REAL(cuCheckpointProcessUnlock)(getpid(), &none);
}

static void explain_failure(const char *step, CUresult result) {
    park_explain(true, "the driver's %s failed with error %d", step, result);
}

static void lose(const char *step, CUresult result) {
    pthread_mutex_unlock(&park.lock); /* stderr may block */
    log_say("THIS JOB HAS LOST ITS GPU MEMORY: it was being parked or woken, and the driver's %s failed with "
            "error %d.\n          Its CUDA calls fail from now on. Start it again, and report: gpuquota "
            "doctor --json",
            step, result);
    pthread_mutex_lock(&park.lock);
    explain_failure(step, result);
    gate_set(GATE_BROKEN);
    park_become(STAGE_LOST);
}

static bool is_called_off(unsigned lock_number) {
    return park.stage != STAGE_LOCKING || park.locks != lock_number;
}

static bool await_drop(unsigned lock_number) {
    static struct chore dropping = {.step = drop_cache, .may_hang = true};
    pthread_mutex_unlock(&park.lock);
    bool has_pytorch = pytorch_is_loaded();
    pthread_mutex_lock(&park.lock);
    if (!has_pytorch)
        return true;
    unsigned asked = ++drops_asked;
    chore_start(&dropping);
    for (unsigned ms = 0; drops_done != asked && ms < DROP_PATIENCE_MS && !is_called_off(lock_number); ms++)
        pause_for(1);
    return drops_done == asked;
}

static const char *find_objection(char text[OBSTACLES_BYTES]) {
    obstacles_describe(text);
    return *text ? text : chores_stopped() ? "it is exiting" : capture_underway() ? CAPTURING : NULL;
}

/* Returns why the driver is not to be locked, or NULL. */
static const char *stop_calls(unsigned lock_number, char text[OBSTACLES_BYTES]) {
    const char *objection = find_objection(text);
    if (objection)
        return objection;
    if (!await_drop(lock_number))
        return WORK_UNDER_WAY ", or its Python is busy";
    if (is_called_off(lock_number))
        return NULL;
    pthread_mutex_unlock(&park.lock);
    if (!gate_close(CALLER_PATIENCE_MS))
        objection = "it is in a CUDA call";
    else if (!sleepers_can_be_seen())
        obstacle_count(OBSTACLE_HIDDEN_THREADS, 1);
    objection = objection ? objection : find_objection(text);
    pthread_mutex_lock(&park.lock);
    return objection;
}

/* These ask the driver too, so they count as part of the call that may hang. */
static CUresult prepare_and_lock(void) {
    answers_prepare();
    sleepers_take_stock();
    return call_lock();
}

static void lock(void) {
    char text[OBSTACLES_BYTES];
    unsigned number = park.locks;
    const char *objection = stop_calls(number, text);
    if (!objection && !is_called_off(number)) {
        struct outcome outcome =
            call_driver("lock", prepare_and_lock, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED);
        if (outcome.state == CU_PROCESS_STATE_FAILED)
            return lose("lock", outcome.result);
        park.is_locked = outcome.state == CU_PROCESS_STATE_LOCKED;
        if (outcome.result == CUDA_ERROR_NOT_READY) {
            objection = WORK_UNDER_WAY;
            park.starts_anew = true;
        } else if (outcome.result) {
            explain_failure("lock", outcome.result);
        } else if (!is_called_off(number)) {
            park.closings++;
            gate_set(GATE_SHUT);
            return park_become(STAGE_LOCKED);
        }
    }
    if (!park.is_locked)
        gate_set(GATE_OPEN);
    if (objection && !is_called_off(number))
        park_explain(false, "%s", objection);
    park_become(is_called_off(number) ? park.stage : STAGE_RUNNING);
}

static void forget_parked_sizes(void) {
    for (CUdevice device = 0; device < gpus_count(); device++)
        if (gpu_if_open(device))
            gpu_if_open(device)->parked_bytes = 0;
}

static void checkpoint(void) {
    struct outcome outcome =
        call_driver("checkpoint", call_checkpoint, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED);
    if (outcome.state == CU_PROCESS_STATE_FAILED)
        return lose("checkpoint", outcome.result);
    if (outcome.result)
        explain_failure("checkpoint", outcome.result);
    bool has_left = outcome.state == CU_PROCESS_STATE_CHECKPOINTED;
    if (!has_left)
        forget_parked_sizes();
    park_become(has_left ? STAGE_PARKED : park.goes_on_alone ? STAGE_RUNNING : STAGE_LOCKED);
}

static bool is_proof_stale(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ms = (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000 - (int64_t)park.proved_ms;
    return park.proved_ms && (uint64_t)llabs(age_ms) > WIRE_RESTORE_FRESH_MS;
}

static void restore(void) {
    if (is_proof_stale())
        return park_become(STAGE_PARKED);
    struct outcome outcome =
        call_driver("restore", call_restore, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED);
    if (outcome.result)
        return lose("restore", outcome.result);
    forget_parked_sizes();
    park.starts_anew = true;
    park_become(park.goes_on_alone ? STAGE_RUNNING : STAGE_LOCKED);
}

/* The job's memory is on the card and whole, so while the driver says that it is locked, this is tried again.
 */
static void unlock(void) {
    struct outcome outcome;
    for (unsigned tries = 0;; tries++) {
        outcome = call_driver("unlock", call_unlock, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING);
        if (outcome.state == CU_PROCESS_STATE_FAILED)
            return lose("unlock", outcome.result);
        if (outcome.result && tries == 0)
            explain_failure("unlock", outcome.result);
        if (outcome.state == CU_PROCESS_STATE_RUNNING)
            break;
        if (tries == 0)
            park_become(STAGE_LOCKED);
        park.is_stuck = true;
        gate_set(GATE_SHUT);
        pthread_mutex_unlock(&park.lock);
        if (tries == 1)
            log_say(
                "the driver does not unlock this job (error %d). Its memory is safe, and its CUDA calls wait "
                "while gpuquota keeps trying.",
                outcome.result);
        clock_sleep(tries ? UNLOCK_RETRY_MS : 1);
        pthread_mutex_lock(&park.lock);
    }
    bool was_stuck = park.is_stuck;
    park.is_locked = park.is_stuck = park.has_sleeper = false;
    gate_set(GATE_OPEN);
    park_become(was_stuck ? STAGE_RUNNING : park.stage);
}

static void *take_steps(void *unused) {
    (void)unused;
    pthread_setname_np(pthread_self(), "gpuquota-park");
    gate_exempt_thread();
    pthread_mutex_lock(&park.lock);
    for (;;) {
        if (park.is_locked && park.stage <= STAGE_LOCKING)
            unlock();
        else if (park.stage == STAGE_LOCKING)
            lock();
        else if (park.stage == STAGE_LEAVING)
            checkpoint();
        else if (park.stage == STAGE_RETURNING)
            restore();
        else
            pthread_cond_wait(&park.changed, &park.lock);
    }
    return NULL;
}

/* Before the driver takes itself apart under a step. */
static void let_step_end(void) {
    uint64_t end_ms = clock_ms() + EXIT_PATIENCE_MS;
    pthread_mutex_lock(&park.lock);
    while (park.call && !park.call_hangs && clock_ms() < end_ms)
        pause_for(1);
    pthread_mutex_unlock(&park.lock);
}

bool steps_start(void) {
    if (!park.has_stepper && (park.has_stepper = thread_start(take_steps, NULL)))
        atexit(let_step_end);
    return park.has_stepper;
}
