/* Devices, their properties, and the primary context that the runtime keeps on each. */
#include "runtime.h"

#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#define MAX_DEVICES 64

static struct {
    _Atomic(CUcontext) context; /* kept after a reset, since other threads still have it current */
    atomic_bool retained;
} primaries[MAX_DEVICES];
static pthread_mutex_t primaries_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int chosen_device;

static cudaError_t check_device(int device) {
    CUdevice handle;
    return device < 0 || device >= MAX_DEVICES ? cudaErrorInvalidDevice
                                               : DRIVER(cuDeviceGet, 2000, &handle, device);
}

static cudaError_t retain_primary(int device) {
    cudaError_t error = check_device(device);
    if (error || primaries[device].retained)
        return error;
    pthread_mutex_lock(&primaries_lock);
    CUcontext context;
    if (!primaries[device].retained && !(error = DRIVER(cuDevicePrimaryCtxRetain, 7000, &context, device))) {
        primaries[device].context = context;
        primaries[device].retained = true;
    }
    pthread_mutex_unlock(&primaries_lock);
    return error;
}

static cudaError_t enter_primary(int device) {
    return retain_primary(device) ?: DRIVER(cuCtxSetCurrent, 4000, primaries[device].context);
}

cudaError_t need_context(void) {
    CUcontext current = NULL;
    cudaError_t error = need_driver() ?: DRIVER(cuCtxGetCurrent, 4000, &current);
    if (error)
        return error;
    bool was_reset = current == primaries[chosen_device].context && !primaries[chosen_device].retained;
    return current && !was_reset ? cudaSuccess : enter_primary(chosen_device);
}

/* A context that the program made current through the driver overrides cudaSetDevice. */
static int current_device(void) {
    CUdevice device;
    return DRIVER(cuCtxGetDevice, 2000, &device) == cudaSuccess ? device : chosen_device;
}

cudaError_t cudaSetDevice(int device) {
    cudaError_t error = WITH_DRIVER(enter_primary(device));
    if (!error)
        chosen_device = device;
    return error;
}

cudaError_t cudaGetDevice(int *device) {
    cudaError_t error = WITH_DRIVER(device ? cudaSuccess : cudaErrorInvalidValue);
    if (!error)
        *device = current_device();
    return error;
}

cudaError_t cudaInitDevice(int device, unsigned device_flags, unsigned flags) {
    bool has_flags = flags & cudaInitDeviceFlagsAreValid;
    return WITH_DRIVER(
        (has_flags ? DRIVER(cuDevicePrimaryCtxSetFlags, 11000, device, device_flags) : cudaSuccess)
            ?: retain_primary(device));
}

static cudaError_t reset_primary(int device) {
    pthread_mutex_lock(&primaries_lock);
    if (atomic_exchange(&primaries[device].retained, false))
        DRIVER(cuDevicePrimaryCtxRelease, 11000, device);
    cudaError_t error = DRIVER(cuDevicePrimaryCtxReset, 11000, device);
    pthread_mutex_unlock(&primaries_lock);
    chosen_device = device;
    return error;
}

cudaError_t cudaDeviceReset(void) {
    return WITH_DRIVER(reset_primary(current_device()));
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (count)
        *count = 0;
    return WITH_DRIVER(DRIVER(cuDeviceGetCount, 2000, count));
}

cudaError_t cudaSetDeviceFlags(unsigned flags) {
    return WITH_DRIVER(
        DRIVER(cuDevicePrimaryCtxSetFlags, 11000, current_device(), flags & ~cudaDeviceMapHost));
}

cudaError_t cudaGetDeviceFlags(unsigned *flags) {
    int active;
    return WITH_DRIVER(DRIVER(cuDevicePrimaryCtxGetState, 7000, current_device(), flags, &active));
}

cudaError_t cudaDeviceSynchronize(void) {
    return WITH_CONTEXT(DRIVER(cuCtxSynchronize, 2000));
}

cudaError_t cudaDeviceSetLimit(enum cudaLimit limit, size_t value) {
    return WITH_CONTEXT(DRIVER(cuCtxSetLimit, 3010, (CUlimit)limit, value));
}

cudaError_t cudaDeviceGetLimit(size_t *value, enum cudaLimit limit) {
    return WITH_CONTEXT(DRIVER(cuCtxGetLimit, 3010, value, (CUlimit)limit));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return WITH_CONTEXT(DRIVER(cuCtxGetStreamPriorityRange, 5050, least, greatest));
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGetPCIBusId, 4010, id, size, device));
}

cudaError_t cudaDeviceGetByPCIBusId(int *device, const char *id) {
    return WITH_DRIVER(DRIVER(cuDeviceGetByPCIBusId, 4010, device, id));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGetAttribute, 2000, value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return WITH_DRIVER(DRIVER(cuDeviceCanAccessPeer, 4000, can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    return WITH_CONTEXT(retain_primary(peer)
                            ?: DRIVER(cuCtxEnablePeerAccess, 4000, primaries[peer].context, flags));
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
    return WITH_CONTEXT(retain_primary(peer)
                            ?: DRIVER(cuCtxDisablePeerAccess, 4000, primaries[peer].context));
}

/* NVIDIA's runtime copies between two devices through their primary contexts. */
cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
    return WITH_CONTEXT(retain_primary(to_device) ?: retain_primary(from_device) ?:
        DRIVER(cuMemcpyPeerAsync, 4000, address(to), primaries[to_device].context, address(from),
               primaries[from_device].context, size, stream));
}

cudaError_t cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t size) {
    return WITH_CONTEXT(retain_primary(to_device) ?: retain_primary(from_device) ?:
        DRIVER(cuMemcpyPeer, 4000, address(to), primaries[to_device].context, address(from),
               primaries[from_device].context, size));
}

/* 0 for an attribute that the driver does not know. */
static int attribute_of(int device, CUdevice_attribute attribute) {
    int value;
    return DRIVER(cuDeviceGetAttribute, 2000, &value, attribute, device) == cudaSuccess ? value : 0;
}

static cudaError_t read_properties(struct cudaDeviceProp *properties, int device) {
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
    return DRIVER(cuDeviceGetName, 2000, properties->name, sizeof properties->name, device) ?:
        DRIVER(cuDeviceGetUuid, 11040, &properties->uuid, device) ?:
        DRIVER(cuDeviceTotalMem, 3020, &properties->totalGlobalMem, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    return WITH_DRIVER(properties ? check_device(device) ?: read_properties(properties, device)
                                  : cudaErrorInvalidValue);
}
