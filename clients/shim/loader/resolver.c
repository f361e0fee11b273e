/* The driver's two resolvers. The driver alone knows which of its functions a name, a version and flags
 * stand for, so it is asked first, and its answer is swapped by address. These hooks are found the same
 * way, so a resolver that was fetched from a resolver is hooked too. */
#include "driver.h"

HOOK(cuGetProcAddress, const char *name, void **function, int version, cuuint64_t flags) {
    CUresult result = REAL(cuGetProcAddress)(name, function, version, flags);
    if (result == CUDA_SUCCESS && function)
        *function = driver_hook_for(*function);
    return result;
}

HOOK(cuGetProcAddress_v2, const char *name, void **function, int version, cuuint64_t flags,
     CUdriverProcAddressQueryResult *status) {
    CUresult result = REAL(cuGetProcAddress_v2)(name, function, version, flags, status);
    if (result == CUDA_SUCCESS && function)
        *function = driver_hook_for(*function);
    return result;
}
