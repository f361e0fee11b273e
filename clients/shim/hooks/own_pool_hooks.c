/* Every call that gives the program a pool, shares one, or makes one smaller. */
#include "core/capture.h"
#include "core/keeper.h"
#include "core/process.h"
#include "hooks/common.h"
#include "hooks/own_pool.h"
#include "loader/driver.h"

DRIVER_FUNCTION(cuDeviceSetMemPool);
DRIVER_FUNCTION(cuMemPoolSetAttribute);
DRIVER_FUNCTION(cuMemSetMemPool);
DRIVER_FUNCTION(cuPointerGetAttribute);

static CUresult add_at(CUmemoryPool handle, const CUmemLocation *location, CUmemAllocationType type,
                       bool created, bool shareable) {
    CUdevice device = device_of_location(location);
    if (type == CU_MEM_ALLOCATION_TYPE_MANAGED)
        return own_pool_add(handle, device, RESERVE_MANAGED, created);
    if (device == NO_DEVICE) {
        obstacle_count(OBSTACLE_HOST_MAPPING, 1);
        return CUDA_SUCCESS;
    }
    return own_pool_add(handle, device, shareable ? RESERVE_FIXED : RESERVE_CACHE, created);
}

HOOK(cuDeviceGetDefaultMemPool, CUmemoryPool *handle, CUdevice device) {
    CUresult result = REAL(cuDeviceGetDefaultMemPool)(handle, device);
    return result ? result : own_pool_add(*handle, device, RESERVE_CACHE, false);
}

HOOK(cuDeviceGetMemPool, CUmemoryPool *handle, CUdevice device) {
    CUresult result = REAL(cuDeviceGetMemPool)(handle, device);
    return result ? result : own_pool_add(*handle, device, RESERVE_CACHE, false);
}

HOOK(cuMemGetDefaultMemPool, CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type) {
    CUresult result = REAL(cuMemGetDefaultMemPool)(handle, location, type);
    return result ? result : add_at(*handle, location, type, false, false);
}

HOOK(cuMemGetMemPool, CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type) {
    CUresult result = REAL(cuMemGetMemPool)(handle, location, type);
    return result ? result : add_at(*handle, location, type, false, false);
}

/* The pool's record with its `lock` held, or NULL. */
static struct own_pool *find_and_lock(CUmemoryPool handle) {
    struct own_pool *pool = own_pool_find(handle);
    if (!pool)
        return NULL;
    pthread_mutex_lock(&pool->reserve.lock);
    if (pool->handle == handle)
        return pool;
    pthread_mutex_unlock(&pool->reserve.lock);
    return NULL;
}

/* Does all that the program can see of destroying a pool. The driver's own pool is kept until it is empty,
 * since there is no other way to learn when its memory goes. */
static void destroy_later(struct own_pool *pool) {
    CUmemoryPool current, fallback;
    if (pool->reserve.kind == RESERVE_MANAGED) {
        CUmemAllocationType type = CU_MEM_ALLOCATION_TYPE_MANAGED;
        if (REAL(cuMemGetMemPool)(&current, &pool->location, type) == CUDA_SUCCESS &&
            current == pool->handle &&
            REAL(cuMemGetDefaultMemPool)(&fallback, &pool->location, type) == CUDA_SUCCESS)
            REAL(cuMemSetMemPool)(&pool->location, type, fallback);
    } else if (REAL(cuDeviceGetMemPool)(&current, pool->device) == CUDA_SUCCESS && current == pool->handle &&
               REAL(cuDeviceGetDefaultMemPool)(&fallback, pool->device) == CUDA_SUCCESS) {
        REAL(cuDeviceSetMemPool)(pool->device, fallback);
    }
    REAL(cuMemPoolSetAttribute)(pool->handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){0});
    pool->destroyed = true;
    gpus_poll();
}

