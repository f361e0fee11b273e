/* A handler of our own would not do: those that the program registers later run before it. */
#include "park/leaving.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <string.h>

#include "core/chore.h"

enum { MAX_FRAMES = 256 };

static bool python_is_finalizing(void) {
    void *function = dlsym(RTLD_DEFAULT, "Py_IsFinalizing") ?: dlsym(RTLD_DEFAULT, "_Py_IsFinalizing");
    dlerror(); /* their absence is no error of the program's */
    return function && ((int (*)(void))function)();
}

/* Python says that it is finalizing only after its own exit handlers. */
static bool is_called_by_an_ending(void) {
    void *frames[MAX_FRAMES];
    for (int index = backtrace(frames, MAX_FRAMES) - 1; index >= 0; index--) {
        Dl_info found;
        /* A call that never returns may be its function's last instruction. */
        if (dladdr((char *)frames[index] - 1, &found) && found.dli_sname &&
            (strcmp(found.dli_sname, "exit") == 0 || strcmp(found.dli_sname, "Py_FinalizeEx") == 0))
            return true;
    }
    return false;
}

bool leaving_has_begun(void) {
    static _Atomic bool has_begun; /* an exit handler may have another thread tidy up */
    if (!has_begun && (chores_stopped() || python_is_finalizing() || is_called_by_an_ending()))
        has_begun = true;
    return has_begun;
}
