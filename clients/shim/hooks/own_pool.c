#include "hooks/own_pool.h"

#include <stdlib.h>

#include "core/keeper.h"
#include "hooks/common.h"
#include "hooks/streams.h"
#include "loader/driver.h"
#include "memory/backing.h"

DRIVER_FUNCTION(cuLaunchHostFunc);
DRIVER_FUNCTION(cuMemPoolDestroy);
DRIVER_FUNCTION(cuMemPoolGetAttribute);
DRIVER_FUNCTION(cuMemPoolTrimTo);

static struct own_pool *_Atomic pools;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool any_fixed;

enum { ALIGNMENT_BYTES = 512 };

#define ENDING ((CUmemoryPool)UINTPTR_MAX)
#define EACH_POOL(pool) for (struct own_pool *pool = pools; pool; pool = pool->next)

static void lock(struct own_pool *pool) {
    pthread_mutex_lock(&pool->reserve.lock);
}

static void unlock(struct own_pool *pool) {
    pthread_mutex_unlock(&pool->reserve.lock);
}

static CUresult read_reserved(struct reserve *reserve, uint64_t *bytes) {
    CUmemoryPool handle = ((struct own_pool *)reserve)->handle;
    *bytes = 0;
    return handle ? REAL(cuMemPoolGetAttribute)(handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, bytes)
                  : CUDA_SUCCESS;
}

/* A failure reads as the most there could be, with which no caller takes a risk. */
static uint64_t attribute(struct own_pool *pool, CUmemPool_attribute which) {
    uint64_t value;
    return REAL(cuMemPoolGetAttribute)(pool->handle, which, &value) == CUDA_SUCCESS ? value : UINT64_MAX;
}

uint64_t own_pool_used(struct own_pool *pool) {
    return attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
}

/* Records */

static struct own_pool *record_of(CUmemoryPool handle) {
    EACH_POOL(pool)
    if (pool->handle == handle)
        return pool;
    return NULL;
}

struct own_pool *own_pool_find(CUmemoryPool handle) {
    return handle ? record_of(handle) : NULL;
}

static struct own_pool *vacant_record(void) {
    struct own_pool *pool = record_of(NULL);
    if (!pool && (pool = calloc(1, sizeof *pool))) {
        reserve_init(&pool->reserve, read_reserved, OBSTACLE_POOL);
        pool->next = pools;
        pools = pool;
    }
    return pool;
}

