/* Devices, and the primary context that the runtime keeps on each. */
#include "runtime.h"

#include <pthread.h>
#include <stdbool.h>

#define MAX_DEVICES 64

static struct {
    _Atomic(CUcontext) context; /* kept after a reset, since other threads still have it current */
    atomic_bool retained;
} primaries[MAX_DEVICES];
static pthread_mutex_t primaries_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int chosen_device;

cudaError_t check_device(int device) {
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

static char *first_byte(struct cudaPitchedPtr block, struct cudaPos at, size_t layer) {
    return (char *)block.ptr + ((at.z + layer) * block.ysize + at.y) * block.pitch + at.x;
}

/* A row at a time, and not of arrays. */
cudaError_t cudaMemcpy3DPeerAsync(const struct cudaMemcpy3DPeerParms *copy, cudaStream_t stream) {
    if (!copy)
        return remember(cudaErrorInvalidValue);
    if (copy->srcArray || copy->dstArray)
        return remember(cudaErrorNotSupported);
    struct cudaExtent extent = copy->extent;
    if (extent.width > copy->srcPtr.pitch || extent.width > copy->dstPtr.pitch)
        return remember(cudaErrorInvalidPitchValue);
    cudaError_t error = cudaSuccess;
    for (size_t layer = 0; layer < extent.depth; layer++)
        for (size_t row = 0; !error && row < extent.height; row++)
            error = cudaMemcpyPeerAsync(
                first_byte(copy->dstPtr, copy->dstPos, layer) + row * copy->dstPtr.pitch, copy->dstDevice,
                first_byte(copy->srcPtr, copy->srcPos, layer) + row * copy->srcPtr.pitch, copy->srcDevice,
                extent.width, stream);
    return error;
}
