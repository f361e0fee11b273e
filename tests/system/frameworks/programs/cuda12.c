/* Uses what differs between CUDA 12's runtime and CUDA 13's: the properties' layout, and an older form. */
#include <cuda_runtime_api.h>
#include <stdio.h>

int main(void) {
    struct cudaDeviceProp card;
    int version;
    void *block;
    if (cudaRuntimeGetVersion(&version) || cudaGetDeviceProperties(&card, 0) ||
        cudaMallocManaged(&block, 4096, cudaMemAttachGlobal))
        return 1;
    printf("runtime %d, total %zu, capability %d.%d, %d multiprocessors, bus %d, %zu shared, pools %d\n",
           version, card.totalGlobalMem, card.major, card.minor, card.multiProcessorCount, card.pciBusID,
           card.sharedMemPerBlockOptin, card.memoryPoolsSupported);
    printf("prefetched: %s, to no device: %s\n", cudaGetErrorName(cudaMemPrefetchAsync(block, 4096, 0, NULL)),
           cudaGetErrorName(cudaMemPrefetchAsync(block, 4096, 7, NULL)));
    printf("past the limit: %s\n", cudaGetErrorName(cudaMalloc(&block, card.totalGlobalMem)));
    return 0;
}
