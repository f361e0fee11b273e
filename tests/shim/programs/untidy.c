/* Is denied while nobody reads its stderr, and frees in an exit handler that runs after the shim's. */
#include <cuda.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static CUcontext context;
static CUdeviceptr blocks[2];

static void free_late(void) {
    for (int index = 0; index < 2; index++) {
        CUresult result = cuMemFree(blocks[index]);
        if (result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED)
            _exit(2);
    }
    cuDevicePrimaryCtxRelease(0);
    puts("freed late");
}

int main(void) {
    atexit(free_late);
    int ends[2];
    if (pipe(ends) || close(ends[0]) || dup2(ends[1], STDERR_FILENO) < 0)
        return 1;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuMemAlloc(&blocks[0], 64 << 20) || cuMemAlloc(&blocks[1], 100))
        return 1;
    CUdeviceptr block;
    errno = EDOM;
    if (cuMemAlloc(&block, (size_t)2 << 30) == CUDA_ERROR_OUT_OF_MEMORY && errno == EDOM)
        puts("denied");
}
