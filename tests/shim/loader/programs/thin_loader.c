/* A thin loader that shares no code with the simulator's, and is linked with no -Bsymbolic.
 * functions.h lists FUNCTION(symbol, name, version, flags). THIN_INNER is the driver's path, and THIN holds
 * one word of each row:
 *
 *   opens:     at_load  at_init (its resolver gives its own exports until then)  at_first_call
 *   with:      local  global  deepbind  namespace
 *   calls:     dlsym_once  dlsym_each_time  inner_resolver  own_resolver
 *   hands out: exports  inner_addresses  private_addresses  newer_allocator
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define NOT_INITIALIZED 3
#define NEWEST_VERSION 99000
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h
#define ARGUMENTS a, b, c, d, e, f, g, h

typedef int any_function(PARAMETERS);
typedef int resolver(const char *, void **, int, unsigned long, int *);
resolver cuGetProcAddress_v2;

static void *inner;

static bool is(const char *word) {
    return strstr(getenv("THIN"), word);
}

static void open_inner(void) {
    int flags = RTLD_LAZY | (is("global") ? RTLD_GLOBAL : 0) | (is("deepbind") ? RTLD_DEEPBIND : 0);
    if (!inner && is("namespace"))
        inner = dlmopen(LM_ID_NEWLM, getenv("THIN_INNER"), flags);
    else if (!inner)
        inner = dlopen(getenv("THIN_INNER"), flags);
}

__attribute__((constructor)) static void load(void) {
    if (is("at_load"))
        open_inner();
}

static bool has_inner(void) {
    if (is("at_first_call"))
        open_inner();
    return inner;
}

static any_function *find(void **kept, const char *symbol, const char *name, int version, int flags) {
    if (is("own_resolver"))
        cuGetProcAddress_v2(name, kept, version, flags, NULL);
    else if (is("inner_resolver"))
        ((resolver *)dlsym(inner, "cuGetProcAddress_v2"))(name, kept, version, flags, NULL);
    else if (!*kept || is("dlsym_each_time"))
        *kept = dlsym(inner, symbol);
    return *kept;
}

#define FUNCTION(symbol, name, version, flags)                                                               \
    static int private_##symbol(PARAMETERS) {                                                                \
        static void *kept;                                                                                   \
        return has_inner() ? find(&kept, #symbol, name, version, flags)(ARGUMENTS) : NOT_INITIALIZED;        \
    }                                                                                                        \
    int symbol(PARAMETERS) {                                                                                 \
        return private_##symbol(ARGUMENTS);                                                                  \
    }
#include "functions.h"
#undef FUNCTION

int cuInit(unsigned flags) {
    open_inner();
    return ((int (*)(unsigned))dlsym(inner, "cuInit"))(flags);
}

int cuGetProcAddress(const char *name, void **function, int version, unsigned long flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}

static int private_resolver(const char *name, void **function, int version, unsigned long flags, int *status);

#define FUNCTION(symbol, name, version, flags) {name, version, flags, symbol, private_##symbol},
static const struct row {
    const char *name;
    int version;
    unsigned long flags;
    void *exported, *private;
} rows[] = {
#include "functions.h"
    {"cuInit", 2000, 0, cuInit, cuInit},
    {"cuGetProcAddress", 11030, 0, cuGetProcAddress, cuGetProcAddress},
    {"cuGetProcAddress", 12000, 0, cuGetProcAddress_v2, private_resolver},
    {0}};

static int allocate_v3(PARAMETERS) {
    return private_cuMemAlloc_v2(ARGUMENTS);
}

static int private_resolver(const char *name, void **function, int version, unsigned long flags,
                            int *status) {
    if (has_inner() && is("inner_addresses"))
        return ((resolver *)dlsym(inner, "cuGetProcAddress_v2"))(name, function, version, flags, status);
    *function = NULL;
    for (const struct row *row = rows; row->name; row++)
        if (strcmp(row->name, name) == 0 && row->version <= version && (!row->flags || row->flags == flags))
            *function = is("exports") || !inner ? row->exported : row->private;
    if (is("newer_allocator") && strcmp(name, "cuMemAlloc") == 0 && version == NEWEST_VERSION)
        *function = allocate_v3;
    if (status)
        *status = !*function;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    return private_resolver(name, function, version, flags, status);
}
