/* NVML's functions that work before nvmlInit, in the thin loader. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "loader.h"

const int not_initialised = NVML_ERROR_UNINITIALIZED;

OPENING(nvmlReturn_t, nvmlInit, void) {
    return INNER(nvmlInit)();
}

OPENING(nvmlReturn_t, nvmlInit_v2, void) {
    return INNER(nvmlInit_v2)();
}

OPENING(nvmlReturn_t, nvmlInitWithFlags, unsigned flags) {
    return INNER(nvmlInitWithFlags)(flags);
}

OPENING(const char *, nvmlErrorString, nvmlReturn_t result) {
    return INNER(nvmlErrorString)(result);
}
