/* The driver's functions that work before cuInit, in the thin loader. */
#include <cuda.h>

#include "loader.h"

#undef cuGetProcAddress

const int not_initialised = CUDA_ERROR_NOT_INITIALIZED;

OPENING(CUresult, cuInit, unsigned flags) {
    return INNER(cuInit)(flags);
}

OPENING(CUresult, cuDriverGetVersion, int *version) {
    return INNER(cuDriverGetVersion)(version);
}

OPENING(CUresult, cuGetErrorName, CUresult error, const char **text) {
    return INNER(cuGetErrorName)(error, text);
}

OPENING(CUresult, cuGetErrorString, CUresult error, const char **text) {
    return INNER(cuGetErrorString)(error, text);
}

#ifdef HAS_RESOLVERS
static CUresult hand_out(CUresult result, void **function) {
    struct machine *machine = machine_of_environment();
    if (result != CUDA_SUCCESS || !*function || !machine)
        return result;
    if (machine_switch(machine, SWITCH_LOADER_RESOLVER) == LOADER_RESOLVER_LOADER)
        *function = exported_stub(*function);
    else if (machine_switch(machine, SWITCH_LOADER_RESOLVER) == LOADER_RESOLVER_UNNAMED)
        *function = unnamed_stub(*function);
    return result;
}

OPENING(CUresult, cuGetProcAddress, const char *name, void **function, int version, cuuint64_t flags) {
    return hand_out(INNER(cuGetProcAddress)(name, function, version, flags), function);
}

OPENING(CUresult, cuGetProcAddress_v2, const char *name, void **function, int version, cuuint64_t flags,
        CUdriverProcAddressQueryResult *status) {
    return hand_out(INNER(cuGetProcAddress_v2)(name, function, version, flags, status), function);
}
#endif
