/* Wraps a buffer in a DLPack capsule. Loaded by ctypes.PyDLL, so it is entered with the GIL held.
 *
 * This is C because a consumer calls the deleter from any thread, while an exception is on its way up,
 * and after the interpreter has gone. A ctypes callback survives neither of the last two.
 */
#include <stdint.h>
#include <stdlib.h>

/* From Python's stable ABI, so that one build serves every interpreter and needs none of its headers. */
typedef struct PyObject PyObject;
PyObject *PyCapsule_New(void *pointer, const char *name, void (*destructor)(PyObject *));
void *PyCapsule_GetPointer(PyObject *capsule, const char *name);
int PyCapsule_IsValid(PyObject *capsule, const char *name);
PyObject *PyErr_NoMemory(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
int Py_IsInitialized(void);
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);

enum { DEVICE_CUDA = 2, TYPE_UNSIGNED = 1 };

struct tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct legacy {
    struct tensor tensor;
    void *manager;
    void (*deleter)(void *self);
};

struct versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(void *self);
    uint64_t flags;
    struct tensor tensor;
};

struct export {
    union { /* first, since its address is all that the deleter is given */
        struct legacy legacy;
        struct versioned versioned;
    };
    int64_t length, stride;
    PyObject *owner;
};

static const char *const CAPSULE_NAMES[] = {"dltensor", "dltensor_versioned"};

static void delete_export(void *self) {
    struct export *export = self;
    if (Py_IsInitialized()) {
        int state = PyGILState_Ensure();
        Py_DecRef(export->owner);
        PyGILState_Release(state);
    }
    free(export);
}

/* A consumer renames the capsule, and calls the deleter itself. */
static void delete_if_unused(PyObject *capsule) {
    for (int i = 0; i < 2; i++)
        if (PyCapsule_IsValid(capsule, CAPSULE_NAMES[i]))
            delete_export(PyCapsule_GetPointer(capsule, CAPSULE_NAMES[i]));
}

/* A vector of `length` bytes at `data`, which holds a reference to `owner` for as long as it lives. */
PyObject *gpuquota_dlpack(PyObject *owner, void *data, int64_t length, int device, int versioned) {
    struct export *export = malloc(sizeof *export);
    if (!export)
        return PyErr_NoMemory();
    export->length = length;
    export->stride = 1;
    export->owner = owner;
    struct tensor tensor = {
        .data = data,
        .device_type = DEVICE_CUDA,
        .device_id = device,
        .ndim = 1,
        .type_code = TYPE_UNSIGNED,
        .type_bits = 8,
        .type_lanes = 1,
        .shape = &export->length,
        .strides = &export->stride,
    };
    if (versioned)
        export->versioned = (struct versioned){.major = 1, .deleter = delete_export, .tensor = tensor};
    else
        export->legacy = (struct legacy){.deleter = delete_export, .tensor = tensor};

    PyObject *capsule = PyCapsule_New(export, CAPSULE_NAMES[versioned != 0], delete_if_unused);
    if (capsule)
        Py_IncRef(owner);
    else
        free(export);
    return capsule;
}
