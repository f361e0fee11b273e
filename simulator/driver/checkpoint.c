/* A process locks, checkpoints, restores and unlocks itself.
 *
 * Locking closes the gate that every other call passes (entry.c). Behind it nothing else touches the
 * driver's records, so they stay as they are, and only the charges and the bytes leave the cards.
 */
#include "driver.h"

#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { RESTORE_STEPS = 16, LOCK_POLL_US = 200 };

/* As reported for an H100. */
static const struct speed {
    double fixed_us, bytes_per_us;
} SAVING = {300000, 3000}, RESTORING = {150000, 5000};

static pthread_mutex_t stepping = PTHREAD_MUTEX_INITIALIZER; /* one of the four calls at a time */
static struct history *history;
static atomic_int state = CU_PROCESS_STATE_RUNNING;

/* What the last checkpoint took. */
static struct {
    int64_t bytes[MAX_GPUS], total_bytes;
    int contexts[MAX_GPUS];
    const char *loss; /* why it cannot be restored, if so */
} taken;

#define EACH_CARD(card) for (int card = 0; card < driver.machine->state->card_count; card++)

static void open_history(void) {
    static struct history unlisted;
    struct state *shared = driver.machine->state;
    int index = shared->histories_seen++;
    history = index < MAX_HISTORIES ? &shared->histories[index] : &unlisted;
    history->pid = shared->processes[index_of(driver.process)].machine_pid;
    history->process = driver.process;
}

void checkpoint_count_call(const char *symbol) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static const char *const NAMES[] = {[TALLY_LOCKS] = "cuCheckpointProcessLock",
                                        [TALLY_CHECKPOINTS] = "cuCheckpointProcessCheckpoint",
                                        [TALLY_RESTORES] = "cuCheckpointProcessRestore",
                                        [TALLY_UNLOCKS] = "cuCheckpointProcessUnlock"};
    for (size_t tally = 0; tally < sizeof NAMES / sizeof *NAMES; tally++)
        if (strcmp(symbol, NAMES[tally]) == 0 && pthread_once(&once, open_history) == 0)
            history->tallies[tally]++;
}

static CUresult become(CUprocessState next, CUresult result) {
    history->tallies[TALLY_IMAGE_BYTES] = image_bytes();
    history->state = state = next;
    return result;
}

static CUresult require_state(CUprocessState wanted) {
    return state == (int)wanted ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
}

static atomic_bool draining;

/* On a thread of its own, since a host function may outlast the timeout. */
static void *drain(UNUSED void *argument) {
    driver_lock();
    for (CUstream stream = all_streams; stream; stream = stream->next)
        if (stream->first)
            streams_finish(stream->context);
    draining = false;
    driver_unlock();
    return NULL;
}

static bool close_gate(void) {
    if (!driver_try_lock())
        return false;
    bool has_work = false;
    for (CUstream stream = all_streams; stream; stream = stream->next)
        has_work |= stream->first != NULL;
    if (has_work && !draining)
        draining = driver_start_thread(drain);
    if (!has_work && !draining && !driver.unfinished)
        driver.gate = GATE_CLOSED;
    driver_unlock();
    return driver.gate == GATE_CLOSED;
}

static CUresult lock(unsigned timeout_ms) {
    TRY(require_state(CU_PROCESS_STATE_RUNNING));
    int64_t deadline_us = now_us() + timeout_ms * 1000LL;
    driver.gate = GATE_CLOSING;
    while (!close_gate()) {
        if (timeout_ms && now_us() >= deadline_us) {
            driver_open_gate();
            return CUDA_ERROR_NOT_READY;
        }
        sleep_us(LOCK_POLL_US);
    }
    return become(CU_PROCESS_STATE_LOCKED, CUDA_SUCCESS);
}

static CUresult unlock(void) {
    TRY(require_state(CU_PROCESS_STATE_LOCKED));
    become(CU_PROCESS_STATE_RUNNING, CUDA_SUCCESS);
    driver_open_gate();
    return CUDA_SUCCESS;
}

static CUresult refuse(const char *what, CUresult result) {
    say("a process with %s cannot be checkpointed", what);
    return result;
}

/* For what nobody has reported on. The three switches have the same choices. */
static CUresult meet_fate(int64_t fate, const char *what) {
    if (fate == CHECKPOINT_POOLS_LOST)
        taken.loss = what;
    return fate == CHECKPOINT_POOLS_REFUSED ? refuse(what, CUDA_ERROR_NOT_SUPPORTED) : CUDA_SUCCESS;
}

