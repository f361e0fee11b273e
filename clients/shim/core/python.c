#include "core/python.h"

#include <stddef.h>
#include <unistd.h>

#include "core/capture.h"
#include "core/chore.h"
#include "core/work.h"
#include "link/interpreter.h"
#include "link/log.h"
#include "link/settings.h"
#include "pressure_py.h"
#include "spill/pytorch.h"

#define INSTALLED_MODULE "gpuquota.clients.pressure"
#define CARRIED_MODULE "_gpuquota_pressure"

static void *carried_module(const struct python *api) {
    return python_carried_module(api, CARRIED_MODULE, pressure_py);
}

static bool call(const struct python *api, void *module, const char *function) {
    return python_is_true(api, module ? api->PyObject_CallMethod(module, function, NULL) : NULL);
}

static bool uses_several_gpus(void) {
    unsigned used = 0;
    for (CUdevice device = 0; device < gpus_count(); device++) {
        struct gpu *gpu = gpu_if_open(device);
        used += gpu && gpu->contexts;
    }
    return used > 1;
}

/* PyTorch holds its allocator's lock while each free waits for the GPU. Communication that has been posted
 * there may be waiting for work that the program can launch only after it has allocated. */
static bool may_drop_cache(const struct python *api, bool explains) {
    int lock = api->PyGILState_Ensure(); /* which also keeps Python from changing the environment */
    void *module = python_loaded_module(api, "torch") ? carried_module(api) : NULL;
    bool has_cache = call(api, module, "has_cache");
    bool keeps = has_cache &&
                 (uses_several_gpus() || settings_ranked(environ) || call(api, module, "is_rank")) &&
                 !call(api, module, "has_asked");
    api->PyGILState_Release(lock);
    if (keeps && explains)
        log_once("this job is asked to give memory back, but keeps PyTorch's cache: in a rank or on several "
                 "GPUs,\n"
                 "          dropping it from another thread can deadlock NCCL. Call torch.cuda.empty_cache() "
                 "between steps,\n"
                 "          or take that risk with: gpuquota.on_pressure(torch.cuda.empty_cache)");
    return has_cache && !keeps;
}

bool python_drop_cache(bool explains) {
    struct python api;
    if (pytorch_is_waiting() || !python_find(&api))
        return true;
    if (!may_drop_cache(&api, explains))
        return !capture_underway();
    /* With no lock in hand, so that the program goes on meanwhile, and the frees find little to wait for. */
    if (!work_wait_elsewhere(NULL))
        return false;
    if (chores_stopped() || !api.Py_IsInitialized())
        return true;
    int lock = api.PyGILState_Ensure();
    /* Only with the interpreter's lock in hand, which a thread that begins a capture may be holding. */
    bool allowed = capture_hold_off();
    if (allowed) {
        call(&api, carried_module(&api), "drop_cache");
        capture_allow();
    }
    api.PyGILState_Release(lock);
    return allowed;
}

bool python_run_callbacks(void) {
    struct python api;
    if (!python_find(&api))
        return false;
    int lock = api.PyGILState_Ensure();
    bool any = call(&api, python_loaded_module(&api, INSTALLED_MODULE), "run_callbacks");
    api.PyGILState_Release(lock);
    return any;
}
