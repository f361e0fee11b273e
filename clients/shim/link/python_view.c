#include "link/python_view.h"

#include <stdlib.h>

#include "link/interpreter.h"
#include "link/placing.h"

/* PyTorch has read the variable by the time that it calls NVML, so its list is put right in place. Any
 * numbers will do there: it only counts them. */
static const char source[] =
    "import os, sys\n"
    "def follow(name, value):\n"
    "    os.environ[name] = value\n"
    "def torchs_list():\n"
    "    frame = sys._getframe()\n"
    "    while frame and frame.f_code.co_name != '_device_count_nvml':\n"
    "        frame = frame.f_back\n"
    "    return frame and frame.f_locals['visible_devices']\n"
    "def recount(has_gpus):\n"
    "    found = torchs_list()\n"
    "    count = os.environ['CUDA_VISIBLE_DEVICES'].count(',') + 1 if has_gpus else 0\n"
    "    found[:] = range(count) if isinstance(found[0], int) else found[:count]\n";

/* With the interpreter's lock, down to the public functions. */

static void *load_source(const struct python *api) {
    return python_carried_module(api, "_gpuquota_view", source);
}

static void follow_variables(const struct python *api, void *module) {
    static const char *const names[] = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GPUQUOTA_JOB_GPUS"};
    for (size_t index = 0; module && index < sizeof names / sizeof *names; index++)
        if (getenv(names[index]))
            python_is_true(api, api->PyObject_CallMethod(module, "follow", "ss", names[index], getenv(names[index])));
}

static int update(void *unused) {
    (void)unused;
    struct python api;
    if (python_find(&api))
        follow_variables(&api, load_source(&api));
    return 0;
}

/* Within cuInit, a thread that has the interpreter's lock may be waiting for this one. */
void python_view_update_soon(void) {
    struct python api;
    if (python_find(&api))
        api.Py_AddPendingCall(update, NULL);
}

void python_view_before_nvml(void) {
    struct python api;
    if (!python_find(&api) || !api.PyGILState_GetThisThreadState())
        return;
    int lock = api.PyGILState_Ensure();
    void *module = load_source(&api);
    if (module && python_is_true(&api, api.PyObject_CallMethod(module, "torchs_list", NULL))) {
        api.PyGILState_Release(lock); /* other threads run on while the job waits for room */
        enum placement outcome = placing_settle();
        lock = api.PyGILState_Ensure();
        bool was_interrupted = python_hold_signals(&api);
        if (outcome == PLACED)
            follow_variables(&api, module);
        if (outcome != LEFT_AS_IT_WAS && outcome != TRANSLATED)
            python_is_true(&api, api.PyObject_CallMethod(module, "recount", "i", outcome == PLACED));
        if (was_interrupted)
            python_raise_held(&api);
    }
    api.PyGILState_Release(lock);
}