HOOK(cuMemPoolDestroy, CUmemoryPool handle) {
    struct own_pool *pool = own_pool_find(handle);
    if (!pool)
        return ONE_AT_A_TIME(REAL(cuMemPoolDestroy)(handle));
    CUresult result = CUDA_SUCCESS;
    CUstreamCaptureMode mode = capture_relax();
    pthread_mutex_lock(&pool->reserve.turn);
    pthread_mutex_lock(&pool->reserve.lock);
    if (pool->handle != handle || pool->destroyed)
        result = CUDA_ERROR_INVALID_VALUE;
    else if (!pool->created || own_pool_is_empty(pool))
        result = own_pool_end(pool); /* the driver refuses for a default pool */
    else
        destroy_later(pool);
    pthread_mutex_unlock(&pool->reserve.lock);
    pthread_mutex_unlock(&pool->reserve.turn);
    capture_restore(mode);
    return result;
}

HOOK(cuMemPoolCreate, CUmemoryPool *handle, const CUmemPoolProps *props) {
    CUresult result = REAL(cuMemPoolCreate)(handle, props);
    if (result != CUDA_SUCCESS)
        return result;
    result = add_at(*handle, &props->location, props->allocType, true, props->handleTypes != 0);
    struct own_pool *pool = find_and_lock(*handle);
    if (pool) {
        pool->location = props->location;
        pthread_mutex_unlock(&pool->reserve.lock);
    }
    if (result != CUDA_SUCCESS)
        REAL(cuMemPoolDestroy)(*handle);
    return result;
}

static void follow_and_unlock(struct own_pool *pool) {
    CUstreamCaptureMode mode = capture_relax();
    reserve_follow(&pool->reserve);
    capture_restore(mode);
    pthread_mutex_unlock(&pool->reserve.lock);
}

HOOK(cuMemPoolTrimTo, CUmemoryPool handle, size_t keep_bytes) {
    CUresult result = REAL(cuMemPoolTrimTo)(handle, keep_bytes);
    struct own_pool *pool = find_and_lock(handle);
    if (pool)
        follow_and_unlock(pool);
    return result;
}

HOOK(cuMemPoolExportToShareableHandle, void *shared, CUmemoryPool handle, CUmemAllocationHandleType type,
     unsigned long long flags) {
    CUresult result = ONE_AT_A_TIME(REAL(cuMemPoolExportToShareableHandle)(shared, handle, type, flags));
    struct own_pool *pool;
    if (result == CUDA_SUCCESS && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
        (pool = find_and_lock(handle))) {
        descriptors_watch(&pool->descriptors, *(int *)shared);
        pthread_mutex_unlock(&pool->reserve.lock);
    }
    return result;
}

HOOK(cuMemPoolExportPointer, CUmemPoolPtrExportData *data, CUdeviceptr address) {
    return ONE_AT_A_TIME(REAL(cuMemPoolExportPointer)(data, address));
}

HOOK(cuMemPoolImportFromShareableHandle, CUmemoryPool *handle, void *shared, CUmemAllocationHandleType type,
     unsigned long long flags) {
    return ONE_AT_A_TIME(REAL(cuMemPoolImportFromShareableHandle)(handle, shared, type, flags));
}

/* The exporter pays. The broker is told the size, since NVML may add it to this process's figure. */
HOOK(cuMemPoolImportPointer, CUdeviceptr *address, CUmemoryPool handle, CUmemPoolPtrExportData *data) {
    CUresult result = ONE_AT_A_TIME(REAL(cuMemPoolImportPointer)(address, handle, data));
    CUmemorytype type;
    CUdevice device;
    struct gpu *gpu;
    struct own_pool *pool;
    if (result == CUDA_SUCCESS &&
        REAL(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, *address) == CUDA_SUCCESS &&
        type == CU_MEMORYTYPE_DEVICE &&
        REAL(cuPointerGetAttribute)(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, *address) == CUDA_SUCCESS &&
        gpu_of_device(device, &gpu) == CUDA_SUCCESS &&
        own_pool_add(handle, device, RESERVE_IMPORTED, true) == CUDA_SUCCESS &&
        (pool = find_and_lock(handle))) {
        pool->reserve.gpu = gpu;
        follow_and_unlock(pool);
    }
    return result;
}
