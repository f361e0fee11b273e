/* Counting, failing, delaying, blocking and crashing calls, as faults.py asks. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These only look things up, hundreds of times at start-up. They are met only by their own names. */
static bool is_look_up(const char *symbol) {
    return strstr(symbol, "GetProcAddress") || strstr(symbol, "Error");
}

static bool name_matches(const char *pattern, const char *symbol) {
    size_t length = strcspn(pattern, "*");
    if (strncmp(pattern, symbol, length) != 0)
        return false;
    if (pattern[length] == '*')
        return !is_look_up(symbol);
    return !symbol[length] || (symbol[length] == '_' && !strchr(pattern, '_'));
}

static bool matches(const struct fault *fault, const char *symbol) {
    if (!name_matches(fault->function, symbol) || (fault->pid && fault->pid != getpid()))
        return false;
    const char *tag = getenv("GPUQUOTA_SIM_TAG");
    return !fault->tag[0] || (tag && strcmp(tag, fault->tag) == 0);
}

static void trace(struct machine *machine, const char *symbol) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/trace", machine->folder);
    int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file >= 0) {
        dprintf(file, "%d %s\n", getpid(), symbol);
        close(file);
    }
}

/* Whatever the thread blocks or the program handles, and with no core file. */
static void crash(void) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, SIGSEGV);
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGSEGV, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    raise(SIGSEGV);
    _exit(128 + SIGSEGV); /* a container's first process ignores the signal */
}

static int apply(struct fault *fault, const char *symbol, enum moment moment) {
    uint32_t generation = fault->generation;
    if (generation % 2 == 0 || fault->moment != moment || !matches(fault, symbol))
        return 0;
    int64_t past_nth = ++fault->calls - fault->nth;
    if (fault->action == ACTION_COUNT || past_nth < 0 || (fault->times >= 0 && past_nth >= fault->times))
        return 0;
    enum action action = fault->action; /* once it is hit, the test may reuse the entry */
    int64_t value = fault->value;
    fault->hits++;
    if (action == ACTION_CRASH)
        crash();
    if (action == ACTION_DELAY)
        sleep_us(value);
    while (action == ACTION_BLOCK && fault->generation == generation)
        syscall(SYS_futex, &fault->generation, FUTEX_WAIT, generation, NULL, NULL, 0);
    return action == ACTION_FAIL ? value : 0;
}

int faults_apply(struct machine *machine, const char *symbol, enum moment moment) {
    int saved_errno = errno, result = 0;
    if (moment == MOMENT_BEFORE && machine_switch(machine, SWITCH_TRACE) && !is_look_up(symbol))
        trace(machine, symbol);
    for (uint64_t left = machine->state->faults_in_force; left; left &= left - 1) {
        int forced = apply(&machine->state->faults[__builtin_ctzll(left)], symbol, moment);
        result = result ? result : forced;
    }
    errno = saved_errno;
    return result;
}

void fault_end(struct machine *machine, int index) {
    struct fault *fault = &machine->state->faults[index];
    fault->generation++;
    syscall(SYS_futex, &fault->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    machine->state->faults_in_force &= ~(1ULL << index);
}
