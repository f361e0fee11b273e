/* Streams, events and host callbacks. */
#include "runtime.h"

#include <string.h>

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return WITH_CONTEXT(DRIVER(cuStreamCreateWithPriority, 5050, stream, flags, priority));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuStreamCreate, 2000, stream, flags));
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuStreamDestroy, 4000, stream));
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    return WITH_CONTEXT(DRIVER(cuStreamGetPriority, 5050, stream, priority));
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
    return WITH_CONTEXT(DRIVER(cuStreamGetFlags, 5050, stream, flags));
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *device) {
    return WITH_CONTEXT(DRIVER(cuStreamGetDevice, 12080, stream, device));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuStreamQuery, 2000, stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuStreamSynchronize, 2000, stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuStreamWaitEvent, 3020, stream, event, flags));
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data,
                                  unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuStreamAddCallback, 5000, stream, (CUstreamCallback)callback, data, flags));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t callback, void *data) {
    return WITH_CONTEXT(DRIVER(cuLaunchHostFunc, 10000, stream, callback, data));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuEventCreate, 2000, event, flags));
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return WITH_DRIVER(DRIVER(cuEventDestroy, 4000, event));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuEventRecord, 2000, event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuEventRecordWithFlags, 11010, event, stream, flags));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return WITH_DRIVER(DRIVER(cuEventQuery, 2000, event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return WITH_DRIVER(DRIVER(cuEventSynchronize, 2000, event));
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return WITH_DRIVER(DRIVER(cuEventElapsedTime, 12080, milliseconds, start, end));
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
    return WITH_CONTEXT(DRIVER(cuIpcGetEventHandle, 4010, (CUipcEventHandle *)handle, event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) {
    CUipcEventHandle same;
    memcpy(&same, &handle, sizeof same);
    return WITH_CONTEXT(DRIVER(cuIpcOpenEventHandle, 4010, event, same));
}
