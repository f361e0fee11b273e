/* The kernel tells a sleeping thread's stack pointer, and a caller has an address of the driver's code near
 * it. So do the driver's own threads, and stacks that still hold the remains of an earlier call. */
#include "park/sleepers.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "loader/driver.h"

DRIVER_FUNCTION(cuCheckpointProcessGetRestoreThreadId);

enum { STACK_WORDS = 64, MOST_KNOWN = 256 };

struct sleeper {
    long thread;
    uintptr_t stack, code;
};

static struct sleeper known[MOST_KNOWN];
static unsigned known_count;
static int restore_thread;

static bool read_about(long thread, const char *file, char *text, size_t size) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%ld/%s", thread, file);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

bool sleepers_can_be_seen(void) {
    return access("/proc/thread-self/syscall", R_OK) == 0 && access("/proc/thread-self/mem", R_OK) == 0;
}

/* Those in which an idle program waits for its next request are left out. */
static bool may_wait_for_a_lock(long number) {
#ifdef SYS_poll
    if (number == SYS_poll)
        return true;
#endif
    return number == SYS_futex || number == SYS_ioctl || number == SYS_ppoll || number == SYS_nanosleep ||
           number == SYS_clock_nanosleep || number == SYS_restart_syscall;
}

static bool sleeps_in_driver(int memory, struct sleeper *sleeper) {
    char text[256];
    long number;
    uintptr_t words[STACK_WORDS];
    if (!read_about(sleeper->thread, "syscall", text, sizeof text) ||
        sscanf(text, "%ld %*s %*s %*s %*s %*s %*s %" SCNxPTR " %" SCNxPTR, &number, &sleeper->stack,
               &sleeper->code) != 3 ||
        !may_wait_for_a_lock(number))
        return false;
    ssize_t bytes = pread(memory, words, sizeof words, (off_t)sleeper->stack);
    bool found = driver_runs_at((void *)sleeper->code);
    for (ssize_t index = 0; !found && index < bytes / (ssize_t)sizeof *words; index++)
        found = driver_runs_at((void *)words[index]);
    return found;
}

/* The driver names its threads cuda-EvtHandlr, cuda00001400006 and so on. A program's have its own name. */
static bool is_the_programs(long thread) {
    char name[32], main_name[32];
    read_about(thread, "comm", name, sizeof name);
    read_about(getpid(), "comm", main_name, sizeof main_name);
    bool is_drivers = strncmp(name, "cuda-", 5) == 0 || strncmp(name, "cuda0", 5) == 0;
    return thread != restore_thread &&
           (strcmp(name, main_name) == 0 || !(is_drivers || strncmp(name, "gpuquota-", 9) == 0));
}

/* Until `visit` returns true. */
static bool each_sleeper(bool (*visit)(const struct sleeper *)) {
    int memory = open("/proc/thread-self/mem", O_RDONLY | O_CLOEXEC);
    DIR *threads = memory < 0 ? NULL : opendir("/proc/self/task");
    bool is_over = false;
    for (struct dirent *entry; threads && !is_over && (entry = readdir(threads));) {
        struct sleeper sleeper = {.thread = atol(entry->d_name)};
        is_over = sleeper.thread && sleeps_in_driver(memory, &sleeper) && visit(&sleeper);
    }
    if (threads)
        closedir(threads);
    if (memory >= 0)
        close(memory);
    return is_over;
}

static bool remember(const struct sleeper *sleeper) {
    known[known_count++] = *sleeper;
    return known_count == MOST_KNOWN;
}

void sleepers_take_stock(void) {
    known_count = 0;
    REAL(cuCheckpointProcessGetRestoreThreadId)(getpid(), &restore_thread);
    each_sleeper(remember);
}

static bool is_new(const struct sleeper *sleeper) {
    for (unsigned index = 0; index < known_count; index++)
        if (memcmp(&known[index], sleeper, sizeof *sleeper) == 0)
            return false;
    return is_the_programs(sleeper->thread);
}

bool sleepers_exist(void) {
    return each_sleeper(is_new);
}
