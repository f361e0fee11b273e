/* Taking, sharing, copying and setting memory. */
#include "runtime.h"

#include <string.h>

cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (pointer)
        *pointer = NULL;
    return WITH_CONTEXT(pointer && !size ? cudaSuccess
                                         : DRIVER(cuMemAlloc, 3020, (CUdeviceptr *)pointer, size));
}

cudaError_t cudaFree(void *pointer) {
    return WITH_CONTEXT(pointer ? DRIVER(cuMemFree, 3020, address(pointer)) : cudaSuccess);
}

cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
    return WITH_CONTEXT(DRIVER(cuMemAllocPitch, 3020, (CUdeviceptr *)pointer, pitch, width, height, 4));
}

cudaError_t cudaMalloc3D(struct cudaPitchedPtr *block, struct cudaExtent extent) {
    size_t rows;
    if (!block || __builtin_mul_overflow(extent.height, extent.depth, &rows))
        return remember(cudaErrorInvalidValue);
    *block = (struct cudaPitchedPtr){.xsize = extent.width, .ysize = extent.height};
    return cudaMallocPitch(&block->ptr, &block->pitch, extent.width, rows);
}

cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemAllocManaged, 6000, (CUdeviceptr *)pointer, size, flags));
}

cudaError_t cudaMemPrefetchAsync(const void *pointer, size_t size, struct cudaMemLocation place,
                                 unsigned flags, cudaStream_t stream) {
    CUmemLocation location = {.type = (CUmemLocationType)place.type, .id = place.id};
    return WITH_CONTEXT(DRIVER(cuMemPrefetchAsync, 12020, address(pointer), size, location, flags, stream));
}

cudaError_t cudaMemAdvise(const void *pointer, size_t size, enum cudaMemoryAdvise advice,
                          struct cudaMemLocation place) {
    CUmemLocation location = {.type = (CUmemLocationType)place.type, .id = place.id};
    return WITH_CONTEXT(DRIVER(cuMemAdvise, 12020, address(pointer), size, (CUmem_advise)advice, location));
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return WITH_CONTEXT(DRIVER(cuMemGetInfo, 3020, free_bytes, total_bytes));
}

static cudaError_t read_attributes(struct cudaPointerAttributes *result, const void *pointer) {
    unsigned type = 0, managed = 0;
    *result = (struct cudaPointerAttributes){0};
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   CU_POINTER_ATTRIBUTE_HOST_POINTER};
    void *values[] = {&type, &managed, &result->device, &result->devicePointer, &result->hostPointer};
    cudaError_t error =
        DRIVER(cuPointerGetAttributes, 7000, sizeof names / sizeof *names, names, values, address(pointer));
    result->type = managed ? cudaMemoryTypeManaged : (enum cudaMemoryType)type;
    if (result->type == cudaMemoryTypeUnregistered)
        *result =
            (struct cudaPointerAttributes){.device = cudaInvalidDeviceId, .hostPointer = (void *)pointer};
    return error;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *result, const void *pointer) {
    return WITH_DRIVER(result ? read_attributes(result, pointer) : cudaErrorInvalidValue);
}

/* Arrays */

static cudaError_t describe_array(CUDA_ARRAY3D_DESCRIPTOR *array,
                                  const struct cudaChannelFormatDesc *channels, struct cudaExtent extent,
                                  unsigned flags) {
    static const CUarray_format formats[][3] = {
        [cudaChannelFormatKindSigned] = {CU_AD_FORMAT_SIGNED_INT8, CU_AD_FORMAT_SIGNED_INT16,
                                         CU_AD_FORMAT_SIGNED_INT32},
        [cudaChannelFormatKindUnsigned] = {CU_AD_FORMAT_UNSIGNED_INT8, CU_AD_FORMAT_UNSIGNED_INT16,
                                           CU_AD_FORMAT_UNSIGNED_INT32},
        [cudaChannelFormatKindFloat] = {0, CU_AD_FORMAT_HALF, CU_AD_FORMAT_FLOAT},
    };
    if (!channels || channels->f > cudaChannelFormatKindFloat ||
        (channels->x != 8 && channels->x != 16 && channels->x != 32))
        return cudaErrorInvalidChannelDescriptor;
    *array = (CUDA_ARRAY3D_DESCRIPTOR){
        .Width = extent.width,
        .Height = extent.height,
        .Depth = extent.depth,
        .Format = formats[channels->f][channels->x / 16],
        .NumChannels = 1 + !!channels->y + !!channels->z + !!channels->w,
        .Flags = flags,
    };
    return cudaSuccess;
}

struct cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w,
                                                   enum cudaChannelFormatKind kind) {
    return (struct cudaChannelFormatDesc){x, y, z, w, kind};
}

cudaError_t cudaMalloc3DArray(cudaArray_t *array, const struct cudaChannelFormatDesc *channels,
                              struct cudaExtent extent, unsigned flags) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    return WITH_CONTEXT(describe_array(&shape, channels, extent, flags)
                            ?: DRIVER(cuArray3DCreate, 3020, (CUarray *)array, &shape));
}

