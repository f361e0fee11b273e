/* Stream-ordered allocation. What is charged is not the allocation but its pool's growth. */
#include "core/capture.h"
#include "core/charge.h"
#include "core/current.h"
#include "core/keeper.h"
#include "core/process.h"
#include "core/room.h"
#include "hooks/common.h"
#include "hooks/own_pool.h"
#include "hooks/streams.h"
#include "loader/driver.h"
#include "memory/block.h"

DRIVER_FUNCTION(cuDeviceGetMemPool);
DRIVER_FUNCTION(cuMemPoolTrimTo);

/* One call of the program's, in any of its four forms. */
struct request {
    CUdeviceptr *address;
    size_t bytes;
    CUmemoryPool pool;
    CUstream stream;
    CUresult (*from_current)(CUdeviceptr *, size_t, CUstream);
    CUresult (*from_pool)(CUdeviceptr *, size_t, CUmemoryPool, CUstream);
};

static CUresult call_driver(const struct request *request) {
    if (request->from_current)
        return request->from_current(request->address, request->bytes, request->stream);
    return request->from_pool(request->address, request->bytes, request->pool, request->stream);
}

/* Freeing */

static CUresult free_on_stream(CUdeviceptr address, CUstream stream,
                               CUresult (*release)(CUdeviceptr, CUstream)) {
    bool captured = stream_captures(stream);
    if (block_owns(address)) {
        if (captured)
            return CUDA_ERROR_INVALID_VALUE; /* a graph frees only a graph's memory */
        /* A block is refunded, or placed again, the moment it is freed. So the stream must get there first.
         */
        CUstreamCaptureMode mode = capture_relax();
        CUresult result = stream_wait(stream);
        bool done = result != CUDA_SUCCESS || block_free(address, &result);
        capture_restore(mode);
        if (done)
            return result;
    }
    if (captured)
        return release(address, stream);
    struct own_pool *fixed = own_pools_freeing(address);
    CUresult result = release(address, stream);
    if (fixed)
        own_pool_freed(fixed, result == CUDA_SUCCESS ? &stream : NULL);
    if (result == CUDA_SUCCESS) {
        frees_queued(stream);
        gpus_poll();
    }
    return result;
}

HOOK(cuMemFreeAsync, CUdeviceptr address, CUstream stream) {
    return free_on_stream(address, stream, REAL(cuMemFreeAsync));
}

HOOK(cuMemFreeAsync_ptsz, CUdeviceptr address, CUstream stream) {
    return free_on_stream(address, stream_per_thread(stream), REAL(cuMemFreeAsync_ptsz));
}

/* Allocating */

static bool has_unused(struct own_pool *pool, uint64_t bytes) {
    return size_minus(reserve_size(&pool->reserve), own_pool_used(pool)) >= bytes;
}

/* Only the driver knows whether a pool's unused memory will serve. A wrong guess of 0 is put right after
 * the call, but cannot be undone in a pool that never shrinks, so there it needs proof. */
static uint64_t expected_growth(struct own_pool *pool, const struct request *request) {
    struct gpu *gpu = pool->reserve.gpu;
    uint64_t most_bytes = round_up(request->bytes, POOL_CHUNK_BYTES);
    bool fixed = pool->reserve.kind == RESERVE_FIXED;
    if (!has_unused(pool, request->bytes))
        return most_bytes;
    if (has_room_for(gpu, most_bytes))
        return fixed ? most_bytes : 0;

    /* The driver would rather grow than wait for another stream's free, as it knows of no limit. */
    if (frees_elsewhere(gpu, request->stream)) {
        frees_wait(gpu);
        if (!has_unused(pool, request->bytes))
            return most_bytes;
    }
    if (!fixed)
        return 0;
    bool fits = own_pool_has_gap(pool, request->bytes);
    return fits && !(pool->queued_frees && frees_elsewhere(gpu, request->stream)) ? 0 : most_bytes;
}

static void undo(const struct request *request) {
    REAL(cuMemFreeAsync)(*request->address, request->stream);
    stream_wait(request->stream);
    REAL(cuMemPoolTrimTo)(request->pool, 0);
    *request->address = 0;
}

static CUresult allocate_in_turn(struct own_pool *pool, const struct request *request) {
    if (pool->handle != request->pool || pool->destroyed || pool->reserve.kind == RESERVE_IMPORTED)
        return CUDA_ERROR_INVALID_VALUE;
    if (!reserve_advance(&pool->reserve, expected_growth(pool, request)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = WITH_ROOM(pool->reserve.gpu, call_driver(request));
    if (result != CUDA_SUCCESS)
        return result;
    if (!reserve_cover(&pool->reserve)) {
        undo(request);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (pool->reserve.kind == RESERVE_FIXED)
        own_pool_allocated(pool, *request->address, request->bytes);
    return CUDA_SUCCESS;
}

static CUresult allocate_from(struct own_pool *pool, struct gpu *gpu, const struct request *request) {
    CUdevice device = pool->device;
    CUresult result = device == NO_DEVICE ? CUDA_SUCCESS : gpu_of_device(device, &gpu);
    if (result != CUDA_SUCCESS)
        return result;
    do {
        reserve_begin(&pool->reserve, gpu);
        result = allocate_in_turn(pool, request);
        reserve_end(&pool->reserve);
        room_end();
    } while (result == CUDA_ERROR_OUT_OF_MEMORY && account_await());
    return result;
}

static CUresult allocate(struct request request) {
    /* A captured allocation is a graph's node, and takes memory when that graph is launched. */
    if (!request.address || request.bytes == 0 || stream_captures(request.stream))
        return call_driver(&request);
    struct context *context;
    CUresult result = context_of_stream(request.stream, &context);
    if (result != CUDA_SUCCESS)
        return result;

    CUstreamCaptureMode mode = capture_relax();
    CUdevice device = context->gpu->device;
    if (request.from_current && !(result = REAL(cuDeviceGetMemPool)(&request.pool, device)))
        result = own_pool_add(request.pool, device, RESERVE_CACHE, false);
    if (result == CUDA_SUCCESS) {
        struct own_pool *pool = own_pool_find(request.pool);
        result = pool ? allocate_from(pool, context->gpu, &request) : call_driver(&request);
    }
    capture_restore(mode);
    return result;
}

HOOK(cuMemAllocAsync, CUdeviceptr *address, size_t bytes, CUstream stream) {
    return allocate((struct request){address, bytes, NULL, stream, REAL(cuMemAllocAsync), NULL});
}

HOOK(cuMemAllocAsync_ptsz, CUdeviceptr *address, size_t bytes, CUstream stream) {
    stream = stream_per_thread(stream);
    return allocate((struct request){address, bytes, NULL, stream, REAL(cuMemAllocAsync_ptsz), NULL});
}

HOOK(cuMemAllocFromPoolAsync, CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    return allocate((struct request){address, bytes, pool, stream, NULL, REAL(cuMemAllocFromPoolAsync)});
}

HOOK(cuMemAllocFromPoolAsync_ptsz, CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) {
    stream = stream_per_thread(stream);
    return allocate((struct request){address, bytes, pool, stream, NULL, REAL(cuMemAllocFromPoolAsync_ptsz)});
}
