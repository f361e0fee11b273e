/* Stream-ordered pools, between pools.c and pool_sharing.c. */
#pragma once

#include "driver.h"

/* An allocation, or one whose free is still waiting in a stream. */
struct extent {
    size_t offset, size;
    bool freed, exported;
    struct mark mark; /* of its allocation, or once freed, of its free */
    uint64_t id;      /* of the exporter's region */
};

struct CUmemPoolHandle_st {
    struct memory *memory; /* its charge is what the pool has reserved */
    CUmemPoolProps properties;
    CUdeviceptr start;
    size_t span_bytes;   /* the offsets that it can use */
    size_t window_bytes; /* the address space that it counts for */
    size_t max_bytes, chunk_bytes;
    bool is_default, is_imported, handle_exported, destroyed, unsettled;
    struct access access;
    struct extent *extents; /* by offset */
    size_t extent_count;
    uint64_t release_threshold, reserved, reserved_high, used, used_high;
    int reuse_policies[3];
    unsigned imports; /* of this one handle */
    int descriptor;   /* an imported pool's duplicate, or -1 */
    CUmemoryPool next;
};
extern CUmemoryPool all_pools;

/* Takes address space and makes the handle. `wanted` has its memory, properties and sizes. */
CUresult pool_open(CUmemoryPool *opened, struct CUmemPoolHandle_st wanted);
size_t pool_uncapped_window(int card);
struct extent *pool_extent_at(CUmemoryPool pool, size_t offset);
size_t pool_chunks_touched(CUmemoryPool pool);
/* Enters an allocation, and returns its region. */
struct region *pool_place(CUmemoryPool pool, struct extent extent);
/* Importers may no longer touch this allocation. */
void pool_withdraw(CUmemoryPool pool, const struct extent *extent);
CUresult pool_destroy(CUmemoryPool pool);
