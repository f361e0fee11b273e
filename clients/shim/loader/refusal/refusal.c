/* Takes the driver's place in a Python whose limit cannot be put in force. The program runs on, and if it
 * ever tries the GPU it finds none and its user is told why. Nothing works without cuInit. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../driver.h"

#define SECOND_RESOLVER_SINCE 12000

static char message[2048];

EXPORTED int gpuquota_set_refusal(const char *text) {
    return snprintf(message, sizeof message, "%s\n", text);
}

EXPORTED CUresult gpuquota_refuse(void) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    int saved_errno = errno;
    if (!atomic_flag_test_and_set(&said))
        while (write(STDERR_FILENO, message, strlen(message)) < 0 && errno == EINTR) {
        }
    errno = saved_errno;
    return CUDA_ERROR_NO_DEVICE;
}

HOOK(cuInit, unsigned flags) {
    (void)flags;
    return gpuquota_refuse();
}

/* The CUDA runtime starts with these, and gives up before cuInit if they fail. */

HOOK(cuDriverGetVersion, int *version) {
    if (!DRIVER_HAS(cuDriverGetVersion))
        return gpuquota_refuse();
    CUresult result = REAL(cuDriverGetVersion)(version);
    driver_follow_global();
    return result;
}

/* By name too, since a loader's resolver may answer with the functions of its inner driver. */
static CUresult swap(CUresult result, const char *name, void **function, int version) {
    driver_follow_global();
    if (result != CUDA_SUCCESS || !name || !function || !*function)
        return result;
    if (strcmp(name, "cuGetProcAddress") == 0 && version >= SECOND_RESOLVER_SINCE)
        name = "cuGetProcAddress_v2";
    void *hook = driver_hook_named(name);
    *function = hook ? hook : driver_hook_for(*function);
    return result;
}

HOOK(cuGetProcAddress, const char *name, void **function, int version, cuuint64_t flags) {
    if (!DRIVER_HAS(cuGetProcAddress))
        return gpuquota_refuse();
    return swap(REAL(cuGetProcAddress)(name, function, version, flags), name, function, version);
}

HOOK(cuGetProcAddress_v2, const char *name, void **function, int version, cuuint64_t flags,
     CUdriverProcAddressQueryResult *status) {
    if (!DRIVER_HAS(cuGetProcAddress_v2))
        return gpuquota_refuse();
    return swap(REAL(cuGetProcAddress_v2)(name, function, version, flags, status), name, function, version);
}
