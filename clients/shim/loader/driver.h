/* How any file of a shim hooks the driver's functions, or only calls them.
 *
 *     HOOK(cuMemAlloc_v2, CUdeviceptr *pointer, size_t bytes) {
 *         return REAL(cuMemAlloc_v2)(pointer, bytes);
 *     }
 *
 *     DRIVER_FUNCTION(cuCtxSynchronize);                           // typed by cuda.h
 *     DRIVER_FUNCTION_AS(cuStreamSynchronize_ptsz, CUstream);      // one that cuda.h does not declare
 *
 * A name is the symbol that the driver exports, taken literally: cuda.h's renaming does not apply, so
 * each version and _ptsz form is a hook of its own. A name is hooked in one file. Any other file or
 * header that calls it declares it with DRIVER_FUNCTION. Never call a driver function by its bare name.
 *
 * Every pointer is filled in before any hook can run. Where the driver lacks the function,
 * `real_<name>` is NULL, DRIVER_HAS is false, REAL answers "not supported", and programs do not see
 * the hook.
 *
 * The library may be a thin loader that opens an inner driver, as on WSL. Where programs can reach the
 * inner one, the pointers and the hooks move there (see driver_follow). A function that starts the loader
 * must go on calling it, so it is hooked with HOOK_OUTER.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef GPUQUOTA_NVML
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
typedef nvmlReturn_t driver_result;
#define DRIVER_ABSENT NVML_ERROR_FUNCTION_NOT_FOUND
#define DRIVER_STEM "libnvidia-ml.so"
#define DRIVER_LANDMARK "nvmlDeviceGetMemoryInfo"
#else
#include <cuda.h>
typedef CUresult driver_result;
#define DRIVER_ABSENT CUDA_ERROR_NOT_SUPPORTED
#define DRIVER_STEM "libcuda.so"
#define DRIVER_LANDMARK "cuMemAlloc_v2" /* a function that every release has */
#endif

#define EXPORTED __attribute__((visibility("default")))

#define HOOK(name, ...) HOOK_AS(LAYER_ANY, #name, real_##name, hook_##name, export_##name, __VA_ARGS__)
#define HOOK_OUTER(name, ...)                                                                                \
    HOOK_AS(LAYER_OUTER, #name, real_##name, hook_##name, export_##name, __VA_ARGS__)

/* The same name in an inner driver, beside a HOOK_OUTER. It calls on through `inner_<name>`. */
#define HOOK_INNER(name, ...)                                                                                \
    static driver_result (*inner_##name)(__VA_ARGS__);                                                       \
    static driver_result inner_hook_##name(__VA_ARGS__);                                                     \
    DRIVER_REGISTER(LAYER_INNER, #name, inner_##name, inner_hook_##name, __COUNTER__);                       \
    static driver_result inner_hook_##name(__VA_ARGS__)

#define DRIVER_FUNCTION(name)                                                                                \
    _Static_assert(sizeof #name == sizeof DRIVER_TEXT(name), #name " is a macro for " DRIVER_TEXT(name));    \
    static __typeof__(name) *real_##name;                                                                    \
    DRIVER_REGISTER(LAYER_ANY, #name, real_##name, NULL, __COUNTER__)

#define DRIVER_FUNCTION_AS(name, ...)                                                                        \
    static driver_result (*real_##name)(__VA_ARGS__);                                                        \
    DRIVER_REGISTER(LAYER_ANY, #name, real_##name, NULL, __COUNTER__)

#define DRIVER_HAS(name) (real_##name != NULL)
#define REAL(name) (real_##name ? real_##name : (__typeof__(real_##name))driver_absent)

/* The rest is how the above is done. */

enum driver_layer { LAYER_ANY, LAYER_OUTER, LAYER_INNER };

struct driver_entry {
    const char *name;
    void *real; /* the address of a function pointer */
    void *hook; /* NULL for a function that is only called */
    enum driver_layer layer;
};

#define HOOK_AS(layer, text, real, hook, export, ...)                                                        \
    static driver_result (*real)(__VA_ARGS__);                                                               \
    static driver_result hook(__VA_ARGS__);                                                                  \
    extern driver_result export(__VA_ARGS__) __asm__(text) EXPORTED __attribute__((alias(#hook)));           \
    DRIVER_REGISTER(layer, text, real, hook, __COUNTER__);                                                   \
    static driver_result hook(__VA_ARGS__)

/* The section holds pointers, as compilers and sanitizers pad anything larger. */
#define DRIVER_REGISTER(layer, text, real, hook, counter) DRIVER_REGISTER_AS(layer, text, real, hook, counter)
#define DRIVER_REGISTER_AS(layer, text, real, hook, n)                                                       \
    static const struct driver_entry driver_entry_##n = {text, &real, (void *)hook, layer};                  \
    static const struct driver_entry *driver_slot_##n __attribute__((used, section("driver_entries"))) =     \
        &driver_entry_##n
#define DRIVER_TEXT(name) #name

/* Returns DRIVER_ABSENT, whatever it is called with. */
extern void (*const driver_absent)(void);

/* The hook for one of the driver's own functions, or the same address if it has none. */
void *driver_hook_for(void *function);

/* The hook of an exported name, or NULL. */
void *driver_hook_named(const char *name);

bool driver_is_hook(const void *function);

/* Has the shim call `function` for `name`, if the library does not export that name. */
void driver_adopt(const char *name, void *function);

/* Whether `address` is in the library that the shim was attached to. */
bool driver_holds(const void *address);

/* If `function`, which a program could get, lies in a second file of the library's name, that file is the
 * inner driver. From then on the shim calls it, and look-ups in it find the hooks. Calling it directly is
 * what charges a block once: a loader that looks a function up anew each time now finds the hook too. */
void driver_follow(const void *function);

/* The same for an inner driver that was opened with RTLD_GLOBAL, and so comes first in a link by name. */
void driver_follow_global(void);

/* The same, in its code. */
bool driver_runs_at(const void *address);

/* Whether another file of the library's name is loaded, as when a loader keeps its driver to itself. */
bool driver_has_twin(void);

/* The path of the inner driver that was followed, or NULL. */
const char *driver_inner_path(void);

/* What the program's global scope has for `name`, or NULL. */
void *driver_global(const char *name);

/* Whether `function` lies in a file that has the library's name. */
bool driver_is_in_a_driver(const void *function);

/* If a constructor has set this, it is called once the hooks are in place, with an address in the library. */
extern void (*driver_attached)(const void *inside);

/* Points every `real_<name>` into the library that dlopen finds for `name`, and makes look-ups there
 * find the hooks. Returns 0, or an errno value if they still find the library's own functions. */
EXPORTED int gpuquota_attach(const char *name);
