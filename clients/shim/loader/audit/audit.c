/* The LD_AUDIT module. It lets the dynamic linker search as it always does. When the search arrives at a
 * file that is NVIDIA's driver or NVML, under any name, the linker gets a front library (front/front.c)
 * instead, and that file is kept as the front's dependency. Where there is no driver, nothing changes.
 *
 * That file may be a thin loader, which opens the driver proper under the same SONAME. It gets what it asks
 * for: a front would lead its calls back to itself.
 *
 * It binds no symbols and watches no calls. */
#include <link.h>

#include "bare.h"
#include "lazy.h"
#include "library_file.h"
#include "object.h"
#include "restart.h"
#include "storage.h"
#include "valgrind.h"

#define EXPORTED __attribute__((visibility("default")))
#define MODULE_NAME "libgpuquota-audit.so"
#define REFUSAL "/refusal/libcuda.so.1" /* has the driver's name, and is none */
#define FIRST_VERSION_WITH_FAST_CALLS 2 /* glibc 2.35, and the older builds that were given its mends */

/* With no libc in common, a program talks to the module by asking dlopen for this. */
#define ASK_TO_STOP "gpuquota-audit-stop"
#define ALWAYS_LOADED "libc.so.6"

/* Every process has these two, so they are not read. */
#define LIBC_TLS_BYTES 160
#define LINKER_STEM "ld-linux"

static struct library {
    const char *soname;
    const char *stem; /* for a library that has no SONAME */
    const char *front;
    const char *shim;
    const char *real; /* the front's name for the real library */
} const libraries[] = {
    {"libcuda.so.1", "libcuda.so", "front/libcuda.so.1", "libgpuquota-cuda.so", "gpuquota-real-cuda"},
    {"libnvidia-ml.so.1", "libnvidia-ml.so", "front/libnvidia-ml.so.1", "libgpuquota-nvml.so",
     "gpuquota-real-nvml"},
};
#define LIBRARY_COUNT (sizeof libraries / sizeof *libraries)

static char real_paths[LIBRARY_COUNT][PATH_MAX];
static size_t real_bytes[LIBRARY_COUNT];
static char own_folder[PATH_MAX];
static bool started, stopped, calls_are_watched;

/* An object's cookie is its link_map, whose address leaves the low bits free. Bit i says that the object
 * is the real library i, or was loaded by it. */
#define PARTS ((uintptr_t)(1 << LIBRARY_COUNT) - 1)
_Static_assert(PARTS < _Alignof(struct link_map), "a cookie has no room for a bit of each library");

/* Of the object that is being searched for. */
#define UNREAD ((size_t)-1)
static uintptr_t next_parts;
static const struct library *next_front; /* if it is one */
static size_t next_tls_bytes = UNREAD;   /* if it is the file that was just looked at */

static char *own_file(const char *name) {
    static char path[PATH_MAX];
    join(path, own_folder, PATH_MAX, name);
    return path;
}

/* The other libraries lie beside this one, wherever the folder is mounted. */
static void read_modules(const char *list) {
    while (*list) {
        const char *end = list, *name = list;
        for (; *end && *end != ':'; end++)
            name = *end == '/' ? end + 1 : name;
        if (after(name, MODULE_NAME) == end)
            join(own_folder, list, (size_t)(name - list), "");
        else if (end != list)
            calls_are_watched = true; /* it may be a tracer */
        list = *end ? end + 1 : end;
    }
}

__attribute__((constructor)) static void begin(int count, char **arguments, char **environment) {
    (void)count;
    restart_prepare(arguments, environment);
    const char *option = valgrind_missing_option(arguments);
    if (option)
        restart_with_option(option);
    bool may_mount = true;
    for (; *environment; environment++) {
        may_mount &= !same(*environment, "GPUQUOTA_APPTAINER=0");
        if (!after(*environment, "LD_"))
            continue;
        /* Tools copy the libraries that ldd lists, and ldd runs none of their code. */
        stopped |= after(*environment, "LD_TRACE_LOADED_OBJECTS=") != NULL;
        calls_are_watched |= after(*environment, "LD_PROFILE=") != NULL;
        if (after(*environment, "LD_AUDIT="))
            read_modules(after(*environment, "LD_AUDIT="));
    }
    const char *program = base_name(restart_started_path());
    if (may_mount && !stopped && *own_folder && (same(program, "apptainer") || same(program, "singularity")))
        restart_through(own_file("apptainer.sh"));
}

/* The linker expands $ORIGIN in a path that was given to dlopen only after it has asked here. */
static const char *expand_origin(const char *name, const struct link_map *caller) {
    static char path[PATH_MAX];
    const char *rest = after(name, "$ORIGIN/") ? after(name, "$ORIGIN/") : after(name, "${ORIGIN}/");
    if (!rest)
        return name;
    const char *origin = *caller->l_name ? caller->l_name : bare_own_program(path);
    return join(path, origin, (size_t)(base_name(origin) - origin), rest) ? path : name;
}

/* The linker would go on to report that the driver is missing, which misleads. */
static void check_installed(const char *name) {
    static bool said;
    static char message[PATH_MAX];
    struct library_file file;
    if (said || read_library_file(own_file(name), &file))
        return;
    said = true;
    if (join(message, "gpuquota: this program gets no GPU: gpuquota's shim cannot be loaded (", PATH_MAX,
             own_file(name)) &&
        join(message, message, PATH_MAX, " is missing or damaged). Install the package again\n"))
        bare_say(message);
}

