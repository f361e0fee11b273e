/* Joins the hooks of driver.h to the real library.
 *
 * No lock is held around a call to the dynamic linker: a library's constructor holds the linker's own lock,
 * and may call a hook. Two threads may therefore follow at once, and they write the same values. */
#include "driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>

#include "symbols.h"

typedef const struct driver_entry *const *slot;
extern const struct driver_entry *const __start_driver_entries[] __attribute__((visibility("hidden")));
extern const struct driver_entry *const __stop_driver_entries[] __attribute__((visibility("hidden")));

static struct loaded_file outer;
static const char *_Atomic inner_path;
void (*driver_attached)(const void *inside);

static driver_result absent(void) {
    return DRIVER_ABSENT;
}
void (*const driver_absent)(void) = (void (*)(void))absent;

static void *real_of(const struct driver_entry *entry) {
    void *real;
    memcpy(&real, entry->real, sizeof real);
    return real;
}

static void set_real(const struct driver_entry *entry, void *real) {
    memcpy(entry->real, &real, sizeof real);
}

static bool is_exported_hook(const struct driver_entry *entry) {
    return entry->hook && entry->layer != LAYER_INNER;
}

void *driver_hook_for(void *function) {
    for (slot at = __start_driver_entries; function && at < __stop_driver_entries; at++)
        if (is_exported_hook(*at) && real_of(*at) == function)
            return (*at)->hook;
    return function;
}

void *driver_hook_named(const char *name) {
    for (slot at = __start_driver_entries; at < __stop_driver_entries; at++)
        if (is_exported_hook(*at) && strcmp((*at)->name, name) == 0)
            return (*at)->hook;
    return NULL;
}

bool driver_is_hook(const void *function) {
    for (slot at = __start_driver_entries; function && at < __stop_driver_entries; at++)
        if ((*at)->hook == function)
            return true;
    return false;
}

void driver_adopt(const char *name, void *function) {
    for (slot at = __start_driver_entries; at < __stop_driver_entries; at++)
        if ((*at)->layer != LAYER_INNER && !real_of(*at) && strcmp((*at)->name, name) == 0)
            set_real(*at, function);
}

bool driver_holds(const void *address) {
    return (uintptr_t)address - outer.start < outer.end - outer.start;
}

bool driver_runs_at(const void *address) {
    return (uintptr_t)address - outer.code_start < outer.code_end - outer.code_start;
}

static int is_twin(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    const char *path = file->dlpi_name;
    return strstr(path, "/" DRIVER_STEM) && strcmp(path, outer.path) != 0 &&
           !strstr(path, "/front/" DRIVER_STEM) && !strstr(path, "/refusal/" DRIVER_STEM);
}

bool driver_has_twin(void) {
    return dl_iterate_phdr(is_twin, NULL);
}

const char *driver_inner_path(void) {
    return inner_path;
}

static void find_real_functions(void *library, enum driver_layer layer) {
    for (slot at = __start_driver_entries; at < __stop_driver_entries; at++) {
        if ((*at)->layer != LAYER_ANY && (*at)->layer != layer)
            continue;
        void *real = dlsym(library, (*at)->name);
        if (real && (layer == LAYER_OUTER || !driver_is_hook(real)))
            set_real(*at, real);
    }
    dlerror(); /* an absent function is no error of the program's */
}

static int publish_hooks(void) {
    int first_error = 0;
    for (slot at = __start_driver_entries; at < __stop_driver_entries; at++) {
        const struct driver_entry *entry = *at;
        if (is_exported_hook(entry) && !real_of(entry)) {
            symbol_redirect(entry->hook, entry->name, NULL);
        } else if (is_exported_hook(entry)) {
            int error = symbol_redirect((void *)outer.start, entry->name, entry->hook);
            if (error == ENOENT) /* one of its dependencies has the name */
                error = symbol_redirect(real_of(entry), entry->name, entry->hook);
            first_error = first_error ? first_error : error;
        }
    }
    return first_error;
}

static bool find_driver(const void *function, struct loaded_file *file) {
    if (!function || !symbol_file(function, file))
        return false;
    const char *slash = strrchr(file->path, '/');
    const char *name = file->soname ? file->soname : slash ? slash + 1 : file->path;
    return strncmp(name, DRIVER_STEM, strlen(DRIVER_STEM)) == 0;
}

bool driver_is_in_a_driver(const void *function) {
    struct loaded_file file;
    return find_driver(function, &file) && !driver_is_hook(function);
}

void driver_follow(const void *function) {
    struct loaded_file file;
    if (inner_path || driver_holds(function) || driver_is_hook(function) || !find_driver(function, &file))
        return;
    int saved_errno = errno;
    void *library = dlopen(file.path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    if (library) {
        find_real_functions(library, LAYER_INNER);
        /* If a table cannot be changed, the proof at cuInit finds the way that is left open. */
        for (slot at = __start_driver_entries; at < __stop_driver_entries; at++)
            if ((*at)->hook && (*at)->layer != LAYER_OUTER && real_of(*at))
                symbol_redirect(function, (*at)->name, (*at)->hook);
        inner_path = file.path;
    }
    errno = saved_errno;
}

void *driver_global(const char *name) {
    /* RTLD_DEFAULT would search the shim itself first. */
    void *function = dlsym(dlopen(NULL, RTLD_LAZY), name);
    dlerror();
    return function;
}

void driver_follow_global(void) {
    int saved_errno = errno;
    driver_follow(driver_global(DRIVER_LANDMARK));
    errno = saved_errno;
}

static int attach(void *library) {
    struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0 || !symbol_file(map->l_ld, &outer))
        return EFAULT;
    void *landmark = dlsym(library, DRIVER_LANDMARK);
    find_real_functions(library, LAYER_OUTER);
    int error = publish_hooks();
    driver_follow(landmark);
    driver_follow_global();
    if (driver_attached)
        driver_attached((void *)outer.start);
    return error;
}

int gpuquota_attach(const char *name) {
    static void *attached;
    static int outcome;
    int saved_errno = errno;
    /* Bound now, so that the library's calls to itself never come to the hooks. */
    void *library = dlopen(name, RTLD_NOW | RTLD_NODELETE);
    if (library && !attached) {
        attached = library;
        outcome = attach(library);
    }
    errno = saved_errno;
    return !library ? ENOENT : library == attached ? outcome : EBUSY;
}
