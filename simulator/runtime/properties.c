/* cudaGetDeviceProperties, from the driver's attributes. */
#include "runtime.h"

#include <string.h>

#if RUNTIME_VERSION < 13000
#include "properties12.h"
#define PROPERTIES properties12
#define GET_PROPERTIES cudaGetDeviceProperties_v2
#else
#define PROPERTIES cudaDeviceProp
#define GET_PROPERTIES cudaGetDeviceProperties
#endif

/* 0 for an attribute that the driver does not know. */
static int attribute_of(int device, CUdevice_attribute attribute) {
    int value;
    return DRIVER(cuDeviceGetAttribute, 2000, &value, attribute, device) == cudaSuccess ? value : 0;
}

static cudaError_t read_properties(struct PROPERTIES *properties, int device) {
    memset(properties, 0, sizeof *properties);
#define READ(field, attribute) properties->field = attribute_of(device, CU_DEVICE_ATTRIBUTE_##attribute)
    READ(major, COMPUTE_CAPABILITY_MAJOR);
    READ(minor, COMPUTE_CAPABILITY_MINOR);
    READ(multiProcessorCount, MULTIPROCESSOR_COUNT);
    READ(warpSize, WARP_SIZE);
    READ(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
    READ(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
    READ(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR);
    READ(maxThreadsDim[0], MAX_BLOCK_DIM_X);
    READ(maxThreadsDim[1], MAX_BLOCK_DIM_Y);
    READ(maxThreadsDim[2], MAX_BLOCK_DIM_Z);
    READ(maxGridSize[0], MAX_GRID_DIM_X);
    READ(maxGridSize[1], MAX_GRID_DIM_Y);
    READ(maxGridSize[2], MAX_GRID_DIM_Z);
    READ(regsPerBlock, MAX_REGISTERS_PER_BLOCK);
    READ(regsPerMultiprocessor, MAX_REGISTERS_PER_MULTIPROCESSOR);
    READ(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
    READ(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    READ(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    READ(totalConstMem, TOTAL_CONSTANT_MEMORY);
    READ(l2CacheSize, L2_CACHE_SIZE);
    READ(memoryBusWidth, GLOBAL_MEMORY_BUS_WIDTH);
    READ(memPitch, MAX_PITCH);
    READ(textureAlignment, TEXTURE_ALIGNMENT);
    READ(texturePitchAlignment, TEXTURE_PITCH_ALIGNMENT);
    READ(pciDomainID, PCI_DOMAIN_ID);
    READ(pciBusID, PCI_BUS_ID);
    READ(pciDeviceID, PCI_DEVICE_ID);
    READ(integrated, INTEGRATED);
    READ(isMultiGpuBoard, MULTI_GPU_BOARD);
    READ(ECCEnabled, ECC_ENABLED);
    READ(concurrentKernels, CONCURRENT_KERNELS);
    READ(asyncEngineCount, ASYNC_ENGINE_COUNT);
    READ(streamPrioritiesSupported, STREAM_PRIORITIES_SUPPORTED);
    READ(unifiedAddressing, UNIFIED_ADDRESSING);
    READ(canMapHostMemory, CAN_MAP_HOST_MEMORY);
    READ(hostRegisterSupported, HOST_REGISTER_SUPPORTED);
    READ(managedMemory, MANAGED_MEMORY);
    READ(concurrentManagedAccess, CONCURRENT_MANAGED_ACCESS);
    READ(memoryPoolsSupported, MEMORY_POOLS_SUPPORTED);
    READ(memoryPoolSupportedHandleTypes, MEMPOOL_SUPPORTED_HANDLE_TYPES);
    READ(ipcEventSupported, IPC_EVENT_SUPPORTED);
#if RUNTIME_VERSION < 13000
    READ(clockRate, CLOCK_RATE);
    READ(memoryClockRate, MEMORY_CLOCK_RATE);
    READ(deviceOverlap, GPU_OVERLAP);
#endif
    return DRIVER(cuDeviceGetName, 2000, properties->name, sizeof properties->name, device) ?:
        DRIVER(cuDeviceGetUuid, 11040, &properties->uuid, device) ?:
        DRIVER(cuDeviceTotalMem, 3020, &properties->totalGlobalMem, device);
}

cudaError_t GET_PROPERTIES(struct PROPERTIES *properties, int device) {
    return WITH_DRIVER(properties ? check_device(device) ?: read_properties(properties, device)
                                  : cudaErrorInvalidValue);
}
