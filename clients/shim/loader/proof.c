#include "proof.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "driver.h"
#include "link/log.h"
#include "park/slots.h"
#include "symbols.h"
#include "versions.h"

#define RESOLVER "cuGetProcAddress"
#define CURE "Take that file out of LD_PRELOAD if it is there, or else report: gpuquota doctor --json"

/* The oldest release that has each resolver. A driver refuses a version that is above its own. */
#define V1_SINCE 11030
#define V2_SINCE 12000

static const char *const allocators[] = {
    "cuMemAlloc",      "cuMemAllocPitch",         "cuMemAllocManaged",
    "cuMemAllocAsync", "cuMemAllocFromPoolAsync", "cuMemCreate",
};
#define ALLOCATOR_COUNT (sizeof allocators / sizeof *allocators)

static _Atomic bool failed;

bool proof_fails(const char *format, ...) {
    if (atomic_exchange(&failed, true))
        return false;
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    log_say("this program gets no GPU, as its limit would not hold: %s", cause);
    return false;
}

static const char *file_of(const void *function) {
    struct loaded_file file;
    return !symbol_file(function, &file) ? "no file" : *file.path ? file.path : "the program itself";
}

/* A function that the driver lacks is no way round. */
static bool is_ours(const char *way, const char *name, const void *function) {
    return !function || driver_is_hook(slots_target_of(function)) ||
           proof_fails("%s gives a %s that is in %s, not in gpuquota's shim. " CURE, way, name,
                       file_of(function));
}

bool proof_allows(const char *name, int version, const void *function) {
    for (size_t i = 0; i < ALLOCATOR_COUNT; i++)
        if (strcmp(name, allocators[i]) == 0 && !driver_is_hook(function))
            return proof_fails("it asks for %s of CUDA %d.%d, and %s has a version of that which the shim "
                               "does not know. Upgrade gpuquota",
                               name, version / 1000, version % 1000 / 10, file_of(function));
    return true;
}

/* What dlsym gives a program that opens the driver. */
static void *by_handle(const char *name) {
    void *library = dlopen(DRIVER_STEM ".1", RTLD_LAZY | RTLD_NOLOAD);
    void *function = library ? dlsym(library, name) : NULL;
    if (library)
        dlclose(library);
    dlerror();
    return function;
}

/* A tracer, or a program's own stub, may come first in a link and call the driver by one of the other
 * ways. So only a driver's own function is a fault there. */
static bool link_is_ours(const char *symbol) {
    driver_follow(driver_global(symbol));
    void *function = driver_global(symbol);
    return !driver_is_in_a_driver(function) || is_ours("a link by name", symbol, function);
}

bool proof_of_symbols(void) {
    int saved_errno = errno;
    for (size_t i = 0; i < ALLOCATOR_COUNT && !failed; i++) {
        char symbol[SYMBOL_BYTES];
        versions_symbol(symbol, allocators[i], VERSIONS_KNOWN, CU_GET_PROC_ADDRESS_DEFAULT);
        if (is_ours("dlsym", symbol, by_handle(symbol)))
            link_is_ours(symbol);
    }
    errno = saved_errno;
    return !failed;
}

/* `since` says which of the two `resolver` is. */
static void *ask(void *resolver, int since, const char *name, int version, cuuint64_t flags) {
    void *function = NULL;
    CUdriverProcAddressQueryResult status;
    CUresult (*v1)(const char *, void **, int, cuuint64_t) = resolver;
    CUresult (*v2)(const char *, void **, int, cuuint64_t, CUdriverProcAddressQueryResult *) = resolver;
    CUresult result = since == V1_SINCE ? v1(name, &function, version, flags)
                                        : v2(name, &function, version, flags, &status);
    return result == CUDA_SUCCESS ? function : NULL;
}

static void check_answers(const char *way, void *resolver, int since) {
    for (size_t i = 0; resolver && i < ALLOCATOR_COUNT; i++) {
        const char *name = allocators[i];
        is_ours(way, name, ask(resolver, since, name, since, CU_GET_PROC_ADDRESS_DEFAULT));
        is_ours(way, name, ask(resolver, since, name, since, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM));
    }
}

static void check_resolver(const char *symbol, int since) {
    void *resolver = by_handle(symbol);
    check_answers(symbol, resolver, since);
    /* NVIDIA's runtime uses the resolver that the resolver gives. */
    void *fetched = resolver ? ask(resolver, since, RESOLVER, since, CU_GET_PROC_ADDRESS_DEFAULT) : NULL;
    if (fetched != resolver)
        check_answers("the resolver's " RESOLVER, fetched, since);
}

bool proof_of_every_way(void) {
    int saved_errno = errno;
    if (proof_of_symbols()) {
        check_resolver(RESOLVER "_v2", V2_SINCE);
        check_resolver(RESOLVER, V1_SINCE);
    }
    errno = saved_errno;
    return !failed;
}
