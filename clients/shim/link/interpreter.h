/* The Python in this process, if there is one. The shim does not link it: it looks for these functions of the
 * stable ABI. */
#pragma once
#include <stdbool.h>

struct python {
    int (*Py_IsInitialized)(void);
    int (*Py_AddPendingCall)(int (*)(void *), void *);
    void *(*PyGILState_GetThisThreadState)(void);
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
    int (*PyErr_CheckSignals)(void);
    void (*PyErr_Fetch)(void **, void **, void **);
    void (*PyErr_Restore)(void *, void *, void *);
};

/* False unless one is running. */
bool python_find(struct python *api);

/* The rest need the interpreter's lock, and leave no exception set. A module is borrowed, or NULL. */

void *python_loaded_module(const struct python *api, const char *name);

/* This Python need not have the package, so the shim carries the module's source. */
void *python_carried_module(const struct python *api, const char *name, const char *source);

/* Runs the signal handlers that are due. In a call of ours they would run too, and Ctrl-C would be lost with
 * that call's exception. True if one raised: then end with python_raise_held, after the last call. */
bool python_hold_signals(const struct python *api);
void python_raise_held(const struct python *api);

/* Takes the result of a call, which may have failed. */
bool python_is_true(const struct python *api, void *result);
