/* The driver's two resolvers. The driver knows best which of its functions a name, a version and flags
 * stand for, so it is asked first, and its answer is swapped by address. Behind a loader the answer may be
 * an address that the shim has never seen, and then the question decides. These hooks are found the same
 * way, so a resolver that was fetched from a resolver is hooked too. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "driver.h"
#include "park/slots.h"
#include "proof.h"
#include "versions.h"

typedef CUresult resolver_v1(const char *, void **, int, cuuint64_t);
typedef CUresult resolver_v2(const char *, void **, int, cuuint64_t, CUdriverProcAddressQueryResult *);

/* One of the two resolvers is set. */
struct look_up {
    resolver_v1 *v1;
    resolver_v2 *v2;
    const char *name;
    int version;
    cuuint64_t flags;
};

static CUresult ask(const struct look_up *look_up, int version, void **function,
                    CUdriverProcAddressQueryResult *status) {
    return look_up->v2 ? look_up->v2(look_up->name, function, version, look_up->flags, status)
                       : look_up->v1(look_up->name, function, version, look_up->flags);
}

/* The name under which `function` is exported, if that is a form of `name`. */
static const char *exported_form(void *function, const char *name) {
    Dl_info found;
    size_t length = strlen(name);
    if (!dladdr(function, &found) || found.dli_saddr != function || !found.dli_sname ||
        strncmp(found.dli_sname, name, length) != 0)
        return NULL;
    const char *rest = found.dli_sname + length;
    return !*rest || strncmp(rest, "_v", 2) == 0 || strcmp(rest, "_ptsz") == 0 ? found.dli_sname : NULL;
}

/* A version that is newer than the shim may take other arguments than the hook does. */
static bool is_known_version(const struct look_up *look_up, void *function) {
    void *known = NULL;
    CUdriverProcAddressQueryResult status;
    return look_up->version <= VERSIONS_KNOWN ||
           (ask(look_up, VERSIONS_KNOWN, &known, &status) == CUDA_SUCCESS && known == function);
}

static void *hook_for_answer(const struct look_up *look_up, void *function) {
    char expected[SYMBOL_BYTES];
    versions_symbol(expected, look_up->name, look_up->version, look_up->flags);
    if (!driver_hook_named(expected))
        return driver_hook_for(function);
    driver_follow(function);
    void *hook = driver_hook_for(function);
    if (driver_is_hook(hook))
        return hook;
    const char *symbol = exported_form(function, look_up->name);
    if (!symbol && is_known_version(look_up, function))
        symbol = expected;
    if (!symbol || !(hook = driver_hook_named(symbol)))
        return function;
    driver_adopt(symbol, function);
    return hook;
}

static CUresult resolve(const struct look_up *look_up, void **function,
                        CUdriverProcAddressQueryResult *status, const void *caller) {
    static atomic_flag asked = ATOMIC_FLAG_INIT;
    CUresult result = ask(look_up, look_up->version, function, status);
    /* A loader that fills its own table this way would call a hook, which would call the loader. */
    if (result != CUDA_SUCCESS || !look_up->name || !function || !*function || driver_holds(caller))
        return result;
    if (!atomic_flag_test_and_set(&asked))
        driver_follow_global(); /* the first look-up is where a loader may open its driver */
    /* A driver that takes its functions' addresses through the linker has been given their stubs. */
    *function = hook_for_answer(look_up, (void *)slots_target_of(*function));
    if (proof_allows(look_up->name, look_up->version, *function)) {
        *function = slots_stub_for(*function);
        return CUDA_SUCCESS;
    }
    *function = NULL;
    if (status)
        *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS; /* as the driver answers for a function that it lacks */
}

/* Frameworks ask this before anything else, so a loader may open its driver here. */
HOOK_OUTER(cuDriverGetVersion, int *version) {
    static atomic_flag asked = ATOMIC_FLAG_INIT;
    CUresult result = REAL(cuDriverGetVersion)(version);
    if (!atomic_flag_test_and_set(&asked))
        driver_follow_global();
    return result;
}

HOOK_OUTER(cuGetProcAddress, const char *name, void **function, int version, cuuint64_t flags) {
    struct look_up look_up = {REAL(cuGetProcAddress), NULL, name, version, flags};
    return resolve(&look_up, function, NULL, __builtin_return_address(0));
}

HOOK_OUTER(cuGetProcAddress_v2, const char *name, void **function, int version, cuuint64_t flags,
           CUdriverProcAddressQueryResult *status) {
    struct look_up look_up = {NULL, REAL(cuGetProcAddress_v2), name, version, flags};
    return resolve(&look_up, function, status, __builtin_return_address(0));
}

HOOK_INNER(cuGetProcAddress, const char *name, void **function, int version, cuuint64_t flags) {
    struct look_up look_up = {inner_cuGetProcAddress, NULL, name, version, flags};
    return resolve(&look_up, function, NULL, __builtin_return_address(0));
}

HOOK_INNER(cuGetProcAddress_v2, const char *name, void **function, int version, cuuint64_t flags,
           CUdriverProcAddressQueryResult *status) {
    struct look_up look_up = {NULL, inner_cuGetProcAddress_v2, name, version, flags};
    return resolve(&look_up, function, status, __builtin_return_address(0));
}
