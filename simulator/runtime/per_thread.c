/* What a program built with `--default-stream per-thread` calls: stream 0 means the thread's own. */
#include "runtime.h"

#define PER_THREAD(name, parameters, ...)                                                                    \
    cudaError_t name##_ptsz parameters {                                                                     \
        stream = stream ?: cudaStreamPerThread;                                                              \
        return name(__VA_ARGS__);                                                                            \
    }

PER_THREAD(cudaMallocAsync, (void **pointer, size_t size, cudaStream_t stream), pointer, size, stream)
PER_THREAD(cudaMallocFromPoolAsync, (void **pointer, size_t size, cudaMemPool_t pool, cudaStream_t stream),
           pointer, size, pool, stream)
PER_THREAD(cudaFreeAsync, (void *pointer, cudaStream_t stream), pointer, stream)
PER_THREAD(cudaMemcpyAsync,
           (void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream), to, from,
           size, kind, stream)
PER_THREAD(cudaMemsetAsync, (void *pointer, int value, size_t size, cudaStream_t stream), pointer, value,
           size, stream)
PER_THREAD(cudaStreamQuery, (cudaStream_t stream), stream)
PER_THREAD(cudaStreamSynchronize, (cudaStream_t stream), stream)
PER_THREAD(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags), stream, event,
           flags)
PER_THREAD(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), event, stream)
PER_THREAD(cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t callback, void *data), stream, callback,
           data)
PER_THREAD(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode), stream, mode)
PER_THREAD(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), stream, graph)
PER_THREAD(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *status), stream, status)
PER_THREAD(cudaGraphLaunch, (cudaGraphExec_t executable, cudaStream_t stream), executable, stream)

cudaError_t cudaMemcpy_ptds(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, size, kind, cudaStreamPerThread)
               ?: cudaStreamSynchronize(cudaStreamPerThread);
}

cudaError_t cudaMemset_ptds(void *pointer, int value, size_t size) {
    return cudaMemsetAsync(pointer, value, size, cudaStreamPerThread);
}
