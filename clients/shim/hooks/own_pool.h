/* The program's own stream-ordered pools, as opposed to the broker's, from which slabs come. */
#pragma once
#include "hooks/descriptors.h"
#include "hooks/ranges.h"
#include "hooks/reserve.h"
#include "memory/backing.h"

/* The step in which a pool is expected to grow. A wrong guess is corrected by reading the pool. */
#define POOL_CHUNK_BYTES (UINT64_C(32) << 20)

/* The driver crashes when threads share or destroy pools at the same time, and the shim does so for slabs. */
#define ONE_AT_A_TIME(call) (pool_calls_lock(), unlock_pool_calls(call))

static inline CUresult unlock_pool_calls(CUresult result) {
    pool_calls_unlock();
    return result;
}

/* Never freed, but used again for a later pool. So check `handle` again once a lock is held. */
struct own_pool {
    struct reserve reserve; /* its `lock` guards the members below */
    CUmemoryPool _Atomic handle;
    _Atomic CUdevice device; /* NO_DEVICE for managed memory with no GPU of its own */
    _Atomic bool destroyed;  /* by the program; the driver's pool lives until it is empty, to be read */
    bool created;            /* by the program, so it may be destroyed */
    CUmemLocation location;  /* if `created` */
    struct descriptor *descriptors;

    /* Only for a pool that never shrinks: its live allocations, and the addresses that it has ever used. */
    struct ranges allocations;
    uint64_t lowest, highest;
    _Atomic unsigned queued_frees;

    struct own_pool *next;
};

/* NULL for a pool of host memory, and for what is no pool. Takes no lock. */
struct own_pool *own_pool_find(CUmemoryPool handle);

/* Does nothing for a pool that is known. Fails only if the host is out of memory. */
CUresult own_pool_add(CUmemoryPool handle, CUdevice device, enum reserve_kind kind, bool created);

/* The bytes of its live allocations. */
uint64_t own_pool_used(struct own_pool *pool);

/* With `lock` held: whether destroying the pool would free all of it now, and destroying it. */
bool own_pool_is_empty(struct own_pool *pool);
CUresult own_pool_end(struct own_pool *pool);

/* For a pool that never shrinks: notes an allocation, or tells whether one would fit between the others. */
void own_pool_allocated(struct own_pool *pool, CUdeviceptr address, uint64_t bytes);
bool own_pool_has_gap(struct own_pool *pool, uint64_t bytes);

/* Before an address is freed that may be from a pool. Returns its pool if that never shrinks, and then
 * own_pool_freed must follow, with the stream that the free is queued on, or else NULL. */
struct own_pool *own_pools_freeing(CUdeviceptr address);
void own_pool_freed(struct own_pool *pool, const CUstream *stream);
