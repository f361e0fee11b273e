/* The thread's last error, and the words for each. */
#include "runtime.h"

static _Thread_local cudaError_t last_error;

cudaError_t remember(cudaError_t error) {
    if (error != cudaSuccess && error != cudaErrorNotReady)
        last_error = error;
    return error;
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) {
#define NAME(code)                                                                                           \
    if (error == code)                                                                                       \
        return #code;
#include "error_names.h"
    return "unrecognized error code";
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess:
        return "no error";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInitializationError:
        return "initialization error";
    case cudaErrorInsufficientDriver:
        return "there is no CUDA driver, or it is older than the runtime";
    case cudaErrorCallRequiresNewerDriver:
        return "the simulated driver lacks this function";
    case cudaErrorInvalidMemcpyDirection:
        return "invalid copy direction";
    case cudaErrorNoKernelImageForDevice:
        return "the simulated GPU runs no kernels: it only allocates, sets and copies memory";
    default: {
        const char *text = NULL;
        return DRIVER(cuGetErrorString, 6000, (CUresult)error, &text) == cudaSuccess && text
                   ? text
                   : cudaGetErrorName(error);
    }
    }
}
