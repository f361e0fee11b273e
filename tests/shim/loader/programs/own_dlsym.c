/* For LD_PRELOAD. It wraps dlsym, as tracers and other limiters do, and gives programs the function that
 * SWAPPED names in a form that leads round the shim. The shim's own look-ups at its start are left alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

static int (*next_resolver)(const char *, void **, int, unsigned long, int *);

static int allocate(void) {
    return 0;
}

static int resolve(const char *name, void **function, int version, unsigned long flags, int *status) {
    int result = next_resolver(name, function, version, flags, status);
    if (strcmp(name, "cuMemAlloc") == 0)
        *function = allocate;
    return result;
}

void *dlsym(void *library, const char *name) {
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    void *function = next(library, name);
    Dl_info found;
    if (!function || strcmp(name, getenv("SWAPPED")) != 0 || !dladdr(function, &found) ||
        !strstr(found.dli_fname, "libgpuquota-"))
        return function;
    if (strcmp(name, "cuGetProcAddress_v2") != 0)
        return allocate;
    next_resolver = function;
    return resolve;
}