CUresult own_pool_add(CUmemoryPool handle, CUdevice device, enum reserve_kind kind, bool created) {
    if (own_pool_find(handle))
        return CUDA_SUCCESS;
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&adding);
    if (!own_pool_find(handle)) {
        struct own_pool *pool = vacant_record();
        if (pool) {
            lock(pool);
            pool->reserve.gpu = NULL;
            pool->reserve.kind = kind;
            pool->device = device;
            pool->created = created;
            pool->destroyed = false;
            pool->lowest = UINT64_MAX;
            pool->highest = 0;
            pool->handle = handle;
            unlock(pool);
        } else {
            result = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    pthread_mutex_unlock(&adding);
    return result;
}

/* Allocations */

void own_pool_allocated(struct own_pool *pool, CUdeviceptr address, uint64_t bytes) {
    struct range *range = malloc(sizeof *range);
    any_fixed = true;
    lock(pool);
    if (range)
        *range = (struct range){address, bytes};
    if (range && ranges_add(&pool->allocations, range)) {
        pool->lowest = address < pool->lowest ? address : pool->lowest;
        pool->highest = address + bytes > pool->highest ? address + bytes : pool->highest;
    } else {
        free(range);
    }
    unlock(pool);
}

bool own_pool_has_gap(struct own_pool *pool, uint64_t bytes) {
    lock(pool);
    uint64_t start = pool->lowest;
    for (struct range *next; size_minus(pool->highest, start) >= bytes &&
                             (next = ranges_first(&pool->allocations, start, start + bytes));)
        start = round_up(next->start + next->length, ALIGNMENT_BYTES);
    bool found = size_minus(pool->highest, start) >= bytes;
    unlock(pool);
    return found;
}

static void drop_allocation(struct own_pool *pool, struct range *range) {
    ranges_remove(&pool->allocations, range);
    free(range);
}

struct own_pool *own_pools_freeing(CUdeviceptr address) {
    for (struct own_pool *pool = any_fixed ? pools : NULL; pool; pool = pool->next) {
        lock(pool);
        struct range *range = ranges_at(&pool->allocations, address);
        bool found = range && range->start == address;
        if (found) {
            pool->queued_frees++;
            drop_allocation(pool, range);
        }
        unlock(pool);
        if (found)
            return pool;
    }
    return NULL;
}

static void free_done(void *pool) {
    ((struct own_pool *)pool)->queued_frees--;
}

/* No attribute of such a pool shows when a free has happened, so the stream is asked to say. */
void own_pool_freed(struct own_pool *pool, const CUstream *stream) {
    if (!stream || REAL(cuLaunchHostFunc)(*stream, free_done, pool) != CUDA_SUCCESS)
        free_done(pool);
}

/* Giving back */

CUresult own_pool_end(struct own_pool *pool) {
    /* The driver may give the handle to another thread's new pool at once. */
    CUmemoryPool handle = pool->handle;
    pool->handle = ENDING;
    CUresult result = ONE_AT_A_TIME(REAL(cuMemPoolDestroy)(handle));
    if (result != CUDA_SUCCESS) {
        pool->handle = handle;
        return result;
    }
    for (struct range *range; (range = ranges_first(&pool->allocations, 0, UINT64_MAX));)
        drop_allocation(pool, range);
    if (pool->reserve.gpu) {
        reserve_settle(&pool->reserve, 0);
        /* An importer may keep a shareable pool on the card. */
        if (pool->reserve.kind == RESERVE_FIXED)
            gpu_measure_soon(pool->reserve.gpu);
    }
    pool->reserve.gpu = NULL;
    pool->handle = NULL;
    return CUDA_SUCCESS;
}

bool own_pool_is_empty(struct own_pool *pool) {
    if (!pool->reserve.gpu || pool->reserve.kind == RESERVE_IMPORTED)
        return true;
    if (pool->reserve.kind == RESERVE_FIXED)
        return own_pool_used(pool) == 0 && pool->queued_frees == 0 && !descriptors_open(&pool->descriptors);
    REAL(cuMemPoolTrimTo)(pool->handle, 0);
    reserve_follow(&pool->reserve);
    return pool->reserve.charged_bytes == 0;
}

static bool can_shrink(const struct own_pool *pool) {
    return pool->reserve.kind == RESERVE_CACHE || pool->reserve.kind == RESERVE_MANAGED;
}

/* Whether the pool may lose memory in a call that is not hooked: a synchronise, or close(). */
static bool may_shrink_unseen(struct own_pool *pool) {
    if (!can_shrink(pool))
        return pool->destroyed && (pool->descriptors || pool->queued_frees);
    uint64_t bytes = pool->reserve.charged_bytes;
    return bytes > own_pool_used(pool) &&
           (pool->destroyed || bytes > attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD));
}

static bool refresh_pools(struct gpu *gpu) {
    bool again = false;
    EACH_POOL(pool) {
        lock(pool);
        if (pool->handle && pool->reserve.gpu == gpu) {
            reserve_follow(&pool->reserve);
            if (pool->destroyed && own_pool_is_empty(pool))
                again |= own_pool_end(pool) != CUDA_SUCCESS;
            else
                again |= may_shrink_unseen(pool);
        }
        unlock(pool);
    }
    return again;
}

static void trim_pools(struct gpu *gpu) {
    frees_wait(gpu);
    EACH_POOL(pool) {
        lock(pool);
        if (pool->handle && pool->reserve.gpu == gpu && can_shrink(pool))
            REAL(cuMemPoolTrimTo)(pool->handle, 0);
        unlock(pool);
    }
    refresh_pools(gpu);
}

/* cuMemFree takes pool memory too. */
static bool notice_free(CUdeviceptr address, CUresult (*release)(CUdeviceptr), CUresult *result) {
    struct own_pool *pool = own_pools_freeing(address);
    if (pool) {
        *result = release(address);
        own_pool_freed(pool, NULL);
    }
    if (pools)
        gpus_poll();
    return pool != NULL;
}

static void forget_pools(void) {
    pools = NULL;
    pthread_mutex_init(&adding, NULL);
}

KEEPER(.trim = trim_pools, .refresh = refresh_pools, .free = notice_free, .forked = forget_pools)