static CUresult judge_memory(const struct memory *memory) {
    if (memory->released || !(memory->charged || memory->object))
        return CUDA_SUCCESS;
    if (memory->is_managed)
        return refuse("managed memory", CUDA_ERROR_NOT_SUPPORTED);
    if (memory->object) {
        struct object *object = object_find(driver.machine, memory->object);
        if (object && object->kind == OBJECT_BLOCK)
            return refuse("cuIpc memory", CUDA_ERROR_OPERATING_SYSTEM);
        taken.loss = memory->is_import ? "imported memory" : "exported memory";
        return CUDA_SUCCESS;
    }
    if (memory->card == HOST)
        TRY(meet_fate(SWITCH(CHECKPOINT_MAPPINGS), "a host mapping"));
    return memory->is_pooled ? meet_fate(SWITCH(CHECKPOINT_POOLS), "pool memory") : CUDA_SUCCESS;
}

static CUresult judge_card(int card) {
    if (SWITCH(LOST_GPU) == card)
        return CUDA_ERROR_UNKNOWN;
    if (card_is(driver.machine, card, SWITCH_MIG))
        return refuse("a MIG instance", CUDA_ERROR_OUT_OF_MEMORY);
    return card_is(driver.machine, card, SWITCH_MPS) ? meet_fate(SWITCH(CHECKPOINT_LAYERS), "MPS")
                                                     : CUDA_SUCCESS;
}

/* Fills in `taken`, and fails if the driver would. */
static CUresult take_stock(void) {
    memset(&taken, 0, sizeof taken);
    EACH_CARD(card) {
        taken.total_bytes += taken.bytes[card] =
            ledger_private(driver.machine, card, index_of(driver.process));
        taken.contexts[card] = own_account(card)->contexts;
        if (taken.bytes[card] || taken.contexts[card])
            TRY(judge_card(card));
    }
    for (struct memory *memory = all_memory; memory; memory = memory->next)
        TRY(judge_memory(memory));
    if (contexts_reach_peers() || regions_reach_peers())
        TRY(meet_fate(SWITCH(CHECKPOINT_MAPPINGS), "a peer or host mapping"));
    return SWITCH(LOADER) == LOADER_NONE ? CUDA_SUCCESS
                                         : meet_fate(SWITCH(CHECKPOINT_LAYERS), "a thin loader");
}

/* Waits until that part of a transfer would be over. */
static void pace(int64_t start_us, struct speed speed, double part) {
    double whole_us = speed.fixed_us + taken.total_bytes / speed.bytes_per_us;
    double left_us = whole_us * part * SWITCH(CHECKPOINT_TIME_PERCENT) / 100 - (now_us() - start_us);
    if (left_us > 0)
        sleep_us(left_us);
}

static CUresult midway(const char *symbol) {
    return faults_apply(driver.machine, symbol, MOMENT_MIDWAY);
}

static void leave_cards(void) {
    EACH_CARD(card) {
        own_account(card)->away = -taken.bytes[card];
        own_account(card)->contexts = 0;
    }
}

static CUresult checkpoint(int64_t start_us) {
    TRY(require_state(CU_PROCESS_STATE_LOCKED));
    bool is_full = SWITCH(CHECKPOINT_IMAGE) == CHECKPOINT_IMAGE_FULL;
    CUresult result = take_stock() ?: image_save(is_full ? taken.total_bytes : 0);
    if (result)
        return SWITCH(REFUSED_CHECKPOINT) == REFUSED_CHECKPOINT_FAILED
                   ? become(CU_PROCESS_STATE_FAILED, result)
                   : result;
    pace(start_us, SAVING, 0.5);
    if ((result = midway("cuCheckpointProcessCheckpoint")))
        return become(CU_PROCESS_STATE_FAILED, result);
    pace(start_us, SAVING, 1);
    EACH_CARD(card) {
        own_account(card)->released_at_us = now_us();
        own_account(card)->lagging = taken.bytes[card];
    }
    leave_cards();
    for (struct memory *memory = all_memory; memory; memory = memory->next)
        if (memory->object && !memory->released)
            object_let_go(driver.machine, memory->object, memory->holder);
    return become(CU_PROCESS_STATE_CHECKPOINTED, CUDA_SUCCESS);
}

