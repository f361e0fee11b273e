/* A program that needs 10 GiB, on a machine with two cards of 8 GiB. It knows nothing of gpuquota.
 *
 *     cc examples/spill.c -o spill -I /usr/local/cuda/include -l:libcuda.so.1
 *     ./spill                                                  # out of memory
 *     gpuquota run --limit max --spill peer:8GiB -- ./spill    # or host:8GiB
 *
 * An argument gives another size, in MiB. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCK_MIB = 64, WORDS = (BLOCK_MIB << 20) / sizeof(uint64_t) };

static void check(CUresult result, const char *what) {
    const char *cause = "unknown error";
    if (result == CUDA_SUCCESS)
        return;
    cuGetErrorString(result, &cause);
    fprintf(stderr, "%s: %s\n", what, cause);
    exit(1);
}

/* No two words of the whole run are the same. */
static uint64_t pattern(size_t block, size_t word) {
    return (block * WORDS + word + 1) * UINT64_C(0x9E3779B97F4A7C15);
}

int main(int argc, char **argv) {
    size_t count = (argc > 1 ? strtoul(argv[1], NULL, 10) : 10240) / BLOCK_MIB;
    CUdeviceptr *blocks = calloc(count, sizeof *blocks);
    static uint64_t words[WORDS];
    CUdevice device;
    CUcontext context;
    check(blocks ? cuInit(0) : CUDA_ERROR_OUT_OF_MEMORY, "starting");
    check(cuDeviceGet(&device, 0), "finding a GPU");
    check(cuDevicePrimaryCtxRetain(&context, device), "making a context");
    check(cuCtxSetCurrent(context), "making it current");

    for (size_t block = 0; block < count; block++)
        check(cuMemAlloc(&blocks[block], sizeof words), "allocating");
    for (size_t block = 0; block < count; block++) {
        for (size_t word = 0; word < WORDS; word++)
            words[word] = pattern(block, word);
        check(cuMemcpyHtoD(blocks[block], words, sizeof words), "writing");
    }
    size_t wrong = 0;
    for (size_t block = 0; block < count; block++) {
        check(cuMemcpyDtoH(words, blocks[block], sizeof words), "reading");
        for (size_t word = 0; word < WORDS; word++)
            wrong += words[word] != pattern(block, word);
        check(cuMemFree(blocks[block]), "freeing");
    }
    printf("%zu MiB written and read back, %zu words wrong\n", count * BLOCK_MIB, wrong);
    free(blocks);
    return wrong != 0;
}
