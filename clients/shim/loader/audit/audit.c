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
#include "exports.h"
#include "library_file.h"
#include "restart.h"

#define EXPORTED __attribute__((visibility("default")))
#define MODULE_NAME "libgpuquota-audit.so"
#define REFUSAL "/refusal/libcuda.so.1" /* has the driver's name, and is none */

/* With no libc in common, a program talks to the module by asking dlopen for this. */
#define ASK_TO_STOP "gpuquota-audit-stop"
#define ALWAYS_LOADED "libc.so.6"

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
static bool started, stopped;

/* An object's cookie is its link_map, whose address leaves the low bits free. Bit i says that the object
 * is the real library i, or was loaded by it. */
#define PARTS ((uintptr_t)(1 << LIBRARY_COUNT) - 1)
_Static_assert(PARTS < _Alignof(struct link_map), "a cookie has no room for a bit of each library");
static uintptr_t next_parts; /* of the object that is being searched for */

static char *own_file(const char *name) {
    static char path[PATH_MAX];
    join(path, own_folder, PATH_MAX, name);
    return path;
}

/* The other libraries lie beside this one, wherever the folder is mounted. */
__attribute__((constructor)) static void begin(int count, char **arguments, char **environment) {
    (void)count;
    restart_prepare(arguments, environment);
    for (; *environment; environment++) {
        const char *entry = after(*environment, "LD_AUDIT=");
        for (const char *at = entry; at && *at; at++) {
            const char *rest = after(at, "/" MODULE_NAME);
            if (*at == ':')
                entry = at + 1;
            else if (rest && (*rest == ':' || !*rest))
                join(own_folder, entry, (size_t)(at + 1 - entry), "");
        }
    }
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
    if (ends_with(path, REFUSAL) || !read_library_file(path, &file))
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
        return own_file(library->front);
    }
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

EXPORTED unsigned la_version(unsigned version) {
    /* Every version has the calls that are used here, so agree to the linker's. */
    return *own_folder ? version : 0;
}

EXPORTED unsigned la_objopen(struct link_map *map, Lmid_t namespace, uintptr_t *cookie) {
    (void)namespace;
    *cookie |= next_parts;
    next_parts = 0;
    struct library_file file;
    if (!started && base_name(map->l_name) != map->l_name && read_library_file(map->l_name, &file))
        restart_if_short(file.tls_bytes);
    return 0;
}

EXPORTED void la_activity(uintptr_t *cookie, unsigned state) {
    (void)cookie;
    started |= state == LA_ACT_CONSISTENT;
}

EXPORTED char *la_objsearch(const char *name, uintptr_t *cookie, unsigned stage) {
    const char *answer = NULL;
    const struct link_map *caller = (const void *)(*cookie & ~PARTS);
    /* At a later stage the cookie may be that of whoever has the search path. */
    if (stage == LA_SER_ORIG)
        next_parts = *cookie & PARTS;
    if (stage == LA_SER_ORIG && base_name(name) == name)
        answer = answer_to_own_name(name); /* any other bare name comes back with each folder tried */
    else if (!stopped)
        answer = front_for(stage == LA_SER_ORIG ? expand_origin(name, caller) : name, caller);
    return (char *)(answer ? answer : name);
}