/* Nothing is set aside for the later steps, so a neighbour can take their room. */
static CUresult refill(int card, int step) {
    struct account *account = own_account(card);
    if (!taken.bytes[card])
        return CUDA_SUCCESS;
    int64_t extra = step == RESTORE_STEPS ? SWITCH(RESTORE_EXTRA_BYTES) : 0;
    int64_t still_away = taken.bytes[card] - taken.bytes[card] * step / RESTORE_STEPS;
    int64_t bytes = -account->away - still_away + extra;
    if (!ledger_charge(driver.machine, driver.process, card, &account->away, bytes)) {
        say("GPU %d has no room for the restore, so the process is lost", card);
        history->tallies[TALLY_RESTORES_WITHOUT_ROOM]++;
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    account->away -= extra;
    return CUDA_SUCCESS;
}

static CUresult return_to_cards(int64_t start_us) {
    if (taken.loss) {
        say("a process that was checkpointed with %s cannot be restored", taken.loss);
        return CUDA_ERROR_INVALID_VALUE;
    }
    EACH_CARD(card) {
        if (taken.contexts[card])
            TRY(card_admits_context(card));
        own_account(card)->contexts = taken.contexts[card];
        own_account(card)->lagging = 0;
    }
    for (int step = 1; step <= RESTORE_STEPS; step++) {
        EACH_CARD(card) {
            TRY(refill(card, step));
        }
        if (step == RESTORE_STEPS / 2)
            TRY(midway("cuCheckpointProcessRestore"));
        if (step == RESTORE_STEPS)
            TRY(image_restore());
        pace(start_us, RESTORING, (double)step / RESTORE_STEPS);
    }
    return CUDA_SUCCESS;
}

static CUresult restore(int64_t start_us) {
    if (state == CU_PROCESS_STATE_FAILED)
        return CUDA_ERROR_OPERATING_SYSTEM;
    TRY(require_state(CU_PROCESS_STATE_CHECKPOINTED));
    CUresult result = return_to_cards(start_us);
    if (result)
        leave_cards();
    return become(result ? CU_PROCESS_STATE_FAILED : CU_PROCESS_STATE_LOCKED, result);
}

static CUresult check_pid(int pid) {
    REQUIRE(pid > 0);
    if (pid == getpid())
        return CUDA_SUCCESS;
    say("checkpoint calls on another process are not simulated");
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Past its first `known_bytes`, a record of arguments must be zero. */
static CUresult check_call(int pid, const void *arguments, size_t known_bytes, size_t size) {
    for (size_t at = known_bytes; arguments && at < size; at++)
        REQUIRE(!((const char *)arguments)[at]);
    return check_pid(pid);
}

static CUresult transfer(CUresult (*run)(int64_t start_us), enum tally time) {
    pthread_mutex_lock(&stepping);
    int64_t start_us = now_us();
    CUresult result = run(start_us);
    history->tallies[time] += now_us() - start_us;
    pthread_mutex_unlock(&stepping);
    return result;
}

API_CHECKPOINT(cuCheckpointProcessLock)(int pid, CUcheckpointLockArgs *arguments) {
    TRY(check_call(pid, arguments, sizeof arguments->timeoutMs, sizeof *arguments));
    pthread_mutex_lock(&stepping);
    CUresult result = lock(arguments ? arguments->timeoutMs : 0);
    pthread_mutex_unlock(&stepping);
    return result;
}

API_CHECKPOINT(cuCheckpointProcessCheckpoint)(int pid, CUcheckpointCheckpointArgs *arguments) {
    return check_call(pid, arguments, 0, sizeof *arguments) ?: transfer(checkpoint, TALLY_CHECKPOINT_US);
}

API_CHECKPOINT(cuCheckpointProcessRestore)(int pid, CUcheckpointRestoreArgs *arguments) {
    if (arguments && arguments->gpuPairsCount) {
        say("a restore onto other GPUs is not simulated");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    return check_call(pid, arguments, 0, sizeof *arguments) ?: transfer(restore, TALLY_RESTORE_US);
}

API_CHECKPOINT(cuCheckpointProcessUnlock)(int pid, CUcheckpointUnlockArgs *arguments) {
    TRY(check_call(pid, arguments, 0, sizeof *arguments));
    pthread_mutex_lock(&stepping);
    CUresult result = unlock();
    pthread_mutex_unlock(&stepping);
    return result;
}

API_CHECKPOINT(cuCheckpointProcessGetState)(int pid, CUprocessState *answer) {
    return check_pid(pid) ?: ANSWER(answer, state);
}

static _Atomic pid_t idle_thread; /* -1 if it could not start */

/* Asleep just as a caller at the gate is, so that only its stack tells them apart. */
static void *idle(UNUSED void *argument) {
    static uint32_t never;
    prctl(PR_SET_NAME, "cuda-idle");
    idle_thread = syscall(SYS_gettid);
    while (!never)
        syscall(SYS_futex, &never, FUTEX_WAIT_PRIVATE, 0, NULL, NULL, 0);
    return NULL;
}

pid_t checkpoint_thread(void) {
    static atomic_flag started = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&started) && !driver_start_thread(idle))
        idle_thread = -1;
    while (!idle_thread)
        sleep_us(LOCK_POLL_US);
    return MAX(idle_thread, 0);
}

API_CHECKPOINT(cuCheckpointProcessGetRestoreThreadId)(int pid, int *id) {
    TRY(check_pid(pid));
    return checkpoint_thread() ? ANSWER(id, checkpoint_thread()) : CUDA_ERROR_OPERATING_SYSTEM;
}
