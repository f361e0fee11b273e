/* A handler of our own would not do: those that the program registers later run before it. */
#include "park/leaving.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <stdint.h>

#include "core/chore.h"

enum { MAX_FRAMES = 256, MAX_FUNCTION_BYTES = 1 << 16 };

bool python_is_finalizing(void) {
    void *function = dlsym(RTLD_DEFAULT, "Py_IsFinalizing") ?: dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
    dlerror(); /* their absence is no error of the program's */
    return function && ((int (*)(void))function)();
}

static bool is_in_function(const char *name, void *const *frames, int count) {
    uintptr_t start = (uintptr_t)dlsym(RTLD_DEFAULT, name);
    dlerror();
    for (int index = 0; start && index < count; index++) {
        Dl_info found;
        /* A call that never returns may be its function's last instruction. dladdr is slow in a large
         * library. */
        char *call = (char *)frames[index] - 1;
        if ((uintptr_t)call - start < MAX_FUNCTION_BYTES && dladdr(call, &found) &&
            (uintptr_t)found.dli_saddr == start)
            return true;
    }
    return false;
}

/* Python says that it is finalizing only after its own exit handlers. */
static bool is_called_by_an_ending(void) {
    void *frames[MAX_FRAMES];
    int count = backtrace(frames, MAX_FRAMES);
    return is_in_function("exit", frames, count) || is_in_function("Py_FinalizeEx", frames, count);
}

bool leaving_has_begun(void) {
    static _Atomic bool has_begun; /* an exit handler may have another thread tidy up */
    if (!has_begun && (chores_stopped() || python_is_finalizing() || is_called_by_an_ending()))
        has_begun = true;
    return has_begun;
}
