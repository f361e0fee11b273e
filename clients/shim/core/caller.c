#include "core/caller.h"

#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_FRAMES = 24 }; /* the shim's and the CUDA runtime's come first */

enum owner { OTHER, SHIM, RUNTIME, PYTORCH };

struct stack {
    int count;
    void *frames[MAX_FRAMES];
    enum owner owners[MAX_FRAMES];
};

/* A child that was forked while we held the linker's lock would hang in its first dlopen. So forks wait. */
static pthread_mutex_t looking = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) {
    pthread_mutex_lock(&looking);
}

static void unlock(void) {
    pthread_mutex_unlock(&looking);
}

__attribute__((constructor)) static void hold_forks_off(void) {
    pthread_atfork(lock, unlock, unlock);
}

/* By prefix, since wheels may add a hash to a name. */
static bool is_named(const struct dl_phdr_info *library, const char *prefix) {
    const char *slash = strrchr(library->dlpi_name, '/');
    return strncmp(slash ? slash + 1 : library->dlpi_name, prefix, strlen(prefix)) == 0;
}

static int is_pytorch(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    return is_named(library, "libc10_cuda");
}

/* Other programs look once in a tick of the clock, which is far less than PyTorch takes to load. */
bool pytorch_is_loaded(void) {
    static _Atomic bool loaded;
    static _Thread_local struct timespec looked_at;
    struct timespec now;
    if (loaded)
        return true;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    if (now.tv_nsec == looked_at.tv_nsec && now.tv_sec == looked_at.tv_sec)
        return false;
    looked_at = now;
    lock();
    bool found = dl_iterate_phdr(is_pytorch, NULL);
    unlock();
    if (found) {
        backtrace(&(void *){NULL}, 1); /* the first one opens a library, which no fork should wait for */
        loaded = true;
    }
    return found;
}

static bool holds(const struct dl_phdr_info *library, uintptr_t address) {
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && address - library->dlpi_addr - part->p_vaddr < part->p_memsz)
            return true;
    return false;
}

static int name_frames(struct dl_phdr_info *library, size_t size, void *argument) {
    struct stack *stack = argument;
    enum owner owner = is_pytorch(library, size, NULL)          ? PYTORCH
                       : is_named(library, "libcudart")         ? RUNTIME
                       : holds(library, (uintptr_t)name_frames) ? SHIM
                                                                : OTHER;
    for (int index = 0; owner != OTHER && index < stack->count; index++)
        if (holds(library, (uintptr_t)stack->frames[index]))
            stack->owners[index] = owner;
    return 0;
}

/* How many frames in a row are PyTorch's, where the stack first reaches it. */
static int depth_in_pytorch(bool through_others) {
    if (!pytorch_is_loaded())
        return 0;
    struct stack stack = {0};
    lock();
    stack.count = backtrace(stack.frames, MAX_FRAMES);
    dl_iterate_phdr(name_frames, &stack);
    unlock();
    int index = 0;
    while (index < stack.count && stack.owners[index] != SHIM) /* a sanitizer wraps backtrace */
        index++;
    while (index < stack.count && stack.owners[index] != PYTORCH &&
           (through_others || stack.owners[index] != OTHER))
        index++;
    int depth = 0;
    while (index + depth < stack.count && stack.owners[index + depth] == PYTORCH)
        depth++;
    return depth;
}

/* A program can turn the cache off at any time, and only PyTorch's C++ objects know that it has. But then the
 * allocator calls the runtime from its entry point or one helper, while the cache lies three or more deep. */
static bool finds_cache(bool through_others) {
    enum { CACHE_DEPTH = 3 };
    if (depth_in_pytorch(through_others) < CACHE_DEPTH)
        return false;
    const char *disabled = getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    return !disabled || strcmp(disabled, "1") != 0;
}

bool caller_is_pytorchs_cache(void) {
    return finds_cache(false);
}

bool caller_is_under_pytorchs_cache(void) {
    return finds_cache(true);
}
