/* The shim does not link Python: it looks for these functions of the stable ABI in the process. */
#include "link/python_view.h"

#include <dlfcn.h>
#include <stdlib.h>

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

enum { PY_FILE_INPUT = 257 };

struct api {
    int (*Py_IsInitialized)(void);
    int (*Py_AddPendingCall)(int (*)(void *), void *);
    void *(*PyGILState_GetThisThreadState)(void);
    int (*PyGILState_Ensure)(void);
    void (*PyGILState_Release)(int);
    void *(*Py_CompileString)(const char *, const char *, int);
    void *(*PyImport_ExecCodeModule)(const char *, void *);
    void *(*PyObject_CallMethod)(void *, const char *, const char *, ...);
    int (*PyObject_IsTrue)(void *);
    void (*Py_DecRef)(void *);
    void (*PyErr_Clear)(void);
};

#define FIND(name) (api->name = (__typeof__(api->name))dlsym(RTLD_DEFAULT, #name))

static bool find_python(struct api *api) {
    bool found = FIND(Py_IsInitialized) && FIND(Py_AddPendingCall) && FIND(PyGILState_GetThisThreadState) &&
                 FIND(PyGILState_Ensure) && FIND(PyGILState_Release) && FIND(Py_CompileString) &&
                 FIND(PyImport_ExecCodeModule) && FIND(PyObject_CallMethod) && FIND(PyObject_IsTrue) &&
                 FIND(Py_DecRef) && FIND(PyErr_Clear);
    dlerror();
    return found && api->Py_IsInitialized();
}

/* With the interpreter's lock, down to the public functions. */

static void *load_source(const struct api *api) {
    void *code = api->Py_CompileString(source, "<gpuquota>", PY_FILE_INPUT);
    void *module = code ? api->PyImport_ExecCodeModule("_gpuquota_view", code) : NULL;
    api->Py_DecRef(code);
    api->PyErr_Clear();
    return module;
}

static bool is_true(const struct api *api, void *result) {
    bool truth = result && api->PyObject_IsTrue(result) == 1;
    api->Py_DecRef(result);
    api->PyErr_Clear();
    return truth;
}

static void follow_variables(const struct api *api, void *module) {
    static const char *const names[] = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GPUQUOTA_JOB_GPUS"};
    for (size_t index = 0; module && index < sizeof names / sizeof *names; index++)
        if (getenv(names[index]))
            is_true(api, api->PyObject_CallMethod(module, "follow", "ss", names[index], getenv(names[index])));
}

static int update(void *unused) {
    (void)unused;
    struct api api;
    if (find_python(&api)) {
        void *module = load_source(&api);
        follow_variables(&api, module);
        api.Py_DecRef(module);
    }
    return 0;
}

/* Within cuInit, a thread that has the interpreter's lock may be waiting for this one. */
void python_view_update_soon(void) {
    struct api api;
    if (find_python(&api))
        api.Py_AddPendingCall(update, NULL);
}

void python_view_before_nvml(void) {
    struct api api;
    if (!find_python(&api) || !api.PyGILState_GetThisThreadState())
        return;
    int lock = api.PyGILState_Ensure();
    void *module = load_source(&api);
    if (module && is_true(&api, api.PyObject_CallMethod(module, "torchs_list", NULL))) {
        api.PyGILState_Release(lock); /* other threads run on while the job waits for room */
        enum placement outcome = placing_settle();
        lock = api.PyGILState_Ensure();
        if (outcome == PLACED)
            follow_variables(&api, module);
        if (outcome != LEFT_AS_IT_WAS && outcome != TRANSLATED)
            is_true(&api, api.PyObject_CallMethod(module, "recount", "i", outcome == PLACED));
    }
    api.Py_DecRef(module);
    api.PyGILState_Release(lock);
}
