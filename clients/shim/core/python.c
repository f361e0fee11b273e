/* The shim does not link Python: it looks for these functions of the stable ABI in the process. */
#include "core/python.h"

#include <dlfcn.h>
#include <stddef.h>
#include <unistd.h>

#include "core/capture.h"
#include "core/chore.h"
#include "core/work.h"
#include "link/log.h"
#include "link/settings.h"
#include "pressure_py.h"

#define INSTALLED_MODULE "gpuquota.clients.pressure"
#define CARRIED_MODULE "_gpuquota_pressure"

enum { PY_FILE_INPUT = 257 };

struct api {
    int (*Py_IsInitialized)(void);
    int (*PyGILState_Ensure)(void);
    void (*PyGILState_Release)(int);
    void *(*PyImport_GetModuleDict)(void);
    void *(*PyDict_GetItemString)(void *, const char *);
    void *(*Py_CompileString)(const char *, const char *, int);
    void *(*PyImport_ExecCodeModule)(const char *, void *);
    void *(*PyObject_CallMethod)(void *, const char *, const char *, ...);
    int (*PyObject_IsTrue)(void *);
    void (*Py_DecRef)(void *);
    void (*PyErr_Clear)(void);
};

#define FIND(name) (api->name = (__typeof__(api->name))dlsym(RTLD_DEFAULT, #name))

static bool find_python(struct api *api) {
    return FIND(Py_IsInitialized) && FIND(PyGILState_Ensure) && FIND(PyGILState_Release) &&
           FIND(PyImport_GetModuleDict) && FIND(PyDict_GetItemString) && FIND(Py_CompileString) &&
           FIND(PyImport_ExecCodeModule) && FIND(PyObject_CallMethod) && FIND(PyObject_IsTrue) &&
           FIND(Py_DecRef) && FIND(PyErr_Clear) && api->Py_IsInitialized();
}

static void *loaded_module(const struct api *api, const char *name) {
    return api->PyDict_GetItemString(api->PyImport_GetModuleDict(), name);
}

/* This Python need not have the package, so the shim carries the module's source. Borrowed, or NULL. */
static void *carried_module(const struct api *api) {
    if (!loaded_module(api, CARRIED_MODULE)) {
        void *code = api->Py_CompileString(pressure_py, "<gpuquota>", PY_FILE_INPUT);
        api->Py_DecRef(code ? api->PyImport_ExecCodeModule(CARRIED_MODULE, code) : NULL);
        api->Py_DecRef(code);
        api->PyErr_Clear();
    }
    return loaded_module(api, CARRIED_MODULE);
}

static bool call(const struct api *api, void *module, const char *function) {
    void *result = module ? api->PyObject_CallMethod(module, function, NULL) : NULL;
    bool is_true = result && api->PyObject_IsTrue(result) == 1;
    api->Py_DecRef(result);
    api->PyErr_Clear();
    return is_true;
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
static bool may_drop_cache(const struct api *api) {
    int lock = api->PyGILState_Ensure(); /* which also keeps Python from changing the environment */
    void *module = loaded_module(api, "torch") ? carried_module(api) : NULL;
    bool has_cache = call(api, module, "has_cache");
    bool keeps = has_cache &&
                 (uses_several_gpus() || settings_ranked(environ) || call(api, module, "is_rank")) &&
                 !call(api, module, "has_asked");
    api->PyGILState_Release(lock);
    if (keeps)
        log_once("this job is asked to give memory back, but keeps PyTorch's cache: in a rank or on several "
                 "GPUs,\n"
                 "          dropping it from another thread can deadlock NCCL. Call torch.cuda.empty_cache() "
                 "between steps,\n"
                 "          or take that risk with: gpuquota.on_pressure(torch.cuda.empty_cache)");
    return has_cache && !keeps;
}

bool python_drop_cache(void) {
    struct api api;
    if (!find_python(&api))
        return true;
    if (!may_drop_cache(&api))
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
    struct api api;
    if (!find_python(&api))
        return false;
    int lock = api.PyGILState_Ensure();
    bool any = call(&api, loaded_module(&api, INSTALLED_MODULE), "run_callbacks");
    api.PyGILState_Release(lock);
    return any;
}
