/* Joins the hooks of driver.h to the real library. */
#include "driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "symbols.h"

typedef const struct driver_entry *const *slot;
extern const struct driver_entry *const __start_driver_entries[] __attribute__((visibility("hidden")));
extern const struct driver_entry *const __stop_driver_entries[] __attribute__((visibility("hidden")));

static driver_result absent(void) {
    return DRIVER_ABSENT;
}
void (*const driver_absent)(void) = (void (*)(void))absent;

static void *real_of(const struct driver_entry *entry) {
    void *real;
    memcpy(&real, entry->real, sizeof real);
    return real;
}

void *driver_hook_for(void *function) {
    for (slot at = __start_driver_entries; function && at < __stop_driver_entries; at++)
        if ((*at)->hook && real_of(*at) == function)
            return (*at)->hook;
    return function;
}

static void find_real_functions(void *library) {
    for (slot at = __start_driver_entries; at < __stop_driver_entries; at++) {
        void *real = dlsym(library, (*at)->name);
        memcpy((*at)->real, &real, sizeof real);
    }
    dlerror(); /* an absent function is no error of the program's */
}

static int publish_hooks(void) {
    int first_error = 0;
    for (slot at = __start_driver_entries; at < __stop_driver_entries; at++) {
        const struct driver_entry *entry = *at;
        if (entry->hook && !real_of(entry)) {
            symbol_redirect(entry->hook, entry->name, NULL);
        } else if (entry->hook) {
            int error = symbol_redirect(real_of(entry), entry->name, entry->hook);
            first_error = first_error ? first_error : error;
        }
    }
    return first_error;
}

int gpuquota_attach(const char *name) {
    static void *attached;
    static int outcome;
    int saved_errno = errno;
    /* Bound now, so that the library's calls to itself never come to the hooks. */
    void *library = dlopen(name, RTLD_NOW | RTLD_NODELETE);
    if (library && !attached) {
        attached = library;
        find_real_functions(library);
        outcome = publish_hooks();
    }
    errno = saved_errno;
    return !library ? ENOENT : library == attached ? outcome : EBUSY;
}
