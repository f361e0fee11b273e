/* churn ROUNDS: threads allocate, share, write, read back and free, for ever if ROUNDS is negative.
 * hold BYTES:   takes that much and waits.
 * crowd COUNT:  that many processes each hold 2 MiB. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition)                                                                                      \
    if (!(condition)) {                                                                                      \
        fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                              \
        exit(1);                                                                                             \
    }

enum { THREADS = 3 };
static CUcontext context;
static long rounds;

static void open_context(void) {
    MUST(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
}

static void *churn(void *argument) {
    unsigned seed = (size_t)argument;
    CUstream stream;
    MUST(!cuCtxSetCurrent(context) && !cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    for (long round = 0; round != rounds; round++) {
        MUST(round != 20 || write(1, ".", 1) == 1);
        int kind = rand_r(&seed) % 4, written = rand_r(&seed), read = 0;
        size_t size = kind == 0 ? 4 + written % 100000 : (1 + written % 16) << 20;
        CUdeviceptr block;
        CUresult result = kind == 3 ? cuMemAllocAsync(&block, size, stream) : cuMemAlloc(&block, size);
        if (result == CUDA_ERROR_OUT_OF_MEMORY)
            continue;
        MUST(!result);
        CUipcMemHandle handle;
        MUST(!cuMemsetD32Async(block, written, 1, stream));
        MUST(kind != 2 || !cuIpcGetMemHandle(&handle, block));
        MUST(!cuMemcpyDtoHAsync(&read, block, sizeof read, stream) && read == written);
        MUST(kind == 3 ? !cuMemFreeAsync(block, stream) && !cuStreamSynchronize(stream) : !cuMemFree(block));
        MUST(cuMemAlloc(&block, size) || !cuMemFree(block));
    }
    MUST(!cuStreamDestroy(stream));
    return NULL;
}

static void hold(size_t size) {
    CUdeviceptr block;
    open_context();
    MUST(!cuMemAlloc(&block, size));
    pause();
}

int main(int count, char **arguments) {
    MUST(count == 3);
    rounds = atol(arguments[2]);
    if (!strcmp(arguments[1], "hold"))
        hold(rounds);
    if (!strcmp(arguments[1], "crowd")) {
        while (--rounds && fork()) {
        }
        hold(2 << 20);
    }
    open_context();
    pthread_t threads[THREADS];
    for (size_t at = 0; at < THREADS; at++)
        MUST(!pthread_create(&threads[at], NULL, churn, (void *)(at + 1)));
    for (size_t at = 0; at < THREADS; at++)
        pthread_join(threads[at], NULL);
    MUST(!cuDevicePrimaryCtxRelease(0));
}
