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
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef GPUQUOTA_NVML
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
typedef nvmlReturn_t driver_result;
#define DRIVER_ABSENT NVML_ERROR_FUNCTION_NOT_FOUND
#else
#include <cuda.h>
typedef CUresult driver_result;
#define DRIVER_ABSENT CUDA_ERROR_NOT_SUPPORTED
#endif

#define EXPORTED __attribute__((visibility("default")))

#define HOOK(name, ...)                                                                                      \
    static driver_result (*real_##name)(__VA_ARGS__);                                                        \
    static driver_result hook_##name(__VA_ARGS__);                                                           \
    extern driver_result export_##name(__VA_ARGS__) __asm__(#name) EXPORTED                                  \
        __attribute__((alias("hook_" #name)));                                                               \
    DRIVER_REGISTER(#name, real_##name, hook_##name, __COUNTER__);                                           \
    static driver_result hook_##name(__VA_ARGS__)

#define DRIVER_FUNCTION(name)                                                                                \
    _Static_assert(sizeof #name == sizeof DRIVER_TEXT(name), #name " is a macro for " DRIVER_TEXT(name));    \
    static __typeof__(name) *real_##name;                                                                    \
    DRIVER_REGISTER(#name, real_##name, NULL, __COUNTER__)

#define DRIVER_FUNCTION_AS(name, ...)                                                                        \
    static driver_result (*real_##name)(__VA_ARGS__);                                                        \
    DRIVER_REGISTER(#name, real_##name, NULL, __COUNTER__)

#define DRIVER_HAS(name) (real_##name != NULL)
#define REAL(name) (real_##name ? real_##name : (__typeof__(real_##name))driver_absent)

/* The rest is how the above is done. */

struct driver_entry {
    const char *name;
    void *real; /* the address of a function pointer */
    void *hook; /* NULL for a function that is only called */
};

/* The section holds pointers, as compilers and sanitizers pad anything larger. */
#define DRIVER_REGISTER(text, real, hook, counter) DRIVER_REGISTER_AS(text, real, hook, counter)
#define DRIVER_REGISTER_AS(text, real, hook, n)                                                              \
    static const struct driver_entry driver_entry_##n = {text, &real, (void *)hook};                         \
    static const struct driver_entry *driver_slot_##n __attribute__((used, section("driver_entries"))) =     \
        &driver_entry_##n
#define DRIVER_TEXT(name) #name

/* Returns DRIVER_ABSENT, whatever it is called with. */
extern void (*const driver_absent)(void);

/* The hook for one of the driver's own functions, or the same address if it has none. */
void *driver_hook_for(void *function);

/* Points every `real_<name>` into the library that dlopen finds for `name`, and makes look-ups there
 * find the hooks. Returns 0, or an errno value if they still find the library's own functions. */
EXPORTED int gpuquota_attach(const char *name);