/* A sanitizer or a tracer that wraps dlopen hides who asks. Then size tells a loader's driver from a second
 * copy of the driver. */
static bool is_inner(size_t index, const struct library_file *file, const struct link_map *caller) {
    return next_parts & 1u << index ||
           (real_bytes[index] && file->bytes > real_bytes[index] && object_exports(caller, "dlopen"));
}

static const char *front_for(const char *path, const struct link_map *caller) {
    struct library_file file;
    if (same(base_name(path), ALWAYS_LOADED) || ends_with(path, REFUSAL) || !read_library_file(path, &file))
        return NULL;
    for (size_t i = 0; i < LIBRARY_COUNT; i++) {
        const struct library *library = &libraries[i];
        if (*file.soname ? !same(file.soname, library->soname) : !after(base_name(path), library->stem))
            continue;
        if (is_inner(i, &file, caller))
            return NULL;
        /* A program may open a front by the path that the linker reported for it. */
        if (!same(path, own_file(library->front))) {
            join(real_paths[i], "", 0, path);
            real_bytes[i] = file.bytes;
        }
        check_installed(library->front);
        check_installed(library->shim);
        next_front = library;
        return own_file(library->front);
    }
    next_tls_bytes = file.tls_bytes;
    return NULL;
}

static const char *answer_to_own_name(const char *name) {
    if (same(name, ASK_TO_STOP)) {
        stopped = true;
        return ALWAYS_LOADED;
    }
    for (size_t i = 0; i < LIBRARY_COUNT; i++) {
        if (same(name, libraries[i].shim))
            return own_file(name);
        if (same(name, libraries[i].real)) {
            next_parts |= 1u << i;
            return real_paths[i];
        }
    }
    return NULL;
}

/* The linker records a front under the path that its search had arrived at. A debugger would read the real
 * library's symbols from there, and plant their breakpoints in whatever lies beyond the front. */
static struct renamed {
    struct link_map *front;
    struct object_name found; /* so that dlopen by that path still gives the front */
} renamed[LIBRARY_COUNT];

static void give_own_path(struct link_map *front, const struct library *library) {
    static char paths[LIBRARY_COUNT][PATH_MAX];
    struct renamed *slot = &renamed[library - libraries];
    struct object_record *record = object_record(front);
    if (slot->front || !record)
        return;
    slot->front = front;
    slot->found = (struct object_name){front->l_name, record->names->next, true};
    record->names->next = &slot->found;
    front->l_name = join(paths[library - libraries], own_folder, PATH_MAX, library->front);
}

static size_t tls_bytes_of(const struct link_map *map) {
    struct library_file file;
    if (next_tls_bytes != UNREAD)
        return next_tls_bytes;
    const char *name = base_name(map->l_name);
    if (same(name, ALWAYS_LOADED))
        return LIBC_TLS_BYTES;
    bool may_have_some = name != map->l_name && !after(name, LINKER_STEM);
    return may_have_some && read_library_file(map->l_name, &file) ? file.tls_bytes : 0;
}

EXPORTED unsigned la_version(unsigned version) {
    if (!*own_folder) {
        bare_say("gpuquota: this program is NOT capped: LD_AUDIT must name " MODULE_NAME " by its path\n");
        stopped = true;
    }
    if (version < FIRST_VERSION_WITH_FAST_CALLS && !calls_are_watched)
        lazy_begin();
    if (valgrind_is_running())
        valgrind_suppress(own_file("valgrind.supp"));
    /* Every version has the calls that are used here, so agree to the linker's. */
    return version;
}

EXPORTED unsigned la_objopen(struct link_map *map, Lmid_t namespace, uintptr_t *cookie) {
    (void)namespace;
    *cookie |= next_parts;
    next_parts = 0;
    if (next_front)
        give_own_path(map, next_front);
    next_front = NULL;
    lazy_bind_as_usual(map);
    if (!started)
        restart_if_short(storage_needed(map, tls_bytes_of(map)));
    next_tls_bytes = UNREAD;
    return 0;
}

/* The linker goes on to free the path. */
EXPORTED unsigned la_objclose(uintptr_t *cookie) {
    for (struct renamed *slot = renamed; slot < &renamed[LIBRARY_COUNT]; slot++) {
        if (slot->front && (uintptr_t)slot->front == (*cookie & ~PARTS)) {
            slot->front->l_name = (char *)slot->found.text;
            slot->front = NULL;
        }
    }
    return 0;
}

EXPORTED void la_activity(uintptr_t *cookie, unsigned state) {
    (void)cookie;
    if (state == LA_ACT_CONSISTENT) {
        started = true;
        lazy_end_batch();
    }
}

EXPORTED char *la_objsearch(const char *name, uintptr_t *cookie, unsigned stage) {
    const char *answer = NULL;
    const struct link_map *caller = (const void *)(*cookie & ~PARTS);
    /* At a later stage the cookie may be that of whoever has the search path. */
    if (stage == LA_SER_ORIG)
        next_parts = *cookie & PARTS;
    next_front = NULL;
    next_tls_bytes = UNREAD;
    if (stage == LA_SER_ORIG && base_name(name) == name)
        answer = answer_to_own_name(name); /* any other bare name comes back with each folder tried */
    else if (!stopped)
        answer = front_for(stage == LA_SER_ORIG ? expand_origin(name, caller) : name, caller);
    return (char *)(answer ? answer : name);
}
