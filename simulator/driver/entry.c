/* What every call goes through, cuInit, and the resolvers. */
#include "entry.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

struct driver driver;
_Thread_local struct thread thread;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool is_forked_child;

/* Not inlined, so that the sleeper's stack has the driver's code near its top on any processor. */
__attribute__((noinline)) static void sleep_at_gate(void) {
    int saved_errno = errno;
    for (uint32_t gate; (gate = driver.gate) != GATE_OPEN;)
        syscall(SYS_futex, &driver.gate, FUTEX_WAIT_PRIVATE, gate, NULL, NULL, 0);
    errno = saved_errno;
}

void driver_open_gate(void) {
    driver.gate = GATE_OPEN;
    syscall(SYS_futex, &driver.gate, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* A call may have passed the gate just before it began to close. */
void driver_lock(void) {
    pthread_mutex_lock(&lock);
    while (driver.gate == GATE_CLOSED) {
        pthread_mutex_unlock(&lock);
        sleep_at_gate();
        pthread_mutex_lock(&lock);
    }
}

bool driver_try_lock(void) {
    return pthread_mutex_trylock(&lock) == 0;
}

void driver_unlock(void) {
    pthread_mutex_unlock(&lock);
}

void driver_wait(void) {
    driver.unfinished++;
    pthread_cond_wait(&changed, &lock);
    driver.unfinished--;
}

void driver_wake(void) {
    pthread_cond_broadcast(&changed);
}

bool driver_start_thread(void *(*run)(void *)) {
    pthread_t started;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool runs = pthread_create(&started, NULL, run, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (runs)
        pthread_detach(started);
    return runs;
}

static void *checked(void *memory) {
    if (!memory) {
        say("the host has no memory left for the driver's records");
        abort();
    }
    return memory;
}

void *zeroed(size_t size) {
    return checked(calloc(1, size ?: 1));
}

void *resized(void *array, size_t count, size_t size) {
    return checked(reallocarray(array, count ?: 1, size));
}

static CUresult apply_faults(const char *symbol, enum call_kind kind, enum moment moment) {
    struct machine *machine = driver.machine ?: machine_of_environment();
    if (!machine || !calls_are_watched(machine))
        return CUDA_SUCCESS;
    bool delays_lock = kind == CALL_UNLOCKED || kind == CALL_LOCKED;
    driver.unfinished += delays_lock;
    CUresult result = faults_apply(machine, symbol, moment);
    driver.unfinished -= delays_lock;
    return result;
}

CUresult call_begins(const char *symbol, enum call_kind kind, bool per_thread) {
    if (kind == CALL_CHECKPOINT && driver.ready)
        checkpoint_count_call(symbol);
    TRY(apply_faults(symbol, kind, MOMENT_BEFORE));
    if (kind != CALL_ANYTIME && !driver.ready)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (driver.gate && (kind == CALL_UNLOCKED || kind == CALL_LOCKED))
        sleep_at_gate();
    thread.per_thread_stream = per_thread;
    if (kind == CALL_LOCKED)
        driver_lock();
    return CUDA_SUCCESS;
}

CUresult call_ends(const char *symbol, enum call_kind kind, CUresult result) {
    if (kind == CALL_LOCKED)
        driver_unlock();
    return apply_faults(symbol, kind, MOMENT_AFTER) ?: result;
}

CUresult call_refused(const char *symbol) {
    TRY(call_begins(symbol, CALL_UNLOCKED, false));
    say("%s is not simulated", symbol);
    return call_ends(symbol, CALL_UNLOCKED, CUDA_ERROR_NOT_SUPPORTED);
}

static void count_fork(void) {
    __atomic_fetch_add(&driver.forks, 1, __ATOMIC_RELAXED);
}

/* The child keeps its parent's memory on the card, and can never use CUDA. */
static void disable_in_child(void) {
    is_forked_child = true;
    driver.ready = false;
}

static CUresult initialise(void) {
    if (driver.ready)
        return CUDA_SUCCESS;
    if (!(driver.machine = machine_of_environment()))
        return CUDA_ERROR_NO_DEVICE;
    TRY(devices_choose());
    if (!(driver.process = process_join(driver.machine))) {
        say("cannot join the machine in %s: %s", driver.machine->folder, strerror(errno));
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    driver.ready = true;
    if (SWITCH(DRIVER_THREAD))
        checkpoint_thread();
    return CUDA_SUCCESS;
}

static CUresult call_own_name(void) {
    static _Thread_local bool inside;
    struct machine *machine = machine_of_environment();
    if (inside || !machine || !machine_switch(machine, SWITCH_REENTRANT_INIT))
        return CUDA_SUCCESS;
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    CUresult (*init)(unsigned) = dlsym(RTLD_DEFAULT, "cuInit");
    inside = true;
    CUresult result = init ? init(0) : CUDA_ERROR_NOT_FOUND;
    inside = false;
    if (library)
        dlclose(library);
    return result;
}

static void watch_forks(void) {
    pthread_atfork(count_fork, NULL, disable_in_child);
}

API_ANYTIME(cuInit)(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(flags == 0);
    if (is_forked_child)
        return CUDA_ERROR_NOT_INITIALIZED;
    TRY(call_own_name());
    driver_lock();
    CUresult result = initialise();
    driver_unlock();
    if (!result)
        pthread_once(&once, watch_forks);
    return result;
}

API_ANYTIME(cuDriverGetVersion)(int *version) {
    return ANSWER(version, release_version);
}

API_ANYTIME(cuGetProcAddress_v2)(const char *name, void **function, int version, cuuint64_t flags,
                                 CUdriverProcAddressQueryResult *status) {
    REQUIRE(name && function && version <= release_version);
    REQUIRE(flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    const struct entry *best = NULL;
    bool known = false;
    for (const struct entry *entry = entries; entry->name; entry++) {
        if (strcmp(entry->name, name) != 0 || entry->feature & release_lacks)
            continue;
        known = true;
        if (entry->version <= version &&
            (!entry->per_thread || flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM))
            best = entry;
    }
    *function = best ? best->function : NULL;
    OPTIONAL(status, best    ? CU_GET_PROC_ADDRESS_SUCCESS
                     : known ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
                             : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    return CUDA_SUCCESS;
}

API_ANYTIME(cuGetProcAddress)(const char *name, void **function, int version, cuuint64_t flags) {
    return sim_cuGetProcAddress_v2(name, function, version, flags, NULL);
}

API_ANYTIME(cuGetExportTable)(const void **table, UNUSED const CUuuid *id) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&said))
        say("the driver's private tables are not simulated, so NVIDIA's runtime and libraries cannot run");
    OPTIONAL(table, NULL);
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* The driver's log is always empty, so a callback is never called. */
API_ANYTIME(cuLogsRegisterCallback)(CUlogsCallback callback, UNUSED void *argument,
                                    CUlogsCallbackHandle *handle) {
    REQUIRE(callback);
    OPTIONAL(handle, (CUlogsCallbackHandle)callback);
    return CUDA_SUCCESS;
}

API_ANYTIME(cuLogsUnregisterCallback)(CUlogsCallbackHandle handle) {
    return handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API_ANYTIME(cuGetErrorName)(CUresult error, const char **text) {
    const struct error_name *known = error_names;
    while (known->name && known->error != error)
        known++;
    TRY(ANSWER(text, known->name));
    return known->name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API_ANYTIME(cuGetErrorString)(CUresult error, const char **text) {
    switch (error) {
    case CUDA_SUCCESS:
        return ANSWER(text, "no error");
    case CUDA_ERROR_INVALID_VALUE:
        return ANSWER(text, "invalid argument");
    case CUDA_ERROR_OUT_OF_MEMORY:
        return ANSWER(text, "out of memory");
    case CUDA_ERROR_NOT_INITIALIZED:
        return ANSWER(text, "initialization error");
    case CUDA_ERROR_NO_DEVICE:
        return ANSWER(text, "no CUDA-capable device is detected");
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
        return ANSWER(text, "the simulated GPU runs no kernels");
    default:
        return sim_cuGetErrorName(error, text);
    }
}
