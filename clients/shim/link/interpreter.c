#include "link/interpreter.h"

#include <dlfcn.h>
#include <stddef.h>

enum { PY_FILE_INPUT = 257 };

#define FIND(name) (api->name = (__typeof__(api->name))dlsym(RTLD_DEFAULT, #name))

bool python_find(struct python *api) {
    bool found = FIND(Py_IsInitialized) && FIND(Py_AddPendingCall) && FIND(PyGILState_GetThisThreadState) &&
                 FIND(PyGILState_Ensure) && FIND(PyGILState_Release) && FIND(PyImport_GetModuleDict) &&
                 FIND(PyDict_GetItemString) && FIND(Py_CompileString) && FIND(PyImport_ExecCodeModule) &&
                 FIND(PyObject_CallMethod) && FIND(PyObject_IsTrue) && FIND(Py_DecRef) && FIND(PyErr_Clear) &&
                 FIND(PyErr_CheckSignals) && FIND(PyErr_Fetch) && FIND(PyErr_Restore);
    dlerror(); /* their absence is no error of the program's */
    return found && api->Py_IsInitialized();
}

void *python_loaded_module(const struct python *api, const char *name) {
    return api->PyDict_GetItemString(api->PyImport_GetModuleDict(), name);
}

void *python_carried_module(const struct python *api, const char *name, const char *source) {
    if (!python_loaded_module(api, name)) {
        void *code = api->Py_CompileString(source, "<gpuquota>", PY_FILE_INPUT);
        api->Py_DecRef(code ? api->PyImport_ExecCodeModule(name, code) : NULL);
        api->Py_DecRef(code);
        api->PyErr_Clear();
    }
    return python_loaded_module(api, name);
}

/* Only the main thread runs handlers and pending calls. */
static struct {
    void (*restore)(void *, void *, void *);
    void *type, *value, *traceback;
} raised;

static int raise_again(void *unused) {
    (void)unused;
    raised.restore(raised.type, raised.value, raised.traceback);
    raised.type = NULL;
    return -1;
}

/* A pending call would run in our own Python code as well, so the exception is queued only after that. */
bool python_hold_signals(const struct python *api) {
    if (raised.type || api->PyErr_CheckSignals() == 0)
        return false;
    raised.restore = api->PyErr_Restore;
    api->PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    return true;
}

void python_raise_held(const struct python *api) {
    api->Py_AddPendingCall(raise_again, NULL);
}

bool python_is_true(const struct python *api, void *result) {
    bool is_true = result && api->PyObject_IsTrue(result) == 1;
    api->Py_DecRef(result);
    api->PyErr_Clear();
    return is_true;
}