cudaError_t cudaMallocArray(cudaArray_t *array, const struct cudaChannelFormatDesc *channels, size_t width,
                            size_t height, unsigned flags) {
    return cudaMalloc3DArray(array, channels, (struct cudaExtent){width, height, 0}, flags);
}

cudaError_t cudaMallocMipmappedArray(cudaMipmappedArray_t *array,
                                     const struct cudaChannelFormatDesc *channels, struct cudaExtent extent,
                                     unsigned levels, unsigned flags) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    return WITH_CONTEXT(
        describe_array(&shape, channels, extent, flags)
            ?: DRIVER(cuMipmappedArrayCreate, 5000, (CUmipmappedArray *)array, &shape, levels));
}

cudaError_t cudaFreeArray(cudaArray_t array) {
    return WITH_CONTEXT(array ? DRIVER(cuArrayDestroy, 2000, (CUarray)array) : cudaSuccess);
}

cudaError_t cudaFreeMipmappedArray(cudaMipmappedArray_t array) {
    return WITH_CONTEXT(DRIVER(cuMipmappedArrayDestroy, 5000, (CUmipmappedArray)array));
}

/* Pinned host memory */

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    if (pointer)
        *pointer = NULL;
    return WITH_CONTEXT(pointer && !size ? cudaSuccess : DRIVER(cuMemHostAlloc, 2020, pointer, size, flags));
}

cudaError_t cudaMallocHost(void **pointer, size_t size) {
    return cudaHostAlloc(pointer, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *pointer) {
    return WITH_CONTEXT(pointer ? DRIVER(cuMemFreeHost, 2000, pointer) : cudaSuccess);
}

cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemHostRegister, 6050, pointer, size, flags));
}

cudaError_t cudaHostUnregister(void *pointer) {
    return WITH_CONTEXT(DRIVER(cuMemHostUnregister, 4000, pointer));
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemHostGetDevicePointer, 3020, (CUdeviceptr *)device, host, flags));
}

/* Stream-ordered pools */

_Static_assert(sizeof(struct cudaMemPoolProps) == sizeof(CUmemPoolProps), "one layout in both APIs");
_Static_assert(sizeof(struct cudaMemAccessDesc) == sizeof(CUmemAccessDesc), "one layout in both APIs");

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemAllocAsync, 11020, (CUdeviceptr *)pointer, size, stream));
}

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t size, cudaMemPool_t pool, cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemAllocFromPoolAsync, 11020, (CUdeviceptr *)pointer, size, pool, stream));
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
    return WITH_CONTEXT(pointer ? DRIVER(cuMemFreeAsync, 11020, address(pointer), stream) : cudaSuccess);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGetDefaultMemPool, 11020, pool, device));
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *pool, int device) {
    return WITH_DRIVER(DRIVER(cuDeviceGetMemPool, 11020, pool, device));
}

cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool) {
    return WITH_DRIVER(DRIVER(cuDeviceSetMemPool, 11020, device, pool));
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties) {
    return WITH_CONTEXT(DRIVER(cuMemPoolCreate, 11020, pool, (const CUmemPoolProps *)properties));
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
    return WITH_DRIVER(DRIVER(cuMemPoolDestroy, 11020, pool));
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep_bytes) {
    return WITH_DRIVER(DRIVER(cuMemPoolTrimTo, 11020, pool, keep_bytes));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) {
    return WITH_DRIVER(DRIVER(cuMemPoolGetAttribute, 11020, pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value) {
    return WITH_DRIVER(DRIVER(cuMemPoolSetAttribute, 11020, pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaMemPoolGetAccess(enum cudaMemAccessFlags *flags, cudaMemPool_t pool,
                                 struct cudaMemLocation *place) {
    return WITH_DRIVER(
        DRIVER(cuMemPoolGetAccess, 11020, (CUmemAccess_flags *)flags, pool, (CUmemLocation *)place));
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const struct cudaMemAccessDesc *list, size_t count) {
    return WITH_DRIVER(DRIVER(cuMemPoolSetAccess, 11020, pool, (const CUmemAccessDesc *)list, count));
}

cudaError_t cudaMemPoolExportToShareableHandle(void *handle, cudaMemPool_t pool,
                                               enum cudaMemAllocationHandleType type, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemPoolExportToShareableHandle, 11020, handle, pool,
                               (CUmemAllocationHandleType)type, flags));
}

cudaError_t cudaMemPoolImportFromShareableHandle(cudaMemPool_t *pool, void *handle,
                                                 enum cudaMemAllocationHandleType type, unsigned flags) {
    return WITH_CONTEXT(DRIVER(cuMemPoolImportFromShareableHandle, 11020, pool, handle,
                               (CUmemAllocationHandleType)type, flags));
}

cudaError_t cudaMemPoolExportPointer(struct cudaMemPoolPtrExportData *data, void *pointer) {
    return WITH_CONTEXT(
        DRIVER(cuMemPoolExportPointer, 11020, (CUmemPoolPtrExportData *)data, address(pointer)));
}

cudaError_t cudaMemPoolImportPointer(void **pointer, cudaMemPool_t pool,
                                     struct cudaMemPoolPtrExportData *data) {
    return WITH_CONTEXT(
        DRIVER(cuMemPoolImportPointer, 11020, (CUdeviceptr *)pointer, pool, (CUmemPoolPtrExportData *)data));
}

/* Sharing between processes */

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
    return WITH_CONTEXT(DRIVER(cuIpcGetMemHandle, 4010, (CUipcMemHandle *)handle, address(pointer)));
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags) {
    CUipcMemHandle same;
    memcpy(&same, &handle, sizeof same);
    return WITH_CONTEXT(DRIVER(cuIpcOpenMemHandle, 11000, (CUdeviceptr *)pointer, same, flags));
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) {
    return WITH_CONTEXT(DRIVER(cuIpcCloseMemHandle, 4010, address(pointer)));
}

/* Copying and setting */

static cudaError_t copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    switch (kind) {
    case cudaMemcpyHostToDevice:
        return DRIVER(cuMemcpyHtoD, 3020, address(to), from, size);
    case cudaMemcpyDeviceToHost:
        return DRIVER(cuMemcpyDtoH, 3020, to, address(from), size);
    case cudaMemcpyDeviceToDevice:
        return DRIVER(cuMemcpyDtoD, 3020, address(to), address(from), size);
    case cudaMemcpyHostToHost:
    case cudaMemcpyDefault:
        return DRIVER(cuMemcpy, 4000, address(to), address(from), size);
    }
    return cudaErrorInvalidMemcpyDirection;
}

static cudaError_t copy_on(cudaStream_t stream, void *to, const void *from, size_t size,
                           enum cudaMemcpyKind kind) {
    switch (kind) {
    case cudaMemcpyHostToDevice:
        return DRIVER(cuMemcpyHtoDAsync, 3020, address(to), from, size, stream);
    case cudaMemcpyDeviceToHost:
        return DRIVER(cuMemcpyDtoHAsync, 3020, to, address(from), size, stream);
    case cudaMemcpyDeviceToDevice:
        return DRIVER(cuMemcpyDtoDAsync, 3020, address(to), address(from), size, stream);
    case cudaMemcpyHostToHost:
    case cudaMemcpyDefault:
        return DRIVER(cuMemcpyAsync, 4000, address(to), address(from), size, stream);
    }
    return cudaErrorInvalidMemcpyDirection;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return WITH_CONTEXT(size ? copy(to, from, size, kind) : cudaSuccess);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return WITH_CONTEXT(size ? copy_on(stream, to, from, size, kind) : cudaSuccess);
}

static CUDA_MEMCPY2D describe_rows(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                                   size_t width, size_t height) {
    return (CUDA_MEMCPY2D){
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
        .srcDevice = address(from),
        .srcPitch = from_pitch,
        .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
        .dstDevice = address(to),
        .dstPitch = to_pitch,
        .WidthInBytes = width,
        .Height = height,
    };
}

cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                         size_t height, enum cudaMemcpyKind kind) {
    CUDA_MEMCPY2D rows = describe_rows(to, to_pitch, from, from_pitch, width, height);
    return WITH_CONTEXT(kind > cudaMemcpyDefault ? cudaErrorInvalidMemcpyDirection
                                                 : DRIVER(cuMemcpy2D, 3020, &rows));
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, enum cudaMemcpyKind kind, cudaStream_t stream) {
    CUDA_MEMCPY2D rows = describe_rows(to, to_pitch, from, from_pitch, width, height);
    return WITH_CONTEXT(kind > cudaMemcpyDefault ? cudaErrorInvalidMemcpyDirection
                                                 : DRIVER(cuMemcpy2DAsync, 3020, &rows, stream));
}

cudaError_t cudaMemset(void *pointer, int value, size_t size) {
    return WITH_CONTEXT(size ? DRIVER(cuMemsetD8, 3020, address(pointer), (unsigned char)value, size)
                             : cudaSuccess);
}

cudaError_t cudaMemsetAsync(void *pointer, int value, size_t size, cudaStream_t stream) {
    return WITH_CONTEXT(
        size ? DRIVER(cuMemsetD8Async, 3020, address(pointer), (unsigned char)value, size, stream)
             : cudaSuccess);
}

cudaError_t cudaMemset2D(void *pointer, size_t pitch, int value, size_t width, size_t height) {
    return WITH_CONTEXT(
        DRIVER(cuMemsetD2D8, 3020, address(pointer), pitch, (unsigned char)value, width, height));
}

cudaError_t cudaMemset2DAsync(void *pointer, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
    return WITH_CONTEXT(DRIVER(cuMemsetD2D8Async, 3020, address(pointer), pitch, (unsigned char)value, width,
                               height, stream));
}
