/* For LD_PRELOAD. It wraps dlopen, as a sanitizer's runtime does. */
#define _GNU_SOURCE
#include <dlfcn.h>

static void *volatile last; /* so that this is no tail call, which would leave the caller in view */

void *dlopen(const char *name, int flags) {
    return last = ((void *(*)(const char *, int))dlsym(RTLD_NEXT, "dlopen"))(name, flags);
}
