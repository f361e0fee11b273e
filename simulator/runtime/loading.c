/* Finding the driver and its functions. */
#include "runtime.h"

#include <dlfcn.h>
#include <pthread.h>

static PFN_cuGetProcAddress_v12000 get_proc_address;
static cudaError_t init_result;

static void load(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    PFN_cuGetProcAddress_v12000 exported = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
    void *resolver = NULL;
    /* Like NVIDIA's runtime, use the resolver that the resolver gives. */
    if (exported && exported("cuGetProcAddress", &resolver, 12000, 0, NULL) == CUDA_SUCCESS)
        get_proc_address = resolver;
}

void *resolve(void *_Atomic *slot, const char *name, int version) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    void *function = atomic_load(slot);
    if (function)
        return function;
    pthread_once(&once, load);
    if (!get_proc_address || get_proc_address(name, &function, version, 0, NULL) != CUDA_SUCCESS)
        return NULL;
    atomic_store(slot, function);
    return function;
}

static void initialise(void) {
    int version = 0;
    cudaDriverGetVersion(&version);
    init_result = version < RUNTIME_VERSION ? cudaErrorInsufficientDriver : DRIVER(cuInit, 2000, 0);
}

cudaError_t need_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialise);
    return init_result;
}

cudaError_t cudaDriverGetVersion(int *version) {
    if (!version)
        return remember(cudaErrorInvalidValue);
    if (DRIVER(cuDriverGetVersion, 2020, version) != cudaSuccess)
        *version = 0; /* the documented answer where there is no driver */
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    if (!version)
        return remember(cudaErrorInvalidValue);
    *version = RUNTIME_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    return WITH_DRIVER((cudaError_t)get_proc_address(name, function, (int)version, flags,
                                                     (CUdriverProcAddressQueryResult *)status));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, function, RUNTIME_VERSION, flags, status);
}
